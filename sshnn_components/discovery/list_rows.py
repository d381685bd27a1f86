"""Finding and parsing a CSV list of images, with their labels, patients and splits."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from sshnn_components.discovery.csv_tables import detect_delimiter, read_rows
from sshnn_components.discovery.dataset_json import resolve_listed_path
from sshnn_components.discovery.scan_record import normalize_text, parse_view
from sshnn_components.discovery.scans import find_header_file
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import read_text
from sshnn_components.io import create_source_path

_COLUMN_ALIASES = {
    "image": "image",
    "label": "label",
    "mask": "label",
    "patient": "patient",
    "subject": "patient",
    "split": "split",
    "view": "view",
}
_SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "validation"
)


@dataclass(frozen=True)
class ListRow:
    """One valid row of a CSV list. `image` is a file, a directory or a zip archive."""

    row_number: int
    image: Path
    label: Path | None
    patient: str  # empty if the list has no such column
    split: str | None
    view: str | None
    extra_cells: tuple[tuple[str, str], ...]  # the heading and text of each other column


def find_list(root: Path) -> Path | None:
    """Return `root` if it is a CSV file, and otherwise the CSV file directly in it that lists images, if any."""
    if not root.is_dir():
        return root if root.suffix.lower() == ".csv" and root.exists() else None
    lists = [
        path
        for path in sorted(root.glob("[!.]*.[cC][sS][vV]"))
        if path.stem.lower() == "dataset"
        or detect_delimiter(path.read_text("ascii", "ignore").replace("\0", ""), _is_image_heading)
    ]
    if len(lists) > 1:
        names = ", ".join(path.name for path in lists)
        raise InputError(f"{root} has several lists: {names}. Give one as dataset_dir.")
    return lists[0] if lists else None


def parse_list(path: Path, has_views: bool) -> tuple[list[ListRow], list[str]]:
    """Return the valid rows of the list `path`, and an error for each other row. No image is opened.

    The `view` column is ignored unless `has_views`. Raises if the file or its header is invalid.
    """
    with prefix_errors(path):
        table = read_rows(read_text(path), _is_image_heading)
        if not table:
            raise InputError(
                "no row names the columns. It needs `image`, and may have `label`, `patient`, `split` and `view`"
            )
        (header_number, header), *records = table
        if not records:
            raise InputError("it lists no images")
        columns = _parse_header(header, header_number)
    rows_by_image, errors = dict[Path, ListRow](), []
    for row_number, cells in records:
        try:
            row = _parse_row(row_number, cells, header, columns, path.parent, has_views)
            if (first := rows_by_image.setdefault(get_file_key(row.image), row)) is not row:
                raise InputError(f"{cells[columns.index('image')]} is already listed in row {first.row_number}")
        except InputError as error:
            errors.append(f"{path}, row {row_number}: {error}")
    return list(rows_by_image.values()), errors


def get_file_key(path: Path) -> Path:
    """Return one value for all spellings of `path`. Two links to one file stay distinct."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _parse_column(heading: str) -> str | None:
    return _COLUMN_ALIASES.get(re.sub(r"(s|id|name|path|file|filename)$", "", re.sub(r"[\W_]", "", heading.lower())))


def _is_image_heading(heading: str) -> bool:
    return _parse_column(heading) == "image"


def _parse_header(header: list[str], row_number: int) -> list[str | None]:
    """Return the standard column of each heading, or None for the user's own."""
    columns = [_parse_column(heading) for heading in header]
    missing_columns = set(_COLUMN_ALIASES.values()) - set(columns)
    for heading, column in zip(header, columns, strict=True):
        if column and columns.count(column) > 1:
            raise InputError(f"line {row_number} has two {column} columns")
        matches = difflib.get_close_matches(heading.lower(), missing_columns, 1, 0.7)
        if matches and not column and abs(len(heading) - len(matches[0])) < 2:  # a typo
            raise InputError(f"column {heading!r} is unknown. Did you mean {matches[0]!r}?")
    return columns


def _parse_row(
    row_number: int, cells: list[str], header: list[str], columns: list[str | None], directory: Path, has_views: bool
) -> ListRow:
    if any(cells[len(columns) :]) or len(cells) < len(columns) - columns.count(None) - 1:
        raise InputError(f"it has {len(cells)} cells, and the header has {len(columns)}")
    values = dict(zip(columns, cells, strict=False))
    for column in ("image", "patient", *(["split"] if values.get("label") else [])):
        if column in columns and not values.get(column):
            raise InputError(f"its {column} is empty")
    split, view = values.get("split", "").lower(), values.get("view", "") if has_views else ""
    if split and split not in _SPLIT_ALIASES:
        raise InputError(f"split {values['split']!r} is not train, validation or test")
    if view and not parse_view(view):
        raise InputError(f"view {view!r} is not 2CH or 4CH. Leave it empty to have it classified from the image")

    def resolve_path(column: str) -> Path:
        path = create_source_path(resolve_listed_path(directory, values[column]))
        if not path.exists():
            raise InputError(f"{column} {values[column]!r} does not exist (paths start from {directory})")
        return find_header_file(path)

    return ListRow(
        row_number,
        resolve_path("image"),
        resolve_path("label") if values.get("label") else None,
        normalize_text(values.get("patient", "")),
        _SPLIT_ALIASES.get(split),
        parse_view(view),
        tuple((heading, text) for heading, text, column in zip(header, cells, columns, strict=False) if not column),
    )
