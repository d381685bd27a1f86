"""Keeping the tables, reports and derived files up to date with edits, without delaying those."""

import logging
import threading
import time
from collections.abc import Callable, Collection

logger = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 1.5
_MAX_DELAY_SECONDS = 30
_IDLE_RATIO = 4  # an export takes longer with more cases, so the pause after it is this multiple of its duration


class ExportJob:
    """Calls `export_cases` with the names of the changed cases, on a background thread, when edits pause."""

    def __init__(self, export_cases: Callable[[Collection[str]], None]) -> None:
        self._export_cases, self._case_names = export_cases, set[str]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._first_change_time = self._last_change_time = 0.0
        self._thread = threading.Thread(target=self._run, name="export", daemon=True)
        self.error = ""

    def start_thread(self) -> None:
        """Start the thread."""
        self._thread.start()

    def schedule_export(self, case_name: str) -> None:
        """Note that `case_name` has changed."""
        with self._lock:
            self._last_change_time = time.monotonic()
            if not self._case_names:
                self._first_change_time = self._last_change_time
            self._case_names.add(case_name)

    def close(self) -> None:
        """Export what is scheduled, and end the thread."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        pause_seconds = 0.0
        while not self._closed.wait(max(pause_seconds, _DEBOUNCE_SECONDS / 5)):
            start_time = time.monotonic()
            due_time = min(self._last_change_time + _DEBOUNCE_SECONDS, self._first_change_time + _MAX_DELAY_SECONDS)
            if start_time >= due_time:
                self._export_scheduled_cases()
            pause_seconds = _IDLE_RATIO * (time.monotonic() - start_time)
        self._export_scheduled_cases()

    def _export_scheduled_cases(self) -> None:
        with self._lock:
            case_names, self._case_names = self._case_names, set()
        if not case_names:
            return
        try:
            self._export_cases(case_names)
            self.error = ""
        except Exception as error:  # such as a full disk. The edits themselves are stored.
            if not self.error:
                logger.exception("The tables and reports could not be written.")
            self.error = f"The tables and reports are out of date: {error}"
            for name in case_names:
                self.schedule_export(name)
