"""The frames of one slice over time, and their alignment across slices by trigger time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.io.image_frame import Gating, ImageFrame, Plane, Series
from sshnn_components.io.series_descriptions import guess_technique

Timing = Literal["still", "cine", "untimed", "repeated"]

#: A cine that was reduced to key frames, such as ED and ES, has at most this many.
MAX_KEY_FRAME_COUNT = 3
_CINE_INTERVAL_RANGE_MS = (4, 200)  # perfusion has one frame per beat, and a map's trigger time only jitters
_MAX_KEY_FRAME_INTERVAL_MS = 600
_MAX_RR_RATIO = 4 / 3  # between two slices that each cover a whole cardiac cycle
_MAX_INTERVAL_RATIO = 1.5  # to the median interval. A missing frame doubles an interval.
_SYSTOLE_MS = 400


@dataclass(frozen=True, eq=False)
class SliceTimeSeries:
    """The frames of one acquisition at one position, in temporal order."""

    frames: tuple[ImageFrame, ...]

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def plane(self) -> Plane:
        return self.frames[0].plane

    @property
    def gating(self) -> Gating:
        return self.frames[0].gating

    @cached_property
    def series(self) -> Series:
        return min((frame.series for frame in self.frames), key=lambda series: series.number)

    @cached_property
    def trigger_times_ms(self) -> np.ndarray:
        return np.array([frame.trigger_ms or 0.0 for frame in self.frames])

    @cached_property
    def intervals_ms(self) -> np.ndarray:
        return np.diff(self.trigger_times_ms)

    @cached_property
    def median_interval_ms(self) -> float:
        return float(np.median(self.intervals_ms)) if len(self) > 1 else 0.0

    @property
    def duration_ms(self) -> float:
        return len(self) * self.median_interval_ms

    @cached_property
    def timing(self) -> Timing:
        """Absent or all-zero trigger times give "untimed", and those that are not a cine's give "repeated"."""
        if len(self) == 1:
            return "still"
        if not self.trigger_times_ms.any():
            return "untimed"
        min_interval_ms, max_interval_ms = _CINE_INTERVAL_RANGE_MS
        max_interval_ms = _MAX_KEY_FRAME_INTERVAL_MS if len(self) <= MAX_KEY_FRAME_COUNT else max_interval_ms
        return "cine" if min_interval_ms <= self.median_interval_ms <= max_interval_ms else "repeated"

    @property
    def has_trigger_times(self) -> bool:
        """Whether it is a cine whose trigger times come from the scanner."""
        return self.timing == "cine" and not self.frames[0].has_synthetic_trigger

    @property
    def has_gap(self) -> bool:
        """Whether its trigger times, or else its temporal positions, skip a frame."""
        positions = [frame.sequence_numbers.temporal_position for frame in self.frames]
        intervals = self.intervals_ms if self.has_trigger_times else np.diff(positions)
        return len(self) > 2 and bool(
            intervals.max() > _MAX_INTERVAL_RATIO * np.quantile(intervals, 0.5, method="lower")
        )

    @cached_property
    def described_technique(self) -> str | None:
        """The technique that the series description names, unless the timing rules it out."""
        is_gated_cine = self.has_trigger_times or 1 < self.gating.phase_count == len(self)
        is_described_as_cine = self.timing != "still" and "cine" in self.series.description
        return guess_technique(self.series.description, is_gated_cine or is_described_as_cine)


def align_phases(slices: Sequence[SliceTimeSeries]) -> np.ndarray:
    """Return the frame index of each slice at each phase, as (slices, phases).

    The phases are those of a slice with the most common frame count, up to the last that every slice covers.

    Raises:
        InputError: if frames are missing before the end of a slice, or a slice is too short to contain end-systole.
    """
    frame_counts = [len(time_series) for time_series in slices]
    modal_count = max(set(frame_counts), key=lambda count: (frame_counts.count(count), count))
    candidates = sorted((item for item in slices if len(item) == modal_count), key=lambda item: item.duration_ms)
    reference = candidates[len(candidates) // 2]
    median_start_ms = float(np.median([time_series.trigger_times_ms[0] for time_series in slices]))
    indices = [_match_frames(time_series, reference) for time_series in slices]
    phase_count = min(map(len, indices))
    max_duration_ms = max(time_series.duration_ms for time_series in slices)
    is_too_short = (
        reference.has_trigger_times
        and len(set(frame_counts)) > 1
        and phase_count * reference.median_interval_ms < min(_SYSTOLE_MS, 0.45 * max_duration_ms)
    )
    if is_too_short or any(_lacks_frames(time_series, reference, median_start_ms) for time_series in slices):
        raise InputError(f"its slices have different numbers of phases, {frame_counts}, and files are missing")
    return np.array([slice_indices[:phase_count] for slice_indices in indices])


def _lacks_frames(time_series: SliceTimeSeries, reference: SliceTimeSeries, median_start_ms: float) -> bool:
    """Return whether `time_series` lacks frames that alignment cannot do without."""
    if len(time_series) == len(reference) and (reference.has_gap or len(reference) <= MAX_KEY_FRAME_COUNT):
        return False  # the same subset of phases was exported for every slice
    if time_series.has_gap:
        return True
    if len(time_series) >= len(reference) or len(time_series) == time_series.gating.phase_count:
        return False
    if time_series.has_trigger_times:
        return time_series.trigger_times_ms[0] - median_start_ms > 0.75 * time_series.median_interval_ms
    return len(time_series) < time_series.gating.phase_count


def _match_frames(time_series: SliceTimeSeries, reference: SliceTimeSeries) -> np.ndarray:
    """Return the index of the frame of `time_series` that matches each frame of `reference`, until either ends."""
    if _cover_same_cycle(time_series, reference):
        return np.rint(np.arange(len(reference)) * len(time_series) / len(reference)).astype(int) % len(time_series)
    times_ms, reference_times_ms = time_series.trigger_times_ms, reference.trigger_times_ms
    covered_times_ms = reference_times_ms[reference_times_ms <= times_ms[-1] + 0.75 * time_series.median_interval_ms]
    return np.searchsorted((times_ms[:-1] + times_ms[1:]) / 2, covered_times_ms)


def _cover_same_cycle(first: SliceTimeSeries, second: SliceTimeSeries) -> bool:
    """Return whether frames correspond by their fraction of the cardiac cycle, and not by their trigger time.

    Retrospective gating divides each slice's own R-R interval into phases, so durations agree better than intervals.
    Prospective gating samples at a fixed interval until the beat ends, so intervals agree better than durations.
    """
    if not (first.has_trigger_times and second.has_trigger_times):
        return True
    if len(first) == len(second) <= MAX_KEY_FRAME_COUNT:
        return True
    duration_mismatch = abs(np.log(first.duration_ms / second.duration_ms))
    interval_mismatch = abs(np.log(first.median_interval_ms / second.median_interval_ms))
    start_offset_ms = abs(first.trigger_times_ms[0] - second.trigger_times_ms[0])
    return bool(
        start_offset_ms <= max(first.median_interval_ms, second.median_interval_ms)
        and duration_mismatch < np.log(_MAX_RR_RATIO)
        and (len(first) == len(second) or duration_mismatch < interval_mismatch)
    )
