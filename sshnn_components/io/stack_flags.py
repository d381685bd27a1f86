"""Flags on how a stack was acquired and assembled."""

from collections.abc import Iterator

import numpy as np
from scipy import fft

from sshnn_components.errors import InputError
from sshnn_components.flags import Flag, define_flag
from sshnn_components.grouping import group_by
from sshnn_components.io.reader import read_scan
from sshnn_components.io.stack import Stack
from sshnn_components.io.time_series import MAX_KEY_FRAME_COUNT

REPEATED_ACQUISITION = define_flag(
    "slice_reacquired", "slice {slice_number} reacquired, later acquisition used", is_warning=False
)
UNGATED_CINE = define_flag("ungated_cine", "ungated cine, slices not synchronised")
PHASES_TRUNCATED = define_flag(
    "phases_truncated",
    "cine truncated to the {phase_count} phases common to all slices",
    is_warning=False,
)
MISSING_PHASES = define_flag("missing_phases", "slice {slice_number} has {frame_count} of {expected_count} phases")
MIXED_FRAMES_OF_REFERENCE = define_flag(
    "mixed_frames_of_reference",
    "slices have {reference_count} frames of reference, positions may be inconsistent",
)
UNREADABLE_FILES = define_flag("unreadable_files", "stack may be incomplete (unreadable files: {file_count})")
DESCRIBED_AS_OTHER_TECHNIQUE = define_flag("described_as_other_technique", "series description suggests {technique}")

_MAX_SINGLE_BEAT_MS = 1300  # longer trigger times may count from the start of an ungated acquisition
_MIN_MOTION_CORRELATION = 0.1  # below this, two slices have no motion in common
_MIN_SLICE_PAIR_COUNT = 3


def check_stack(stack: Stack) -> Iterator[Flag]:
    """Yield the flags on the frames of reference, technique, phases and gating of `stack`."""
    if (reference_count := _count_frames_of_reference(stack)) > 1:
        yield MIXED_FRAMES_OF_REFERENCE(reference_count=reference_count)
    if stack.timing == "cine" and (technique := stack.slices[0].described_technique):  # timing cannot rule it out
        yield DESCRIBED_AS_OTHER_TECHNIQUE(technique=technique)
    try:
        yield from _check_phases(stack)
        if not _is_gated(stack):
            yield UNGATED_CINE()
    except InputError:
        return  # raised again, and reported, when the stack is read


def _count_frames_of_reference(stack: Stack) -> int:
    """Return the number of FrameOfReferenceUIDs, or 0 if an anonymiser has assigned them per file."""
    files = {frame.path: frame for frame in stack.frames if frame.frame_of_reference_uid}.values()
    reference_count = len({frame.frame_of_reference_uid for frame in files})
    varies_within_series = any(  # a series has one frame of reference (PS3.3 C.7.4.1.1.1)
        len({frame.frame_of_reference_uid for frame in series_files}) == len(series_files) > 1
        for series_files in group_by(files, lambda frame: frame.series.uid)
    )
    return 0 if varies_within_series or reference_count == len(files) >= len(stack.slices) else reference_count


def _check_phases(stack: Stack) -> Iterator[Flag]:
    if len({len(time_series) for time_series in stack.slices}) > 1:
        for slice_number, time_series in enumerate(stack.slices, 1):
            if len(time_series) < (expected_count := time_series.gating.phase_count):
                yield MISSING_PHASES(
                    slice_number=slice_number, frame_count=len(time_series), expected_count=expected_count
                )
                break
    used_fractions = [
        (indices.max() + 1) / len(time_series)
        for time_series, indices in zip(stack.slices, stack.frame_indices, strict=True)
        if time_series.has_trigger_times
    ]
    if min(used_fractions, default=1) < 0.85:
        yield PHASES_TRUNCATED(phase_count=stack.shape[3])


def _is_gated(stack: Stack) -> bool:
    """Return whether the slices are synchronised. Pixels are read only if trigger times do not show it."""
    first_slice = stack.slices[0]
    if stack.series.modality != "MR" or len(stack.slices) == 1 or stack.shape[3] <= MAX_KEY_FRAME_COUNT:
        return True
    if stack.timing != "untimed" and (
        not first_slice.has_trigger_times or first_slice.duration_ms < _MAX_SINGLE_BEAT_MS
    ):
        return True
    fraction = measure_synchrony(read_scan(stack).voxels)
    if fraction is not None and not 0.5 <= fraction < 0.75:
        return fraction >= 0.75
    first_frame = first_slice.frames[0]
    has_numbered_phases = first_frame.trigger_ms == 0 and first_frame.sequence_numbers.temporal_position > 0
    return any(first_slice.gating) or has_numbered_phases


def measure_synchrony(voxels: np.ndarray) -> float | None:
    """Return the fraction of adjacent slice pairs whose motion correlates best at about zero lag.

    Args:
        voxels: (columns, rows, slices, phases).

    Returns:
        None if too few pairs have motion in common.
    """
    stride = max(1, min(voxels.shape[:2]) // 96)
    signals = voxels[::stride, ::stride].reshape(-1, *voxels.shape[2:])
    signals = signals - signals.mean(axis=2, keepdims=True)
    spectra = fft.rfft(signals / np.maximum(np.linalg.norm(signals, axis=(0, 2), keepdims=True), 1e-6))
    correlations = fft.irfft((spectra[:, :-1] * spectra[:, 1:].conj()).sum(axis=0), voxels.shape[3])  # (pairs, lags)
    correlations = correlations[correlations.max(axis=1) > _MIN_MOTION_CORRELATION]
    if len(correlations) < _MIN_SLICE_PAIR_COUNT:
        return None
    return float(np.mean(correlations[:, 0] > 0.8 * correlations.max(axis=1)))
