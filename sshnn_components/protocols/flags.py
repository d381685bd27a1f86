"""The flags and mask checks that protocols have in common. None needs a label."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from sshnn_components.anatomy import Anatomy
from sshnn_components.flags import Flag, define_flag
from sshnn_components.masks import compute_bounding_box

BLANK_IMAGE = define_flag("blank_image", "blank image")
NO_HEART = define_flag("no_heart", "no heart detected")
DISTRIBUTION_SHIFT = define_flag("distribution_shift", "image is out of distribution")
HIGH_UNCERTAINTY = define_flag("high_uncertainty", "high segmentation uncertainty")
BROKEN_MYOCARDIAL_RING = define_flag("broken_myocardial_ring", "myocardium does not enclose the LV")
VOLUME_CURVE_JUMP = define_flag("volume_curve_jump", "discontinuity in the volume curve")
INCOMPLETE_SYSTOLE = define_flag("incomplete_systole", "frames do not cover a complete systole")
CUT_BY_IMAGE_EDGE = define_flag("cut_by_image_edge", "{structure} truncated at the image border")

_IN_PLANE_CONNECTIVITY = ndimage.generate_binary_structure(2, 1)[None]  # 4-connectivity within a slice
_MIN_FOREGROUND_PIXELS = 100  # on the working grid: a few ml of a stack, or under 1 % of an echo
_MAX_JUMP_FRACTION = 0.15  # of the largest volume


def is_empty(classes: np.ndarray) -> bool:
    """Return whether a (Z, H, W) frame of `classes` on the working grid has too little foreground to be a heart."""
    return bool(np.count_nonzero(classes) < _MIN_FOREGROUND_PIXELS)


def check_image_edges(
    classes: np.ndarray, anatomy: Anatomy, axes: Sequence[int], exempt_roles: Sequence[str]
) -> Iterator[tuple[Flag, int]]:
    """Yield a flag and a slice index for each structure of (Z, H, W) `classes` that touches an end of `axes`.

    The structures are those of `anatomy` whose role is not in `exempt_roles`.
    """
    slice_indices = np.broadcast_to(np.arange(len(classes))[:, None, None], classes.shape)
    faces = [(slice(None),) * axis + ([0, -1],) for axis in axes]
    edge_classes, edge_slices = (
        np.concatenate([array[face].ravel() for face in faces]) for array in (classes, slice_indices)
    )
    edge_counts = np.bincount(edge_classes, minlength=anatomy.num_classes)
    for class_index, structure in enumerate(anatomy.structures, 1):
        if edge_counts[class_index] > 2 and structure.role not in exempt_roles:
            slice_index = int(np.bincount(edge_slices[edge_classes == class_index]).argmax())
            yield CUT_BY_IMAGE_EDGE(structure=structure.name), slice_index


def check_myocardial_ring(
    classes: np.ndarray, anatomy: Anatomy, max_open_fraction: float
) -> Iterator[tuple[Flag, int]]:
    """Yield a flag and a slice index of (Z, H, W) `classes` if over `max_open_fraction` of the LV has no wall there."""
    lv, myocardium = anatomy.get_class_index("lv"), anatomy.get_class_index("myocardium")
    if lv and myocardium and (box := compute_bounding_box(classes == lv)):
        region = classes[box[0], *(slice(max(span.start - 1, 0), span.stop + 1) for span in box[1:])]
        # The base, at either end, opens into the outflow tract, and partial volume blurs the wall near the apex.
        areas = np.count_nonzero(region == lv, axis=(1, 2))
        is_checked = areas > areas.max() / 3
        is_checked[[0, -1]] &= len(region) <= 2
        region = region[is_checked]
        outline = ndimage.binary_dilation(region == lv, _IN_PLANE_CONNECTIVITY) & (region != lv)
        open_fractions = (outline & (region != myocardium)).sum((1, 2)) / outline.sum((1, 2)).clip(1)
        if (open_fractions > max_open_fraction).any():
            yield BROKEN_MYOCARDIAL_RING(), box[0].start + int(np.flatnonzero(is_checked)[open_fractions.argmax()])


def find_outlier_frame(curve: Sequence[float]) -> int | None:
    """Return the index of the largest outlier from its neighbours' mean in a `curve` of 8 or more frames, if any."""
    jumps = np.abs(np.diff(curve, 2)) / 2
    return 1 + int(jumps.argmax()) if len(curve) >= 8 and jumps.max() > _MAX_JUMP_FRACTION * max(curve) else None
