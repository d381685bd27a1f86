"""Finding what users typed into measurements.csv, by comparing it with the table that was written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from sshnn_components.discovery.scan_record import normalize_text
from sshnn_components.errors import InputError
from sshnn_components.files import digest_values
from sshnn_components.outputs.cases import STATUS_COLUMNS
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.editable_tables import read_table
from sshnn_components.outputs.schema import CaseRecord

_REVIEW_COLUMNS = ("verdict", "verdict_note")


@dataclass
class TableEdits:
    """The changed cells, by case name."""

    review_cells: dict[str, dict[str, str]] = field(default_factory=dict)  # of `verdict` and `verdict_note`
    user_cells: dict[str, dict[str, str]] = field(default_factory=dict)  # of columns that users added
    baseline_digest: str = ""  # distinguishes an edit from the same edit of a later table
    has_other_changes: bool = False  # that no record can hold, so that the table needs a backup


def find_table_edits(directory: OutputDirectory, records: Mapping[str, CaseRecord]) -> TableEdits:
    """Compare the measurements.csv of `directory` with its snapshot, or without one with `records`.

    The keys of `records` are case names after `normalize_text`.
    """
    table_path, snapshot_path = directory.table_path, directory.table_snapshot_path
    snapshot = snapshot_path.read_bytes() if snapshot_path.exists() else None
    if not table_path.exists() or table_path.read_bytes() == snapshot:
        return TableEdits()
    try:
        columns, rows = read_table(table_path)
    except InputError:
        return TableEdits(has_other_changes=True)
    if snapshot is None:
        baseline = {key: _format_row(record) for key, record in records.items()}
        added_columns = [column for column in columns[::-1] if not any(column in row for row in baseline.values())]
        # The table has empty measurement columns too, which lie before the status columns.
        last_index = max((columns.index(column) for column in STATUS_COLUMNS if column in columns), default=0)
        user_columns = {
            column
            for column in added_columns
            if columns.index(column) > last_index or any(row[column] for row in rows.values())
        }
    else:
        written = read_table(snapshot_path)
        baseline = {normalize_text(row["case"]): row for row in written.rows.values()}
        user_columns = set(columns) - {*written.columns, *STATUS_COLUMNS}
    user_columns |= {column for record in records.values() for column in record.review.user_columns}

    edits, seen_keys = TableEdits(baseline_digest=digest_values(baseline)), set()
    for row in rows.values():
        key = normalize_text(row["case"])
        if key not in baseline or key in seen_keys:
            edits.has_other_changes = True
            continue
        seen_keys.add(key)
        changed = {
            column: row[column]
            for column in columns
            if column != "case"
            and not _is_same_value(row[column], baseline[key].get(column, ""), column in user_columns)
        }
        other_columns = changed.keys() - user_columns - set(_REVIEW_COLUMNS)
        edits.has_other_changes |= bool(other_columns)
        if record := records.get(key):
            added = {column: "" for column in columns if column in user_columns - record.review.user_columns.keys()}
            if cells := added | {column: text for column, text in changed.items() if column in user_columns}:
                edits.user_cells[record.name] = cells
            # With other measurements, the row may be a saved copy of an older table, and about another mask.
            is_same_mask = other_columns <= set(STATUS_COLUMNS)
            if is_same_mask and (cells := {column: changed[column] for column in _REVIEW_COLUMNS if column in changed}):
                edits.review_cells[record.name] = cells
    return edits


def _format_row(record: CaseRecord) -> dict[str, str]:
    row = record.to_case().row | dict.fromkeys(_REVIEW_COLUMNS)
    return {column: "" if value is None else str(value) for column, value in row.items()}


def _is_same_value(text: str, baseline_text: str, is_text: bool) -> bool:
    """Compare `text` with `baseline_text`, by numeric value unless `is_text`, since spreadsheets reformat numbers."""
    if text == baseline_text or is_text:
        return text == baseline_text
    try:
        return math.isclose(float(text.replace(",", ".")), float(baseline_text), rel_tol=1e-5)
    except ValueError:
        return False
