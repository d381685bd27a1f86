"""Scoring a fine-tuned model against its starting model, on the contours that a person drew or changed.

A corrected mask is mostly the starting model's own, which that model would match perfectly. So each structure's slices
are divided into changed and unchanged ones, and only the changed ones compare the two models.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import nn

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.datasets.cache import PreparedScan
from sshnn_components.datasets.labels import read_labels
from sshnn_components.errors import prefix_errors
from sshnn_components.grouping import group_by
from sshnn_components.inference import Segmenter
from sshnn_components.io import Scan, read_scan
from sshnn_components.outputs.comparison import DICE, EF_ERRORS, SIZE_ERROR, ComparisonRow, HeldOutScore
from sshnn_components.outputs.preview import render_preview
from sshnn_components.protocols import ScanProtocol, ScanResult
from sshnn_components.protocols.records import CaseMember
from sshnn_components.transforms import GridMapping
from sshnn_components.workflows.fine_tuning import FineTuningPlan

_MIN_UNCHANGED_SLICE_DICE = 0.99  # below 1, since another processor or precision moves a few voxels
_MIN_UNCHANGED_STRUCTURE_DICE = 0.98  # correcting one structure takes a few voxels from its neighbours


@dataclass(frozen=True)
class _LabelledScan:
    """A scan with the (N, Z, H, W) classes of its N labelled frames, on the file's grid. Unknown voxels are 0."""

    prepared: PreparedScan
    scan: Scan
    mapping: GridMapping
    frame_indices: list[int]
    masks: dict[str, np.ndarray]  # "label", "before" and "after"
    has_unknown_voxels: bool


def score_patients(plan: FineTuningPlan, network: nn.Module, patients: Collection[str]) -> list[HeldOutScore]:
    """Compare `network` with the starting model on the labelled frames of `patients`."""
    segmenters = {"before": plan.build_segmenter(plan.starting_network), "after": plan.build_segmenter(network)}
    scans = [
        scan
        for scan in plan.dataset.prepared
        if scan.record.patient in patients and any(volume.label_index is not None for volume in scan.volumes)
    ]
    return [
        _score_patient([_segment_labelled_frames(plan, scan, segmenters) for scan in group], plan.dataset.protocol)
        for group in group_by(scans, lambda scan: scan.record.patient)
    ]


def _segment_labelled_frames(
    plan: FineTuningPlan, prepared: PreparedScan, segmenters: dict[str, Segmenter]
) -> _LabelledScan:
    dataset, record = plan.dataset, prepared.record
    assert record.label_path is not None
    with prefix_errors(record.source):
        scan = read_scan(record.source)
    mapping = dataset.protocol.geometry.compute_mapping(scan)
    labels = read_labels(record.label_path, scan, mapping, dataset.anatomy, dataset.partial_label_policy)
    masks = {"label": np.stack(list(labels.values()))}
    is_known = masks["label"] != IGNORE_INDEX
    # The first frame locates the heart, as it does in inference, so that unchanged contours are reproduced.
    input_indices = sorted({0, *labels})
    images = torch.tensor(np.stack([prepared.volumes[index].images for index in input_indices]))
    for name, segmenter in segmenters.items():
        masks[name] = np.zeros_like(masks["label"])
        device = next(segmenter.model.parameters()).device
        predictions = list(segmenter.inferer.predict_frames(images.to(device), segmenter.model))
        for prediction, output in zip(predictions[-len(labels) :], masks[name], strict=True):
            rows, columns = prediction.roi
            mapping.write_native_classes(prediction.probabilities, (rows.start, columns.start), output)
    masks = {name: mask * is_known for name, mask in masks.items()}
    return _LabelledScan(prepared, scan, mapping, list(labels), masks, not is_known.all())


def _score_patient(scans: Sequence[_LabelledScan], protocol: ScanProtocol) -> HeldOutScore:
    pairs, unchanged_dice = defaultdict[str, list[list[float]]](list), defaultdict[int, list[float]](list)
    changed_roles = set()
    for scan in scans:
        for row_index, frame_index in enumerate(scan.frame_indices):
            unannotated_classes = scan.prepared.volumes[frame_index].unannotated_classes
            for class_index, structure in enumerate(protocol.anatomy.structures, 1):
                if class_index in unannotated_classes:
                    continue
                label, *masks = (scan.masks[name][row_index] == class_index for name in ("label", "before", "after"))
                is_changed = find_changed_slices(label, masks[0])
                if is_changed.any():
                    changed_roles.add(structure.role)
                    pairs[DICE].append([compute_partial_dice(label, mask, is_changed) for mask in masks])
                if label.any():
                    unchanged_dice[class_index].append(compute_partial_dice(label, masks[1], ~is_changed))
                    if is_changed.any():
                        pairs[SIZE_ERROR].append([100 * abs(mask.sum() / label.sum() - 1) for mask in masks])

    for case_scans in group_by(scans, lambda scan: scan.prepared.record.case):
        if any(scan.has_unknown_voxels for scan in case_scans) or changed_roles.isdisjoint(EF_ERRORS):
            continue
        expected, *predicted = (
            protocol.measurements.measure_case([_measure_scan(scan, name, protocol) for scan in case_scans]).values
            for name in ("label", "before", "after")
        )
        for role, metric in EF_ERRORS.items():
            if role in changed_roles and (expected_ef := expected.get(column := f"{role}_ef_percent")):
                pairs[metric].append([abs((values.get(column) or 0) - expected_ef) for values in predicted])

    patient = scans[0].prepared.record.patient
    rows = [
        ComparisonRow(metric=metric, before=before, after=after, is_higher_better=metric == DICE, patient=patient)
        for metric, values in pairs.items()
        for before, after in [np.mean(values, axis=0).tolist()]
    ]
    return HeldOutScore(
        patient=patient,
        rows=rows,
        unchanged_dice=min(map(fmean, unchanged_dice.values()), default=1.0),
        preview_before=_render_comparison(scans[0], "before", protocol),
        preview_after=_render_comparison(scans[0], "after", protocol),
    )


def find_changed_slices(label: np.ndarray, starting_mask: np.ndarray) -> np.ndarray:
    """Return, for boolean (Z, H, W) masks of one structure, the (Z,) slices in which `label` is not `starting_mask`."""
    overlap, label_area, mask_area = (mask.sum(axis=(1, 2)) for mask in (label & starting_mask, label, starting_mask))
    is_changed = 2 * overlap < _MIN_UNCHANGED_SLICE_DICE * (label_area + mask_area)
    return is_changed & (compute_partial_dice(label, starting_mask, is_changed) < _MIN_UNCHANGED_STRUCTURE_DICE)


def compute_partial_dice(label: np.ndarray, mask: np.ndarray, is_scored: np.ndarray) -> float:
    """Return the Dice of boolean (Z, H, W) masks, with `mask` taken to be right outside the (Z,) `is_scored` slices."""
    mask = np.where(is_scored[:, None, None], mask, label)
    total = np.count_nonzero(label) + np.count_nonzero(mask)
    return float(2 * np.count_nonzero(label & mask) / total) if total else 1.0


def _measure_scan(scan: _LabelledScan, mask_name: str, protocol: ScanProtocol) -> CaseMember:
    """Measure the labelled frames of `scan` as a cine of their own."""
    record, indices = scan.prepared.record, {frame: index for index, frame in enumerate(scan.frame_indices)}
    record = replace(
        record,
        flags=(),
        phase_frames={phase: indices[frame] for phase, frame in record.phase_frames.items() if frame in indices},
        pinned_beats=tuple((indices[ed], indices[es]) for ed, es in record.pinned_beats if {ed, es} <= indices.keys()),
    )
    measurements = protocol.measurements.measure_scan(scan.masks[mask_name], scan.mapping, scan.scan, record)
    return record, ScanResult(measurements, None, [])


def _render_comparison(scan: _LabelledScan, mask_name: str, protocol: ScanProtocol) -> str:
    """Render the label beside the mask `mask_name`, in the frame where the starting model differs most from it."""
    masks = scan.masks
    row_index = int(np.count_nonzero(masks["label"] != masks["before"], axis=(1, 2, 3)).argmax())
    image = scan.mapping.reorient_voxels(scan.scan.voxels)[scan.frame_indices[row_index]]
    return render_preview([(image, masks[name][row_index]) for name in ("label", mask_name)], scan.mapping, protocol)
