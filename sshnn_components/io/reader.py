"""Selecting the reader for a source, and hashing its files."""

import re
from pathlib import Path

from sshnn_components.errors import InputError
from sshnn_components.files import digest_files
from sshnn_components.io.archive import READ_ERRORS, provide_disk_path
from sshnn_components.io.clips import VIDEO_SUFFIXES, FrameSequence, read_frame_sequence, read_ultrasound, read_video
from sshnn_components.io.metaimage import read_metaimage
from sshnn_components.io.nifti import NIFTI_SUFFIXES, PAIR_SUFFIXES, find_voxel_file, read_nifti
from sshnn_components.io.nrrd import read_nrrd
from sshnn_components.io.scan import Scan
from sshnn_components.io.stack import Stack

Source = Path | Stack | FrameSequence

_STREAM_READERS = dict.fromkeys(NIFTI_SUFFIXES, read_nifti) | dict.fromkeys(VIDEO_SUFFIXES, read_video)
#: Their libraries open files by name.
_DISK_READERS = dict.fromkeys((".mhd", ".mha"), read_metaimage) | dict.fromkeys((".nrrd", ".nhdr"), read_nrrd)
_SUFFIXES = (*_STREAM_READERS, *_DISK_READERS)


def get_image_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path` if it is that of a readable format other than DICOM, and otherwise ""."""
    name = path.name.lower()
    return next((suffix for suffix in _SUFFIXES if name.endswith(suffix)), "")


def read_scan(source: Source) -> Scan:
    """Read `source`. Raises an `InputError` with the cause, to which callers add the file's name."""
    try:
        if isinstance(source, Stack):
            return source.read_scan()
        if isinstance(source, FrameSequence):
            return read_frame_sequence(source)
        if reader := _DISK_READERS.get(get_image_suffix(source)):
            with provide_disk_path(source, find_detached_files(source)) as path:
                return reader(path)
        return _STREAM_READERS.get(get_image_suffix(source), read_ultrasound)(source)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries share no exception type for a corrupt file
        cause = " ".join(str(error).split())
        raise InputError(f"it is unreadable, and may be truncated or corrupt ({cause})") from error


def get_source_files(source: Source) -> list[Path]:
    """Return the files of `source`, without detached voxel data."""
    return [source] if isinstance(source, Path) else source.files


def find_detached_files(path: Path) -> list[Path]:
    """Return the existing files that hold the voxels of `path`, if it is an .hdr, .mhd or .nhdr header."""
    suffix = get_image_suffix(path)
    text = path.read_text("utf-8", "replace") if suffix in (".mhd", ".nhdr") else ""
    names = re.findall(r"(?im)^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", text)
    candidates = [find_voxel_file(path)] if suffix in PAIR_SUFFIXES else [path.parent / name for name in names]
    return [candidate for candidate in candidates if candidate.is_file()]


def digest_source(source: Source) -> str:
    """Return a hash of the content of every file that `source` is read from."""
    try:
        files = get_source_files(source)
        return digest_files([*files, *(detached for path in files for detached in find_detached_files(path))])
    except READ_ERRORS as error:
        raise InputError(f"it is unreadable ({getattr(error, 'strerror', None) or error})") from error
