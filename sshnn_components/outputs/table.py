"""Writing the CSV tables of an output directory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sshnn_components.errors import InputError
from sshnn_components.files import write_bytes, write_csv
from sshnn_components.flags import has_flag
from sshnn_components.grouping import group_by
from sshnn_components.outputs.case_records import STALE_FINDINGS, build_case
from sshnn_components.outputs.cases import Case, get_table_columns
from sshnn_components.outputs.directory import ARCHIVE_DIRECTORY, TABLE_NAME, OutputDirectory
from sshnn_components.outputs.editable_tables import read_table
from sshnn_components.outputs.mask_files import MASK_SUFFIXES
from sshnn_components.outputs.schema import restore_flags
from sshnn_components.protocols import ScanProtocol
from sshnn_components.protocols.short_axis.wall_motion import SEGMENT_COLUMNS


def write_measurements(directory: OutputDirectory, cases: Sequence[Case], protocol: ScanProtocol) -> Path:
    """Write `cases` to the measurements.csv of `directory` and its snapshot, with the columns of `protocol` first.

    Returns the path that was written.
    """
    path = write_csv(directory.table_path, get_table_columns(protocol, cases), (case.row for case in cases))
    if path == directory.table_path:
        write_bytes(directory.table_snapshot_path, path.read_bytes())
    return path


def back_up_table(directory: OutputDirectory) -> str:
    """Copy measurements.csv to a new file in `replaced/`, and return its path relative to the output directory."""
    content, backup_number = directory.table_path.read_bytes(), 1
    while (path := directory.root / f"{ARCHIVE_DIRECTORY}/measurements_edited{backup_number}.csv").exists():
        if path.read_bytes() == content:
            break
        backup_number += 1
    write_bytes(path, content)
    return path.relative_to(directory.root).as_posix()


def write_detail_tables(directory: OutputDirectory, cases: Sequence[Case]) -> None:
    """Write curves.csv and segments.csv to `directory`, if any of `cases` has rows for them."""
    curves = (curve for case in cases for acquisition in case.acquisitions if (curve := acquisition.curve))
    series = list(dict.fromkeys(column for curve in curves for column in curve.series))
    view_columns = ["view"] * any(acquisition.view for case in cases for acquisition in case.acquisitions)
    stale_names = {case.name for case in cases if has_flag(case.flags, STALE_FINDINGS)}
    if series or (directory.root / "curves.csv").exists():
        columns = ["case", *view_columns, "frame", "time_ms", *series]
        rows = (row for case in cases for row in case.curve_rows)
        _write_detail_table(directory.root / "curves.csv", columns, rows, stale_names)
    if any(case.segments for case in cases) or (directory.root / "segments.csv").exists():
        rows = (row for case in cases for row in case.segment_rows)
        _write_detail_table(directory.root / "segments.csv", ["case", *SEGMENT_COLUMNS], rows, stale_names)


def write_archived_table(directory: OutputDirectory, protocol: ScanProtocol) -> list[str]:
    """Write the table of the archived results of `directory`, with the columns of `protocol` first.

    Returns a message for each archived scan.
    """
    entries = directory.archived_scans.read_all_records()
    path, cases = directory.root / ARCHIVE_DIRECTORY / TABLE_NAME, []
    for group in group_by((entry for entry in entries if not entry.is_stale), lambda entry: entry.case_name):
        cases.append(build_case(group[0].case_name, group))
        cases[-1].flags += dict.fromkeys(flag for entry in group for flag in restore_flags(entry.failure))
    if cases:
        stored_names = {row["case"] for row in _read_rows(path)} - {case.name for case in cases}
        _write_detail_table(path, get_table_columns(protocol, cases), (case.row for case in cases), stored_names)
    return [
        f"{entry.name}{MASK_SUFFIXES[0]} was set aside: {flag.message}"
        for entry in entries
        for flag in restore_flags(entry.failure)
    ]


def _read_rows(path: Path) -> list[dict[str, str]]:
    with suppress(FileNotFoundError, InputError):
        return list(read_table(path).rows.values())
    return []


def _write_detail_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stale_names: Collection[str]
) -> None:
    """Write `rows` to `path`, and keep its existing rows of `stale_names`, which cannot be recomputed."""
    stale_rows = [row for row in _read_rows(path) if row["case"] in stale_names] if stale_names else []
    columns = list(dict.fromkeys([*columns, *(stale_rows[0] if stale_rows else ())]))
    write_csv(path, columns, (row for group in (rows, stale_rows) for row in group))
