"""Joining NIfTI files without sidecars that are parts of one cine, by geometry alone."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.grouping import group_by
from sshnn_components.io.dcm2niix import TRIGGER_SUFFIX, ConvertedFile, list_converted_frames
from sshnn_components.io.image_frame import ImageFrame
from sshnn_components.io.scan import Scan
from sshnn_components.io.stack import Stack
from sshnn_components.io.stack_assembly import assemble_stacks

_PartType = Literal["one phase", "one slice", "some slices"]
_MAX_REPEAT_OFFSET_MM = 5


def join_nifti_files(files: Sequence[ConvertedFile], names: Mapping[Path, str]) -> Iterator[tuple[Stack, list[Path]]]:
    """Yield each cine that several of `files` form, with the files that later ones replace in it.

    Args:
        files: those of one directory.
        names: the scan name of every file in that directory.
    """
    timed_series = {TRIGGER_SUFFIX.sub("", name) for name in names.values() if TRIGGER_SUFFIX.search(name)}
    part_types = {
        file.path: _get_part_type(file.grid, TRIGGER_SUFFIX.sub("", names[file.path]) in timed_series) for file in files
    }
    parts = (file for file in files if part_types[file.path])
    for group in group_by(parts, lambda file: (part_types[file.path], _get_direction_key(file.grid))):
        part_type = part_types[group[0].path]
        has_one_origin = len({file.grid.affine[:3, 3].round(1).tobytes() for file in group}) == 1  # as a cohort's have
        if part_type == "one phase" or not has_one_origin:
            frames = [frame for file in group for frame in list_converted_frames(file)]
            yield from _assemble_complete_stacks(frames, allow_repeats=part_type == "one slice")


def _get_part_type(grid: Scan, has_trigger_suffix: bool) -> _PartType | None:
    """Return which part of a cine a file could be.

    Many patients' files share the scanner's axes, but only one patient's share an oblique plane.
    """
    shape, affine = grid.voxels.shape, grid.affine
    if shape[3] == 1:
        return "one phase" if has_trigger_suffix else None
    is_oblique = np.abs(affine[:3, 2]).max() < 0.999 * np.linalg.norm(affine[:3, 2])
    return "one slice" if shape[2] == 1 else "some slices" if is_oblique else None


def _get_direction_key(grid: Scan) -> Hashable:
    """Return a key that is equal for parallel slices."""
    normal = np.cross(*grid.affine[:3, :2].T)
    return tuple(np.abs(normal / np.linalg.norm(normal)).round(2))


def _assemble_complete_stacks(frames: list[ImageFrame], allow_repeats: bool) -> Iterator[tuple[Stack, list[Path]]]:
    """Yield the gapless stacks of `frames`. Without a sidecar, only those show that files belong together."""
    stacks = assemble_stacks(frames).stacks
    used_ids = {id(frame) for stack in stacks for frame in stack.frames}
    dropped_centres = {frame.path: frame.plane.centre for frame in frames if id(frame) not in used_ids}
    for stack in stacks:
        try:
            is_complete = len(stack.files) > 1 and stack.timing == "cine" and stack.shape and len(stack.affine)
        except InputError:
            continue
        if is_complete and (allow_repeats or dropped_centres.keys().isdisjoint(stack.files)):
            centres = np.array([time_series.plane.centre for time_series in stack.slices])
            replaced_paths = [
                path
                for path, centre in dropped_centres.items()
                if allow_repeats and np.linalg.norm(centres - centre, axis=1).min() < _MAX_REPEAT_OFFSET_MM
            ]
            yield stack, replaced_paths
