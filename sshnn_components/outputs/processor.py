"""Bringing one scan's mask and measurements up to date. Batch runs and `CaseEditor` both go through this."""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import digest_values
from sshnn_components.inference.segmenter import Segmentation, Segmenter
from sshnn_components.io import digest_source, read_scan
from sshnn_components.outputs.case_records import update_case
from sshnn_components.outputs.corrections import measure_correction, pin_beats, restore_erased_frames
from sshnn_components.outputs.derived_files import are_derived_files_current, delete_dicom_segs, write_derived_files
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.mask_files import get_mask_names
from sshnn_components.outputs.measured_scan import MeasuredScan, Prediction
from sshnn_components.outputs.registration import create_entry, update_input_description
from sshnn_components.outputs.scan_files import Corrections, ScanFiles, digest_voxels, reopen_scan
from sshnn_components.outputs.schema import (
    FINDINGS_VERSION,
    ModelOutput,
    Review,
    ScanEntry,
    StoredScanResult,
    restore_flags,
    store_flags,
)
from sshnn_components.protocols import ScanResult

#: Which uncorrected masks of another model are replaced.
Replacement = Literal["unaccepted", "unreviewed", "none"]


class ScanProcessor:
    """Segments registered scans into `directory`, on any number of threads and processes.

    The network runs outside the case's lock. An accepted or corrected scan keeps the mask that it was reviewed with.

    Args:
        directory: the output directory.
        segmenter: the model.
        dicom_seg: whether DICOM inputs also get DICOM Segmentation objects.
        replacement: "unreviewed" also keeps rejected masks, and "none" keeps all.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        segmenter: Segmenter,
        dicom_seg: bool = False,
        replacement: Replacement = "unaccepted",
    ) -> None:
        self.directory, self.segmenter, self.dicom_seg, self.replacement = directory, segmenter, dicom_seg, replacement
        #: Segmentations to use without running the network, by `digest_voxels` of their scans.
        self.precomputed: dict[str, Segmentation] = {}
        #: For each scan whose mask and measurements are up to date, whether they already were.
        self.was_reused: dict[str, bool] = {}

    @property
    def model_id(self) -> str:
        return digest_values(FINDINGS_VERSION, self.segmenter.fingerprint)

    def is_compatible(self, entry: ScanEntry) -> bool:
        """Return whether `entry` has the model's protocol and structures."""
        structures = {structure.name: structure.value for structure in self.segmenter.anatomy.structures}
        return (entry.protocol, entry.structures) == (self.segmenter.grid.kind, structures)

    def read_entry(self, scan_name: str) -> ScanEntry:
        if entry := self.directory.scans.read_record(scan_name):
            return entry
        raise InputError(f"{self.directory.root} has no scan {scan_name!r}.")

    def process_scan(self, record: ScanRecord) -> None:
        """Segment and measure a scan from `register_scans`, and write its derived files, unless that is done."""
        case_name = self.read_entry(record.name).case_name
        with prefix_errors(record.source):
            input_digest = record.input_digest or digest_source(record.source)
        with self.directory.lock_case(case_name):
            if self._reuse_entry(record, input_digest):
                self.was_reused[record.name] = True
                return
        files = self._read_input(record, case_name, input_digest)
        measured = self.update_scan(files, may_replace_mask=True)
        self.was_reused[record.name] = False
        self.export_scan(measured)

    def update_scan(self, files: ScanFiles, may_replace_mask: bool) -> MeasuredScan:
        """Measure the scan's current mask, with any corrections on disk, and store its entry and its case's row.

        The network runs if no mask of a model is stored, or if `may_replace_mask` and an unreviewed one is outdated.
        """
        name, segmentation = files.record.name, None
        case_name = self.read_entry(name).case_name
        while True:
            with self.directory.lock_case(case_name):
                entry = self.read_entry(name)
                stored = self._read_prediction(entry, files, may_replace_mask)
                if prediction := stored or (segmentation and Prediction(files, segmentation, self.segmenter)):
                    previous = self.directory.cases.read_record(case_name)
                    corrections = self._write_masks(entry, prediction, is_new=stored is None)
                    measured = self.measure_scan(entry, prediction, corrections)
                    keeps_note = stored is None and previous and previous.note and not previous.verdict
                    update_case(self.directory, case_name, keeps_review=bool(keeps_note))
                    return measured
            with prefix_errors(files.record.source):
                segmentation = self.precomputed.get(entry.voxel_digest) or self.segmenter(
                    files.scan, phase_frames=files.record.phase_frames
                )

    def refresh_scan(self, entry: ScanEntry) -> None:
        """Measure a scan of an earlier run again with its stored mask. If that fails, its stored row stands."""
        if self.is_compatible(entry) and not self.directory.is_input_missing(entry):
            with suppress(InputError):
                files = reopen_scan(self.directory, entry, self.segmenter.protocol)
                self.export_scan(self.update_scan(files, may_replace_mask=False))

    def measure_scan(self, entry: ScanEntry, prediction: Prediction, corrections: Corrections) -> MeasuredScan:
        """Measure `prediction` with `corrections`, which are on disk, and store `entry`. The caller holds the lock."""
        previous = entry.model_copy()
        entry.mask_files_digest = self.directory.digest_mask_files(entry)
        classes, result = self._compute_result(entry, prediction, corrections)
        entry.findings, entry.failure = StoredScanResult.from_scan_result(result), []
        entry.measurement_id, entry.mask_digest = _digest_settings(entry), prediction.digest_classes(classes)
        entry.slicer_frames = entry.slicer_frames | corrections.slicer_frames
        if not _has_same_mask(previous, entry):
            entry.content_id = digest_values(entry.voxel_digest, entry.mask_digest)
        if entry.export_id != previous.export_id:
            delete_dicom_segs(self.directory, entry)
        self.directory.scans.write_record(entry)
        return MeasuredScan(entry, prediction, corrections, classes)

    def export_scan(self, measured: MeasuredScan) -> None:
        """Write the files that derive from a mask: thumbnail, sprite sheets, image, Slicer files and DICOM SEG."""
        prediction = measured.prediction
        segmentation = replace(prediction.segmentation, classes=measured.classes)
        write_derived_files(
            prediction.files,
            measured.entry,
            segmentation,
            measured.corrections,
            self.segmenter.protocol,
            self.dicom_seg,
        )

    def _is_accepted(self, entry: ScanEntry) -> bool:
        """A conflict counts, since one of its verdicts accepts the mask."""
        review = self._read_review(entry)
        return review.verdict == "accepted" or review.is_conflicted

    def _is_mask_kept(self, entry: ScanEntry) -> bool:
        """Return whether the scan's mask stays if it is another model's."""
        if self.replacement == "unreviewed" and self._read_review(entry).verdict:
            return True
        return self.replacement == "none" or self._is_accepted(entry)

    def _read_review(self, entry: ScanEntry) -> Review:
        """Return the review of the scan's current mask, which may be empty."""
        record = self.directory.cases.read_record(entry.case_name)
        return record.review if record and entry.content_id in record.review.content_ids else Review()

    def _reuse_entry(self, record: ScanRecord, input_digest: str) -> bool:
        """Return whether the scan needs no work, and if so update its description."""
        previous = self.read_entry(record.name)
        if not previous.findings or previous.input_digest != input_digest:
            return False
        entry = previous.model_copy(update={"failure": []})
        update_input_description(self.directory, entry, record)
        if self.is_compatible(entry):
            is_reusable = (
                entry.model is not None
                and (entry.model.model_id == self.model_id or entry.is_corrected or self._is_mask_kept(entry))
                and entry.measurement_id == _digest_settings(entry)
                and not self.directory.has_unmeasured_changes(entry)
                and are_derived_files_current(self.directory, entry, record.source, self.dicom_seg)
            )
        else:
            is_reusable = self._is_mask_kept(entry) or bool(self.directory.find_edited_files(entry))
        if is_reusable and entry != previous:
            self.directory.scans.write_record(entry)
        return is_reusable

    def _read_input(self, record: ScanRecord, case_name: str, input_digest: str) -> ScanFiles:
        """Read the scan and store its identity. The results of another scan under its name are archived."""
        try:
            with prefix_errors(record.source):
                scan = read_scan(record.source)
        except InputError:
            self._identify_input(record, case_name, input_digest, None)
            raise
        self._identify_input(record, case_name, input_digest, digest_voxels(scan))
        return ScanFiles(self.directory, record, scan, self.segmenter.anatomy)

    def _identify_input(self, record: ScanRecord, case_name: str, input_digest: str, voxel_digest: str | None) -> None:
        with self.directory.lock_case(case_name):
            entry = self.read_entry(record.name)
            is_new_file = entry.input_digest != input_digest
            is_replaced = is_new_file and entry.voxel_digest != voxel_digest
            if entry.findings and is_replaced:
                suffix = "" if voxel_digest else " by one that can't be read"
                self.directory.archive_scan(entry, f"its scan was replaced{suffix}")
                entry = create_entry(self.directory, record, self.segmenter.protocol)
            elif entry.findings and not self.is_compatible(entry) and self.directory.find_edited_files(entry):
                self.directory.archive_scan(entry, "its scan was exported again and segmented into other structures")
                entry = create_entry(self.directory, record, self.segmenter.protocol)
            elif entry.model and is_new_file:  # the model's flags depend on the header too
                entry.model.model_id = entry.model.model_id if self._is_accepted(entry) or entry.is_corrected else ""
            update_input_description(self.directory, entry, record)
            entry.case_name, entry.mask_names = case_name, get_mask_names(record)
            entry.input_digest, entry.voxel_digest = input_digest, voxel_digest or entry.voxel_digest
            self.directory.scans.write_record(entry, is_durable=entry.findings is not None)

    def _read_prediction(self, entry: ScanEntry, files: ScanFiles, may_replace_mask: bool) -> Prediction | None:
        """Return the stored prediction, or None if the network must run."""
        model = entry.model
        if model is None or not self.is_compatible(entry):
            return None
        is_outdated = may_replace_mask and model.model_id != self.model_id
        if is_outdated and not self._is_mask_kept(entry) and not files.has_corrections(entry):
            return None
        if (classes := files.read_model_classes()) is None:
            return None
        with prefix_errors(files.record.source):
            mapping = self.segmenter.protocol.geometry.compute_mapping(files.scan)
        image_flags, mask_flags = restore_flags(model.image_flags), restore_flags(model.mask_flags)
        segmentation = Segmentation(
            classes,
            mapping,
            model.uncertainty,
            image_flags,
            mask_flags,
            model.view,
            slice_uncertainties=model.slice_uncertainties,
        )
        return Prediction(files, segmentation, self.segmenter)

    def _write_masks(self, entry: ScanEntry, prediction: Prediction, is_new: bool) -> Corrections:
        """Read the corrections, and write the model's mask wherever it is new or missing and there is none."""
        files, segmentation = prediction.files, prediction.segmentation
        if is_new:
            if self._is_accepted(entry) and not entry.is_corrected:  # its model's mask is lost, so keep the files
                entry.generated_digests = []
            entry.generated_digests = [*entry.generated_digests, *prediction.digest_mask_files()]
        corrections = files.read_corrections(entry, segmentation.classes, prediction.get_phase_frames)
        if is_new:
            if not self.is_compatible(entry):
                template = create_entry(self.directory, files.record, self.segmenter.protocol)
                entry.protocol, entry.structures, entry.findings = template.protocol, template.structures, None
            entry.model = None
            self.directory.scans.write_record(
                entry, is_durable=False
            )  # so that after a kill no mask passes for a correction
            digests = [*entry.generated_digests, *files.write_model_classes(segmentation.classes)]
            entry.generated_digests = list(dict.fromkeys(digests))
            entry.model = ModelOutput(
                slice_uncertainties=segmentation.slice_uncertainties,
                model_id=self.model_id,
                uncertainty=segmentation.uncertainty or 0.0,
                image_flags=store_flags(segmentation.image_flags),
                mask_flags=store_flags(segmentation.mask_flags),
                view=segmentation.view,
            )
        for file in files.mask_files:
            path = self.directory.get_mask_path(file.name)
            if path not in corrections.paths and (is_new or not path.exists()):
                files.copy_model_mask(file)
        return corrections

    def _compute_result(
        self, entry: ScanEntry, prediction: Prediction, corrections: Corrections
    ) -> tuple[np.ndarray, ScanResult]:
        """Return the current (X, Y, Z, T) classes and their result, and set `entry.pinned_beats`."""
        model, scan, source = prediction.segmentation, prediction.files.scan, prediction.files.record.source
        classes, previous_beats, entry.pinned_beats = corrections.classes, entry.pinned_beats, entry.manual_beats
        changes = None if classes is None else restore_erased_frames(classes, model.classes, model.grid_mapping)
        phases, frame_count = entry.description.phase_frames, len(model.grid_mapping.reorient_voxels(model.classes))
        if classes is None or changes is None or not changes.edited:
            if phases or entry.manual_beats:
                return model.classes, self.segmenter.measure_scan(model, scan, entry.to_scan_record(source))
            return model.classes, prediction.automatic_result
        if not entry.manual_beats and frame_count > 1:
            if phases:
                is_measured = not set(phases.values()).isdisjoint(changes.edited)
                entry.pinned_beats = ((phases["ED"], phases["ES"]),) if is_measured else ()
            elif len(changes.edited) == frame_count and not corrections.slicer_frames:
                # The first correction of every frame sets the phases, and later ones keep them.
                entry.pinned_beats = previous_beats or prediction.find_beats(classes)
            else:
                model_beats, model_curve = prediction.automatic_beats, prediction.automatic_result.measurements.curve
                entry.pinned_beats = pin_beats(model_beats, model_curve, changes, corrections.slicer_frames)
        record, flag_cache = entry.to_scan_record(source), prediction.flag_cache
        return classes, measure_correction(self.segmenter, model, classes, changes.edited, scan, record, flag_cache)


def _digest_settings(entry: ScanEntry) -> str:
    """Return a digest of all that a result depends on, besides the scan and its mask."""
    description = entry.description
    return digest_values(
        FINDINGS_VERSION, description.phase_frames, description.view, description.metadata, entry.manual_beats
    )


def _has_same_mask(previous: ScanEntry, entry: ScanEntry) -> bool:
    """Where `previous` has no voxel digest of its mask, its corrected files or its structures' sizes decide."""
    if previous.mask_digest or not (previous.findings and entry.findings):
        return previous.mask_digest == entry.mask_digest
    if previous.is_corrected or entry.is_corrected:
        return previous.mask_files_digest == entry.mask_files_digest
    return previous.findings.structure_sizes == entry.findings.structure_sizes
