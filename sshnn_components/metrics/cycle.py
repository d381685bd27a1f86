"""Beats and rates from a ventricle's volume curve."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

_MIN_PROMINENCE = 0.22  # of the curve's range. A smaller one is noise, or diastasis.
_MIN_PROMINENCE_OF_MAX = 0.05  # of the largest volume
_MAX_ESV_FRACTION = 0.7  # of the EDV, for a systole that no filling follows
_VOLUME_TOLERANCE = 0.15  # of the curve's range
#: An extremum at the curve's end is complete if the slope there is under this fraction of the steepest.
#: Ejection starts fast and ends slowly.
_MAX_ED_SLOPE, _MAX_ES_SLOPE = 0.7, 0.6
_MAX_PLATEAU_SLOPE = 0.4  # of the steepest
_MIN_FRAME_COUNT, _MAX_FRAME_MS = 10, 80  # of a curve whose slopes are meaningful
_FIT_WINDOW_MS = 200  # for one slope
_MIN_STROKE_FRACTION = 0.6  # of the curve's range


class Extremum(NamedTuple):
    """A peak or a trough of a volume curve."""

    frame_index: int
    is_peak: bool
    is_complete: bool  # False if the recording starts or stops before the true extremum


def find_extrema(curve: Sequence[float]) -> list[Extremum]:
    """Return the alternating peaks and troughs of `curve`. Zero volumes are interpolated, as missed frames."""
    volumes = np.asarray(curve, float)
    valid_indices = np.flatnonzero(volumes > 0)
    if len(valid_indices) < 3:
        return []
    volumes = np.interp(np.arange(len(volumes)), valid_indices, volumes[valid_indices])
    smoothed = ndimage.convolve1d(np.pad(volumes, 1, "reflect", reflect_type="odd"), [0.25, 0.5, 0.25])[1:-1]
    smoothed = smoothed if len(volumes) > 8 else volumes
    prominence = max(_MIN_PROMINENCE * np.ptp(smoothed), _MIN_PROMINENCE_OF_MAX * smoothed.max())
    indices = _find_extremum_indices(smoothed, prominence)
    if len(indices) < 2:
        return []
    tolerance, first_is_peak = _VOLUME_TOLERANCE * np.ptp(smoothed), smoothed[indices[0]] > smoothed[indices[1]]
    extrema = [Extremum(index, (position % 2 == 0) == first_is_peak, True) for position, index in enumerate(indices)]
    for end, neighbour, direction in ((0, 1, -1), (-1, -2, 1)):
        extremum, sign = extrema[end], 1 if extrema[end].is_peak else -1
        segment = sign * smoothed[indices[neighbour] :: direction]
        has_reversed = segment.max() - segment[-1] > tolerance / 2
        other_extrema = [
            sign * smoothed[e.frame_index] for e in extrema if e.is_peak == extremum.is_peak and e != extremum
        ]
        if len(other_extrema) > 1:
            is_complete = has_reversed or segment.max() > np.median(other_extrema) - tolerance
        else:
            # A ventricle pauses half full in diastasis, so a curve whose filling stops may not have reached ED.
            max_slope = _MAX_ED_SLOPE if extremum.is_peak else _MAX_ES_SLOPE
            is_slow = extremum.is_peak == (end == 0) and _ends_slowly(segment, max_slope)
            matches_other = bool(other_extrema) and abs(segment.max() - other_extrema[0]) < tolerance
            is_complete = has_reversed or is_slow or (matches_other and (len(smoothed) <= 5 or _has_slow_end(smoothed)))
        extrema[end] = extremum._replace(is_complete=bool(is_complete))
    return extrema


def spans_systole(curve: Sequence[float]) -> bool:
    """Return whether the `curve` of a gated cine contains both ED and ES.

    A whole cycle may be steep at both ends, since the R wave follows atrial contraction. It differs from a section
    around ES by a plateau, in diastasis or at ED, in the upper two thirds of its range.
    """
    extrema = find_extrema(curve)
    if len({extremum.is_peak for extremum in extrema if extremum.is_complete}) == 2:
        return True
    volumes = np.asarray(curve, float)
    if len(extrema) < 3 or not _is_one_cycle(volumes):
        return False
    slopes = np.abs(np.diff(volumes))
    is_high = np.minimum(volumes[:-1], volumes[1:]) > volumes.min() + np.ptp(volumes) / 3
    return bool((slopes[is_high] < _MAX_PLATEAU_SLOPE * slopes.max()).any())


def find_beats(curve: Sequence[float]) -> list[tuple[int, int]]:
    """Return the ED and ES frame indices of each complete systole in `curve`.

    A curve that only falls may be a complete systole, or part of one with noise at its ends. It counts as complete
    only if it falls by 30 % or more.
    """
    pairs = list(pairwise(find_extrema(curve)))
    beats = [(ed.frame_index, es.frame_index) for ed, es in pairs if ed.is_peak and ed.is_complete and es.is_complete]
    max_filling = max((curve[ed.frame_index] - curve[es.frame_index] for es, ed in pairs if ed.is_peak), default=0)
    return [
        (ed, es)
        for ed, es in beats
        if max_filling > (curve[ed] - curve[es]) / 2 or curve[es] < _MAX_ESV_FRACTION * curve[ed]
    ]


def estimate_frames_per_beat(curve: Sequence[float], is_gated: bool) -> float | None:
    """Return the mean distance between peaks or troughs of `curve`, or its length if it `is_gated` and is one cycle."""
    extrema = [e for e in find_extrema(curve) if e.is_complete and 0 < e.frame_index < len(curve) - 1]
    for is_peak in (False, True)[: 2 - is_gated]:
        if len(indices := [extremum.frame_index for extremum in extrema if extremum.is_peak == is_peak]) > 1:
            return float(np.diff(indices).mean())
    return len(curve) if is_gated and _is_one_cycle(np.asarray(curve)) else None


def compute_peak_rates(curve: Sequence[float], frame_ms: float, is_gated: bool) -> tuple[float | None, float | None]:
    """Return the peak ejection and filling rates in ml/s, from local cubic fits, as means over beats.

    Args:
        curve: (T,) volumes in ml.
        frame_ms: the interval between frames.
        is_gated: whether `curve` may be one periodic cycle.
    """
    volumes = np.asarray(curve)
    if len(volumes) < _MIN_FRAME_COUNT or frame_ms > _MAX_FRAME_MS or not volumes.all():
        return None, None
    if is_periodic := is_gated and _is_one_cycle(volumes):
        volumes = np.roll(volumes, -volumes.argmax())
    radius = int(np.clip(_FIT_WINDOW_MS / frame_ms / 2, 2, (len(volumes) - 1) // 2))
    kernel = np.linalg.pinv(np.vander(np.arange(-radius, radius + 1) * frame_ms / 1000, 4, increasing=True))[1]
    padded = np.pad(volumes, radius, "wrap") if is_periodic else np.pad(volumes, radius, "reflect", reflect_type="odd")
    slopes = np.correlate(padded, kernel)
    rates: tuple[list[float], list[float]] = ([], [])
    for start, stop in pairwise(extremum.frame_index for extremum in find_extrema(volumes.tolist())):
        if abs(change := volumes[stop] - volumes[start]) > _MIN_STROKE_FRACTION * np.ptp(volumes):
            rates[int(change > 0)].append((np.sign(change) * slopes[start : stop + 1]).max())
    ejection_rate, filling_rate = (float(np.mean(beat_rates)) if beat_rates else None for beat_rates in rates)
    return ejection_rate, filling_rate


def _is_one_cycle(volumes: np.ndarray) -> bool:
    max_step = np.abs(np.diff(volumes)).max()
    is_closed = abs(volumes[0] - volumes[-1]) < max(1.2 * max_step, _MIN_PROMINENCE * np.ptp(volumes))
    return len(volumes) >= _MIN_FRAME_COUNT and bool(is_closed)


def _find_extremum_indices(volumes: np.ndarray, prominence: float) -> list[int]:
    """Return the indices from which `volumes` reverses by at least `prominence`, and the last running extremum."""
    indices: list[int] = []
    max_index = min_index = 0
    is_rising: bool | None = None
    for index, volume in enumerate(volumes):
        max_index = index if volume > volumes[max_index] else max_index
        min_index = index if volume < volumes[min_index] else min_index
        if is_rising is not False and volumes[max_index] - volume >= prominence:
            indices.append(max_index)
            is_rising, min_index = False, index
        elif is_rising is not True and volume - volumes[min_index] >= prominence:
            indices.append(min_index)
            is_rising, max_index = True, index
    return indices if is_rising is None else [*indices, max_index if is_rising else min_index]


def _has_slow_end(volumes: np.ndarray) -> bool:
    steps = np.abs(np.diff(volumes))
    return bool(min(steps[0], steps[-1]) < 0.85 * steps.max())


def _ends_slowly(segment: np.ndarray, max_slope_fraction: float) -> bool:
    """Return whether a rising `segment` ends at under `max_slope_fraction` of its steepest slope."""
    window = max(1, len(segment) // 5)
    slopes = segment[window:] - segment[:-window]
    return bool(slopes[-1] < max_slope_fraction * slopes.max())
