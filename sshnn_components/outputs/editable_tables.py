"""The CSV files that users edit in an output directory: measurements.csv and verdicts*.csv."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sshnn_components.discovery.csv_tables import read_rows
from sshnn_components.discovery.scan_record import normalize_text
from sshnn_components.errors import InputError
from sshnn_components.files import read_text, write_csv
from sshnn_components.outputs.directory import OutputDirectory

#: A browser saves a second download as "verdicts (1).csv".
_VERDICT_FILES = "[vV]erdicts*.[cC][sS][vV]"
_CASE_INSENSITIVE_COLUMNS = ("case", "verdict", "verdict_note", "note", "masks")


class Table(NamedTuple):
    """A parsed CSV file. `rows` has each row's cells by row number. A column without a heading is `column_<n>`."""

    columns: list[str]
    rows: dict[int, dict[str, str]]


def find_verdict_files(directory: OutputDirectory) -> list[Path]:
    """Return the paths of the verdicts*.csv files in `directory`, sorted."""
    return sorted(directory.root.glob(_VERDICT_FILES))


def read_table(path: Path) -> Table:
    """Read the CSV file `path`, which needs a `case` column, as a spreadsheet saves it. Raises `InputError`."""
    numbered_rows = read_rows(read_text(path), lambda cell: cell.lower() == "case")
    if not numbered_rows:
        raise InputError("no row names the column `case`")
    (_, header), *numbered_rows = numbered_rows
    column_count = max([len(header), *(len(cells) for _, cells in numbered_rows)])
    headings = [*map(_unescape_formula, header), *[""] * (column_count - len(header))]
    columns = [
        heading.lower() if heading.lower() in _CASE_INSENSITIVE_COLUMNS else heading or f"column_{column_number}"
        for column_number, heading in enumerate(headings, 1)
    ]
    rows = {
        row_number: dict.fromkeys(columns, "") | dict(zip(columns, map(_unescape_formula, cells), strict=False))
        for row_number, cells in numbered_rows
    }
    pairs = zip(columns, headings, strict=True)
    return Table([column for column, heading in pairs if heading or any(row[column] for row in rows.values())], rows)


def rename_cases_in_files(directory: OutputDirectory, renames: Mapping[str, str]) -> None:
    """Apply `renames` (old name to new) to the `case` column of each editable CSV file in `directory`."""
    new_names = {normalize_text(old_name): new_name for old_name, new_name in renames.items()}
    paths = [directory.table_path, directory.table_snapshot_path, *find_verdict_files(directory)] if renames else []
    for path in filter(Path.is_file, paths):
        with suppress(InputError):  # it is reported when its verdicts are read
            columns, rows = read_table(path)
            if renamed_rows := [row for row in rows.values() if normalize_text(row["case"]) in new_names]:
                for row in renamed_rows:
                    row["case"] = new_names[normalize_text(row["case"])]
                write_csv(path, columns, rows.values())


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") else cell
