"""Anchor slices: the slices just beyond the LV's base in unlabelled short-axis stacks, labelled as having no LV.

A few corrected patients show few such slices, or none. A model that learns wider contours from them then also
segments the atrium and the outflow tract at ES. Anchors preserve the starting model's decision of where the LV ends.
"""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.cache import CachedVolume

_ANCHOR_SLICE_COUNT = 2
_MIN_AREA_FRACTION = 0.15  # of the largest cavity area. A smaller cavity does not extend the LV.


def find_basal_slice(cavity: np.ndarray) -> tuple[int, int] | None:
    """Return the index of the basal slice of the boolean (Z, H, W) `cavity`, and the direction away from the apex.

    The direction is 1 or -1. The result is None if there are too few slices to distinguish base from apex.
    """
    areas = cavity.sum(axis=(1, 2))
    indices = np.flatnonzero(areas > _MIN_AREA_FRACTION * areas.max()).tolist()
    if len(indices) < 4:
        return None
    half_count = len(indices) // 2
    is_base_first = areas[indices[:half_count]].sum() > areas[indices[-half_count:]].sum()
    return (indices[0], -1) if is_base_first else (indices[-1], 1)


def count_added_basal_slices(cavity_pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """Return by how many slices the label typically extends the base, in boolean (label, prediction) `cavity_pairs`."""
    bases = [(find_basal_slice(label), find_basal_slice(predicted)) for label, predicted in cavity_pairs]
    offsets = [(label[0] - predicted[0]) * label[1] for label, predicted in bases if label and predicted]
    return max(0, int(fmean(offsets or [0]) + 0.5))


def create_anchor(
    volume: CachedVolume, predicted: np.ndarray, anatomy: Anatomy, skipped_count: int
) -> CachedVolume | None:
    """Return the slices of `volume` beyond the base of its (Z, H, W) `predicted` classes, or None if it has none.

    The first `skipped_count` of them are omitted. The labels are `predicted` without the LV and the myocardium.
    """
    lv, myocardium = (anatomy.get_class_index(role) or -1 for role in ("lv", "myocardium"))
    if not (base := find_basal_slice(predicted == lv)):
        return None
    basal_index, direction = base
    candidates = (basal_index + direction * (1 + skipped_count + offset) for offset in range(_ANCHOR_SLICE_COUNT))
    if not (indices := sorted(index for index in candidates if 0 <= index < len(predicted))):
        return None
    return replace(
        volume,
        first_slice_index=indices[0],
        slice_count=len(indices),
        centre=tuple(np.argwhere(predicted).mean(axis=0).tolist()),
        completed_labels=np.where(np.isin(predicted[indices], [lv, myocardium]), np.uint8(0), predicted[indices]),
    )
