"""Annotating discovered scans with a CSV list. The list never changes how a file is read."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from sshnn_components.discovery.catalogue import Catalogue, SeriesSelector
from sshnn_components.discovery.directory_walk import list_files
from sshnn_components.discovery.list_details import add_list_details
from sshnn_components.discovery.list_rows import ListRow, get_file_key, parse_list
from sshnn_components.discovery.scan_record import ScanRecord, split_repeat_acquisitions
from sshnn_components.discovery.scans import catalogue_files, could_be_dicom
from sshnn_components.errors import InputError, replace_surrogates
from sshnn_components.grouping import group_by
from sshnn_components.io import get_source_files


def read_list(path: Path, series_selector: SeriesSelector | None = None, with_labels: bool = False) -> Catalogue:
    """Discover the scans in the files and directories that the list `path` names, and annotate them.

    Args:
        path: the CSV file.
        series_selector: selects the series of each examination.
        with_labels: whether the scans get their rows' labels. Each label must then have exactly one scan.
    """
    rows, errors = parse_list(path, has_views=_has_views(series_selector))
    catalogue, get_base = Catalogue(errors=errors), _create_base_lookup(path.parent, rows)
    label_keys = {get_file_key(row.label) for row in rows if row.label}
    declared_images, files = {row.image for row in rows}, []
    for group in group_by(rows, lambda row: get_base(row.image)):
        base_directory = get_base(group[0].image)
        group_files = list_files([row.image for row in group], base_directory, catalogue)
        files += (images := [f for f in group_files if f in declared_images or get_file_key(f) not in label_keys])
        catalogue_files(images, base_directory, series_selector, catalogue, declared_images)
    lookup = _RowLookup(rows)
    errors = _annotate_scans(catalogue, lookup, with_labels)
    errors += _check_scan_counts(catalogue, lookup, files, with_labels)
    catalogue.errors += [f"{path}, {error}" for error in errors]
    name_counts = Counter(scan.name.lower() for scan in catalogue.scans)
    catalogue.errors += [f"{path}: {n} images would be named {name}" for name, n in name_counts.items() if n > 1]
    catalogue.errors = list(map(replace_surrogates, catalogue.errors))
    return catalogue


def apply_list(catalogue: Catalogue, path: Path, series_selector: SeriesSelector | None) -> list[str]:
    """Annotate the scans of `catalogue` with the list `path`, and drop those that it calls labels. Returns errors.

    The list's `view` column is used only if `series_selector` accepts clips.
    """
    rows, errors = parse_list(path, has_views=_has_views(series_selector))
    label_keys = {get_file_key(row.label) for row in rows if row.label}
    catalogue.scans = [s for s in catalogue.scans if get_file_key(get_source_files(s.source)[0]) not in label_keys]
    return errors + [f"{path}, {error}" for error in _annotate_scans(catalogue, _RowLookup(rows), with_labels=False)]


def _has_views(series_selector: SeriesSelector | None) -> bool:
    return series_selector is not None and series_selector.accepts_clips


def _create_base_lookup(directory: Path, rows: Sequence[ListRow]) -> Callable[[Path], Path]:
    """Return the function from a listed image to the directory from which it is named.

    Names go into reports, so images outside `directory` are named from their common parent.
    """
    base_candidates = (directory, directory.absolute())
    parents = [row.image.parent for row in rows if not any(map(row.image.is_relative_to, base_candidates))]
    common_parents = {
        group[0].anchor: Path(os.path.commonpath(group)) for group in group_by(parents, lambda p: p.anchor)
    }

    def get_base(image: Path) -> Path:
        start = next(filter(image.is_relative_to, base_candidates), None) or common_parents[image.anchor]
        return start.joinpath(*takewhile(lambda part: part == "..", image.relative_to(start).parts))

    return get_base


class _RowLookup:
    """Finds the row that names a file, or else the one that names the nearest directory or archive above it."""

    def __init__(self, rows: Sequence[ListRow]) -> None:
        self.rows, self._rows_by_key = rows, {get_file_key(row.image): row for row in rows}
        self._resolve_directory = cache(Path.resolve)
        self._find_directory_row = cache(self._search_parents)

    def find_rows(self, files: Sequence[Path]) -> list[ListRow]:
        """Return the distinct rows of `files`, in the list's order."""
        rows = (
            self._rows_by_key.get(self._resolve_directory(path.parent) / path.name)
            or self._find_directory_row(path.parent)
            for path in files
        )
        return sorted(set(filter(None, rows)), key=lambda row: row.row_number)

    def _search_parents(self, directory: Path) -> ListRow | None:
        rows = (self._rows_by_key.get(get_file_key(parent)) for parent in (directory, *directory.parents))
        return next(filter(None, rows), None)


def _annotate_scans(catalogue: Catalogue, lookup: _RowLookup, with_labels: bool) -> list[str]:
    """Apply its rows to each scan of `catalogue`, and return the errors. A scan with an error stays as it is."""
    annotated, unlisted, errors = [], [], []
    for scan in _split_joined_scans(catalogue, lookup, with_labels):
        if not (rows := lookup.find_rows(get_source_files(scan.source))):
            unlisted.append(scan)
            continue
        try:
            annotated.append(_annotate_scan(scan, rows, with_labels))
        except InputError as error:
            errors.append(f"row {rows[0].row_number}: {error}")
            unlisted.append(scan)
    # Spreadsheet users write P01 and p01 for one patient, who must not end up in two splits.
    spellings = {patient.casefold(): patient for patient in sorted(scan.patient for scan in annotated)}
    annotated = [replace(scan, patient=spellings[scan.patient.casefold()]) for scan in annotated]
    patient_counts = Counter(case for case, _ in {(scan.case, scan.patient) for scan in annotated})
    annotated = [replace(s, case=f"{s.case} ({s.patient})") if patient_counts[s.case] > 1 else s for s in annotated]
    catalogue.scans = split_repeat_acquisitions(sorted(annotated + unlisted, key=lambda scan: scan.name))
    return errors


def _split_joined_scans(catalogue: Catalogue, lookup: _RowLookup, with_labels: bool) -> list[ScanRecord]:
    """Return the scans, with joined NIfTI files separate again where their rows have labels or different patients."""
    scans, partial_scans = [], dict(catalogue.partial_scans)
    for scan in catalogue.scans:
        if not scan.joined_files:
            scans.append(scan)
            continue
        parts, rows = [partial_scans.pop(path) for path in scan.joined_files], lookup.find_rows(scan.joined_files)
        has_part_labels = with_labels and len(rows) > 1
        if has_part_labels or len({row.patient.casefold() for row in rows}) > 1:
            scans += [replace(part, patient=scan.patient) for part in parts]
        else:
            scans.append(scan)
    labelled_keys = {get_file_key(row.image) for row in lookup.rows if row.label and with_labels}
    return scans + [partial_scan for path, partial_scan in partial_scans.items() if get_file_key(path) in labelled_keys]


def _annotate_scan(scan: ScanRecord, rows: Sequence[ListRow], with_labels: bool) -> ScanRecord:
    """Return `scan` with the values of `rows`, of which there are several if a series is listed file by file."""
    for column in ("patient", "split", "view", *(["label"] if with_labels else [])):
        row_numbers_by_value = {
            str(value).casefold(): row.row_number for row in rows if (value := getattr(row, column))
        }
        if len(row_numbers_by_value) > 1:
            row_numbers = " and ".join(map(str, sorted(row_numbers_by_value.values())))
            raise InputError(f"rows {row_numbers} are files of one scan, but differ in their {column}")
    for row in reversed(rows):
        scan = add_list_details(scan, row.extra_cells)
        scan = replace(scan, patient=row.patient or scan.patient, split=row.split or scan.split)
        if with_labels and row.label:
            scan = replace(scan, label_path=row.label)
        if row.view:
            scan = replace(scan, view=row.view)
        if row.view and row.patient:  # together they say which clips form a case
            scan = replace(scan, case=row.patient, is_tagged=True)
    return replace(scan, flags=tuple(flag for index, flag in enumerate(scan.flags) if flag not in scan.flags[:index]))


def _check_scan_counts(catalogue: Catalogue, lookup: _RowLookup, files: list[Path], with_labels: bool) -> list[str]:
    """Return an error for each row whose label has no single scan, or whose image is of no readable format."""
    scan_counts = Counter(row for scan in catalogue.scans for row in lookup.find_rows(get_source_files(scan.source)))
    files_by_row = defaultdict(list)
    for path in files:
        for row in lookup.find_rows([path]):
            files_by_row[row].append(path)
    errors = []
    for row in lookup.rows:
        if with_labels and row.label and scan_counts[row] != 1:
            errors.append(f"row {row.row_number}: {row.image} holds {scan_counts[row]} usable images, not one")
        elif not (
            scan_counts[row] or any(f in catalogue.partial_scans or could_be_dicom(f) for f in files_by_row[row])
        ):
            errors.append(f"row {row.row_number}: {row.image} holds no image that this model can read")
    return errors
