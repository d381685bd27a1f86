"""The list of cases, which follows the records on disk whichever process writes them."""

import os
import threading
from pathlib import Path
from typing import Any

from sshnn_components.files import digest_values
from sshnn_components.flags import has_flag
from sshnn_components.outputs import OutputDirectory
from sshnn_components.outputs.case_records import PENDING
from sshnn_components.outputs.reports.case_json import describe_worklist_entry
from sshnn_components.outputs.review_files import get_review_id


class UnknownIdError(LookupError):
    """No case or scan has the ID."""


class Worklist:
    """An index of the case records in `directory`. Only files that have changed are read again."""

    def __init__(self, directory: OutputDirectory) -> None:
        self._store, self._lock = directory.cases, threading.Lock()
        self._signatures: dict[str, tuple[int, int, int]] = {}  # by the record's path
        self._entries: dict[str, dict[str, Any]] = {}
        self._case_names: dict[str, str] = {}  # by ID
        self._scan_names: dict[str, str] = {}
        self._revision = digest_values([])

    def read_entries(self) -> tuple[str, list[dict[str, Any]]]:
        """Return a revision, and the `WorklistEntry` (static/types.js) of each case that is not pending."""
        with self._lock:
            signatures = self._read_signatures()
            if signatures != self._signatures:
                for path in self._signatures.keys() - signatures.keys():
                    self._entries.pop(path, None)
                for path, _ in signatures.items() - self._signatures.items():
                    self._index_record(path)
                self._signatures, self._revision = signatures, digest_values(sorted(signatures.values()))
            return self._revision, list(self._entries.values())

    def find_case_name(self, case_id: str) -> str:
        """Return the name of the case with `case_id`, or raise `UnknownIdError`."""
        name = self._find_name(self._case_names, case_id, "case")
        if not self._store.get_path(name).exists():
            raise UnknownIdError(f"{name} has been removed or renamed.")
        return name

    def find_scan_name(self, scan_id: str) -> str:
        """Return the name of the scan with `scan_id`, or raise `UnknownIdError`."""
        return self._find_name(self._scan_names, scan_id, "scan")

    def _find_name(self, names: dict[str, str], review_id: str, noun: str) -> str:
        if review_id not in names:
            self.read_entries()
        if review_id not in names:
            raise UnknownIdError(f"There is no {noun} with the ID {review_id!r}.")
        return names[review_id]

    def _read_signatures(self) -> dict[str, tuple[int, int, int]]:
        signatures = {}
        for file in os.scandir(self._store.directory) if self._store.directory.is_dir() else ():
            if not file.name.startswith("."):
                try:
                    status = file.stat()
                except FileNotFoundError:
                    continue
                signatures[file.path] = status.st_mtime_ns, status.st_size, status.st_ino
        return signatures

    def _index_record(self, path: str) -> None:
        record = self._store.read_file(Path(path))
        if record is None:
            self._entries.pop(path, None)
            return
        self._case_names[get_review_id(record.name)] = record.name
        self._scan_names.update({get_review_id(name): name for name in record.scan_names})
        case = record.to_case()
        if has_flag(case.flags, PENDING):
            self._entries.pop(path, None)
        else:
            self._entries[path] = describe_worklist_entry(case) | {"revision": record.revision}
