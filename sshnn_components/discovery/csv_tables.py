"""Reading a CSV file as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable
from itertools import islice

from sshnn_components.errors import InputError

_MAX_ROWS_TO_HEADER = 20


def detect_delimiter(text: str, is_key: Callable[[str], bool]) -> str | None:
    """Return the delimiter with which one of the first lines of `text` has a cell that `is_key`, if there is one."""
    lines = (line for line in io.StringIO(text, newline=None) if line.strip(' ,;\t|"\n'))
    first_lines = [line[: csv.field_size_limit()] for line in islice(lines, _MAX_ROWS_TO_HEADER)]
    for delimiter in ",;\t|":
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in first_lines)
        if any(is_key(cell.strip()) for cells in rows for cell in cells):
            return delimiter
    return None


def read_rows(text: str, is_key: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
    """Return the non-empty rows of `text` from the header on, each with its number in a spreadsheet.

    The header is the first row with a cell that `is_key`. Without one, the result is empty. An unclosed quote or a
    repeated heading raises an `InputError` that names the line, to which callers add the file's name.
    """
    if (delimiter := detect_delimiter(text, is_key)) is None:
        return []
    lines = list(io.StringIO(text, newline=None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line_index = list[tuple[int, list[str]]](), 0
    try:
        for row_number, raw_cells in enumerate(reader, 1):
            _check_quotes(lines[line_index : reader.line_num], delimiter)
            cells = [cell.strip() for cell in raw_cells]
            if not rows and any(map(is_key, cells)):
                _check_headings(cells, line_index + 1)
                rows.append((row_number, cells))
            elif rows and any(cells):
                rows.append((row_number, cells))
            line_index = reader.line_num
    except csv.Error:
        raise InputError(f'line {line_index + 1} opens a quote (") that is not closed') from None
    return rows


def _check_quotes(row_lines: list[str], delimiter: str) -> None:
    """Raise `csv.Error` if a quoted cell of one row runs into the rows below it, or to the end of the file."""
    dialect: dict = {"delimiter": delimiter, "skipinitialspace": True}
    if len(row_lines) > 1 or len(list(csv.reader([*row_lines, "\n"], **dialect))) == 1:
        unpadded = (re.sub(r'" +', '"', line) for line in row_lines)  # strict parsing rejects a space after a quote
        list(csv.reader(unpadded, strict=True, **dialect))


def _check_headings(headings: list[str], line_number: int) -> None:
    seen = set()
    for heading in filter(None, headings):
        if heading.casefold() in seen:
            raise InputError(f"line {line_number} has the heading {heading!r} twice")
        seen.add(heading.casefold())
