"""Matching a run's scans with the entries of earlier runs, and giving them unique output names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import PurePosixPath

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError
from sshnn_components.grouping import group_by
from sshnn_components.io import digest_source, read_scan
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.mask_files import get_mask_names
from sshnn_components.outputs.paths import get_origin
from sshnn_components.outputs.scan_files import digest_voxels
from sshnn_components.outputs.schema import ScanEntry
from sshnn_components.parallel import map_in_threads


def digest_input(record: ScanRecord) -> str:
    """Return the digest of the input files of `record`, or "" if they can't be read."""
    try:
        return record.input_digest or digest_source(record.source)
    except InputError:
        return ""


def _digest_input_voxels(record: ScanRecord) -> str:
    try:
        return digest_voxels(read_scan(record.source))
    except (InputError, MemoryError):
        return ""


def match_entries(
    directory: OutputDirectory, records: Sequence[ScanRecord], entries: Sequence[ScanEntry]
) -> tuple[list[ScanRecord], dict[str, ScanEntry]]:
    """Return `records`, with any `input_digest` computed here, and their matches in `entries`, by the record's name.

    Content decides: an entry whose input is missing or has changed goes to the scan that has its bytes or its voxels.
    Otherwise an entry stays with its origin.
    """
    origins = {record.name: get_origin(record, directory.root) for record in records}
    by_origin = {entry.origin: entry for entry in entries}
    at_origin = {name: by_origin[origin] for name, origin in origins.items() if origin in by_origin}
    visited = {entry.name for entry in at_origin.values()}
    candidates = [entry for entry in entries if entry.name not in visited and directory.is_input_missing(entry)]
    if candidates or at_origin:
        records = [
            replace(record, input_digest=digest)
            for record, digest in zip(records, map_in_threads(digest_input, records), strict=True)
        ]
    matches = {
        record.name: entry
        for record in records
        if (entry := at_origin.get(record.name)) and entry.input_digest == record.input_digest
    }
    candidates += [entry for name, entry in at_origin.items() if name not in matches]

    def match_by_digest(get_entry_digest: Callable[[ScanEntry], str], get_digest: Callable[[ScanRecord], str]) -> None:
        matched = {entry.name for entry in matches.values()}
        remaining = [entry for entry in candidates if entry.name not in matched and get_entry_digest(entry)]
        by_digest = defaultdict[str, list[ScanEntry]](list)
        for entry in remaining:
            by_digest[get_entry_digest(entry)].append(entry)
        unmatched = [
            record
            for record in records
            if record.name not in matches and any(entry.origin != origins[record.name] for entry in remaining)
        ]
        digests = list(map_in_threads(get_digest, unmatched))
        for min_similarity in (2, 1, 0):  # among identical scans, first those at one origin, then those of one stem
            for record, digest in zip(unmatched, digests, strict=True):
                origin, mask_count = origins[record.name], len(get_mask_names(record))
                for entry in by_digest[digest] if record.name not in matches else ():
                    similarity = (entry.origin == origin) + (
                        PurePosixPath(entry.origin).name == PurePosixPath(origin).name
                    )
                    if similarity >= min_similarity and len(entry.mask_names) == mask_count:
                        matches[record.name] = entry
                        by_digest[digest].remove(entry)
                        break

    match_by_digest(lambda entry: entry.input_digest, lambda record: record.input_digest)
    match_by_digest(lambda entry: entry.voxel_digest, _digest_input_voxels)
    matched_names = {entry.name for entry in matches.values()}
    unmatched = {name: entry for name, entry in at_origin.items() if entry.name not in matched_names}
    return list(records), unmatched | matches


def resolve_output_names(
    directory: OutputDirectory,
    records: Sequence[ScanRecord],
    matches: Mapping[str, ScanEntry],
    other_entries: Collection[ScanEntry],
    subdirectory: str,
) -> dict[str, ScanRecord]:
    """Return each of `records` under its output name, by its original name.

    A scan at the origin of its entry in `matches` keeps that entry's directory. A case whose names belong to
    `other_entries`, or to another case, moves into `subdirectory`.
    """
    origins = {record.name: PurePosixPath(get_origin(record, directory.root)) for record in records}
    unmoved = {name: entry for name, entry in matches.items() if PurePosixPath(entry.origin) == origins[name]}
    entries = [*other_entries, *unmoved.values()]
    owners = {name.lower(): entry.name for entry in entries for name in (entry.name, *entry.mask_names)}
    case_directories = {entry.description.case: PurePosixPath(entry.origin).parent for entry in entries}
    resolved: dict[str, ScanRecord] = {}
    for case in group_by(records, lambda record: record.case):
        entry_names = {unmoved[record.name].name for record in case if record.name in unmoved}
        input_directories = {origins[record.name].parent for record in case}
        input_directories |= {PurePosixPath(matches[s.name].origin).parent for s in case if s.name in matches}
        for renamed in _propose_names(case, unmoved, subdirectory):
            names = [name.lower() for record in renamed for name in (record.name, *get_mask_names(record))]
            are_names_free = entry_names.issuperset(owners[name] for name in names if name in owners)
            if are_names_free and case_directories.get(renamed[0].case) in {None, *input_directories}:
                break
        owners |= dict.fromkeys(names, renamed[0].name)
        case_directories[renamed[0].case] = origins[case[0].name].parent
        resolved |= {record.name: new_record for record, new_record in zip(case, renamed, strict=True)}
    return resolved


def _propose_names(
    case: list[ScanRecord], unmoved: Mapping[str, ScanEntry], subdirectory: str
) -> Iterator[list[ScanRecord]]:
    """Yield namings of one case's scans, best first."""

    def move_case(old_parent: PurePosixPath, new_parent: PurePosixPath) -> list[ScanRecord]:
        def move_name(name: str) -> str:
            path = PurePosixPath(name)
            return (new_parent / (path.relative_to(old_parent) if path.is_relative_to(old_parent) else path)).as_posix()

        return [replace(record, name=move_name(record.name), case=move_name(record.case)) for record in case]

    if first := next((record for record in case if record.name in unmoved), None):
        parent, entry_parent = (PurePosixPath(name).parent for name in (first.name, unmoved[first.name].name))
        yield case if parent == entry_parent else move_case(parent, entry_parent)
    yield case
    for suffix_number in count(1):
        yield move_case(
            PurePosixPath(), PurePosixPath(subdirectory if suffix_number == 1 else f"{subdirectory}_{suffix_number}")
        )
