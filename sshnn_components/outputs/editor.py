"""Reviewing an output directory: verdicts, corrections and phases, each on disk when its call returns."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

import numpy as np

from sshnn_components.errors import InputError, check_choice
from sshnn_components.files import digest_values
from sshnn_components.inference.segmenter import Segmenter
from sshnn_components.io import Scan
from sshnn_components.outputs.case_records import update_case
from sshnn_components.outputs.cases import Case
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.measured_scan import MeasuredScan
from sshnn_components.outputs.processor import ScanProcessor
from sshnn_components.outputs.scan_files import Corrections, digest_array, reopen_scan
from sshnn_components.outputs.schema import CaseRecord, ScanEntry, Verdict
from sshnn_components.transforms import GridMapping

_CACHED_SCAN_COUNT = 6


class StaleRevisionError(InputError):
    """The case changed after the caller read its revision. Nothing was written."""


@dataclass(frozen=True)
class CaseSnapshot:
    """A `case` with its measured scans and beats, and the `record` that has its revision, as read under one lock."""

    case: Case
    record: CaseRecord


@dataclass(frozen=True)
class LoadedScan:
    """A scan with its current mask `classes` and its `model_classes`, both (X, Y, Z, T) and not to be modified.

    `grid_mapping.reorient_voxels` shows each as (T, Z, H, W). Pass an echo's frames through
    `grid_mapping.mask_outside_sector` before showing them.
    """

    scan: Scan
    grid_mapping: GridMapping
    classes: np.ndarray
    model_classes: np.ndarray
    entry: ScanEntry


class CaseEditor:
    """Changes the cases in `directory`. It is safe to use from several threads and beside a batch run.

    Each change takes the `revision` of the case that the user saw, and raises `StaleRevisionError` if it is outdated.

    Args:
        directory: from `open_output_directory`.
        segmenter: a model with the scans' protocol and structures. It checks and measures masks.
        dicom_seg: whether `export_case` writes DICOM Segmentation objects.
        on_change: called with the name of each changed case, whose tables and derived files are then outdated.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        segmenter: Segmenter,
        dicom_seg: bool = False,
        on_change: Callable[[str], None] = lambda case_name: None,
    ) -> None:
        self.directory, self._processor = directory, ScanProcessor(directory, segmenter, dicom_seg)
        self._on_change, self._loading_locks = on_change, defaultdict[str, threading.Lock](threading.Lock)
        self._cache, self._cache_lock = OrderedDict[str, MeasuredScan](), threading.Lock()

    def list_cases(self) -> list[CaseRecord]:
        """Return every case's stored record, by name. `record.to_case().row` is its row of measurements.csv."""
        return self.directory.cases.read_all_records()

    def read_case(self, case_name: str) -> CaseSnapshot:
        """Return a case, after measuring any mask that another program has changed."""
        self._refresh_scans(case_name)
        with self.directory.lock_case(case_name):
            return self._take_snapshot(case_name)

    def load_scan(self, scan_name: str) -> LoadedScan:
        """Return a scan with its current and its model's mask. The last few scans stay in memory."""
        measured = self._get_measured_scan(scan_name)
        model = measured.prediction.segmentation
        return LoadedScan(
            measured.prediction.files.scan, model.grid_mapping, measured.classes, model.classes, measured.entry
        )

    def set_verdict(self, case_name: str, verdict: Verdict | None, note: str, revision: str) -> CaseSnapshot:
        """Bind `verdict` and `note` to the case's current masks. None takes a verdict back."""
        check_choice("verdict", verdict, (*get_args(Verdict), None))
        self._refresh_scans(case_name)
        with self.directory.lock_case(case_name):
            record = self._check_revision(case_name, revision)
            record.set_verdict(verdict, note)
            self.directory.cases.write_record(record)
            self._on_change(case_name)
            return self._take_snapshot(case_name)

    def save_correction(
        self, scan_name: str, planes: Mapping[tuple[int, int], np.ndarray], revision: str
    ) -> CaseSnapshot:
        """Replace planes of the scan's mask, write it as `<stem>_seg.nii.gz`, and measure it.

        `planes` maps (frame index, slice index) in `grid_mapping.reorient_voxels` to (H, W) class indices.
        """
        with self._edit_scan(scan_name, revision) as (entry, measured):
            grid_mapping, classes = measured.prediction.segmentation.grid_mapping, measured.classes.copy("F")
            _replace_planes(
                grid_mapping.reorient_voxels(classes), planes, self._processor.segmenter.anatomy.num_classes
            )
            frames, previous_frames = map(grid_mapping.reorient_voxels, (classes, measured.classes))
            for index in {frame_index for frame_index, _ in planes}:
                if len(frames) > 1 and previous_frames[index].any() and not frames[index].any():
                    raise InputError(f"frame {index + 1} would be empty, and an empty frame keeps the model's mask.")
            return self._replace_mask(entry, measured, classes)

    def revert_to_model(self, scan_name: str, revision: str) -> CaseSnapshot:
        """Restore the model's mask. The correction files move to `replaced/`."""
        with self._edit_scan(scan_name, revision) as (entry, measured):
            self.directory.archive_files(measured.corrections.paths)
            files = measured.prediction.files
            for file in files.mask_files:
                files.copy_model_mask(file)
            return self._commit_edit(entry, measured, Corrections())

    def set_beats(self, scan_name: str, beats: Sequence[tuple[int, int]], revision: str) -> CaseSnapshot:
        """Set the (ED, ES) frame indices of each beat of a cine. Without any, they are found automatically again."""
        with self._edit_scan(scan_name, revision) as (entry, measured):
            frame_count = len(measured.prediction.segmentation.grid_mapping.reorient_voxels(measured.classes))
            for ed_frame, es_frame in beats:
                if ed_frame == es_frame or not (0 <= ed_frame < frame_count and 0 <= es_frame < frame_count):
                    raise InputError(
                        f"ED and ES must be different frame indices below {frame_count}, got {ed_frame} and {es_frame}."
                    )
            entry.pinned_beats = ()
            entry.manual_beats = tuple((int(ed_frame), int(es_frame)) for ed_frame, es_frame in beats)
            return self._commit_edit(entry, measured, measured.corrections)

    def export_case(self, case_name: str) -> None:
        """Write the thumbnails, sprite sheets, Slicer files and DICOM SEG that edits have left outdated."""
        for entry in filter(None, map(self.directory.scans.read_record, self._read_record(case_name).scan_names)):
            if entry.findings and entry.exported_id != entry.export_id and self._processor.is_compatible(entry):
                self._processor.export_scan(self._get_measured_scan(entry.name))

    def _refresh_scans(self, case_name: str) -> None:
        for entry in filter(None, map(self.directory.scans.read_record, self._read_record(case_name).scan_names)):
            if entry.is_stale or self.directory.has_unmeasured_changes(entry):
                self._processor.refresh_scan(entry)
                self._on_change(case_name)

    def _read_record(self, case_name: str) -> CaseRecord:
        if record := self.directory.cases.read_record(case_name):
            return record
        raise InputError(f"{self.directory.root} has no case {case_name!r}.")

    def _check_revision(self, case_name: str, revision: str) -> CaseRecord:
        record = self._read_record(case_name)
        if record.revision != revision:
            raise StaleRevisionError(f"{case_name} has changed since revision {revision!r}. Load it again.")
        return record

    def _take_snapshot(self, case_name: str, keeps_review: bool = False) -> CaseSnapshot:
        self._read_record(case_name)
        case = update_case(self.directory, case_name, keeps_review=keeps_review)
        return CaseSnapshot(case, self._read_record(case_name))

    def _is_current(self, measured: MeasuredScan, entry: ScanEntry) -> bool:
        return (
            (measured.entry.export_id, measured.entry.model) == (entry.export_id, entry.model)
            and not self.directory.has_unmeasured_changes(entry)
            and set(measured.corrections.paths) <= set(self.directory.find_edited_files(entry))
        )

    def _get_measured_scan(self, scan_name: str) -> MeasuredScan:
        with self._cache_lock:
            loading_lock = self._loading_locks[scan_name]
        with loading_lock:  # concurrent requests for one scan read it once
            return self._read_measured_scan(scan_name)

    def _read_measured_scan(self, scan_name: str) -> MeasuredScan:
        entry = self._processor.read_entry(scan_name)
        if not entry.findings:
            raise InputError(f"{scan_name} has no mask.")
        if not self._processor.is_compatible(entry):
            raise InputError(
                f"{scan_name} needs a model of protocol {entry.protocol!r} with the structures {entry.structures}."
            )
        with self._cache_lock:
            cached = self._cache.get(scan_name)
        if cached and self._is_current(cached, entry):
            return self._cache_scan(cached)
        files = reopen_scan(self.directory, entry, self._processor.segmenter.protocol)
        measured = self._processor.update_scan(files, may_replace_mask=False)
        if measured.entry.export_id != entry.export_id:  # another program has changed its mask
            self._on_change(entry.case_name)
        return self._cache_scan(measured)

    def _cache_scan(self, measured: MeasuredScan) -> MeasuredScan:
        with self._cache_lock:
            self._cache[measured.entry.name] = measured
            self._cache.move_to_end(measured.entry.name)
            if len(self._cache) > _CACHED_SCAN_COUNT:
                self._cache.popitem(last=False)
        return measured

    @contextmanager
    def _edit_scan(self, scan_name: str, revision: str) -> Iterator[tuple[ScanEntry, MeasuredScan]]:
        """Lock the scan's case, and yield its entry and masks as they are on disk."""
        measured = self._get_measured_scan(scan_name)
        case_name = self._processor.read_entry(scan_name).case_name
        with self.directory.lock_case(case_name):
            self._check_revision(case_name, revision)
            entry = self._processor.read_entry(scan_name)
            if not self._is_current(measured, entry):
                raise StaleRevisionError(f"the mask of {scan_name} has just changed. Load it again.")
            yield entry, measured

    def _replace_mask(self, entry: ScanEntry, measured: MeasuredScan, classes: np.ndarray) -> CaseSnapshot:
        """Write (X, Y, Z, T) `classes` as the scan's mask, and archive the other correction files that it includes."""
        files, model_classes = measured.prediction.files, measured.prediction.segmentation.classes
        mask_paths = [self.directory.get_mask_path(file.name) for file in files.mask_files]
        record, corrected_paths = self._read_record(entry.case_name), []
        if record.verdict or record.note:
            record.review.edited_content_id = digest_values(entry.voxel_digest, digest_array(classes))
            self.directory.cases.write_record(record)
        for file, path in zip(files.mask_files, mask_paths, strict=True):
            if not np.array_equal(file.extract_classes(classes), file.extract_classes(model_classes)):
                files.write_correction(file, classes)
                corrected_paths.append(path)
            elif path in measured.corrections.paths:
                files.copy_model_mask(file)
        self.directory.archive_files([path for path in measured.corrections.paths if path not in mask_paths])
        return self._commit_edit(entry, measured, Corrections(classes, corrected_paths))

    def _commit_edit(self, entry: ScanEntry, measured: MeasuredScan, corrections: Corrections) -> CaseSnapshot:
        """Measure the scan again. The reviewer made this change, so their verdict and note carry over."""
        previous = self._read_record(entry.case_name)
        self._cache_scan(self._processor.measure_scan(entry, measured.prediction, corrections))
        self._on_change(entry.case_name)
        return self._take_snapshot(entry.case_name, keeps_review=previous.is_review_current)


def _replace_planes(frames: np.ndarray, planes: Mapping[tuple[int, int], np.ndarray], class_count: int) -> None:
    """Write `planes` into (T, Z, H, W) `frames` in place."""
    for (frame_index, slice_index), plane in planes.items():
        if not (0 <= frame_index < len(frames) and 0 <= slice_index < frames.shape[1]):
            raise InputError(f"plane index must be within {frames.shape[:2]}, got {(frame_index, slice_index)}.")
        if plane.shape != frames.shape[2:]:
            raise InputError(f"plane must have shape {frames.shape[2:]}, got {plane.shape}.")
        if plane.dtype.kind not in "iu" or plane.min() < 0 or plane.max() >= class_count:
            raise InputError(f"plane must hold integer class indices from 0 to {class_count - 1}.")
        frames[frame_index, slice_index] = plane
