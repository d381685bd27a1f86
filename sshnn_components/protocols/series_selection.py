"""Selecting the stacks of an examination that a protocol uses.

Timing, geometry and coded attributes decide. A series description only breaks the ties that they leave.
"""

from collections.abc import Sequence

import numpy as np

from sshnn_components.io import Stack
from sshnn_components.io.image_frame import NOT_MAGNITUDE
from sshnn_components.io.series_descriptions import mentions_other_view, mentions_short_axis

_OTHER_VIEW = "another view than the short axis"
_TYPICAL_LONG_AXIS = np.array([0.67, -0.62, -0.41])  # in LPS: left, anterior and inferior
_TYPICAL_ANGLE_DEGREES = 35  # between that axis and the normal of a short-axis stack
_MAX_ANGLE_DEGREES = 55  # a long-axis view's normal is at about 90°
_MIN_SLICE_COUNT = 3
_MAX_VOLUME_SPACING_MM = 3.5


def is_volume(stack: Stack) -> bool:
    """Return whether `stack` has as many and as thin slices as a 3D acquisition."""
    return len(stack.slices) >= 30 and float(np.median(np.abs(stack.slice_spacings_mm))) < _MAX_VOLUME_SPACING_MM


def select_short_axis_series(stacks: Sequence[Stack]) -> list[str | None]:
    """Return the reason to skip each of `stacks`, or None for those that rank and are oriented as the best one is."""
    reasons = [_find_disqualification(stack) for stack in stacks]
    candidates = [stack for stack, reason in zip(stacks, reasons, strict=True) if reason is None]
    if not candidates:
        return reasons
    best = max(candidates, key=lambda stack: (_rank_stack(stack), _rank_orientation(stack), len(stack.slices)))
    return [reason or _compare_with_best(stack, best) for stack, reason in zip(stacks, reasons, strict=True)]


def _measure_angle(stack: Stack, direction: np.ndarray = _TYPICAL_LONG_AXIS) -> float:
    """Return the angle between the normal of `stack` and `direction`, from 0 to 90°."""
    return float(np.degrees(np.arccos(min(1, abs(stack.plane.normal @ direction)))))


def _get_technique(stack: Stack) -> str | None:
    return stack.series.technique or stack.slices[0].described_technique


def _find_disqualification(stack: Stack) -> str | None:
    """Return why `stack` is no short-axis cine or still stack, whatever else the examination contains."""
    has_short_axis_geometry = len(stack.slices) >= _MIN_SLICE_COUNT and _measure_angle(stack) < _MAX_ANGLE_DEGREES
    if not has_short_axis_geometry and mentions_other_view(stack.series.description):
        return _OTHER_VIEW
    if stack.timing == "still":
        return "a 3D volume" if is_volume(stack) else NOT_MAGNITUDE if stack.series.technique == NOT_MAGNITUDE else None
    if technique := stack.series.technique if stack.timing == "cine" else _get_technique(stack):
        return technique
    return "its trigger times are not those of a cine" if stack.timing == "repeated" else None


def _rank_stack(stack: Stack) -> tuple[bool, ...]:
    return (
        stack.timing != "still",
        len(stack.slices) >= _MIN_SLICE_COUNT,
        stack.timing == "cine" or stack.slices[0].gating.phase_count == len(stack.slices[0]) > 1,
        not _get_technique(stack),
        not stack.series.is_derived,
    )


def _rank_orientation(stack: Stack) -> tuple[bool, ...]:
    description, is_typical = stack.series.description, _measure_angle(stack) < _TYPICAL_ANGLE_DEGREES
    return is_typical and not mentions_other_view(description), mentions_short_axis(description), is_typical


def _compare_with_best(stack: Stack, best: Stack) -> str | None:
    """Return why `stack` is skipped in favour of `best`, or None if it is as good."""
    angle_to_best = _measure_angle(stack, best.plane.normal)
    if angle_to_best > 40 and _measure_angle(stack) >= _TYPICAL_ANGLE_DEGREES:
        return _OTHER_VIEW
    if angle_to_best > 15 and mentions_other_view(stack.series.description):
        return _OTHER_VIEW
    if _rank_stack(stack) == _rank_stack(best):
        return None
    if technique := _get_technique(stack):
        return technique
    if stack.timing != "cine":
        return "not a cine"
    return "derived from other images" if stack.series.is_derived else "too few slices, and no part of the stack"


def select_volume_series(stacks: Sequence[Stack]) -> list[str | None]:
    """Return the reason to skip each of `stacks`, or None. Thick slices are used only if there is no 3D volume."""

    def rank_volume(stack: Stack) -> tuple[bool, bool, int]:
        return is_volume(stack), not stack.series.is_derived, 0 if is_volume(stack) else len(stack.slices)

    def find_disqualification(stack: Stack) -> str | None:
        if stack.timing != "still" and not is_volume(stack):
            return "a cine or other series in time, and not a 3D volume"
        return NOT_MAGNITUDE if stack.series.technique == NOT_MAGNITUDE else None

    best_rank = max((rank_volume(stack) for stack in stacks if not find_disqualification(stack)), default=None)
    return [
        find_disqualification(stack) or (None if rank_volume(stack) == best_rank else "not the 3D volume")
        for stack in stacks
    ]
