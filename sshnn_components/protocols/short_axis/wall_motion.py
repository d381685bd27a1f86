"""A short-axis case's wall thickness and thickening by segment, and its circumferential shortening."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.masks import crop_to_foreground
from sshnn_components.metrics.wall import SEGMENTS, Wall, compute_segment_thickness, measure_wall, split_into_levels
from sshnn_components.protocols.records import CaseMeasurements, MeasuredFrame
from sshnn_components.transforms import GridMapping

MAX_THICKNESS_COLUMN = "max_wall_thickness_mm"
SHORTENING_COLUMN = "lv_contour_circumferential_shortening_percent"
SEGMENT_COLUMNS = ["segment", "name", "ed_thickness_mm", "es_thickness_mm", "thickening_percent"]
_MIN_RV_DRIFT_DEGREES = 2  # the mean over ACDC's training patients is 17


def measure_frame_wall(
    classes: np.ndarray, base_first: bool, mapping: GridMapping, affine: np.ndarray, anatomy: Anatomy
) -> Wall | None:
    """Measure the wall in one frame.

    Args:
        classes: (Z, H, W) class indices in the view of `mapping`.
        base_first: whether slice 0 is at the basal end.
        mapping: the scan's grid mapping.
        affine: the file's affine.
        anatomy: the model's structures.
    """
    classes = crop_to_foreground(classes if base_first else classes[::-1], margin=1)
    flip_count = len(mapping.flips) + (not base_first)
    right_handed = bool(np.linalg.det(affine[:3, mapping.axes[1:]]) * (-1) ** flip_count > 0)
    cavity, myocardium, rv = (classes == (anatomy.get_class_index(role) or -1) for role in ("lv", "myocardium", "rv"))
    return measure_wall(cavity, myocardium, rv, mapping.spacing, right_handed)


def add_wall_values(case: CaseMeasurements, diastole: MeasuredFrame, systole: MeasuredFrame | None) -> None:
    """Add the wall values at `diastole` and `systole` to `case`.

    The levels are those at ED. The phases are compared in the slices that have a ring of myocardium in both.
    """
    ed, es = (frame and frame.measurements.details["walls"][frame.frame_index] for frame in (diastole, systole))
    if not ed:
        return
    case.values[MAX_THICKNESS_COLUMN] = ed["thickest"]
    ed_lengths, es_lengths = (
        {ring["depth"]: ring["circumference"] for ring in wall["slices"]} if wall else {} for wall in (ed, es)
    )
    if common_indices := ed_lengths.keys() & es_lengths.keys():
        ratios = [es_lengths[index] / ed_lengths[index] for index in common_indices]
        case.values[SHORTENING_COLUMN] = 100 * float(1 - np.mean(ratios))
    if ed["rv_drift"] is None or not (levels := split_into_levels(ed)):
        return
    walls = [wall for wall in (ed, es) if wall and wall["rv_drift"] is not None]
    mirrored = _is_mirrored(walls, diastole.measurements.details["oblique"])
    common_levels = [list(common_indices.intersection(level)) * (len(walls) > 1) for level in levels]
    ed_mm, es_mm = (compute_segment_thickness(wall, common_levels, mirrored) for wall in (ed, walls[-1]))
    thickening = [start and end and 100 * (end / start - 1) for start, end in zip(ed_mm, es_mm, strict=True)]
    rows = zip(count(1), SEGMENTS, compute_segment_thickness(ed, levels, mirrored), es_mm, thickening)
    case.segments = [dict(zip(SEGMENT_COLUMNS, row, strict=True)) for row in rows]


def _is_mirrored(walls: Sequence[Wall], is_oblique: bool) -> bool:
    """Return whether the affine mirrors the patient, which is assumed impossible if it `is_oblique`.

    A true short axis is oblique, so any other affine is synthetic, as ACDC's is. `walls` then decide: the RV extends
    towards its outflow tract, on the anterior side of the base.
    """
    return not is_oblique and float(np.mean([wall["rv_drift"] or 0 for wall in walls])) < -_MIN_RV_DRIFT_DEGREES
