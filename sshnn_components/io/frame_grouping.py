"""Grouping an examination's frames into time series, by orientation, position, contrast and trigger time."""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

import numpy as np

from sshnn_components.grouping import group_by
from sshnn_components.io.image_frame import ImageFrame
from sshnn_components.io.series_descriptions import strip_numbers
from sshnn_components.io.time_series import MAX_KEY_FRAME_COUNT, SliceTimeSeries

POSITION_TOLERANCE_MM = 0.1
_MIN_PARALLEL_COSINE = np.cos(np.radians(1))


def group_by_orientation(frames: Sequence[ImageFrame]) -> list[list[ImageFrame]]:
    """Return the groups of `frames` that are parallel to 1°."""
    groups: list[list[ImageFrame]] = []
    normals = np.empty((0, 3))
    for group in group_by(frames, lambda frame: frame.plane.orientation):
        matches = np.flatnonzero(np.abs(normals @ group[0].plane.normal) > _MIN_PARALLEL_COSINE)
        if len(matches):
            groups[matches[0]] += group
        else:
            groups.append(group)
            normals = np.vstack([normals, group[0].plane.normal])
    return groups


def group_by_position(frames: list[ImageFrame]) -> list[list[ImageFrame]]:
    """Return the groups of parallel `frames` that have one position, size and contrast."""
    normal = max(frames[0].plane.normal, -frames[0].plane.normal, key=tuple)
    positions = {plane: plane.centre @ normal for plane in {frame.plane for frame in frames}}
    clusters = dict(zip(positions, cluster_values(list(positions.values()), POSITION_TOLERANCE_MM), strict=True))

    def get_key(frame: ImageFrame) -> Hashable:
        series = frame.series
        contrast = strip_numbers(series.description), series.technique, series.is_derived, series.flip_angle_degrees
        return clusters[frame.plane], frame.plane.size, contrast

    return group_by(frames, get_key)


def cluster_values(values: Sequence[float], max_width: float) -> list[int]:
    """Return the cluster index of each of `values`, ascending. No cluster is wider than `max_width`."""
    cluster_indices, cluster_start, cluster_index = [0] * len(values), -np.inf, -1
    for index in np.argsort(values).tolist():
        if values[index] - cluster_start > max_width:
            cluster_start, cluster_index = values[index], cluster_index + 1
        cluster_indices[index] = cluster_index
    return cluster_indices


def select_heartbeat(frames: list[ImageFrame]) -> list[ImageFrame]:
    """Return one complete heartbeat if `frames` are a triggered real-time cine, and otherwise all of them.

    Args:
        frames: those of one series at one position.
    """
    if len(frames) <= MAX_KEY_FRAME_COUNT or any(frame.trigger_ms is None for frame in frames):
        return frames
    ordered = sorted(frames, key=lambda frame: frame.sequence_numbers[1:])
    numbers = [sum(frame.sequence_numbers[1:]) for frame in ordered]
    times_ms = np.array([frame.trigger_ms for frame in ordered], float)
    intervals_ms = np.diff(times_ms)
    if len(set(numbers)) < len(numbers) or not (intervals_ms > 0).any():
        return frames
    interval_ms = float(np.median(intervals_ms[intervals_ms > 0]))
    rr_interval_ms = ordered[0].gating.rr_interval_ms
    if (intervals_ms > 0).all():  # trigger times count on from the first R wave
        has_several_beats = 0 < 4 * interval_ms < rr_interval_ms < times_ms[-1] / 1.5
        return ordered[: np.searchsorted(times_ms, rr_interval_ms)] or frames if has_several_beats else frames

    boundaries = [0, *(np.flatnonzero(intervals_ms <= 0) + 1), len(ordered)]
    beats = [ordered[start:stop] for start, stop in pairwise(boundaries)]
    is_continuous = (
        np.ptp(numbers) < 1.2 * len(numbers)
        and np.mean(np.abs(intervals_ms[intervals_ms > 0] / interval_ms - 1) < 0.5) > 0.9
        and len({frame.acquisition_number for frame in ordered}) != len(beats)
    )
    if not is_continuous or len(ordered) * interval_ms < 1.1 * (np.ptp(times_ms) + interval_ms):
        return frames
    # A beat is complete if it starts at an R wave and another follows. The last may end early.
    triggered = [beat for beat in beats if (beat[0].trigger_ms or 0) < times_ms.min() + interval_ms]
    complete = [
        beat
        for beat in triggered
        if len(beat) > MAX_KEY_FRAME_COUNT
        and (beat is not beats[-1] or (beat[-1].trigger_ms or 0) >= 0.9 * times_ms.max())
    ]
    return sorted(complete, key=len)[(len(complete) - 1) // 2] if complete else frames


def split_time_series(frames: list[ImageFrame]) -> list[SliceTimeSeries]:
    """Split `frames`, which have one position, into the fewest valid time series."""
    frames = sorted(frames, key=lambda f: (f.trigger_ms or 0, f.series.number, f.sequence_numbers, f.path))
    if _is_time_series(frames):
        return [SliceTimeSeries(tuple(frames))]
    keys: list[Callable[[ImageFrame], Hashable]] = [
        lambda frame: frame.series.uid,
        lambda frame: frame.path.parent,
        lambda frame: (frame.series.uid, frame.path.parent),
        lambda frame: (frame.series.uid, frame.path.parent, frame.acquisition_number),
    ]
    if partitions := [
        groups for groups in (group_by(frames, key) for key in keys) if all(map(_is_time_series, groups))
    ]:
        return [SliceTimeSeries(tuple(group)) for group in min(partitions, key=len)]
    # Only their order distinguishes the acquisitions, so the nth frame at each trigger time joins the nth series.
    repeats = group_by(frames, lambda frame: frame.trigger_ms)
    return [
        SliceTimeSeries(tuple(group[index] for group in repeats if index < len(group)))
        for index in range(max(map(len, repeats)))
    ]


def _is_time_series(frames: list[ImageFrame]) -> bool:
    """Return whether `frames`, sorted by trigger time, are consecutive, with no two at one time."""
    time_series = SliceTimeSeries(tuple(frames))
    intervals_ms, median_interval_ms = time_series.intervals_ms, time_series.median_interval_ms
    is_one_series = len({frame.series.uid for frame in frames}) == 1
    if time_series.timing == "cine":
        return bool(intervals_ms.min() > 0.3 * median_interval_ms) and (is_one_series or len(frames) > 2)
    is_numbered = len({frame.sequence_numbers for frame in frames}) == len(frames)
    # A map's trigger time only jitters, and perfusion's advances by a beat. Anything between is two interleaved cines.
    return is_one_series and is_numbered and bool(intervals_ms.sum() < 50 or median_interval_ms > 100)
