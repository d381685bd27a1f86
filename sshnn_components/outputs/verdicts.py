"""Importing users' edits of verdicts*.csv and measurements.csv into the case records.

An imported verdict is bound to the scans and masks that its case has when it is first read, and lapses if they change.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sshnn_components.discovery.scan_record import normalize_text
from sshnn_components.errors import InputError
from sshnn_components.files import digest_values
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.editable_tables import find_verdict_files, read_table
from sshnn_components.outputs.schema import CaseRecord, Verdict
from sshnn_components.outputs.table_edits import find_table_edits

_VERDICTS: dict[str, Verdict | None] = {
    "accept": "accepted",
    "accepted": "accepted",
    "reject": "rejected",
    "rejected": "rejected",
    "": None,
}


class _VerdictRow(NamedTuple):
    verdict: Verdict | None
    note: str
    mask_id: str
    file_name: str

    @property
    def digest(self) -> str:
        """A digest without the file's or the case's name, so that renaming either does not make a new row."""
        return digest_values(self.verdict, self.note, self.mask_id)


@dataclass
class ImportReport:
    """The result of an import. `messages` name the ignored edits. `needs_backup` is for edits that no record has."""

    messages: list[str] = field(default_factory=list)
    needs_backup: bool = False
    has_changes: bool = False  # whether any record was changed


def import_csv_edits(directory: OutputDirectory) -> ImportReport:
    """Apply the verdicts*.csv and the measurements.csv edits of `directory`, each once.

    The caller holds `lock_tables`. The verdict of a case with an unmeasured mask is left for a later call.
    """
    records = {normalize_text(record.name): record for record in directory.cases.read_all_records()}
    table_edits = find_table_edits(directory, records)
    report = ImportReport(needs_backup=table_edits.has_other_changes)
    file_rows, are_files_readable = _read_verdict_files(directory, records, report.messages)
    edited_names = {*file_rows, *table_edits.review_cells, *table_edits.user_cells}
    for name in sorted(edited_names | {record.name for record in records.values() if record.review.file_rows}):
        with directory.lock_case(name):
            if (previous := directory.cases.read_record(name)) is None:
                continue
            record, cells = previous.model_copy(deep=True), table_edits.review_cells.get(name, {})
            record.review.user_columns |= table_edits.user_cells.get(name, {})
            table_digest = digest_values(table_edits.baseline_digest, cells)
            has_table_edit = bool(cells) and table_digest != record.review.table_digest
            if _is_measured(directory, record):
                file_verdict = _apply_file_rows(record, file_rows.get(name, []), are_files_readable)
                if has_table_edit and _apply_table_cells(record, cells, file_verdict, report):
                    record.review.table_digest = table_digest
            else:
                report.needs_backup |= has_table_edit
            if record != previous:
                directory.cases.write_record(record)
                report.has_changes = True
        if record.review.is_conflicted and record.is_review_current:
            sources = dict.fromkeys(
                f"{row.verdict} in {row.file_name}" for row in file_rows.get(name, []) if row.verdict
            )
            report.messages.append(
                f"{name} has conflicting verdicts, and so has none ({', '.join(sources)}). "
                f"Remove one, or type the verdict into {directory.table_path.name}."
            )
    return report


def _is_measured(directory: OutputDirectory, record: CaseRecord) -> bool:
    entries = filter(None, map(directory.scans.read_record, record.scan_names))
    return not any(entry.is_pending or directory.has_unmeasured_changes(entry) for entry in entries)


def _read_verdict_files(
    directory: OutputDirectory, records: Mapping[str, CaseRecord], messages: list[str]
) -> tuple[dict[str, list[_VerdictRow]], bool]:
    """Return the usable rows by case name, and whether all files were readable. Append to `messages` for the rest."""
    by_mask_id = {record.mask_id: record for record in records.values()}
    rows_by_case, are_files_readable = defaultdict[str, list[_VerdictRow]](list), True
    for path in find_verdict_files(directory):
        try:
            columns, rows = read_table(path)
            if "verdict" not in columns:
                raise InputError("no row names the columns `case` and `verdict`")
        except InputError as error:
            messages.append(f"{path.name} is not used: {error}")
            are_files_readable = False
            continue
        for row_number, row in rows.items():
            text, mask_id = row["verdict"].lower(), row.get("masks", "")
            record = records.get(normalize_text(row["case"])) or by_mask_id.get(mask_id)
            if record is None:
                messages.append(f"{path.name}, row {row_number}, is not used: there is no case {row['case']}")
            elif text not in _VERDICTS:
                messages.append(
                    f"{path.name}, row {row_number}, is not used: {text!r} is neither accepted nor rejected"
                )
            else:
                note = row.get("note") or row.get("verdict_note", "")
                rows_by_case[record.name].append(_VerdictRow(_VERDICTS[text], note, mask_id, path.name))
    return rows_by_case, are_files_readable


def _apply_file_rows(record: CaseRecord, rows: Sequence[_VerdictRow], are_files_readable: bool) -> Verdict | None:
    """Apply `rows` to `record` if what they say has changed since the last call. Return the verdict if one was set."""
    review = record.review
    if are_files_readable:  # a row that is removed and typed again is a new one
        digests = {row.digest for row in rows}
        review.file_rows = {digest: ids for digest, ids in review.file_rows.items() if digest in digests}
        if not rows:
            review.file_digest, review.is_conflicted = "", False
    for row in rows:
        if row.mask_id in ("", record.mask_id):
            review.file_rows.setdefault(row.digest, record.content_ids)
        elif row.verdict and not review.content_ids:  # it is bound to no scan here, and so shows as lapsed
            review.verdict = row.verdict
    current_rows = [row for row in rows if review.file_rows.get(row.digest) == record.content_ids]
    verdicts = sorted({row.verdict for row in current_rows if row.verdict})
    note = "; ".join(dict.fromkeys(row.note for row in current_rows if row.note))
    digest = digest_values(record.content_ids, verdicts, note)
    if not current_rows or digest == review.file_digest:
        return None
    verdict = verdicts[0] if len(verdicts) == 1 else None
    if verdicts or record.verdict == review.file_verdict:  # an empty cell clears only a file's verdict
        record.set_verdict(verdict, note or record.note, is_conflicted=len(verdicts) > 1)
    review.file_digest, review.file_verdict = digest, verdict
    return verdict


def _apply_table_cells(
    record: CaseRecord, cells: Mapping[str, str], file_verdict: Verdict | None, report: ImportReport
) -> bool:
    """Apply the changed `cells` of a row. `file_verdict` was typed at the same time. Return whether they are valid."""
    text = cells.get("verdict", record.verdict or "").lower()
    if text not in _VERDICTS:
        report.messages.append(f"The table's verdict on {record.name}, {text!r}, is neither accepted nor rejected.")
        report.needs_backup = True
        return False
    verdict = _VERDICTS[text]
    is_conflicted = bool(verdict and file_verdict and verdict != file_verdict)
    is_conflicted |= "verdict" not in cells and record.is_review_current and record.review.is_conflicted
    record.set_verdict(None if is_conflicted else verdict, cells.get("verdict_note", record.note), is_conflicted)
    return True
