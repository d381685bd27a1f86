"""The record of one image file or DICOM series, with what its name and its info file state."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from sshnn_components.errors import InputError, prefix_errors, replace_surrogates
from sshnn_components.files import read_text
from sshnn_components.flags import Flag, define_flag
from sshnn_components.io import Source, Stack, get_image_suffix
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata, filter_valid_metadata, parse_number

AMBIGUOUS_INFO_FILE = define_flag(
    "ambiguous_info_file", "{file_name} ignored: its directory has several cases", is_warning=False
)

_TAG = re.compile(
    r"(?i)(?:^|[_\-. ])(?:(?P<view>[24]ch|a[24]c)|(?P<phase>ed|es)|frame(?P<frame>\d+)"
    r"|(?P<cine>4d|half_sequence|sequence)|cine|image|0000)$"
)
_INFO_LINE = re.compile(r"""(?i)[\s"']*(ED|ES|Height|Weight|FrameRate)\b[\s"':=,;]*(.*?)[\s"',;]*(?:#.*)?""")
LABEL_SUFFIX = re.compile(r"(?i)(^|[_\-.])(gt|labels?|mask|seg|segmentation)$")
_PUBLISHED_NAME = re.compile(r"(?i)patient\d+|(mr|ct)_(train|test)_\d+")
_GROUPING_DIRECTORY = re.compile(r"(?i)images(tr|ts|va)?|train(ing)?|val(idation)?|test(ing)?|database(_nifti)?")


@dataclass(frozen=True)
class ScanRecord:
    """One scan, which gets one mask. Creating the record reads no voxels."""

    source: Source
    name: str  # the path relative to the data directory, without a suffix; unique, and the stem of the mask's path
    patient: str
    case: str  # the row of measurements that this scan contributes to
    view: str | None = None  # "2CH" or "4CH"
    phase: str | None = None  # "ED" or "ES", for a file of one frame
    phase_frames: dict[str, int] = field(default_factory=dict)  # the frame indices of ED and ES in a cine
    is_tagged: bool = False  # whether the name has a view, phase or frame tag, so that the case is a patient
    label_path: Path | None = None
    split: str | None = None  # the split that the data set assigns to the patient
    flags: tuple[Flag, ...] = ()  # assumptions made while assembling it
    skipped_series: tuple[str, ...] = ()  # the other series of its examination, each with the reason for skipping it
    source_description: str = ""  # the series or files that it was assembled from, for display
    metadata: AcquisitionMetadata = field(default_factory=dict)  # from its info file or its list
    extra_columns: dict[str, str] = field(default_factory=dict)  # its list's extra columns, which are copied to its row
    #: The (ED, ES) frame indices of each beat, fixed by a correction. `phase_frames` takes precedence.
    pinned_beats: tuple[tuple[int, int], ...] = ()
    #: `digest_source(source)`, if this run has already computed it.
    input_digest: str = field(default="", compare=False)

    @property
    def joined_files(self) -> list[Path]:
        """The NIfTI files that it was joined from. Empty for any other source."""
        return self.source.files if isinstance(self.source, Stack) and self.source.is_converted else []


def parse_tags(name: str) -> tuple[str, dict[str, str]]:
    """Return `name` without its trailing view, phase, frame and cine tags, and those tags in upper case."""
    tags: dict[str, str] = {}
    while match := _TAG.search(name):
        tags |= {key: value.upper() for key, value in match.groupdict().items() if value}
        name = name[: match.start()]
    return name, tags


def parse_view(text: str) -> str | None:
    """Return "2CH" or "4CH" for a `text` such as "A4C" or "4-chamber", and None for any other view."""
    match = re.fullmatch(r"(?:a|ap|apical)?(2|4|two|four)(?:c|ch|chamber)", re.sub(r"[\W_]", "", text.lower()))
    return match and ("2CH" if match[1] in ("2", "two") else "4CH")


def build_scan_record(source: Source, name: str, suffix: str, info_directory: "InfoDirectory") -> ScanRecord:
    """Build the record of `source` from its `name`, such as `patient0001_2CH_ED`, and from `info_directory`.

    The file's `suffix` is part of the case of a name without tags.
    """
    path = PurePosixPath(name)
    stem, tags = parse_tags(path.name)
    view = parse_view(tags.get("view", ""))
    phase_frames, metadata, flags = info_directory.get_info(stem, view)
    phase = tags.get("phase")
    if "frame" in tags:
        phase = next((key for key, index in phase_frames.items() if index + 1 == int(tags["frame"])), phase)

    directories = list(path.parent.parts)
    while any(map(_GROUPING_DIRECTORY.fullmatch, directories)):
        directories.pop(0)
    patient = stem if _PUBLISHED_NAME.fullmatch(stem) or not directories else directories[0]
    return ScanRecord(
        source,
        name,
        patient or path.name,
        str(path.parent / stem) if tags else name + suffix,
        view,
        phase,
        phase_frames,
        bool(tags),
        flags=flags,
        source_description=replace_surrogates(source.source_description) if isinstance(source, Stack) else "",
        metadata=metadata,
    )


def format_case_name(scan: ScanRecord) -> str:
    """Return the case of `scan` for display: without the format, grouping directories, and a repeated directory."""
    path = PurePosixPath(scan.case)
    name = path.name[: len(path.name) - len(get_image_suffix(Path(path)))]
    directories = list(dropwhile(_GROUPING_DIRECTORY.fullmatch, path.parent.parts))
    repeats_directory = directories and (name == directories[-1] or name.startswith(f"{directories[-1]}_"))
    return "/".join([*(directories[:-1] if repeats_directory else directories), name]) or scan.name


@dataclass
class InfoDirectory:
    """A directory that may have ACDC's or CAMUS's info files. They name no patient, so it must hold only one."""

    path: Path

    def get_info(self, stem: str, view: str | None) -> tuple[dict[str, int], AcquisitionMetadata, tuple[Flag, ...]]:
        """Return the phase frames and metadata for `stem` and `view`, and a flag if an info file is ambiguous."""
        path = self._files.get(f"info_{view.lower()}.cfg" if view else "info.cfg")
        if path is None:
            return {}, {}, ()
        if len(self._stems) > 1 and stem.lower() != replace_surrogates(self.path.resolve().name).lower():
            return {}, {}, (AMBIGUOUS_INFO_FILE(file_name=path.name),)
        return *read_info_file(path), ()

    @cached_property
    def _files(self) -> dict[str, Path]:
        return {path.name.lower(): path for path in self.path.iterdir() if not path.name.startswith(".")}

    @cached_property
    def _stems(self) -> set[str]:
        names = (
            name.removesuffix(get_image_suffix(path)) for name, path in self._files.items() if get_image_suffix(path)
        )
        return {parse_tags(name)[0] for name in names if not (LABEL_SUFFIX.search(name) or name.endswith("_image"))}


def split_repeat_acquisitions(scans: Sequence[ScanRecord]) -> list[ScanRecord]:
    """Split each case of `scans` in which two have the same view and phase, such as `a_4CH` and `a_A4C`."""

    def get_view_and_phase(scan: ScanRecord) -> tuple[object, ...]:
        return scan.view, scan.phase or int(parse_tags(PurePosixPath(scan.name).name)[1].get("frame", -1))

    def get_acquisition_name(scan: ScanRecord) -> str:
        stem, tags = parse_tags(scan.name)
        return "_".join(filter(None, (stem, tags.get("view"))))

    for get_case in (get_acquisition_name, lambda scan: scan.name):
        scan_counts = Counter((scan.case, get_view_and_phase(scan)) for scan in scans if scan.is_tagged)
        conflicting_cases = {case for (case, _), scan_count in scan_counts.items() if scan_count > 1}
        scans = [replace(scan, case=get_case(scan)) if scan.case in conflicting_cases else scan for scan in scans]
    return list(scans)


def read_info_file(path: Path) -> tuple[dict[str, int], AcquisitionMetadata]:
    """Return the ED and ES frame indices and the metadata in the ACDC or CAMUS info file `path`."""
    with prefix_errors(path):
        matches = (_INFO_LINE.fullmatch(line) for line in read_text(path).splitlines())
        entries = [(match[1].upper(), match[2]) for match in matches if match]
        phase_frames = parse_phases(entry for entry in entries if entry[0] in ("ED", "ES"))
    values = dict(entries)
    frame_ms = 1000 / (parse_number(values.get("FRAMERATE")) or -1)
    return phase_frames, filter_valid_metadata(
        height_cm=values.get("HEIGHT"), weight_kg=values.get("WEIGHT"), frame_ms=frame_ms
    )


def parse_phases(entries: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Return 0-based frame indices from `entries` of "ED" or "ES" and the text of a 1-based frame number."""
    phase_frames: dict[str, int] = {}
    for phase, text in entries:
        if not (match := re.fullmatch(r"0*([1-9][0-9]*)([.,]0+)?", text)):
            raise InputError(f"{phase} must be a frame number from 1, not {text!r}")
        if phase_frames.setdefault(phase, int(match[1]) - 1) != int(match[1]) - 1:
            raise InputError(f"{phase} is given twice, with different frames")
    if len(phase_frames) == 1 or len(set(phase_frames.values())) < len(phase_frames):
        raise InputError("it must give both ED and ES, as two different frames, or neither")
    return phase_frames


def normalize_text(text: str) -> str:
    """Return `text` in Unicode's NFKC form, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", text).split())
