"""The layout and the locks of an output directory, and moving a scan's files within it."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from sshnn_components.errors import InputError
from sshnn_components.files import PARTIAL_FILE_PREFIX, digest_files, digest_values, read_json, write_json
from sshnn_components.flags import Flag, define_flag
from sshnn_components.io import create_source_path
from sshnn_components.outputs.dicom_seg import DICOM_SEG_DIRECTORY
from sshnn_components.outputs.mask_files import IMAGE_SUFFIX, MASK_SUFFIXES
from sshnn_components.outputs.records import RecordStore
from sshnn_components.outputs.review_files import ReviewFiles, get_sprite_sheet_key
from sshnn_components.outputs.schema import FORMAT, CaseRecord, DirectoryState, ScanEntry, store_flags
from sshnn_components.outputs.slicer import SlicerFiles
from sshnn_components.protocols.phases import PHASES

logger = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "replaced"
FINE_TUNING_DIRECTORY = "fine_tuned"
UPLOAD_DIRECTORY = "uploads"
TABLE_NAME = "measurements.csv"
ARCHIVED = define_flag("archived", "{reason}", is_warning=False)

_LOCK_POLL_SECONDS = 0.005
_ABANDONED_SECONDS = 600  # a younger partial file may be in use by a review server


class OutputDirectory:
    """The files under `root`. The constructor reads nothing; `open_output_directory` also upgrades old formats.

    A case's record, its scans' entries and their mask files are changed only under `lock_case`.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.state_directory, self.review_files = root, root / ".sshnn", ReviewFiles(root)
        self.scans = RecordStore(self.state_directory / "scans", ScanEntry)
        self.archived_scans = RecordStore(self.state_directory / "archived_scans", ScanEntry)
        self.cases = RecordStore(self.state_directory / "cases", CaseRecord)
        self.state_path = self.state_directory / "directory.json"
        #: The table, and a copy of it as it was written, against which users' edits show.
        self.table_path, self.table_snapshot_path = root / TABLE_NAME, self.state_directory / TABLE_NAME

    def read_state(self) -> DirectoryState:
        stored = read_json(self.state_path) if self.state_path.exists() else {}
        if stored.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.root} was written by a newer sshnn-components. Upgrade to open it.")
        return DirectoryState.model_validate(stored)

    def write_state(self, state: DirectoryState) -> None:
        write_json(self.state_path, state.model_dump())

    def lock_case(self, case_name: str) -> BaseFileLock:
        """Return the lock of a case and its scans. It excludes threads and processes, and is not reentrant."""
        return self._make_lock(digest_values(case_name))

    def lock_tables(self) -> BaseFileLock:
        """Return the lock of the files that cover all cases. Acquire it before any case's lock."""
        return self._make_lock("tables")

    def lock_review(self) -> BaseFileLock:
        """Return the lock that a review server holds while it runs."""
        return self._make_lock("review")

    def lock_segmentation(self) -> BaseFileLock:
        """Return the lock under which scans are registered and segmented. Acquire it before `lock_tables`."""
        return self._make_lock("segmentation")

    def get_lock_path(self, key: str) -> Path:
        return self.state_directory / f"locks/{key}.lock"

    @contextmanager
    def lock_run(self) -> Iterator[None]:
        """Hold `lock_segmentation` for a batch command, and delete partial files of killed processes.

        Another batch command is refused, a review server's segmentation is waited for, and a `CaseEditor` may work.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another command is writing to {self.root}.") from None
        with lock, self._wait_for_segmentation():
            for path in self.root.rglob(f"{PARTIAL_FILE_PREFIX}*"):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                        path.unlink()
            yield

    def get_mask_path(self, mask_name: str) -> Path:
        return self.root / f"{mask_name}{MASK_SUFFIXES[0]}"

    def get_model_mask_path(self, mask_name: str) -> Path:
        """Return the path of the copy of the model's mask, which no correction replaces."""
        return self.state_directory / f"model_masks/{digest_values(mask_name)}.nii.gz"

    def get_image_path(self, scan_name: str) -> Path:
        return self.root / f"{scan_name}{IMAGE_SUFFIX}"

    def get_preview_path(self, scan_name: str) -> Path:
        return self.state_directory / f"previews/{digest_values(scan_name)}.txt"

    def get_sprite_sheet_path(self, scan_name: str) -> Path:
        return self.review_files.get_path(get_sprite_sheet_key(scan_name))

    def read_preview(self, scan_name: str) -> str:
        """Return the scan's thumbnail as a base64 JPEG, or "" if there is none."""
        path = self.get_preview_path(scan_name)
        return path.read_text("utf-8") if path.exists() else ""

    def get_input_paths(self, entry: ScanEntry) -> Iterator[Path]:
        root = self.root.resolve()
        return (create_source_path(Path(os.path.normpath(root / path))) for path in entry.input_paths)

    def is_input_missing(self, entry: ScanEntry) -> bool:
        return not next(self.get_input_paths(entry)).exists()

    def find_mask_files(self, mask_name: str) -> list[Path]:
        """Return the existing files for one mask: the one written here, and any saved beside it."""
        return [path for suffix in MASK_SUFFIXES if (path := self.root / f"{mask_name}{suffix}").is_file()]

    def find_editable_files(self, entry: ScanEntry) -> list[Path]:
        """Return all existing files that may hold a correction of the scan."""
        slicer_paths = [SlicerFiles(self.root, entry.name).get_label_path(phase) for phase in PHASES]
        mask_paths = [path for name in entry.mask_names for path in self.find_mask_files(name)]
        return mask_paths + [path for path in slicer_paths if path.is_file()]

    def find_edited_files(self, entry: ScanEntry) -> list[Path]:
        """Return the editable files whose bytes were not generated here."""
        return [path for path in self.find_editable_files(entry) if digest_files([path]) not in entry.generated_digests]

    def digest_mask_files(self, entry: ScanEntry) -> str:
        return digest_files(self.find_editable_files(entry))

    def has_unmeasured_changes(self, entry: ScanEntry) -> bool:
        return entry.findings is not None and entry.mask_files_digest != self.digest_mask_files(entry)

    @cached_property
    def archive_number(self) -> int:
        """The first subdirectory of `replaced/` that this process may use."""
        return next(number for number in count(1) if not (self.root / f"{ARCHIVE_DIRECTORY}/{number}").exists())

    def archive_files(self, paths: Sequence[Path]) -> str:
        """Move `paths` into a subdirectory of `replaced/` that has none of their names, and return its name."""
        relative_paths = [path.relative_to(self.root) for path in paths]
        candidates = (f"{ARCHIVE_DIRECTORY}/{number}" for number in count(self.archive_number))
        archive = next(c for c in candidates if not any((self.root / c / path).exists() for path in relative_paths))
        for path in relative_paths:
            self._move_file(self.root / path, self.root / archive / path)
        return archive

    def archive_scan(self, entry: ScanEntry, reason: str) -> None:
        """Move a scan's files and its entry to `replaced/`, with `reason` as a flag. An entry without results goes."""
        if entry.findings:
            archive = self.archive_files([path for path in self._list_public_files(entry) if path.is_file()])
            names = {"name": f"{archive}/{entry.name}", "case_name": f"{archive}/{entry.case_name}"}
            failure: list[Flag] = [ARCHIVED(reason=reason)]
            self.archived_scans.write_record(entry.model_copy(update=names | {"failure": store_flags(failure)}))
        self._delete_files(self._list_private_files(entry))
        self.scans.delete_record(entry.name)

    def delete_scan(self, entry: ScanEntry) -> list[str]:
        """Delete a scan's entry and generated files. Edited files move to `replaced/`; return their new paths."""
        edited_paths = self.find_edited_files(entry)
        archive = self.archive_files(edited_paths)
        self._delete_files([*self._list_public_files(entry), *self._list_private_files(entry)])
        self.scans.delete_record(entry.name)
        return [f"{archive}/{path.relative_to(self.root).as_posix()}" for path in edited_paths]

    def rename_scan(self, entry: ScanEntry, name: str, mask_names: list[str]) -> ScanEntry:
        """Move a scan's files and its entry to `name` and `mask_names`, and return the new entry.

        Files move first, so after a kill the old entry is matched by content again and the rest follow.
        """
        old_prefix, new_prefix = (f"{DICOM_SEG_DIRECTORY}/{stem}" for stem in (entry.name, name))
        dicom_seg_paths = [new_prefix + path.removeprefix(old_prefix) for path in entry.dicom_seg_paths]
        renamed = entry.model_copy(update={"name": name, "mask_names": mask_names, "dicom_seg_paths": dicom_seg_paths})
        moves = zip(self._list_public_files(entry), self._list_public_files(renamed), strict=True)
        pending = [(source, target) for source, target in moves if source != target and source.is_file()]
        self.archive_files([target for source, target in pending if target.exists() and not target.samefile(source)])
        for old_name, new_name in zip(entry.mask_names, mask_names, strict=True):
            pending.append((self.get_model_mask_path(old_name), self.get_model_mask_path(new_name)))
        for source, target in pending:
            if source.exists():
                self._move_file(source, target)
        self.scans.write_record(renamed)
        if name != entry.name:
            self._delete_files([self.get_preview_path(entry.name), self.get_sprite_sheet_path(entry.name)])
            self.scans.delete_record(entry.name)
        return renamed

    def _list_public_files(self, entry: ScanEntry) -> list[Path]:
        """Return every path outside `.sshnn/` and `review/` that may belong to the scan, in a fixed order."""
        slicer = SlicerFiles(self.root, entry.name)
        return [
            *(self.root / f"{name}{suffix}" for name in entry.mask_names for suffix in MASK_SUFFIXES),
            *[self.get_image_path(entry.name)] * entry.has_image,
            *(path for phase in PHASES for path in (slicer.get_image_path(phase), slicer.get_label_path(phase))),
            *(self.root / path for path in entry.dicom_seg_paths),
        ]

    def _list_private_files(self, entry: ScanEntry) -> list[Path]:
        derived_paths = [self.get_preview_path(entry.name), self.get_sprite_sheet_path(entry.name)]
        return [*map(self.get_model_mask_path, entry.mask_names), *derived_paths]

    def _move_file(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        self._remove_empty_parents(source)

    def _delete_files(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.is_file, paths):
            path.unlink()
            self._remove_empty_parents(path)

    def _remove_empty_parents(self, path: Path) -> None:
        """An empty directory may still carry a patient's name. Those of `.sshnn/` and `review/` carry none."""
        if not (path.is_relative_to(self.state_directory) or path.is_relative_to(self.root / "review")):
            with suppress(OSError):
                for parent in path.relative_to(self.root).parents[:-1]:
                    (self.root / parent).rmdir()

    def _wait_for_segmentation(self) -> AbstractContextManager:
        try:
            return self.lock_segmentation().acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for the review server to finish segmenting into %s.", self.root)
            return self.lock_segmentation().acquire()

    def _make_lock(self, key: str) -> BaseFileLock:
        return FileLock(self.get_lock_path(key), poll_interval=_LOCK_POLL_SECONDS)
