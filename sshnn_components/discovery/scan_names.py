"""Giving discovered scans their names and cases, which become paths in the output directory."""

import re
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath

from sshnn_components.discovery.catalogue import ScanCandidate
from sshnn_components.errors import replace_surrogates
from sshnn_components.grouping import group_by
from sshnn_components.io import dicom, get_source_files
from sshnn_components.io.archive import ArchivePath
from sshnn_components.io.clips import FrameSequence

_EXPORTED_CLIP_NAME = re.compile(r"(?i)IM[_-]?\d+")


def normalize_name(name: str, path: Path) -> str:
    """Return the `name` of the file `path` as valid Unicode, without "..", and as if its archive were extracted."""
    name = re.sub(r"(?i)(?<=[^/])\.zip(?=[/_]|$)", "", name) if isinstance(path, ArchivePath) else name
    return replace_surrogates("/".join(part for part in name.split("/") if part != ".."))


def normalize_candidate(candidate: ScanCandidate) -> ScanCandidate:
    """Return `candidate` with `normalize_name` applied to its name and case."""
    path = get_source_files(candidate.source)[0]
    return replace(
        candidate,
        name=normalize_name(candidate.name, path),
        case=candidate.case and normalize_name(candidate.case, path),
        skipped_series=tuple(map(replace_surrogates, candidate.skipped_series)),
    )


def group_exported_clips(scans: list[ScanCandidate]) -> list[ScanCandidate]:
    """Give one case to the non-DICOM `scans` of a directory that kept an export's names: IM0001, IM0002, and so on."""
    exported = [
        scan
        for scan in scans
        if scan.suffix.lower() not in ("", *dicom.SUFFIXES) or isinstance(scan.source, FrameSequence)
        if _EXPORTED_CLIP_NAME.fullmatch(PurePosixPath(scan.name).name)
    ]
    groups = group_by(exported, lambda scan: PurePosixPath(scan.name).parent)
    cases = {scan.name: group[0].name for group in groups if len(group) > 1 for scan in group}
    return [replace(scan, case=cases.get(scan.name, scan.case)) for scan in scans]


def name_clip_cases(scans: list[ScanCandidate], base_directory: Path) -> list[ScanCandidate]:
    """Name a directory's only case among `scans` after the directory. Several keep their first clips' names."""
    case_counts = Counter(PurePosixPath(case).parent for case in {scan.case for scan in scans if scan.case})
    names = {
        directory: directory.as_posix() if directory.name else base_directory.resolve().name
        for directory, case_count in case_counts.items()
        if case_count == 1
    }
    return [
        replace(scan, case=names.get(PurePosixPath(scan.case).parent, scan.case)) if scan.case else scan
        for scan in scans
    ]


def disambiguate_names(scans: list[ScanCandidate]) -> list[ScanCandidate]:
    """Append the format, and a counter if needed, to names of `scans` that are equal when case is ignored."""
    name_counts = Counter(scan.name.lower() for scan in scans)
    used_names, renamed = set(name_counts), []
    for scan in scans:
        if name_counts[scan.name.lower()] > 1:
            stem = scan.name + scan.suffix.replace(".", "_")
            names = (stem if counter == 1 else f"{stem}_{counter}" for counter in count(1))
            scan = replace(scan, name=next(name for name in names if name.lower() not in used_names), suffix="")
            used_names.add(scan.name.lower())
        renamed.append(scan)
    return renamed
