"""Measuring a corrected mask, with ED and ES pinned to the frames that were corrected."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.label_permutation import detect_label_permutation
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import Flag, FlagLocation, define_flag, has_flag
from sshnn_components.inference.segmenter import Segmentation, Segmenter
from sshnn_components.io import Scan
from sshnn_components.metrics.overlap import compute_confusion_matrix
from sshnn_components.outputs.scan_files import digest_array
from sshnn_components.outputs.schema import Beats
from sshnn_components.outputs.slice_uncertainties import clear_corrected_slices
from sshnn_components.protocols import ScanProtocol, ScanResult, flags
from sshnn_components.protocols.phases import PHASES
from sshnn_components.transforms import GridMapping

FAR_FROM_MODEL = define_flag("correction_far_from_model", "corrected mask barely overlaps the prediction")
SWAPPED_LABELS = define_flag(
    "swapped_labels", "label values may be swapped: corrected {structure} overlaps predicted {model_structure}"
)
CORRECTION_NOT_MEASURED = define_flag("correction_not_measured", "corrected frame {frame_number} is neither ED nor ES")

_MIN_MODEL_DICE = 0.3
#: A reviewed frame replaces the model's ED or ES if their volumes in the model's mask differ by at most this fraction
#: of the stroke volume. Erasing the other frames selects a frame more plainly than editing it does.
_EDITED_TOLERANCE, _SELECTED_TOLERANCE = 0.1, 0.35


class FrameChanges(NamedTuple):
    """The indices of the frames that differ from the model's, and of those left when others were erased."""

    edited: list[int]
    selected: list[int]


def restore_erased_frames(classes: np.ndarray, model_classes: np.ndarray, mapping: GridMapping) -> FrameChanges:
    """Fill a cine's empty frames in (X, Y, Z, T) `classes` from `model_classes`, in place, and compare the others."""
    frames, edited, kept, has_erased = mapping.reorient_voxels(classes), [], [], False
    for index, (frame, model_frame) in enumerate(zip(frames, mapping.reorient_voxels(model_classes), strict=True)):
        if np.array_equal(frame, model_frame):
            kept.append(index)
        elif len(frames) > 1 and not frame.any():
            frame[:], has_erased = model_frame, True
        else:
            kept.append(index)
            edited.append(index)
    return FrameChanges(edited, kept if has_erased else [])


def get_beats(protocol: ScanProtocol, record: ScanRecord, result: ScanResult) -> Beats:
    """Return the (ED, ES) frame indices that `protocol` measures in a cine, whatever its flags."""
    acquisitions = protocol.measurements.measure_case(
        [(replace(record, flags=()), replace(result, flags=[]))]
    ).acquisitions
    return tuple((ed.frame_index, es.frame_index) for acquisition in acquisitions for ed, es in acquisition.beats)


def pin_beats(
    model_beats: Beats, model_curve: Sequence[float], changes: FrameChanges, named: Mapping[str, int]
) -> Beats:
    """Return the beats to measure after a correction, or () if the corrected volume curve should decide.

    Correcting a frame changes its volume, so the extrema of the corrected curve may lie on uncorrected frames.

    Args:
        model_beats: the beats of the model's mask.
        model_curve: the model's volume in each frame.
        changes: which frames were reviewed.
        named: frames that were corrected as "ED" or "ES".
    """
    reviewed = changes.selected or changes.edited
    if len(named) == 2 and len(set(named.values())) == 2:
        return ((named["ED"], named["ES"]),)
    tolerance = _SELECTED_TOLERANCE if changes.selected else _EDITED_TOLERANCE

    def select_frame(beat: tuple[int, int], phase_index: int) -> int:
        model_frame, stroke_volume = beat[phase_index], abs(model_curve[beat[0]] - model_curve[beat[1]])
        differences = {
            frame: abs(model_curve[frame] - model_curve[model_frame])
            for frame in reviewed
            if beat == min(model_beats, key=lambda other: abs(other[phase_index] - frame))
        }
        nearest = min(differences, key=lambda frame: (frame != model_frame, differences[frame]), default=None)
        is_near = nearest is not None and differences[nearest] <= tolerance * stroke_volume
        return named.get(PHASES[phase_index], nearest if nearest is not None and is_near else model_frame)

    beats = [(select_frame(beat, 0), select_frame(beat, 1)) for beat in model_beats]
    beats = [beat if beat[0] != beat[1] else model_beat for beat, model_beat in zip(beats, model_beats, strict=True)]
    return tuple(beats) if any(frame in reviewed for beat in beats for frame in beat) else ()


def measure_correction(
    segmenter: Segmenter,
    model: Segmentation,
    classes: np.ndarray,
    edited_frames: Collection[int],
    scan: Scan,
    record: ScanRecord,
    flag_cache: dict[str, list[Flag]],
) -> ScanResult:
    """Measure (X, Y, Z, T) `classes`, which differ from `model` in `edited_frames`, and check its measured frames.

    `flag_cache` holds the flags of the scan's frames by their digests, so that an edit checks only its frame.
    """
    mapping = model.grid_mapping
    slice_uncertainties = clear_corrected_slices(model, classes, edited_frames, segmenter.anatomy)
    corrected = replace(
        model, classes=classes, uncertainty=None, mask_flags=[], slice_uncertainties=slice_uncertainties
    )
    result = segmenter.measure_scan(corrected, scan, record)
    measured_frames = sorted(
        {*segmenter.protocol.measurements.get_key_frames(record, result.measurements)}
        & {*range(len(result.measurements.curve))}
    )
    compared_frames = [index for index in measured_frames if index in edited_frames]
    if compared_frames:
        mask_flags = []
        for index in measured_frames:
            frame = classes[*[slice(None)] * mapping.axes[0], index : index + 1]
            if (digest := digest_array(frame)) not in flag_cache:
                flag_cache[digest] = segmenter.check_mask(frame, mapping)
            mask_flags += [
                flag.replace_location(flag.location and flag.location._replace(frame_index=index))
                for flag in flag_cache[digest]
                if flag not in mask_flags
            ]
    else:
        first = min(edited_frames)
        compared_frames = [first]
        mask_flags = [*model.mask_flags, CORRECTION_NOT_MEASURED(FlagLocation(first), frame_number=first + 1)]
    if not has_flag(model.flags, flags.NO_HEART):
        frames, model_frames, anatomy = (
            mapping.reorient_voxels(classes),
            mapping.reorient_voxels(model.classes),
            segmenter.anatomy,
        )
        overlaps = np.sum(
            [compute_confusion_matrix(frames[i], model_frames[i], anatomy.num_classes) for i in compared_frames], axis=0
        )
        mask_flags += _compare_with_model(overlaps, anatomy)
    return replace(result, flags=[*mask_flags, *result.flags])


def _compare_with_model(overlaps: np.ndarray, anatomy: Anatomy) -> Iterator[Flag]:
    """Yield flags from the (C, C) confusion matrix of the correction and the model's mask."""
    for class_index, model_class in detect_label_permutation(overlaps).items():
        yield SWAPPED_LABELS(structure=anatomy.names[class_index - 1], model_structure=anatomy.names[model_class - 1])
    if 2 * overlaps[1:, 1:].sum() < _MIN_MODEL_DICE * (overlaps[1:].sum() + overlaps[:, 1:].sum()):
        yield FAR_FROM_MODEL()
