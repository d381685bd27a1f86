"""Building each case's row from its scans' entries, and keeping it in the case's record."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import ScanRecord, split_repeat_acquisitions
from sshnn_components.flags import Flag, define_flag
from sshnn_components.grouping import group_by
from sshnn_components.migrations.output_directory import upgrade_output_directory
from sshnn_components.outputs.cases import Case, measure_case, rank_cases, resolve_case_names
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.schema import CaseRecord, Review, ScanEntry, restore_flags, store_flags
from sshnn_components.protocols import ScanProtocol, create_protocol
from sshnn_components.transforms import Grid

INPUT_MISSING = define_flag("input_missing", "input file not found", is_warning=False)
EARLIER_MODEL = define_flag("earlier_model", "segmented by an earlier model", is_warning=False)
MASK_CHANGED = define_flag("mask_changed", "mask modified since it was measured")
RERUN_FAILED = define_flag("rerun_failed", "latest run failed, earlier result shown")
PENDING = define_flag("pending", "segmentation pending")
MESSAGE = define_flag("message", "{message}")  # a stored sentence that has no code
STALE_FINDINGS = define_flag("stale_findings", "measured by an earlier version", is_warning=False)


def open_output_directory(root: Path) -> OutputDirectory:
    """Return the output directory at `root`, after creating it or upgrading it from an earlier format."""
    directory = OutputDirectory(root)
    state = directory.read_state()
    if not directory.state_path.exists():
        with directory.lock_tables():
            if not directory.state_path.exists():  # another process may have held the lock for the same purpose
                upgrade_output_directory(root)
                assign_cases(directory, directory.scans.read_all_records(), {})
                update_all_cases(directory)
                directory.write_state(state)
    return directory


def get_entry_protocol(entry: ScanEntry) -> ScanProtocol:
    """Return the protocol that measured `entry`. It may be of an earlier run, with other structures."""
    return _build_protocol(entry.protocol, tuple(entry.structures.items()))


@cache
def _build_protocol(protocol: str, structures: tuple[tuple[str, int], ...]) -> ScanProtocol:
    return create_protocol(Grid(protocol), Anatomy.from_setting(dict(structures)))


def assign_cases(
    directory: OutputDirectory, entries: Sequence[ScanEntry], scan_records: Mapping[str, ScanRecord]
) -> dict[str, str]:
    """Group all `entries` into cases, and store the grouping. Return the new name of each renamed case.

    `scan_records` has, by name, the descriptions that are newer than the entries'. A review follows its case's scans.
    """
    case_names: dict[str, str] = {}
    for group in group_by(sorted(entries, key=lambda entry: not entry.case_name), lambda entry: entry.protocol):
        group_records = split_repeat_acquisitions(
            [scan_records.get(entry.name) or entry.to_scan_record(Path()) for entry in group]
        )
        taken_names = set(case_names.values())
        for entry, name in zip(group, resolve_case_names(group_records), strict=True):
            is_taken = name in taken_names or entry.case_name == f"{name} ({entry.protocol})"
            case_names[entry.name] = f"{name} ({entry.protocol})" if is_taken else name
    unchanged_names = {entry.case_name for entry in entries if entry.case_name == case_names[entry.name]}
    renames = {
        entry.case_name: case_names[entry.name]
        for entry in entries
        if entry.case_name and unchanged_names.isdisjoint({entry.case_name, case_names[entry.name]})
    }
    for record in [record for name in renames if (record := directory.cases.read_record(name))]:
        with directory.lock_case(renames[record.name]):
            directory.cases.write_record(record.model_copy(update={"name": renames[record.name]}))

    previous_records = {record.name: record for record in directory.cases.read_all_records()}
    for group in group_by(entries, lambda entry: case_names[entry.name]):
        name, scan_names = case_names[group[0].name], sorted(entry.name for entry in group)
        previous = previous_records.pop(name, None)
        if not previous or previous.scan_names != scan_names or any(entry.case_name != name for entry in group):
            with directory.lock_case(name):
                for entry in (entry for entry in group if entry.case_name != name):
                    stored = directory.scans.read_record(entry.name) or entry
                    directory.scans.write_record(stored.model_copy(update={"case_name": name}), bool(stored.findings))
                update_case(directory, name, scan_names)
    for name in previous_records:
        with directory.lock_case(name):
            directory.cases.delete_record(name)
    return renames


def update_case(
    directory: OutputDirectory, name: str, scan_names: list[str] | None = None, keeps_review: bool = False
) -> Case:
    """Build the case `name` from its entries, and store its row if that changed. The caller holds its lock.

    `scan_names` replaces the record's list of scans. With `keeps_review`, its verdict and note apply to the new masks.
    """
    previous = directory.cases.read_record(name)
    record = previous.model_copy() if previous else CaseRecord(name=name)
    record.scan_names = scan_names or record.scan_names
    entries = [entry for scan_name in record.scan_names if (entry := directory.scans.read_record(scan_name))]
    measured_entries = [entry for entry in entries if entry.findings]
    case = build_case(name, entries)
    if not any(entry.is_stale for entry in entries):  # else the stored measurements stand
        record.values, record.uncertainty = case.values, case.uncertainty
        record.flags, record.skipped_series = store_flags(case.flags), case.skipped_series
    model_ids = directory.read_state().model_ids
    status_flags = (flag for entry in entries for flag in _get_status_flags(directory, entry, model_ids))
    record.status_flags = store_flags(dict.fromkeys(status_flags))
    record.content_ids = sorted(entry.content_id or entry.input_digest for entry in measured_entries or entries)
    if previous and previous.is_review_current:
        keeps_review |= set(record.content_ids) - set(previous.content_ids) == {previous.review.edited_content_id}
    if previous and (keeps_review or not previous.scan_names):  # an upgrade stores reviews before it assigns scans
        record.review = previous.review.model_copy(update={"content_ids": record.content_ids})
    record.measurement_ids = sorted(entry.measurement_id for entry in measured_entries)
    record.protocol, record.mask_id, record.extra_columns = (
        entries[0].protocol if entries else "",
        case.mask_id,
        case.extra_columns,
    )
    if any(entry.is_corrected for entry in entries):
        record.label_next_rank = None
    if record != previous:
        directory.cases.write_record(record, is_durable=record.review != Review())
    return replace(
        record.to_case(),
        scans=case.scans,
        protocol=case.protocol,
        acquisitions=case.acquisitions,
        segments=case.segments,
    )


def update_all_cases(
    directory: OutputDirectory,
    labelled_patients: Collection[str] | None = None,
    before_case: Callable[[], None] = lambda: None,
) -> list[Case]:
    """Update and return every case. With `labelled_patients`, also rank them for labelling, those patients last.

    `before_case` is called before each case is locked.
    """
    cases, records = [], directory.cases.read_all_records()
    for record in records:
        before_case()
        with directory.lock_case(record.name):
            cases.append(update_case(directory, record.name))
    if labelled_patients is not None:
        for group in group_by(cases, lambda case: type(case.protocol).__qualname__):
            rank_cases(group, labelled_patients)
        for case, record in zip(cases, records, strict=True):
            if case.label_next_rank != record.label_next_rank:
                with directory.lock_case(case.name):
                    if current := directory.cases.read_record(case.name):
                        current.label_next_rank = case.label_next_rank
                        directory.cases.write_record(current, is_durable=current.review != Review())
    return cases


def build_case(name: str, entries: Sequence[ScanEntry]) -> Case:
    """Measure the case `name` from those of `entries` that have findings. Stale findings give no values."""
    measured_entries = [entry for entry in entries if entry.findings]
    skipped_series = [line for entry in entries if not entry.findings for line in entry.description.skipped_series]
    if not measured_entries:
        columns = {name: text for entry in entries for name, text in entry.description.extra_columns.items()}
        case = Case(name, skipped_series=skipped_series, protocol=get_entry_protocol(entries[0]) if entries else None)
        case.add_extra_columns(columns.items())
        return case
    # A reviewed scan keeps its model's structures when a model with other structures segments the rest.
    protocols = [get_entry_protocol(entry) for entry in measured_entries]
    protocol_id = Counter(map(id, protocols)).most_common(1)[0][0]
    members = []
    for entry, protocol in zip(measured_entries, protocols, strict=True):
        if id(protocol) == protocol_id and entry.findings:
            members.append((entry.to_scan_record(Path(entry.input_paths[0])), entry.findings.to_scan_result()))
        else:
            skipped_series.append(f"{entry.name}: segmented into other structures")
    protocol = next(protocol for protocol in protocols if id(protocol) == protocol_id)
    if any(entry.is_stale for entry in measured_entries):
        case = Case(name, members, protocol=protocol)
        case.add_extra_columns(cell for scan_record, _ in members for cell in scan_record.extra_columns.items())
    else:
        case = measure_case(name, members, protocol)
    case.skipped_series += skipped_series
    return case


def _get_status_flags(directory: OutputDirectory, entry: ScanEntry, model_ids: Mapping[str, str]) -> Iterable[Flag]:
    if not entry.findings:
        return restore_flags(entry.failure) or [PENDING()]
    latest_model_id = model_ids.get(entry.protocol)
    conditions = {
        RERUN_FAILED: bool(entry.failure),
        MASK_CHANGED: directory.has_unmeasured_changes(entry),
        INPUT_MISSING: directory.is_input_missing(entry),
        EARLIER_MODEL: bool(entry.model and latest_model_id and entry.model.model_id != latest_model_id),
        STALE_FINDINGS: entry.is_stale,
    }
    return [definition() for definition, is_raised in conditions.items() if is_raised]
