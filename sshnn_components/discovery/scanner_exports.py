"""Finding the scans in a scanner's export: DICOM files, or the NIfTI files that dcm2niix converts them to."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom

from sshnn_components.discovery.catalogue import (
    Catalogue,
    ExplicitSeriesSelector,
    FailedExamination,
    ScanCandidate,
    SeriesSelector,
)
from sshnn_components.grouping import group_by
from sshnn_components.io import Stack, dicom, get_image_suffix, get_source_files
from sshnn_components.io.clips import get_declared_content
from sshnn_components.io.dcm2niix import ConvertedFile, list_converted_frames, read_sidecar
from sshnn_components.io.dicom_headers import Header, HeaderReader
from sshnn_components.io.image_frame import ImageFrame
from sshnn_components.io.nifti import read_grid
from sshnn_components.io.nifti_joining import join_nifti_files
from sshnn_components.io.patient_identity import (
    SecondaryIdentity,
    get_common_directory,
    read_identity,
    read_secondary_identity,
    split_by_patient,
)
from sshnn_components.io.stack_assembly import assemble_stacks
from sshnn_components.io.stack_flags import UNREADABLE_FILES, check_stack


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key for `path` that orders frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path).lower()))]


class _SkippedItem(NamedTuple):
    display_name: str
    path: Path
    reason: str


class _UnreadableFile(NamedTuple):
    path: Path
    series_uid: str | None  # if the header could be parsed that far


@dataclass
class _Examination:
    frames: list[ImageFrame] = field(default_factory=list)
    clips: list[tuple[Path, Hashable]] = field(default_factory=list)  # each with the key of its case
    skipped: list[_SkippedItem] = field(default_factory=list)
    secondary_identities: dict[Path, SecondaryIdentity] = field(default_factory=dict)  # by directory
    has_ultrasound: bool = False


@dataclass
class ExportReader:
    """Finds the scans among exported files.

    Args:
        base_directory: the directory that scan names are relative to.
        selector: selects among each examination's stacks and clips. With None, all are used.
        catalogue: receives errors, notes and failed examinations.
    """

    base_directory: Path
    selector: SeriesSelector | None
    catalogue: Catalogue

    def find_dicom_scans(self, paths: Iterable[Path]) -> list[ScanCandidate]:
        """Return the scans that the DICOM files at `paths` contain."""
        examinations: dict[Hashable, _Examination] = defaultdict(_Examination)
        non_image_counts, unreadable_files = Counter[Path](), list[_UnreadableFile]()
        reader = HeaderReader()
        with pydicom.config.disable_value_validation():  # anonymisers write UIDs that pydicom would warn about
            for path in paths:
                series_uid = None
                try:
                    header = reader.read_header(path)
                    series_uid = header.get_value("SeriesInstanceUID")
                    if dicom.is_image(header):
                        self._add_file(examinations[read_identity(header.get_value)], header)
                    else:
                        non_image_counts[path.parent] += 1
                except Exception as error:  # pydicom has no common exception type
                    self.catalogue.errors.append(f"{path}: unreadable as DICOM ({error})")
                    unreadable_files.append(_UnreadableFile(path, str(series_uid) if series_uid else None))
            self._add_notes(
                f"{count} DICOM {'file' if count == 1 else 'files'} in {self._format_directory(directory)}: no image"
                for directory, count in non_image_counts.items()
            )
            scans = [scan for examination in examinations.values() for scan in self._select_scans(examination)]
        return self._attribute_unreadable_files(scans, unreadable_files) if unreadable_files else scans

    def find_nifti_scans(self, files: Sequence[ScanCandidate]) -> list[ScanCandidate]:
        """Return the scans that one directory's NIfTI `files` contain, with the parts of a cine joined."""
        by_path = {get_source_files(file.source)[0]: file for file in files}
        examinations: dict[Hashable, _Examination] = defaultdict(_Examination)
        files_without_sidecar = []
        for file_index, path in enumerate(sorted(by_path, key=get_natural_sort_key)):
            stem = path.name[: -len(get_image_suffix(path))]
            try:
                file = ConvertedFile(path, stem, read_grid(path), read_sidecar(path, stem), file_index)
                if file.sidecar:  # dcm2niix omits the identity, but puts the study's date and time in the name
                    frames = list_converted_frames(file)
                    examinations[*read_identity(file.sidecar.get), *re.findall(r"_(\d{14})_", stem)].frames += frames
                else:
                    files_without_sidecar.append(file)
            except Exception:  # raised again, and reported, when the file is read
                continue
        scans = [scan for examination in examinations.values() for scan in self._select_scans(examination)]
        consumed_paths = {frame.path for examination in examinations.values() for frame in examination.frames}
        names = {path: file.name for path, file in by_path.items()}
        for stack, replaced_paths in join_nifti_files(files_without_sidecar, names):
            replaced_names = ", ".join(path.name for path in replaced_paths)
            lines = (f"{replaced_names}: acquired again or a copy",) if replaced_paths else ()
            self._add_notes(lines)
            scans.append(ScanCandidate(stack, "", skipped_series=lines))
            consumed_paths |= {*stack.files, *replaced_paths}
        single_files = [file for path, file in by_path.items() if path not in consumed_paths]
        return single_files + [_name_after_first_file(scan, by_path) for scan in scans]

    def _add_file(self, examination: _Examination, header: Header) -> None:
        path, modality = header.path, header.get_value("Modality")
        examination.has_ultrasound |= modality == "US"
        if modality != "US":
            frames = list(dicom.read_frame_headers(header)) if modality in ("MR", "CT") else []
            examination.frames += frames
            if not frames:
                name = f"series {int(header.get_value('SeriesNumber') or 0)}"
                examination.skipped.append(_SkippedItem(name, path, "no positioned MR, CT or ultrasound image"))
            elif path.parent not in examination.secondary_identities:
                examination.secondary_identities[path.parent] = read_secondary_identity(header.get_value)
        elif (
            reason := "an ultrasound clip"
            if self.selector and not self.selector.accepts_clips
            else get_declared_content(header.dataset)
        ):
            examination.skipped.append(_SkippedItem(path.name, path, reason))
        else:  # each stage of a stress echo is a case, and so is a clip without a StudyInstanceUID
            case_key = path.parent, str(header.get_value("StageNumber")), header.get_value("StudyInstanceUID") or path
            examination.clips.append((path, case_key))

    def _select_scans(self, examination: _Examination) -> list[ScanCandidate]:
        """Return the scans to use, each with the skipped items nearest to it. Record any failed examination."""
        stacks, skipped = self._assemble_stacks(examination)
        scans = list(self._name_clips(examination.clips))
        for patient_stacks in split_by_patient(stacks, examination.secondary_identities) if stacks else ():
            reasons = (
                self.selector.get_rejection_reasons(patient_stacks) if self.selector else [None] * len(patient_stacks)
            )
            rejected = []
            for stack, reason in zip(patient_stacks, reasons, strict=True):
                if reason is None:
                    scans.append(
                        ScanCandidate(
                            replace(stack, flags=(*stack.flags, *check_stack(stack))), self._name_stack(stack)
                        )
                    )
                else:
                    rejected += _list_skipped_frames(stack.frames, reason)
            if all(reasons) and not examination.clips and len(patient_stacks) < len(stacks):
                self._add_failure(rejected)
            else:
                skipped += rejected
        if not scans and skipped and (examination.frames or examination.has_ultrasound):  # not for a lone screenshot
            self._add_failure(skipped)
            return []
        scan_directories = [get_common_directory(get_source_files(scan.source)) for scan in scans]
        lines_by_scan = defaultdict(list)
        for directory, line in self._report_skipped_items(skipped):
            prefix_lengths = [
                len(get_common_directory([directory / "_", other / "_"]).parts) for other in scan_directories
            ]
            for index in np.flatnonzero(np.equal(prefix_lengths, max(prefix_lengths, default=0))).tolist():
                lines_by_scan[index].append(line)
        return [replace(scan, skipped_series=tuple(lines_by_scan[index])) for index, scan in enumerate(scans)]

    def _assemble_stacks(self, examination: _Examination) -> tuple[list[Stack], list[_SkippedItem]]:
        """Return the stacks of `examination`, and its files and frames that are in none."""
        frames, skipped = examination.frames, list(examination.skipped)
        if isinstance(selector := self.selector, ExplicitSeriesSelector):
            excluded = (frame for frame in frames if not selector.matches_series(frame.series))
            skipped += _list_skipped_frames(excluded, "not named by the series setting")
            frames = [frame for frame in frames if selector.matches_series(frame.series)]
        stacks, duplicates, other_heartbeats = assemble_stacks(frames)
        known_paths = {path for stack in stacks for path in stack.files}
        known_paths |= {frame.path for frame in duplicates + other_heartbeats}
        for dropped_frames, reason in (
            ([frame for frame in frames if frame.path not in known_paths], "acquired again later"),
            (duplicates, "duplicates of other images"),
            (other_heartbeats, "further heartbeats of a real-time cine"),
        ):
            skipped += _list_skipped_frames(dropped_frames, reason, prefix="part of ")
        return stacks, skipped

    def _report_skipped_items(self, items: list[_SkippedItem]) -> list[tuple[Path, str]]:
        """Add a note for each directory and reason among `items`. Return each note's directory and text."""
        entries = []
        for group in group_by(items, lambda item: (item.path.parent, item.reason)):
            directory, names = group[0].path.parent, ", ".join(dict.fromkeys(item.display_name for item in group))
            entries.append((directory, f"{names} in {self._format_directory(directory)}: {group[0].reason}"))
        self._add_notes(line for _, line in entries)
        return entries

    def _add_failure(self, items: list[_SkippedItem], name: str | None = None, is_unreadable: bool = False) -> None:
        """Record an examination of which all `items` are skipped. `name` defaults to that of their directory."""
        paths = tuple(sorted({item.path for item in items}))
        stem = name = name or self._format_directory(get_common_directory(paths))
        used_names, suffix_number = {failure.name for failure in self.catalogue.failures}, 1
        while name in used_names:
            suffix_number += 1
            name = f"{stem}_{suffix_number}"
        reasons = tuple(line for _, line in self._report_skipped_items(items))
        self.catalogue.failures.append(FailedExamination(name, paths, reasons, is_unreadable))

    def _attribute_unreadable_files(
        self, scans: list[ScanCandidate], files: list[_UnreadableFile]
    ) -> list[ScanCandidate]:
        """Flag the stacks that may lack one of `files`, and record the remaining files as failed examinations."""
        paths_by_key = defaultdict(set)
        for file in files:
            paths_by_key[file.path.parent, file.series_uid].add(file.path)
        flagged_scans, remaining_paths = [], {file.path for file in files}
        for scan in scans:
            if isinstance(stack := scan.source, Stack):
                keys = {(frame.path.parent, uid) for frame in stack.frames for uid in (frame.series.uid, None)}
                if paths := {path for key in keys for path in paths_by_key.get(key, ())}:
                    remaining_paths -= paths
                    scan = replace(
                        scan, source=replace(stack, flags=(*stack.flags, UNREADABLE_FILES(file_count=len(paths))))
                    )
            flagged_scans.append(scan)
        used_directories = {self.base_directory} | {
            path.parent for scan in scans for path in get_source_files(scan.source)
        }
        remaining = (file for file in files if file.path in remaining_paths)
        for group in group_by(
            remaining, lambda f: f.series_uid or f.path if f.path.parent in used_directories else f.path.parent
        ):
            path = group[0].path
            name = path.relative_to(self.base_directory).as_posix() if path.parent in used_directories else None
            items = [_SkippedItem(file.path.name, file.path, "unreadable as DICOM") for file in group]
            self._add_failure(items, name, is_unreadable=True)
        return flagged_scans

    def _name_clips(self, clips: list[tuple[Path, Hashable]]) -> Iterator[ScanCandidate]:
        for case_clips in group_by(clips, lambda clip: clip[1]):
            case = case_clips[0][0].relative_to(self.base_directory).as_posix() if len(case_clips) > 1 else None
            for path, _ in case_clips:
                suffix = path.suffix if path.suffix.lower() in dicom.SUFFIXES else ""
                yield ScanCandidate(
                    path, path.relative_to(self.base_directory).as_posix().removesuffix(suffix), suffix, case
                )

    def _name_stack(self, stack: Stack) -> str:
        directory = get_common_directory(stack.files)
        return (
            directory.relative_to(self.base_directory) / f"{directory.resolve().name}_series{stack.series_number}"
        ).as_posix()

    def _format_directory(self, directory: Path) -> str:
        return (
            directory.relative_to(self.base_directory).as_posix()
            if directory != self.base_directory
            else self.base_directory.resolve().name
        )

    def _add_notes(self, lines: Iterable[str]) -> None:
        self.catalogue.notes += [f"Skipped {line}" for line in lines]


def _list_skipped_frames(frames: Iterable[ImageFrame], reason: str, prefix: str = "") -> list[_SkippedItem]:
    """Return an item for each file of `frames`, named after the file if it is NIfTI, and else after its series."""
    return [
        _SkippedItem(prefix + (path.name if get_image_suffix(path) else f"series {series_number}"), path, reason)
        for path, series_number in {frame.path: frame.series.number for frame in frames}.items()
    ]


def _name_after_first_file(scan: ScanCandidate, files: dict[Path, ScanCandidate]) -> ScanCandidate:
    """Give a stack of NIfTI files the name of its first. A stack that is one whole file is read as that file."""
    paths = get_source_files(scan.source)
    first_file = files[min(paths, key=get_natural_sort_key)]
    return replace(
        first_file, source=scan.source if len(paths) > 1 else first_file.source, skipped_series=scan.skipped_series
    )
