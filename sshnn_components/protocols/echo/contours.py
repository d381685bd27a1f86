"""Echo measurements beyond the LV's volumes: longitudinal shortening, the volume curve, and the atrium's volume."""

from itertools import product

import numpy as np

from sshnn_components.flags import define_flag
from sshnn_components.metrics.simpson import compute_simpson_volume
from sshnn_components.protocols.echo.recordings import get_beat_discs, get_discs
from sshnn_components.protocols.phases import get_declared_phases
from sshnn_components.protocols.records import (
    Acquisition,
    CaseMeasurements,
    FrameMeasurements,
    MeasuredFrame,
    VolumeCurve,
)

SHORTENING_COLUMN, ATRIUM_COLUMN = "lv_contour_longitudinal_shortening_percent", "la_esv_ml"
ATRIUM_OUTSIDE_SECTOR = define_flag(
    "atrium_outside_sector", "LA extends outside the sector, no LA volume", is_warning=False
)


def add_contour_values(case: CaseMeasurements, has_atrium: bool) -> None:
    """Add the shortening and the atrium's volume to `case`, as means over views and beats, and calibrate its curves.

    `has_atrium` is whether the model segments the left atrium.
    """
    acquisitions = case.acquisitions
    if "lv_ef_percent" in case.values:
        views = [get_beat_discs(acquisition.beats) for acquisition in acquisitions]
        length_ratio = np.mean([np.mean([es["contour"] / ed["contour"] for ed, es in beats]) for beats in views])
        case.values[SHORTENING_COLUMN] = 100 * float(1 - length_ratio)
    es_frames = list(map(_get_es_frames, acquisitions))
    atria = [[discs for frame in frames if (discs := get_discs(frame, "atrium"))] for frames in es_frames]
    if all(atria):
        case.values[ATRIUM_COLUMN] = float(np.mean([compute_simpson_volume(pairing) for pairing in product(*atria)]))
    elif has_atrium and all(es_frames):
        case.flags.append(ATRIUM_OUTSIDE_SECTOR())
    for acquisition in acquisitions:
        if curve := acquisition.curve:
            _calibrate_curve(
                curve, next(r.measurements for record, r in acquisition.members if record.name == curve.scan_name)
            )


def _get_es_frames(acquisition: Acquisition) -> list[MeasuredFrame]:
    declared_frame = get_declared_phases(acquisition.members).get("ES")
    return [es for _, es in acquisition.beats] or ([declared_frame] if declared_frame else [])


def _calibrate_curve(curve: VolumeCurve, measurements: FrameMeasurements) -> None:
    """Scale every frame's approximate volume, so that the curve meets the single-plane volumes at ED and ES."""
    anchors = sorted(
        (measurements.curve[int(frame_index)], compute_simpson_volume([discs]))
        for frame_index, discs in measurements.details["discs"].items()
        if discs
    )
    approximate, exact = np.transpose(anchors or [(1, 1)])
    curve.lv_volumes = (np.interp(measurements.curve, approximate, exact / approximate) * measurements.curve).tolist()
    curve.series = {"lv_volume_ml": curve.lv_volumes} | curve.series
