"""Running the batch command's segmentation on a background thread."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout

from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.engines import InferenceEngine
from sshnn_components.errors import InputError
from sshnn_components.inference import Segmenter
from sshnn_components.outputs import OutputDirectory, ScanProcessor
from sshnn_components.outputs.processor import Replacement
from sshnn_components.review.priority import RequestPriority
from sshnn_components.workflows.segmentation import update_directory

logger = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.1


@dataclass
class SegmentationJob:
    """Segments scans into `directory`, after any batch run there has finished.

    Args:
        directory: the output directory.
        segmenter: the model.
        discover_scans: returns the scans, and the directory from which they are named.
        replacement: which masks of other models are replaced.
        on_success: called when every scan has been processed.
        priority: the requests that it gives way to.
    """

    directory: OutputDirectory
    segmenter: Segmenter
    discover_scans: Callable[[], tuple[Catalogue, Path]]
    replacement: Replacement
    on_success: Callable[[], None] = lambda: None
    priority: RequestPriority = field(default_factory=RequestPriority)
    done_names: list[str] = field(default_factory=list)
    total_count: int = 1  # until discovery has counted the scans
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cancelled: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)

    def start_thread(self) -> None:
        """Call `segment_scans` on a new thread."""
        threading.Thread(target=self.segment_scans, name="segmentation", daemon=True).start()

    def segment_scans(self) -> None:
        """Segment the scans. Failures go into `errors`. Setting `cancelled` skips the scans that have not begun."""
        try:
            catalogue, base = self.discover_scans()
            self.total_count, self.notes = len(catalogue.scans), catalogue.notes
            self._segment_catalogue(catalogue, base)
        except Exception as error:  # the page shows it, and the cases that are there can still be reviewed
            self.errors = [str(error)]
            logger.error("Segmentation stopped: %s", error, exc_info=not isinstance(error, InputError | OSError))
        finally:
            self.finished.set()

    def get_status(self) -> dict[str, Any]:
        """Return the `segmentation` of `ServerStatus` in static/types.js."""
        done_count = self.total_count if self.finished.is_set() else len(self.done_names)
        return {"doneCount": done_count, "totalCount": self.total_count, "errors": self.errors}

    def _segment_catalogue(self, catalogue: Catalogue, base: Path) -> None:
        lock = self.directory.lock_segmentation()
        try:
            acquired_lock = lock.acquire(cancel_check=self.cancelled.is_set, poll_interval=_LOCK_POLL_SECONDS)
        except Timeout:
            return
        with acquired_lock:
            if self.cancelled.is_set():  # a later job may have had the lock already
                return
            dicom_seg = self.directory.read_state().dicom_seg
            engine = InferenceEngine(self.segmenter, self.directory.root, dicom_seg=dicom_seg)
            engine.processor = _JobProcessor(self, dicom_seg)
            summary = update_directory(engine, catalogue, base, before_case=self.priority.wait_for_requests)
        self.errors = list(summary.errors)
        if not self.cancelled.is_set():
            self.on_success()
            for message in [*summary.errors, *summary.messages]:
                logger.info(message)


class _JobProcessor(ScanProcessor):
    """Counts the scans of `job`, and skips them once it is cancelled."""

    def __init__(self, job: SegmentationJob, dicom_seg: bool) -> None:
        super().__init__(job.directory, job.segmenter, dicom_seg, job.replacement)
        self._job = job

    def process_scan(self, scan_record: ScanRecord) -> None:
        if not self._job.cancelled.is_set():
            self._job.priority.wait_for_requests()
            try:
                super().process_scan(scan_record)
            finally:
                self._job.done_names.append(scan_record.name)
