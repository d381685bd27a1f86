"""The left atrium in an echo's mask: its volume and its plausibility."""

import numpy as np
from scipy import ndimage

from sshnn_components.anatomy import Anatomy
from sshnn_components.masks import compute_bounding_box
from sshnn_components.metrics.simpson import Discs, measure_discs
from sshnn_components.transforms import GridMapping

#: An atrium is truncated if over this fraction of its roof is within `_ROOF_MARGIN_MM` of the sector's edge.
_MAX_TRUNCATED_FRACTION = 0.4
_ROOF_MARGIN_MM = 1
_MIN_CLEARANCE = 0.25  # of the LV's length. With less of the sector below the LV, no atrium is expected.
_MIN_RADIUS_RATIO = 0.5  # the radius of the atrium's inscribed circle over the LV's
_MAX_INTENSITY_RATIO = 0.6  # the atrium's mean intensity over the myocardium's
_SUBSAMPLED_HEIGHT = 128


def measure_atrium(atrium: np.ndarray, mapping: GridMapping) -> Discs | None:
    """Return the discs of the (H, W) mask `atrium` in the view of `mapping`, or None if the sector truncates it."""
    assert mapping.sector_mask is not None
    columns = np.flatnonzero(atrium.any(axis=0))
    roof_rows = len(atrium) - atrium[::-1, columns].argmax(axis=0)
    margin_rows = roof_rows + round(_ROOF_MARGIN_MM / mapping.spacing[1])
    is_truncated = (margin_rows >= len(atrium)) | ~mapping.sector_mask[margin_rows.clip(max=len(atrium) - 1), columns]
    if is_truncated.sum() > _MAX_TRUNCATED_FRACTION * len(columns):
        return None
    return measure_discs(atrium[::-1], mapping.spacing[1:])  # flipped, its base is at the bottom, as the LV's is


def is_atrium_implausible(image: np.ndarray, classes: np.ndarray, mapping: GridMapping, anatomy: Anatomy) -> bool:
    """Return whether the sector extends below the LV, and the atrium there is missing, thin, or as bright as tissue.

    A parasternal view has no blood pool below the LV, so a model puts the atrium on the pericardium, or nowhere.

    Args:
        image: (H, W) intensities in the view of `mapping`.
        classes: (H, W) class indices.
        mapping: the scan's mapping, with the sector's outline.
        anatomy: the model's structures. Without an LV and a left atrium, the result is False.
    """
    assert mapping.sector_mask is not None
    stride = max(1, len(image) // _SUBSAMPLED_HEIGHT)
    image, classes, sector = (array[::stride, ::stride] for array in (image, classes, mapping.sector_mask))
    lv_class, atrium_class = anatomy.get_class_index("lv"), anatomy.get_class_index("atrium")
    if not (lv_class and atrium_class and sector.any() and (lv_box := compute_bounding_box(classes == lv_class))):
        return False
    lv_rows = lv_box[0]
    if compute_bounding_box(sector)[0].stop - lv_rows.stop <= _MIN_CLEARANCE * (lv_rows.stop - lv_rows.start):
        return False
    lv, atrium, myocardium = (
        classes == i for i in (lv_class, atrium_class, anatomy.get_class_index("myocardium") or -1)
    )
    if _measure_inradius(atrium, mapping) < _MIN_RADIUS_RATIO * _measure_inradius(lv, mapping):
        return True
    intensities = np.nan_to_num(image.astype(np.float32) - np.nanmin(image))
    return bool(myocardium.any() and intensities[atrium].mean() > _MAX_INTENSITY_RATIO * intensities[myocardium].mean())


def _measure_inradius(mask: np.ndarray, mapping: GridMapping) -> float:
    return float(ndimage.distance_transform_edt(np.pad(mask[compute_bounding_box(mask)], 1), mapping.spacing[1:]).max())
