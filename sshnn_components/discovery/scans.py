"""Sorting files into scans and labels, and reporting every file that is neither."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath

from sshnn_components.discovery.catalogue import Catalogue, ScanCandidate, SeriesSelector
from sshnn_components.discovery.directory_walk import list_files
from sshnn_components.discovery.scan_names import (
    disambiguate_names,
    group_exported_clips,
    name_clip_cases,
    normalize_candidate,
    normalize_name,
)
from sshnn_components.discovery.scan_record import (
    LABEL_SUFFIX,
    InfoDirectory,
    ScanRecord,
    build_scan_record,
    split_repeat_acquisitions,
)
from sshnn_components.discovery.scanner_exports import ExportReader, get_natural_sort_key
from sshnn_components.errors import InputError, replace_surrogates
from sshnn_components.grouping import group_by
from sshnn_components.io import Stack, create_source_path, get_image_suffix, get_source_files
from sshnn_components.io.archive import READ_ERRORS, is_archive
from sshnn_components.io.clips import FRAME_SUFFIXES, VIDEO_SUFFIXES, FrameSequence
from sshnn_components.io.dicom import is_dicom
from sshnn_components.io.nifti import PAIR_SUFFIXES, find_voxel_file, is_nifti

LABEL_DIRECTORY = re.compile(r"(?i)(labels|masks)(tr|ts|va)?")
_SUPPORTED_FORMATS = (
    ".nii, .nii.gz, .hdr, .mhd, .mha, .nrrd and DICOM files, zip archives, and for echo videos and numbered frames"
)
#: Files that accompany scans, and are skipped without a note.
_SIDECAR_NAME = re.compile(
    r"(?i).*\.(txt|md|cfg|json|js|csv|tsv|xml|html|ya?ml|log|ctbl|z?raw|bval|bvec)|thumbs\.db|licen[cs]e"
)
_MAX_NAMES_PER_NOTE = 20
_MIN_FRAME_COUNT = 3


def discover_scans(root: Path, series_selector: SeriesSelector | None = None, skip: Sequence[Path] = ()) -> Catalogue:
    """Return every scan in the directory or zip archive `root`, or the one file that `root` is.

    Args:
        root: a directory, a zip archive or a file.
        series_selector: selects the series of each examination. With None, all are used.
        skip: subdirectories to exclude.
    """
    root = create_source_path(root)
    if not root.exists():
        raise InputError(f"dataset_dir {root} does not exist. It must be a directory of {_SUPPORTED_FORMATS}.")
    base_directory, catalogue = root if root.is_dir() else root.parent, Catalogue()
    files = list_files([find_header_file(root)], base_directory, catalogue, skip)
    is_single_file = not (root.is_dir() or is_archive(root))
    catalogue_files(
        files,
        base_directory,
        series_selector,
        catalogue,
        files if is_single_file else (),
        join_nifti=not is_single_file,
    )
    _check_not_empty(catalogue, root)
    return catalogue


def discover_scans_in_paths(paths: Sequence[Path], series_selector: SeriesSelector | None) -> tuple[Catalogue, Path]:
    """Return the scans in the files and directories `paths`, and their common parent, from which they are named.

    `series_selector` selects the series of each examination. With None, all are used.
    """
    paths = [create_source_path(os.path.abspath(path)) for path in paths]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"These paths do not exist: {', '.join(missing)}")
    if not paths:
        raise InputError("The list of scans is empty.")
    base_directory, catalogue = Path(os.path.commonpath([path.parent for path in paths])), Catalogue()
    catalogue_files(
        sorted(list_files(map(find_header_file, paths), base_directory, catalogue)),
        base_directory,
        series_selector,
        catalogue,
    )
    _check_not_empty(catalogue, base_directory)
    return catalogue, base_directory


def find_header_file(path: Path) -> Path:
    """Return the .hdr file of the .img file `path`, or `path` itself if there is none."""
    stem = re.sub(r"(?i)\.img(\.gz)?$", "", path.name)
    suffixes = (*PAIR_SUFFIXES, *map(str.upper, PAIR_SUFFIXES)) if stem != path.name else ()
    headers = (path.parent / (stem + suffix) for suffix in suffixes)
    return next((header for header in headers if header.is_file() and find_voxel_file(header) == path), path)


def catalogue_files(
    paths: Iterable[Path],
    base_directory: Path,
    series_selector: SeriesSelector | None,
    catalogue: Catalogue,
    declared_images: Collection[Path] = (),
    join_nifti: bool = True,
) -> None:
    """Add the scans and labels among `paths` to `catalogue`. All discovery goes through this function.

    Args:
        paths: the files to classify.
        base_directory: the directory that scan names are relative to.
        series_selector: selects the series of each examination. With None, all are used.
        catalogue: receives the scans, labels, notes and errors.
        declared_images: files that are images even if they are named like labels.
        join_nifti: whether NIfTI files that are parts of one cine become one scan.
    """
    accepts_clips = series_selector is None or series_selector.accepts_clips
    files = _classify_files(paths, base_directory, accepts_clips, declared_images)
    export_reader = ExportReader(base_directory, series_selector, catalogue)
    assembled = export_reader.find_dicom_scans(files.dicom) + _group_frames(files.frames, base_directory, files.skipped)
    videos = [image for image in files.images if image.suffix.lower() in VIDEO_SUFFIXES]
    exported_names = {f"{scan.name}_image" for scan in assembled + videos}  # inference writes these beside the masks
    images = [image for image in files.images if image.name not in exported_names or image.source in declared_images]
    nifti_files = [image for image in images if is_nifti(get_source_files(image.source)[0])]
    scans = [image for image in images if not is_nifti(get_source_files(image.source)[0])] + assembled
    for siblings in group_by(nifti_files, lambda image: PurePosixPath(image.name).parent):
        scans += export_reader.find_nifti_scans(siblings) if join_nifti else siblings

    _add_records(catalogue, group_exported_clips(scans) if accepts_clips else scans, nifti_files, base_directory)
    if not accepts_clips:
        _skip_long_axis_files(catalogue, base_directory)
    catalogue.scans = split_repeat_acquisitions(sorted(catalogue.scans, key=lambda scan: scan.name))
    catalogue.labels |= files.labels
    for group in group_by(files.skipped, lambda entry: (entry[0].parent, entry[1])):
        catalogue.notes.append(format_skipped_note([path for path, _ in group], base_directory, group[0][1]))
    _normalize_messages(catalogue)


def format_skipped_note(paths: list[Path], base_directory: Path, reason: str) -> str:
    """Return the note that `paths`, named relative to `base_directory`, were skipped for `reason`."""
    names = ", ".join(path.relative_to(base_directory).as_posix() for path in paths[:_MAX_NAMES_PER_NOTE])
    remainder = f" and {len(paths) - _MAX_NAMES_PER_NOTE} more" if len(paths) > _MAX_NAMES_PER_NOTE else ""
    return replace_surrogates(f"Skipped {names}{remainder}: {reason}")


def could_be_dicom(path: Path) -> bool:
    """Return whether `path` is DICOM or unreadable, so that the DICOM reader reports it."""
    try:
        return is_dicom(path)
    except READ_ERRORS:
        return True


@dataclass
class _ClassifiedFiles:
    images: list[ScanCandidate] = field(default_factory=list)  # each is one file, of a format other than DICOM
    labels: dict[Path, str] = field(default_factory=dict)
    dicom: list[Path] = field(default_factory=list)
    frames: list[Path] = field(default_factory=list)
    skipped: list[tuple[Path, str]] = field(default_factory=list)  # with the reason


def _classify_files(
    paths: Iterable[Path], base_directory: Path, accepts_clips: bool, declared_images: Collection[Path]
) -> _ClassifiedFiles:
    files = _ClassifiedFiles()
    for path in paths:
        suffix, is_frame = get_image_suffix(path), accepts_clips and path.suffix.lower() in FRAME_SUFFIXES
        relative_path = path.relative_to(base_directory).as_posix() if suffix or is_frame else ""
        name = relative_path[: len(relative_path) - len(suffix)]
        is_label = (suffix or is_frame) and path not in declared_images and _is_label_name(normalize_name(name, path))
        if not path.is_file():
            files.skipped.append((path, "a broken symbolic link" if path.is_symlink() else "not a file"))
        elif suffix and is_label:
            files.labels[path] = normalize_name(name, path)
        elif suffix in VIDEO_SUFFIXES and not accepts_clips:
            files.skipped.append((path, "a video, which only echo models accept"))
        elif suffix:
            files.images.append(ScanCandidate(path, name, path.name[-len(suffix) :]))
        elif is_frame and not is_label:
            files.frames.append(path)
        elif find_header_file(path) != path:
            continue
        elif could_be_dicom(path):
            files.dicom.append(path)
        elif not _SIDECAR_NAME.fullmatch(path.name):
            files.skipped.append((path, "not a format that can be read"))
    return files


def _is_label_name(name: str) -> bool:
    *directories, stem = name.split("/")
    return bool(LABEL_SUFFIX.search(stem)) or any(map(LABEL_DIRECTORY.fullmatch, directories))


def _group_frames(paths: list[Path], base_directory: Path, skipped: list[tuple[Path, str]]) -> list[ScanCandidate]:
    """Group images whose names differ only in their last number as a clip. A directory's only clip takes its name."""
    candidates = []
    for siblings in group_by(paths, lambda path: path.parent):
        groups = group_by(siblings, lambda path: re.sub(r"\d+(?=\D*$)", "", path.stem) + path.suffix)
        clips = [sorted(files, key=get_natural_sort_key) for files in groups if len(files) >= _MIN_FRAME_COUNT]
        stills = (path for files in groups if len(files) < _MIN_FRAME_COUNT for path in files)
        skipped += [(path, "not one of a clip's numbered frames") for path in stills]
        for files in clips:
            directory, stem = files[0].parent, re.sub(r"[\W_]*\d+(?=\D*$)", "", files[0].stem)
            is_only_clip = len(clips) == 1 and directory != base_directory
            clip_path = directory if is_only_clip else directory / (stem or directory.resolve().name)
            candidates.append(ScanCandidate(FrameSequence(files), clip_path.relative_to(base_directory).as_posix()))
    return candidates


def _add_records(
    catalogue: Catalogue, scans: list[ScanCandidate], nifti_files: list[ScanCandidate], base_directory: Path
) -> None:
    """Add a record for each of `scans`, and a partial scan for each of `nifti_files` that is not a whole scan."""
    whole_files = {scan.source for scan in scans if isinstance(scan.source, Path)}
    partial_scans = [image for image in nifti_files if image.source not in whole_files]
    get_info_directory = cache(
        lambda directory: InfoDirectory(create_source_path(base_directory / directory / "_").parent)
    )
    directories = [PurePosixPath(candidate.name).parent for candidate in scans + partial_scans]
    candidates = disambiguate_names([normalize_candidate(scan) for scan in name_clip_cases(scans, base_directory)])
    candidates += map(normalize_candidate, partial_scans)
    for index, (candidate, directory) in enumerate(zip(candidates, directories, strict=True)):
        try:
            record = _build_record(candidate, get_info_directory(directory))
        except InputError as error:
            catalogue.errors.append(str(error))
            continue
        if index < len(scans):
            catalogue.scans.append(record)
        else:
            catalogue.partial_scans[get_source_files(candidate.source)[0]] = record


def _build_record(candidate: ScanCandidate, info_directory: InfoDirectory) -> ScanRecord:
    record = build_scan_record(candidate.source, candidate.name, candidate.suffix, info_directory)
    flags = record.flags + (candidate.source.flags if isinstance(candidate.source, Stack) else ())
    case = record.case if record.is_tagged or not candidate.case else candidate.case
    return replace(record, case=case, flags=flags, skipped_series=candidate.skipped_series)


def _skip_long_axis_files(catalogue: Catalogue, base_directory: Path) -> None:
    """Skip a file such as `anna_4ch` where it would share a row with the stacks `anna_ED` and `anna_ES`."""
    cases, catalogue.scans = group_by(catalogue.scans, lambda scan: scan.case), []
    for scans in cases:
        long_axis = {scan.source: scan for scan in scans if scan.view and isinstance(scan.source, Path)}
        if not long_axis or len(long_axis) == len(scans):
            catalogue.scans += scans
            continue
        note = format_skipped_note(list(long_axis), base_directory, "named as a long-axis view")
        catalogue.notes.append(note)
        catalogue.partial_scans |= long_axis
        first, *others = (scan for scan in scans if scan not in long_axis.values())
        catalogue.scans += [
            replace(first, skipped_series=(*first.skipped_series, note.removeprefix("Skipped "))),
            *others,
        ]


def _normalize_messages(catalogue: Catalogue) -> None:
    """Make the texts of `catalogue`, which quote file names, valid Unicode."""
    catalogue.notes = list(map(replace_surrogates, catalogue.notes))
    catalogue.errors = list(dict.fromkeys(map(replace_surrogates, catalogue.errors)))
    catalogue.failures = [
        replace(failure, name=replace_surrogates(failure.name), reasons=tuple(map(replace_surrogates, failure.reasons)))
        for failure in catalogue.failures
    ]


def _check_not_empty(catalogue: Catalogue, root: Path) -> None:
    if not (catalogue.scans or catalogue.errors or catalogue.failures):
        detail = [f"Label files, which are not images: {len(catalogue.labels)}."] if catalogue.labels else []
        message = " ".join([f"No images in {root}. Looked for {_SUPPORTED_FORMATS}.", *detail, *catalogue.notes])
        raise InputError(replace_surrogates(message))
