"""Listing the files below a directory, with the members of zip archives and without sshnn's outputs."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from sshnn_components.discovery.catalogue import Catalogue, FailedExamination
from sshnn_components.io.archive import READ_ERRORS, ArchivePath, is_archive

_HIDDEN_PREFIXES = (".", "__MACOSX")
_OUTPUT_SUBDIRECTORIES = {"replaced", "for_slicer", "review", "dicom_seg"}
#: An output directory that was copied without `.sshnn/` still has several of these. A user's own may have one or two.
_OUTPUT_ENTRIES = {
    *("measurements.csv", "curves.csv", "segments.csv", "report.html", "review.html", "labels_itksnap.txt"),
    *_OUTPUT_SUBDIRECTORIES,
}
_MIN_OUTPUT_ENTRY_COUNT = 3


def list_files(
    paths: Iterable[Path], base_directory: Path, catalogue: Catalogue, skip: Sequence[Path] = ()
) -> list[Path]:
    """Return the files among `paths`, and all non-hidden ones in the directories and zip archives among them.

    Args:
        paths: files, directories and zip archives.
        base_directory: the directory that the names in notes are relative to.
        catalogue: receives those notes, and an error for each unreadable directory or archive.
        skip: subdirectories to exclude without a note.
    """
    skipped = {directory.resolve() for directory in skip}
    files: list[Path] = []
    for path in paths:
        files += (
            _walk_directory(path, base_directory, catalogue, skipped - {path.resolve()}) if path.is_dir() else [path]
        )
    return _expand_archives(list(dict.fromkeys(files)), base_directory, catalogue)


def is_output_directory(entry_names: Collection[str]) -> bool:
    """Return whether inference or training wrote the directory that has the entries `entry_names`."""
    is_run = "run.json" in entry_names and any(name in entry_names for name in ("configs", "checkpoint.pt"))
    return is_run or ".sshnn" in entry_names or len(_OUTPUT_ENTRIES & set(entry_names)) >= _MIN_OUTPUT_ENTRY_COUNT


def _walk_directory(
    directory: Path, base_directory: Path, catalogue: Catalogue, visited: set[Path], is_root: bool = True
) -> Iterator[Path]:
    """Follow links, and enter no directory twice. The root is read even if it is an output directory."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    try:
        is_subdirectory = _list_entries(directory)
    except READ_ERRORS as error:
        reason = f"it is unreadable ({getattr(error, 'strerror', None) or error})"
        catalogue.errors.append(f"{directory}: {reason}")
        if is_archive(directory):
            name = directory.relative_to(base_directory).with_suffix("").as_posix()
            catalogue.failures.append(FailedExamination(name, (Path(directory),), (reason,), is_unreadable=True))
        return
    is_output = is_output_directory(is_subdirectory)
    if is_output and not is_root:
        name = directory.relative_to(base_directory).as_posix()
        catalogue.notes.append(f"Skipped {name}: an output directory. Copy any scans or labels of yours out of it")
        return
    names = sorted(name for name in is_subdirectory if not name.startswith(_HIDDEN_PREFIXES))
    yield from (directory / name for name in names if not is_subdirectory[name])
    for name in names:
        if is_subdirectory[name] and not (is_output and name in _OUTPUT_SUBDIRECTORIES):
            yield from _walk_directory(directory / name, base_directory, catalogue, visited, is_root=False)


def _list_entries(directory: Path) -> dict[str, bool]:
    """Return whether each entry of `directory` is a directory, by name."""
    if isinstance(directory, ArchivePath):
        return {path.name: path.is_dir() for path in directory.iterdir()}
    with os.scandir(directory) as entries:
        return {entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir() for entry in entries}


def _expand_archives(files: list[Path], base_directory: Path, catalogue: Catalogue) -> list[Path]:
    """Replace each archive in `files` by its members, except those that are already extracted among `files`."""
    archives = dict.fromkeys(filter(is_archive, files))
    if not archives:
        return files
    files = [path for path in files if path not in archives]
    files_by_name_and_size = defaultdict(list)
    for path in filter(os.path.isfile, files):
        files_by_name_and_size[path.name, path.stat().st_size].append(path)

    def is_extracted(member: Path) -> bool:
        candidates = files_by_name_and_size.get((member.name, member.stat().st_size), ())
        return any(map(ArchivePath(member).has_same_content, candidates))

    for archive in archives:
        members = list(_walk_directory(ArchivePath(archive), base_directory, catalogue, set(), is_root=False))
        files += (remaining := [member for member in members if not is_extracted(member)])
        if extracted_count := len(members) - len(remaining):
            name = archive.relative_to(base_directory).as_posix()
            catalogue.notes.append(f"Skipped {extracted_count} files in {name}: already extracted")
    return files
