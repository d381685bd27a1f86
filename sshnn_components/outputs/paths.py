"""Input paths as an output directory stores and shows them: never absolute."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.io import get_source_files
from sshnn_components.io.patient_identity import get_common_directory


def make_relative_paths(paths: Iterable[Path], root: Path) -> list[str]:
    """Return `paths` relative to `root`, so that inputs and outputs can be moved together."""
    root = root.resolve()

    @cache
    def get_prefix(directory_name: str) -> str:
        directory = Path(os.path.realpath(directory_name))
        relative = Path(os.path.relpath(directory, root)) if directory.anchor == root.anchor else directory
        return (relative / "_").as_posix().removesuffix("_")

    # A series has hundreds of files, and strings are several times as fast as `Path`s.
    return [get_prefix(directory) + name for directory, name in map(os.path.split, paths)]


def get_origin(record: ScanRecord, root: Path) -> str:
    """Return the directory and stem of the input of `record`, relative to `root`."""
    directory = get_common_directory(get_source_files(record.source))
    return make_relative_paths([directory / PurePosixPath(record.name).name], root)[0]


def strip_directories(message: str, *directories: Path) -> str:
    """Return `message` with paths relative to `directories`, and other absolute paths reduced to their last part.

    Tables and reports are shared, and a parent directory can name a user or a patient.
    """
    forms = {form for directory in directories for form in (directory, directory.resolve()) if form.name}
    for directory in sorted(forms, key=lambda form: -len(form.parts)):
        prefix = rf"(?<![^\s'\"(]){re.escape(str(directory))}"
        message = re.sub(rf"{prefix}[/\\]", "", message)
        message = re.sub(rf"{prefix}(?=[:)'\"]|\s|$)", directory.resolve().name.replace("\\", ""), message)
    return re.sub(r"(?<![^\s'\"(])(?:[A-Za-z]:)?[/\\](?:[^/\\:'\"]+[/\\])+", "", message)
