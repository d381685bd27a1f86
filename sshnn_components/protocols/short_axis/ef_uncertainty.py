"""The uncertainty of each ventricle's ejection fraction (EF), from the uncertainty of its volume in each slice.

An annotator labels a slice as a whole, so pixel errors within a slice are correlated, and slices are about independent.
The constants were fitted on ACDC's training and validation patients, so that the mean uncertainty equals the mean
absolute error.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from sshnn_components.flags import FlagLocation, define_flag
from sshnn_components.protocols.phases import PHASES
from sshnn_components.protocols.records import CaseMeasurements, EfUncertainty, MeasuredFrame, find_member

UNCERTAIN_EF = define_flag("uncertain_ef", "uncertain {ventricle} EF, check {phase} slice {slice_number}")
UNCERTAINTY_SUFFIX = "_ef_uncertainty_points"

_MAX_UNCERTAINTY_POINTS = 12  # lower limits also flag accurate EFs
_MIN_ERROR_PROBABILITY = 0.25  # lower values depend more on a network's calibration than on the image
_PIXEL_ERROR_FACTOR = 2.1
_OMITTED_SLICE_FRACTION = 0.15


def estimate_area_uncertainty(probability: np.ndarray) -> np.ndarray:
    """Return the (Z,) uncertainty of a ventricle's area in pixels, from its (Z, H, W) `probability`.

    It is proportional to the expected number of errors among the ambiguous pixels. A slice just beyond an end of the
    ventricle also gets a fraction of that end's area, since the network may omit a whole slice with confidence.
    """
    error_probability = np.minimum(probability, 1 - probability)
    error_counts = (error_probability * (error_probability > _MIN_ERROR_PROBABILITY)).sum(axis=(1, 2))
    areas = np.array([np.count_nonzero(plane > 0.5) for plane in probability])
    adjacent_areas = np.where(areas > 0, 0, ndimage.maximum_filter1d(areas, 3))
    return np.hypot(_PIXEL_ERROR_FACTOR * error_counts, _OMITTED_SLICE_FRACTION * adjacent_areas)


def get_uncertainty_columns(role: str) -> list[str]:
    """Return the columns that `add_ef_uncertainty` fills for the ventricle `role`."""
    return [role + UNCERTAINTY_SUFFIX, f"{role}_ef_uncertain_phase", f"{role}_ef_uncertain_slice"]


def add_ef_uncertainty(case: CaseMeasurements, role: str, frames: Sequence[MeasuredFrame]) -> None:
    """Add the uncertainty of the EF of the ventricle `role` to `case`, if its ED and ES `frames` have uncertainties.

    It is the first-order propagation of independent slice errors through EF = 100·(1 − ESV/EDV).
    """
    if not all(frame.measurements.slice_uncertainties for frame in frames):
        return
    edv, esv = case.values[f"{role}_edv_ml"], case.values[f"{role}_esv_ml"]
    ed_points, es_points = slice_points = [
        sensitivity * np.array(frame.measurements.slice_uncertainties[frame.frame_index][role])
        for frame, sensitivity in zip(frames, (100 * esv / edv**2, 100 / edv), strict=True)
    ]
    points = float(np.linalg.norm(np.concatenate(slice_points)))
    points_column, phase_column, slice_column = get_uncertainty_columns(role)
    case.values[points_column] = points
    if not points:  # every slice is corrected
        return
    phase_index = int(es_points.max() > ed_points.max())
    frame, phase, slice_index = frames[phase_index], PHASES[phase_index], int(slice_points[phase_index].argmax())
    slice_number = frame.measurements.details["slice_numbers"][slice_index]
    location = FlagLocation(frame.frame_index, slice_index, find_member(frame, case.members)[0].name)
    case.values |= {phase_column: phase, slice_column: slice_number}
    case.acquisitions[0].ef_uncertainties.append(EfUncertainty(role, points, location))
    if points > _MAX_UNCERTAINTY_POINTS:
        case.flags.append(UNCERTAIN_EF(location, ventricle=role.upper(), phase=phase, slice_number=slice_number))
