"""The engines that iterate over scans, to segment them or to score them."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine
from tqdm import tqdm

from sshnn_components import distributed
from sshnn_components.anatomy import IGNORE_INDEX, Anatomy
from sshnn_components.datasets.labels import read_labels
from sshnn_components.datasets.partial_labels import PartialLabelPolicy
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, check_choice, prefix_errors
from sshnn_components.flags import format_flags
from sshnn_components.inference import Segmenter
from sshnn_components.io import Scan, read_scan
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata
from sshnn_components.metrics.overlap import compute_confusion_matrix, compute_overlap_scores, compute_surface_distances
from sshnn_components.outputs import OutputDirectory, ScanProcessor
from sshnn_components.outputs.preview import render_preview
from sshnn_components.parallel import map_in_threads
from sshnn_components.protocols import ScanResult
from sshnn_components.transforms import GridMapping


class _ScanEngine[Result](Engine):
    """Processes scans on several threads. A scan that fails doesn't stop the others, and is listed in `errors`."""

    def __init__(self, segmenter: Segmenter, val_handlers: Iterable[Any] = ()) -> None:
        super().__init__(lambda engine, outcome: self._collect_outcome(*outcome))
        self.segmenter = segmenter
        self.results: list[tuple[ScanRecord, Result]] = []
        self.errors: dict[str, str] = {}  # by scan name
        for handler in val_handlers:
            handler.attach(self)

    @property
    def error_messages(self) -> list[str]:
        return list(self.errors.values())

    def process_all(self, records: Sequence[ScanRecord]) -> list[tuple[ScanRecord, Result]]:
        """Return each of `records` that succeeded, with its result."""
        self.results, self.errors = [], {}
        is_quiet = None if distributed.is_rank_zero() else True
        self._progress_bar = tqdm(desc="Segmenting", total=len(records), leave=False, delay=1, disable=is_quiet)
        with self._progress_bar, closing(map_in_threads(self._try_scan, records)) as outcomes:
            if records:
                self.run(outcomes, epoch_length=len(records))
        return self.results

    def _try_scan(self, record: ScanRecord) -> tuple[ScanRecord, Result | InputError]:
        try:
            return record, self._process_scan(record)
        except InputError as error:
            return record, InputError(str(error))  # without the traceback, which holds the scan
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise
            is_out_of_memory = (
                isinstance(error, MemoryError) or "memory" in str(error).lower()
            )  # torch's is a RuntimeError
            cause = "there is too little memory for it" if is_out_of_memory else f"{type(error).__name__}: {error}"
            return record, InputError(f"{record.source}: {cause}")

    def _collect_outcome(self, record: ScanRecord, outcome: Result | InputError) -> None:
        if isinstance(outcome, InputError):
            self.errors[record.name] = str(outcome)
        else:
            self.results.append((record, outcome))
        self._progress_bar.update()

    def _process_scan(self, record: ScanRecord) -> Result:
        raise NotImplementedError


class InferenceEngine(_ScanEngine[None]):
    """Segments scans into an output directory.

    Args:
        segmenter: the model.
        output_dir: the output directory.
        val_handlers: Ignite handlers to attach. An iteration is one scan.
        dicom_seg: whether DICOM inputs also get DICOM Segmentation objects.
    """

    def __init__(
        self, segmenter: Segmenter, output_dir: str | Path, val_handlers: Iterable[Any] = (), dicom_seg: bool = False
    ) -> None:
        super().__init__(segmenter, val_handlers)
        check_choice("dicom_seg", dicom_seg, (True, False))
        if dicom_seg and not find_spec("highdicom"):
            raise InputError("dicom_seg needs a package that is not installed. Run: pip install highdicom")
        self.processor = ScanProcessor(OutputDirectory(Path(output_dir)), segmenter, dicom_seg)

    def process_across_ranks(self, records: Sequence[ScanRecord]) -> None:
        """Process one shard of rank 0's `records` on each rank, and gather all outcomes. Every rank calls this."""
        directory = self.processor.directory
        records, directory.archive_number = distributed.broadcast_from_rank_zero((records, directory.archive_number))
        if not directory.root.is_dir():
            raise InputError(f"Every machine must see the same {directory.root}, and this one has none.")
        self.process_all(records[distributed.get_rank() :: distributed.get_world_size()])
        for was_reused, errors in distributed.gather_from_all_ranks((self.processor.was_reused, self.errors)):
            self.processor.was_reused |= was_reused
            self.errors |= errors

    def _process_scan(self, record: ScanRecord) -> None:
        self.processor.process_scan(record)


@dataclass(frozen=True)
class ScanScores:
    """The scores of one labelled scan."""

    rows: list[dict[str, Any]]  # one for each labelled frame and structure
    predicted: ScanResult  # of the labelled frames
    expected: ScanResult
    scan_record: ScanRecord  # with ED and ES counted among the labelled frames
    preview: str  # the worst frame: the label, then the prediction
    voxel_digest: str  # `Scan.digest`
    confusion_matrix: np.ndarray  # (C, C): voxel counts by label class and predicted class
    is_fully_annotated: bool  # whether the label has no unannotated voxels, so that it can be measured


class EvaluationEngine(_ScanEngine[ScanScores]):
    """Scores the masks that inference writes, on the scans' original grids. Unannotated voxels are not scored.

    Args:
        segmenter: the model.
        val_handlers: Ignite handlers to attach. An iteration is one scan.
    """

    def __init__(self, segmenter: Segmenter, val_handlers: Iterable[Any] = ()) -> None:
        super().__init__(segmenter, val_handlers)
        self.label_anatomy = segmenter.anatomy  # the same classes, with the label files' values
        self.partial_label_policy = PartialLabelPolicy(segmenter.anatomy, segmenter.protocol.required_roles)

    def drop_unannotated_rows(
        self, results: Sequence[tuple[ScanRecord, ScanScores]]
    ) -> list[tuple[ScanRecord, ScanScores]]:
        """Drop the rows of structures that no label in `results` annotates."""
        annotated_classes = {row["class"] for _, scores in results for row in scores.rows if row["is_annotated"]}
        unannotated_classes = self.partial_label_policy.get_unannotated_classes((), annotated_classes)

        def is_scored(row: dict[str, Any]) -> bool:
            return row["is_annotated"] or row["class"] not in unannotated_classes

        return [(record, replace(scores, rows=list(filter(is_scored, scores.rows)))) for record, scores in results]

    def _process_scan(self, record: ScanRecord) -> ScanScores:
        assert record.label_path is not None
        anatomy, protocol = self.segmenter.anatomy, self.segmenter.protocol
        with prefix_errors(record.source):
            scan = read_scan(record.source)
            segmentation = self.segmenter(scan, phase_frames=record.phase_frames)
        mapping = segmentation.grid_mapping
        images, predicted = mapping.reorient_voxels(scan.voxels), mapping.reorient_voxels(segmentation.classes)
        labels = read_labels(record.label_path, scan, mapping, self.label_anatomy, self.partial_label_policy)
        if not labels:
            raise InputError(f"{record.label_path}: no frame is labelled")

        confusion_matrix = np.sum(
            [compute_confusion_matrix(label, predicted[index], anatomy.num_classes) for index, label in labels.items()],
            axis=0,
        )
        is_fully_annotated, rows, frame_dice = True, [], {}
        quality_columns = {"uncertainty": segmentation.uncertainty, **format_flags(segmentation.flags)}
        phases = {frame_index: phase for phase, frame_index in record.phase_frames.items()}
        for frame_index, label in labels.items():
            is_unannotated = label == IGNORE_INDEX
            label[is_unannotated] = predicted[frame_index][is_unannotated] = 0
            is_fully_annotated &= not is_unannotated.any()
            frame_rows = list(_score_frame(predicted[frame_index], label, anatomy, mapping))
            frame_dice[frame_index] = np.mean([row["dice"] for row in frame_rows if row["is_annotated"]] or [1])
            image_columns = {
                "image": record.name if len(images) == 1 else f"{record.name} frame {frame_index + 1}",
                "patient": record.patient,
                "phase": record.phase or phases.get(frame_index),
            }
            rows += [image_columns | row | quality_columns for row in frame_rows]

        frame_indices = list(labels)
        record, scan = _restrict_metadata(record, scan, frame_indices, len(images))
        predicted_measurements, expected_measurements = (
            protocol.measurements.measure_scan([masks[index] for index in frame_indices], mapping, scan, record)
            for masks in (predicted, labels)
        )
        predicted_measurements.slice_uncertainties = [
            uncertainties for index, uncertainties in enumerate(segmentation.slice_uncertainties) if index in labels
        ]
        worst_index = min(frame_indices, key=frame_dice.__getitem__)
        preview_frames = [(images[worst_index], masks[worst_index]) for masks in (labels, predicted)]
        return ScanScores(
            rows,
            ScanResult(predicted_measurements, segmentation.uncertainty, segmentation.flags, segmentation.view),
            ScanResult(expected_measurements, 0.0, [], segmentation.view),
            record,
            render_preview(preview_frames, mapping, protocol),
            scan.digest,
            confusion_matrix,
            is_fully_annotated,
        )


def _score_frame(
    predicted: np.ndarray, expected: np.ndarray, anatomy: Anatomy, mapping: GridMapping
) -> Iterator[dict[str, Any]]:
    """Yield a row of scores for each structure that occurs in the (Z, H, W) class indices `predicted` or `expected`."""
    for class_index, name in enumerate(anatomy.names, 1):
        masks = (predicted == class_index, expected == class_index)
        if overlap_scores := compute_overlap_scores(*masks):
            distances = compute_surface_distances(*masks, mapping.spacing) if mapping.is_calibrated else {}
            status = {"missed": not masks[0].any(), "class": class_index, "is_annotated": bool(masks[1].any())}
            yield {"structure": name, **overlap_scores, **distances, **status}


def _restrict_metadata(
    record: ScanRecord, scan: Scan, frame_indices: list[int], frame_count: int
) -> tuple[ScanRecord, Scan]:
    """Return `record` and `scan` with the phases and timing that apply to `frame_indices` out of `frame_count`."""
    if frame_count > 1:
        phases = record.phase_frames.items()
        phase_frames = {phase: frame_indices.index(index) for phase, index in phases if index in frame_indices}
        record = replace(record, phase_frames=phase_frames)
    if len(frame_indices) < frame_count:  # the frames are not evenly spaced in time
        record = replace(record, metadata=_drop_timing(record.metadata))
        scan = replace(scan, metadata=_drop_timing(scan.metadata))
    return record, scan


def _drop_timing(metadata: AcquisitionMetadata) -> AcquisitionMetadata:
    return {name: value for name, value in metadata.items() if name != "frame_ms"}
