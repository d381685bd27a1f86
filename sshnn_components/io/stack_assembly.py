"""Assembling one examination's frames into stacks, by their geometry, timing and contrast.

Files, series and directories matter only where two frames have the same position and trigger time.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sshnn_components.grouping import group_by
from sshnn_components.io.frame_grouping import (
    POSITION_TOLERANCE_MM,
    cluster_values,
    group_by_orientation,
    group_by_position,
    select_heartbeat,
    split_time_series,
)
from sshnn_components.io.image_frame import ImageFrame
from sshnn_components.io.series_descriptions import mentions_stress, strip_numbers
from sshnn_components.io.stack import Stack, read_file_frames
from sshnn_components.io.stack_flags import REPEATED_ACQUISITION
from sshnn_components.io.time_series import SliceTimeSeries

SliceGroup = list[SliceTimeSeries]
SliceIndices = dict[SliceTimeSeries, int]

_MAX_SLICE_OFFSET_MM = 45  # in plane or along the normal, between adjacent slices of one stack
_MAX_CONTRAST_RATIO = 1.6  # of echo times or flip angles in one stack


class AssembledStacks(NamedTuple):
    """The result of `assemble_stacks`. Any other frame belongs to a slice that was acquired again."""

    stacks: list[Stack]  # in the order of their series numbers
    duplicates: list[ImageFrame]
    other_heartbeats: list[ImageFrame]  # of real-time cines


def assemble_stacks(frames: Sequence[ImageFrame]) -> AssembledStacks:
    """Assemble the `frames` of one examination. Pixels are read only to distinguish duplicates from repeats."""
    return _StackAssembler().build_stacks(frames)


class _StackAssembler:
    def __init__(self) -> None:
        self._duplicates: list[ImageFrame] = []
        self._other_heartbeats: list[ImageFrame] = []
        self._get_digests = cache(_digest_frames)

    def build_stacks(self, frames: Sequence[ImageFrame]) -> AssembledStacks:
        stacks: list[Stack] = []
        for parallel_frames in group_by_orientation(frames):
            slices = [
                time_series
                for colocated_frames in group_by_position(parallel_frames)
                for time_series in split_time_series(
                    self._drop_other_heartbeats(self._drop_duplicate_frames(colocated_frames))
                )
            ]
            for group in _group_compatible_slices(slices):
                indices = _assign_slice_indices(group)
                candidates = [self._build_stack(part, indices) for part in _split_acquisitions(group, indices)]
                stacks += self._drop_duplicate_items(candidates, lambda stack: stack.frames)
        stacks.sort(key=lambda stack: (stack.series_number, stack.files))
        return AssembledStacks(stacks, self._duplicates, self._other_heartbeats)

    def _build_stack(self, slices: SliceGroup, indices: SliceIndices) -> Stack:
        """Keep the last acquisition at each slice index."""
        kept, flags = [], []
        for slice_number, repeats in enumerate(
            group_by(sorted(slices, key=indices.__getitem__), indices.__getitem__), 1
        ):
            repeats.sort(key=_get_acquisition_order)
            *earlier, latest = self._drop_duplicate_items(repeats, lambda time_series: time_series.frames)
            kept.append(latest)
            if earlier:
                flags.append(REPEATED_ACQUISITION(slice_number=slice_number))
        return Stack(tuple(kept), tuple(flags))

    def _drop_other_heartbeats(self, frames: list[ImageFrame]) -> list[ImageFrame]:
        groups = group_by(frames, lambda frame: (frame.series.uid, frame.path.parent))
        kept = [frame for group in groups for frame in select_heartbeat(group)]
        kept_ids = set(map(id, kept))
        self._other_heartbeats += [frame for frame in frames if id(frame) not in kept_ids]
        return kept

    def _drop_duplicate_frames(self, frames: list[ImageFrame]) -> list[ImageFrame]:
        """Drop the `frames` that occur twice in one series."""
        kept = []
        for group in group_by(frames, lambda frame: (frame.series.uid, frame.trigger_ms, frame.sequence_numbers)):
            for first, *duplicates in group_by(group, self._get_content_key) if len(group) > 1 else [group]:
                kept.append(first)
                self._duplicates += duplicates
        return kept

    def _drop_duplicate_items[Item](
        self, items: list[Item], get_frames: Callable[[Item], Iterable[ImageFrame]]
    ) -> list[Item]:
        """Drop the `items` whose frames all occur in larger or earlier items."""
        if len(items) == 1:
            return items
        item_frames = [list(get_frames(item)) for item in items]
        counts = Counter(map(_get_coordinates, chain(*item_frames)))
        seen_keys, dropped_indices = set[Hashable](), set[int]()
        for index in sorted(range(len(items)), key=lambda index: -len(item_frames[index])):
            keys = {
                (_get_coordinates(frame), self._get_content_key(frame) if counts[_get_coordinates(frame)] > 1 else None)
                for frame in item_frames[index]
            }
            if keys <= seen_keys:
                dropped_indices.add(index)
                self._duplicates += item_frames[index]
            seen_keys |= keys
        return [item for index, item in enumerate(items) if index not in dropped_indices]

    def _get_content_key(self, frame: ImageFrame) -> Hashable:
        try:
            return self._get_digests(frame.path)[frame.index]
        except Exception:  # raised again, and reported, when the stack is read
            return frame.path, frame.index


def _digest_frames(path: Path) -> list[bytes]:
    return [hashlib.sha256(pixels.astype(np.float32).tobytes()).digest() for pixels in read_file_frames(path)]


def _get_coordinates(frame: ImageFrame) -> Hashable:
    return frame.plane.position, frame.trigger_ms


def _get_acquisition_order(time_series: SliceTimeSeries) -> tuple[int, int, tuple[float, ...], Path]:
    first_frame = time_series.frames[0]
    return time_series.series.number, first_frame.acquisition_number, first_frame.sequence_numbers, first_frame.path


def _group_compatible_slices(slices: SliceGroup) -> list[SliceGroup]:
    """Return the groups of parallel `slices` that could form one stack, each sorted along its normal."""
    groups: list[SliceGroup] = []
    for time_series in sorted(slices, key=_get_acquisition_order):
        if group := next((group for group in groups if _can_share_stack(group[0], time_series)), None):
            group.append(time_series)
        else:
            groups.append([time_series])
    contiguous_groups = []
    for group in groups:
        normal = group[0].plane.normal
        group.sort(key=lambda time_series: time_series.plane.centre @ normal)
        positions = [time_series.plane.centre @ normal for time_series in group]
        boundaries = [0, *(np.flatnonzero(np.diff(positions) > _MAX_SLICE_OFFSET_MM) + 1), len(group)]
        contiguous_groups += [group[start:stop] for start, stop in pairwise(boundaries)]
    return contiguous_groups


def _get_acquisition_type(time_series: SliceTimeSeries) -> Hashable:
    series = time_series.series
    technique = series.technique or time_series.described_technique
    return series.modality, time_series.timing, technique, series.is_derived, mentions_stress(series.description)


def _can_share_stack(first: SliceTimeSeries, second: SliceTimeSeries) -> bool:
    if _get_acquisition_type(first) != _get_acquisition_type(second):
        return False
    contrast_pairs = (
        (first.series.echo_time_ms, second.series.echo_time_ms),
        (first.series.flip_angle_degrees, second.series.flip_angle_degrees),
    )
    offset = first.plane.centre - second.plane.centre
    normal_offset = offset @ first.plane.normal
    in_plane_offset = np.linalg.norm(offset - normal_offset * first.plane.normal)
    shear_allowance = abs(normal_offset) * (first.series.uid == second.series.uid)  # a tilted gantry shears a series
    return in_plane_offset < _MAX_SLICE_OFFSET_MM + shear_allowance and all(
        max(pair) <= _MAX_CONTRAST_RATIO * min(pair) or not min(pair) for pair in contrast_pairs
    )


def _assign_slice_indices(slices: SliceGroup) -> SliceIndices:
    """Give `slices` that are closer than about half the slice spacing the same index."""
    normal = slices[0].plane.normal
    positions = {time_series: time_series.plane.centre @ normal for time_series in slices}
    spacings = [
        spacing
        for group in group_by(slices, lambda time_series: (time_series.series.uid, time_series.frames[0].path.parent))
        for spacing in np.diff([positions[time_series] for time_series in group])
        if spacing > POSITION_TOLERANCE_MM
    ]
    thickness = float(np.median([time_series.plane.thickness for time_series in slices]))
    slice_spacing = min(float(np.percentile(spacings, 25)), 1.6 * thickness) if spacings else thickness
    return dict(zip(slices, cluster_values(list(positions.values()), 0.55 * slice_spacing), strict=True))


def _split_acquisitions(slices: SliceGroup, indices: SliceIndices) -> list[SliceGroup]:
    """Split `slices` that cover most slice indices more than once: rest and stress, two visits, or two patients.

    The first partition that keeps the most slices is used.
    """
    if not _is_mostly_repeated(slices, indices):
        return [slices]
    slices = sorted(slices, key=_get_acquisition_order)
    prefix_length = len(Path(os.path.commonpath([time_series.frames[0].path for time_series in slices])).parts)
    repeat_indices = {
        time_series: repeat_index
        for repeats in group_by(slices, indices.__getitem__)
        for repeat_index, time_series in enumerate(repeats)
    }
    strategies: list[Callable[[], list[SliceGroup]]] = [
        lambda: group_by(slices, lambda item: item.frames[0].path.parts[prefix_length : prefix_length + 1]),
        lambda: group_by(slices, lambda item: strip_numbers(item.series.description)),
        lambda: _split_by_acquisition_order(slices, indices),
        lambda: group_by(slices, repeat_indices.__getitem__),
    ]
    best_groups, best_count = [slices], 0
    for strategy in strategies:
        groups = _merge_small_groups(strategy(), indices)
        if len(groups) > 1 and (kept_count := sum(_count_positions(group, indices) for group in groups)) > best_count:
            best_groups, best_count = groups, kept_count
        if best_count == len(slices):
            break
    return (
        [part for group in best_groups for part in _split_acquisitions(group, indices)] if best_count else best_groups
    )


def _count_positions(slices: Iterable[SliceTimeSeries], indices: SliceIndices) -> int:
    return len({indices[time_series] for time_series in slices})


def _is_mostly_repeated(slices: SliceGroup, indices: SliceIndices) -> bool:
    groups = group_by(slices, indices.__getitem__)
    return len(groups) > 1 and sum(len(repeats) > 1 for repeats in groups) > len(groups) / 2


def _split_by_acquisition_order(slices: SliceGroup, indices: SliceIndices) -> list[SliceGroup]:
    """Split `slices` recursively where the most are kept, preferring the largest jump in series numbers."""
    if not _is_mostly_repeated(slices, indices):
        return [slices]

    def score_boundary(boundary: int) -> tuple[int, int]:
        kept_count = _count_positions(slices[:boundary], indices) + _count_positions(slices[boundary:], indices)
        return kept_count, slices[boundary].series.number - slices[boundary - 1].series.number

    boundary = max(range(1, len(slices)), key=score_boundary)
    return [
        group for half in (slices[:boundary], slices[boundary:]) for group in _split_by_acquisition_order(half, indices)
    ]


def _merge_small_groups(groups: list[SliceGroup], indices: SliceIndices) -> list[SliceGroup]:
    """Merge each of `groups` that covers at most half of the slice indices into a larger group.

    That is the last larger group acquired before it, or the first if there is none.
    """
    max_small_count = max(1, _count_positions(chain(*groups), indices) / 2)
    large_groups = [list(group) for group in groups if _count_positions(group, indices) > max_small_count]
    for group in groups:
        if large_groups and _count_positions(group, indices) <= max_small_count:
            order = _get_acquisition_order(group[0])
            earlier_groups = [large for large in large_groups if _get_acquisition_order(large[0]) <= order]
            (earlier_groups[-1] if earlier_groups else large_groups[0]).extend(group)
    return large_groups
