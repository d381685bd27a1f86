"""Registering a run's scans in an output directory before any is segmented, and removing cases from it."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from sshnn_components.discovery.catalogue import Catalogue, FailedExamination
from sshnn_components.discovery.scan_record import ScanRecord, normalize_text
from sshnn_components.errors import InputError, replace_surrogates
from sshnn_components.files import digest_values
from sshnn_components.flags import Flag, define_flag
from sshnn_components.io import get_source_files
from sshnn_components.outputs.case_records import assign_cases, update_case
from sshnn_components.outputs.cases import get_failure_flag
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.editable_tables import rename_cases_in_files
from sshnn_components.outputs.mask_files import get_mask_names
from sshnn_components.outputs.naming import digest_input, match_entries, resolve_output_names
from sshnn_components.outputs.paths import get_origin, make_relative_paths
from sshnn_components.outputs.schema import ScanDescription, ScanEntry, store_flags
from sshnn_components.protocols import ScanProtocol

SEGMENTATION_FAILED = define_flag("segmentation_failed", "segmentation failed: {reason}")


def create_entry(directory: OutputDirectory, record: ScanRecord, protocol: ScanProtocol) -> ScanEntry:
    """Return a pending entry in `directory` for `record`, to be segmented with `protocol`."""
    return ScanEntry(
        name=record.name,
        description=ScanDescription.from_scan_record(record),
        origin=get_origin(record, directory.root),
        input_paths=make_relative_paths(get_source_files(record.source), directory.root),
        protocol=protocol.grid.kind,
        structures={structure.name: structure.value for structure in protocol.anatomy.structures},
        mask_names=get_mask_names(record),
    )


def update_input_description(directory: OutputDirectory, entry: ScanEntry, record: ScanRecord) -> None:
    """Update the description and the input paths of `entry` in `directory` from `record`, in place."""
    entry.description, entry.origin = ScanDescription.from_scan_record(record), get_origin(record, directory.root)
    entry.input_paths = make_relative_paths(get_source_files(record.source), directory.root)


def register_scans(
    directory: OutputDirectory, catalogue: Catalogue, input_directory: Path, protocol: ScanProtocol
) -> list[ScanRecord]:
    """Give every scan and failed examination of `catalogue` an entry and a row.

    The caller holds `lock_segmentation`.

    Args:
        directory: where earlier runs' entries are renamed or archived as needed.
        catalogue: the result of discovery.
        input_directory: the directory that the scans' names are relative to.
        protocol: the model's protocol.

    Returns:
        The scans to pass to `ScanProcessor.process_scan`, under their output names.
    """
    entries = directory.scans.read_all_records()
    failures = _describe_failures(directory, catalogue, entries, input_directory)
    records = [*catalogue.scans, *(record for record, _ in failures.values())]
    records, matches = match_entries(directory, records, entries)
    input_files = [path for record in catalogue.scans for path in get_source_files(record.source)]
    input_files += [path for _, failure in failures.values() for path in failure.files]
    other_entries = _archive_superseded(
        directory, entries, matches, records, make_relative_paths(input_files, directory.root)
    )
    resolved = resolve_output_names(
        directory, records, matches, other_entries, replace_surrogates(input_directory.resolve().name) or "input"
    )
    moved = _move_entries(directory, [(matches[name], resolved[name]) for name in matches])
    current = [moved.get(record.name) or create_entry(directory, record, protocol) for record in resolved.values()]
    other_entries = _archive_missing_siblings(directory, other_entries, current)
    with directory.lock_tables():
        renames = assign_cases(directory, [*other_entries, *current], {s.name: s for s in resolved.values()})
        rename_cases_in_files(directory, renames)
    for name, (_, failure) in failures.items():
        record_failure(directory, resolved[name], get_failure_flag(failure, protocol), failure.files)
    return [resolved[record.name] for record in catalogue.scans]


def record_failure(
    directory: OutputDirectory, record: ScanRecord, flag: Flag, input_files: Sequence[Path] = ()
) -> None:
    """Store `flag` in `directory` as the reason why the registered `record` has no new results.

    `input_files` are all files of an examination, where `record.source` is only the first.
    """
    if registered := directory.scans.read_record(record.name):
        with directory.lock_case(registered.case_name):
            entry = directory.scans.read_record(record.name) or registered
            entry.failure = store_flags([flag])
            if not entry.findings:
                update_input_description(directory, entry, record)
                entry.input_paths = make_relative_paths(input_files, directory.root) or entry.input_paths
                entry.input_digest = digest_input(record)
            directory.scans.write_record(entry)
            update_case(directory, entry.case_name)


def remove_cases(directory: OutputDirectory, case_names: Collection[str]) -> list[str]:
    """Delete the rows, records and generated files of `case_names` from `directory`.

    Returns the paths to which their corrections were moved.
    """
    records = {normalize_text(record.name): record for record in directory.cases.read_all_records()}
    if unknown_names := [name for name in case_names if normalize_text(name) not in records]:
        raise InputError(f"{directory.table_path} has no case {', '.join(map(repr, unknown_names))}.")
    archived_paths = []
    for record in (records[normalize_text(name)] for name in case_names):
        with directory.lock_case(record.name):
            for entry in filter(None, map(directory.scans.read_record, record.scan_names)):
                archived_paths += directory.delete_scan(entry)
            directory.cases.delete_record(record.name)
    return archived_paths


def _describe_failures(
    directory: OutputDirectory, catalogue: Catalogue, entries: Sequence[ScanEntry], input_directory: Path
) -> dict[str, tuple[ScanRecord, FailedExamination]]:
    """Return a placeholder record for each failed examination, except those that another model has segmented."""
    segmented_paths = {path for entry in entries if entry.findings for path in entry.input_paths}
    used_names = {record.name for record in catalogue.scans}
    failures = {}
    for failure in catalogue.failures:
        if segmented_paths.isdisjoint(make_relative_paths(failure.files, directory.root)):
            name = failure.name
            while name in used_names:
                name += " (not used)"
            used_names.add(name)
            source = failure.files[0] if failure.files else input_directory / failure.name
            failures[name] = ScanRecord(source, name, name, name, skipped_series=failure.reasons), failure
    return failures


def _archive_superseded(
    directory: OutputDirectory,
    entries: Sequence[ScanEntry],
    matches: Mapping[str, ScanEntry],
    records: Sequence[ScanRecord],
    input_paths: Sequence[str],
) -> list[ScanEntry]:
    """Archive the unmatched entries whose input files now belong to `records`, and return the other unmatched ones."""
    matched_names, used_paths = {entry.name for entry in matches.values()}, set(input_paths)
    origins = {get_origin(record, directory.root) for record in records}
    other_entries = []
    for entry in (entry for entry in entries if entry.name not in matched_names):
        if entry.origin in origins:
            reason = "its scan was replaced"
        elif not used_paths.isdisjoint(entry.input_paths):
            reason = "input files now belong to another scan"
        elif entry.is_pending and directory.is_input_missing(entry):
            reason = "input file not found"
        else:
            other_entries.append(entry)
            continue
        with directory.lock_case(entry.case_name):
            directory.archive_scan(entry, reason)
    return other_entries


def _archive_missing_siblings(
    directory: OutputDirectory, other_entries: Sequence[ScanEntry], current: Sequence[ScanEntry]
) -> list[ScanEntry]:
    """Archive entries without an input whose case has other inputs, which may be a new patient's. Return the rest."""
    missing_names = {entry.name for entry in other_entries if directory.is_input_missing(entry)}
    present_cases = {entry.description.case for entry in (*other_entries, *current) if entry.name not in missing_names}
    remaining = []
    for entry in other_entries:
        if entry.name in missing_names and entry.description.case in present_cases:
            with directory.lock_case(entry.case_name):
                directory.archive_scan(entry, "input file not found, but the rest of its case is present")
        else:
            remaining.append(entry)
    return remaining


def _move_entries(directory: OutputDirectory, pairs: Sequence[tuple[ScanEntry, ScanRecord]]) -> dict[str, ScanEntry]:
    """Give each entry the name and the origin of its scan. Return the entries by their new names."""
    target_names = {name.lower() for _, record in pairs for name in (record.name, *get_mask_names(record))}

    def rename_entry(entry: ScanEntry, name: str, mask_names: list[str], record: ScanRecord | None = None) -> ScanEntry:
        with directory.lock_case(entry.case_name):
            entry = directory.scans.read_record(entry.name) or entry
            if record:
                update_input_description(directory, entry, record)
            return directory.rename_scan(entry, name, mask_names)

    moved, pending = {}, []
    for entry, record in pairs:
        if (entry.name, entry.origin) == (record.name, get_origin(record, directory.root)):
            moved[record.name] = entry
        elif entry.name != record.name and target_names.intersection(map(str.lower, [entry.name, *entry.mask_names])):
            stem = f".sshnn/renaming/{digest_values(entry.name)}"  # frees its names, as when two scans exchange theirs
            pending.append((rename_entry(entry, stem, [f"{stem}_{i}" for i in range(len(entry.mask_names))]), record))
        else:
            pending.append((entry, record))
    for entry, record in pending:
        mask_names = get_mask_names(record)
        is_same_layout = len(mask_names) == len(entry.mask_names)
        moved[record.name] = rename_entry(
            entry, record.name, mask_names if is_same_layout else entry.mask_names, record
        )
    return moved
