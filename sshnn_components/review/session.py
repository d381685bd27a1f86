"""A review of one output directory: its model, its editor and its background jobs. It knows nothing of HTTP."""

import logging
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sshnn_components.bundle.installation import find_bundle, list_shipped_bundles
from sshnn_components.datasets import InferenceDataset
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scans import discover_scans_in_paths
from sshnn_components.errors import InputError, raise_if_errors
from sshnn_components.inference import Segmenter
from sshnn_components.io import get_source_files
from sshnn_components.outputs import CaseEditor, OutputDirectory
from sshnn_components.outputs.paths import make_relative_paths, strip_directories
from sshnn_components.outputs.processor import Replacement
from sshnn_components.outputs.schema import ScanEntry
from sshnn_components.review.export_job import ExportJob
from sshnn_components.review.fine_tuning_job import FineTuningJob
from sshnn_components.review.priority import RequestPriority
from sshnn_components.review.segmentation_job import SegmentationJob
from sshnn_components.review.state import ReviewStateFile
from sshnn_components.workflows import load_bundle
from sshnn_components.workflows.segmentation import discover_inputs, write_summaries

logger = logging.getLogger(__name__)


class ReviewSession:
    """All methods are thread-safe. `editor` and `segmenter` change with the model, so don't keep them.

    Tables, reports and derived files follow every change that is made through `editor`.

    Args:
        scans_path: the input directory, archive, list or file. It is only read.
        directory: the output directory, from `open_output_directory`.
        bundle: a bundle's directory or a shipped one's name. Default: the model of the directory's last run.
        training_settings: overrides of the training command, such as `max_steps`.
        trusts_directory: whether the configs that `directory` names may run. A bundle's configs can run code.
    """

    def __init__(
        self,
        scans_path: Path,
        directory: OutputDirectory,
        bundle: str | Path | None = None,
        training_settings: Mapping[str, int | float] | None = None,
        trusts_directory: bool = True,
    ) -> None:
        self._trusts_directory = trusts_directory
        self.scans_path, self.directory = scans_path.resolve(), directory
        self.state_file, self._export_job = ReviewStateFile(directory), ExportJob(self._export_cases)
        self._lock, self._discovered = threading.RLock(), threading.Event()
        self._discovered_paths, self._is_closed = set[str](), False
        self.priority, self._logged_messages = RequestPriority(), set[str]()
        self._select_initial_bundle(bundle)
        self.segmentation_job = self._create_segmentation_job()
        self.fine_tuning = FineTuningJob(self, training_settings or {})

    def start_jobs(self) -> None:
        """Segment what the directory lacks, and resume what a killed server left unfinished, in the background."""
        self._export_job.start_thread()
        self.segmentation_job.start_thread()
        if self._trusts_directory:
            self.fine_tuning.resume_round()
        else:  # an unfinished run holds configs too
            self.fine_tuning.cancel_round()

    def close(self) -> None:
        """Stop the background jobs, and bring the tables and reports up to date."""
        self.fine_tuning.suspend_round()
        with self._lock:
            self._is_closed = True
            self.cancel_segmentation()
        self._export_job.close()
        self.segmentation_job.finished.wait()

    def get_status(self) -> dict[str, Any]:
        """Return the `ServerStatus` of static/types.js, without `worklistRevision`."""
        segmentation = self.segmentation_job.get_status()
        segmentation["errors"] = [*segmentation["errors"], *filter(None, [self._export_job.error])]
        return {"segmentation": segmentation, "fineTuning": self.fine_tuning.get_status()}

    def switch_bundle(self, bundle: Path) -> None:
        """Use `bundle` from now on, and segment the unreviewed cases with it in the background."""
        segmenter = load_bundle(bundle).segmenter
        with self._lock:
            self.cancel_segmentation()
            self._set_model(bundle, segmenter, is_pending=True)
            self.restart_segmentation()

    def cancel_segmentation(self) -> None:
        """Let the background segmentation end after the scans that it has begun."""
        self.segmentation_job.cancelled.set()

    def restart_segmentation(self) -> None:
        """Replace the background segmentation by a new one with the current model."""
        with self._lock:
            if not self._is_closed:
                self.cancel_segmentation()
                self.segmentation_job = self._create_segmentation_job()
                self.segmentation_job.start_thread()

    def segment_paths(self, paths: Sequence[Path]) -> None:
        """Add the files `paths`, which are in the output directory, as cases. It returns when they are segmented."""
        series_selection = self.segmenter.protocol.series_selection
        job = SegmentationJob(
            self.directory, self.segmenter, lambda: discover_scans_in_paths(list(paths), series_selection), "none"
        )
        with self._lock:
            background_job = self.segmentation_job
            is_interrupted = not (background_job.finished.is_set() or background_job.cancelled.is_set())
            self.cancel_segmentation()
            job.segment_scans()
            if is_interrupted:
                self.restart_segmentation()
        raise_if_errors("These were not segmented:", job.errors)

    def check_scan_access(self, entry: ScanEntry) -> None:
        """Raise `PermissionError` unless the input of `entry` is in the two directories, or is listed or linked there.

        An output directory can also hold cases of other input directories, and its records can name any path.
        """
        root = self.directory.root.resolve()
        for stored_path in entry.input_paths:
            path = Path(os.path.normpath(root / stored_path))
            if not (path.is_relative_to(self.scans_path) or Path(os.path.realpath(path)).is_relative_to(root)):
                self._discovered.wait()
                if stored_path not in self._discovered_paths:
                    raise PermissionError(f"{entry.name} is not in {self.scans_path}. Review it with its own SCANS.")

    def _select_initial_bundle(self, requested: str | Path | None) -> None:
        """Repeating the first command keeps the model that was fine-tuned from its bundle."""
        reference = self.state_file.state.pending_bundle or self.directory.read_state().bundle
        remembered = self.state_file.decode_bundle(reference) if reference else None
        requested_bundle = find_bundle(requested).resolve() if requested else None
        bundle = requested_bundle or remembered
        if bundle is None:
            raise InputError(f"{self.directory.root} has no model yet. Give one, such as --bundle acdc_ssl.")
        if remembered and remembered.is_dir() and bundle in self.state_file.list_ancestors(remembered):
            bundle = remembered
        if not requested and not bundle.is_dir():
            raise InputError(f"The model of {self.directory.root} is no longer in {bundle}. Give --bundle.")
        if not (self._trusts_directory or bundle in (requested_bundle, *list_shipped_bundles())):
            raise InputError(
                f"{self.directory.root} names a model whose configs can run code, and you have not reviewed this "
                f"directory before. If you trust that model, give --bundle {bundle}"
            )
        self._set_model(bundle, load_bundle(bundle).segmenter, is_pending=remembered not in (None, bundle))

    def _set_model(self, bundle: Path, segmenter: Segmenter, is_pending: bool) -> None:
        if is_pending:
            with self.state_file.edit_state() as state:
                state.pending_bundle = self.state_file.encode_bundle(bundle)
        self.bundle: Path = bundle
        self.segmenter: Segmenter = segmenter
        self.editor = CaseEditor(
            self.directory, segmenter, self.directory.read_state().dicom_seg, self._export_job.schedule_export
        )

    def _create_segmentation_job(self) -> SegmentationJob:
        def clear_pending_bundle() -> None:
            with self.state_file.edit_state() as state:
                if not job.cancelled.is_set():
                    state.pending_bundle = None

        replacement: Replacement = "unreviewed" if self.state_file.state.pending_bundle else "none"
        job = SegmentationJob(
            self.directory, self.segmenter, self._discover_scans, replacement, clear_pending_bundle, self.priority
        )
        return job

    def _discover_scans(self) -> tuple[Catalogue, Path]:
        try:
            dataset = InferenceDataset(self.scans_path, series=self.directory.read_state().series)
            catalogue = discover_inputs(dataset, self.segmenter.protocol, self.directory.root)
            paths = (path for scan in catalogue.scans for path in get_source_files(scan.source))
            self._discovered_paths = set(make_relative_paths(paths, self.directory.root))
            return catalogue, dataset.base_directory
        finally:
            self._discovered.set()

    def _export_cases(self, case_names: Collection[str]) -> None:
        for name in case_names:
            self.priority.wait_for_requests()
            try:
                self.editor.export_case(name)
            except InputError as error:
                logger.warning("The previews of %s are out of date: %s", name, error)
        job, directories = self.segmentation_job, (self.scans_path, self.directory.root)
        errors, notes = ([strip_directories(line, *directories) for line in lines] for lines in (job.errors, job.notes))
        summary = write_summaries(
            self.directory, self.segmenter.protocol, None, errors, notes, self.priority.wait_for_requests
        )
        for message in summary.messages:
            if message not in self._logged_messages:
                self._logged_messages.add(message)
                logger.info(message)
