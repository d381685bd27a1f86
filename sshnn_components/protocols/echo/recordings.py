"""From an echo examination's clips to its row: the best recording of each view, and Simpson's method on each beat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import PurePosixPath

import numpy as np

from sshnn_components.flags import Flag
from sshnn_components.grouping import group_by
from sshnn_components.metrics.simpson import Discs, compute_simpson_volume
from sshnn_components.protocols import flags
from sshnn_components.protocols.phases import ONE_PHASE, PHASES, add_ejection, find_phases, get_declared_phases
from sshnn_components.protocols.records import CaseMeasurements, CaseMember, MeasuredFrame, collect_flags

BeatDiscs = tuple[Discs, Discs]  # at ED and at ES


@dataclass
class Recording:
    """One clip, or the files whose names declare them as one view's ED, ES and sequence."""

    members: list[CaseMember]

    @property
    def name(self) -> str:
        return PurePosixPath(self.members[0][0].name).name

    @property
    def view(self) -> str | None:
        return next(filter(None, (record.view or result.view for record, result in self.members)), None)

    @property
    def is_clip(self) -> bool:
        return any(len(result.measurements.curve) > 2 for _, result in self.members)

    @cached_property
    def beats(self) -> list[tuple[MeasuredFrame, MeasuredFrame]]:
        """Each beat's ED and ES. Declared phases override those of the volume curve."""
        phases = get_declared_phases(self.members) if self.is_clip else find_phases(self.members)
        if len(phases) == 2:
            return [(phases["ED"], phases["ES"])]
        return [
            (MeasuredFrame(result.measurements, ed), MeasuredFrame(result.measurements, es))
            for _, result in self.members
            for ed, es in result.measurements.details["beats"]
        ]

    @property
    def reference_frame(self) -> MeasuredFrame:
        """The frame whose areas the row reports."""
        if self.beats:
            return self.beats[0][0]
        return find_phases(self.members).get("ED") or MeasuredFrame(self.members[0][1].measurements, 0)


def group_recordings(members: Sequence[CaseMember]) -> list[Recording]:
    """Group one case's `members` by declared view. A scan whose name has no tags is a recording by itself."""
    return [Recording(group) for group in group_by(members, lambda m: m[0].view if m[0].is_tagged else m[0].name)]


def select_recordings(
    recordings: Sequence[Recording], find_blocking_flag: Callable[[Recording], Flag | None]
) -> tuple[list[Recording], list[str]]:
    """Return the best of `recordings` for each view, four-chamber first, and a line on each that is skipped.

    `find_blocking_flag` returns the flag that excludes a recording, or None.
    """

    def get_rank(recording: Recording) -> tuple[bool, int, float]:
        """A corrected mask has no uncertainty, and so ranks first."""
        uncertainty = np.mean([result.uncertainty or 0 for _, result in recording.members])
        return (
            bool(recording.beats),
            -sum(flag.is_warning for flag in collect_flags(recording.members)),
            -float(uncertainty),
        )

    usable = sorted((r for r in recordings if not find_blocking_flag(r)), key=get_rank, reverse=True)
    best = [group[0] for group in group_by(usable, lambda recording: recording.view)]
    selected = [r for r in best if bool(r.beats) == bool(best[0].beats) and (r.view or len(best) == 1)] or best[:1]
    selected.sort(key=lambda recording: recording.view != "4CH")

    def get_skip_reason(recording: Recording) -> str:
        if flag := find_blocking_flag(recording):
            return flag.message
        if recording.beats or not any(other.beats for other in selected):
            return f"another {recording.view or 'clip'} is better"
        return (flags.INCOMPLETE_SYSTOLE if recording.is_clip else ONE_PHASE)().message

    skipped = (recording for recording in recordings if not any(recording is other for other in selected))
    return selected, [f"{recording.name}: {get_skip_reason(recording)}" for recording in skipped]


def add_simpson_values(case: CaseMeasurements, recordings: Sequence[Recording]) -> None:
    """Add the LV's volumes and EF to `case`, as means over the beats of `recordings`.

    Two views are never simultaneous, so each beat of one is paired with each beat of the other.
    """
    case.values["method"] = "biplane" if len(recordings) == 2 else "single-plane"
    if not recordings[0].beats:
        _add_single_phase_values(case, recordings)
        return
    views = [get_beat_discs(recording.beats) for recording in recordings]
    if not all(views):
        add_ejection(case, "lv", None, None)
        return
    if not all(result.measurements.is_calibrated for _, result in case.members):
        views = [_normalize_length(beats) for beats in views]
    pairings = [tuple(zip(*pairing, strict=True)) for pairing in product(*views)]
    edv, esv = np.mean([list(map(compute_simpson_volume, pairing)) for pairing in pairings], axis=0).tolist()
    if add_ejection(case, "lv", edv, esv):
        for acquisition in case.acquisitions:
            beat_discs = (map(get_discs, beat) for beat in acquisition.beats)
            acquisition.beat_ef_percent = [_compute_ef([ed], [es]) if ed and es else None for ed, es in beat_discs]
        efs_by_view = [np.array([ef for ef in a.beat_ef_percent if ef is not None]) for a in case.acquisitions]
        beat_count = sum(map(len, views))
        squared_error = sum(((efs - efs.mean()) ** 2).sum() for efs in efs_by_view)
        degrees_of_freedom = beat_count - len(views)
        case.values |= {
            "lv_ef_percent": float(np.mean([_compute_ef(ed, es) for ed, es in pairings])),
            "lv_camus_ef_percent": float(np.mean([_compute_ef(ed, es, as_camus=True) for ed, es in pairings])),
            "beats": beat_count,
            "lv_ef_sd_percent": float(np.sqrt(squared_error / degrees_of_freedom)) if degrees_of_freedom else None,
        }


def _add_single_phase_values(case: CaseMeasurements, recordings: Sequence[Recording]) -> None:
    if any(recording.is_clip for recording in recordings):
        case.flags.append(flags.INCOMPLETE_SYSTOLE())
        return
    case.flags.append(ONE_PHASE())
    for phase, column in zip(PHASES, ("lv_edv_ml", "lv_esv_ml"), strict=True):
        frames = (get_declared_phases(recording.members).get(phase) for recording in recordings)
        views = [discs for frame in frames if frame and (discs := get_discs(frame))]
        case.values[column] = compute_simpson_volume(views) if len(views) == len(recordings) else None


def get_discs(frame: MeasuredFrame, key: str = "discs") -> Discs | None:
    """Return the LV's discs in `frame`, or the left atrium's if `key` is "atrium"."""
    return frame.measurements.details[key].get(str(frame.frame_index))


def get_beat_discs(beats: Sequence[tuple[MeasuredFrame, MeasuredFrame]]) -> list[BeatDiscs]:
    """Return the LV's discs for those of `beats` that have an LV in both frames."""
    return [(ed, es) for ed, es in (map(get_discs, beat) for beat in beats) if ed and es]


def _compute_ef(ed_views: Sequence[Discs], es_views: Sequence[Discs], as_camus: bool = False) -> float:
    edv = compute_simpson_volume(ed_views, es_views if as_camus else ())
    esv = compute_simpson_volume(es_views, ed_views if as_camus else ())
    return 100 * (edv - esv) / edv


def _normalize_length(beats: list[BeatDiscs]) -> list[BeatDiscs]:
    """Scale an uncalibrated view to a mean ED length of 100, since the LV is equally long in both views."""
    scale = 100 / float(np.mean([ed["length"] for ed, _ in beats]))

    def scale_discs(discs: Discs) -> Discs:
        diameters = [scale * diameter for diameter in discs["diameters"]]
        return Discs(length=scale * discs["length"], diameters=diameters, contour=scale * discs["contour"])

    return [(scale_discs(ed), scale_discs(es)) for ed, es in beats]
