"""Connected-component analysis of a predicted structure."""

import numpy as np
from scipy import ndimage

from sshnn_components.masks import compute_bounding_box
from sshnn_components.transforms.blank_slices import find_blank_slices


def find_spurious_components(mask: np.ndarray, classes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the (Z, H, W) boolean mask of all of a structure's components except its main one.

    The main component is the largest of those that have at least half of the maximum contact with other structures.
    Size alone fails when a model trained on few patients labels a large region of fat as a ventricle.

    Args:
        mask: (Z, H, W) boolean mask of the structure.
        classes: (Z, H, W) class indices of all structures.
        image: (Z, H, W) intensities. A blank slice is missing data, so components are connected across it.
    """
    spurious = np.zeros_like(mask)
    if not (box := compute_bounding_box(mask, margin=1)):
        return spurious
    components, component_count = _label_components(mask[box])
    has_gap = component_count > 1 and not mask[box][1:-1].any(axis=(1, 2)).all()
    if has_gap and (blank_indices := find_blank_slices(image)).size:
        bridged = mask.copy()
        for slice_index in blank_indices:
            bridged[slice_index] |= bridged[slice_index - 1]
        components, component_count = _label_components(bridged[box])
        components *= mask[box]
    if component_count > 1:
        sizes, contacts = (
            np.bincount(labels, minlength=component_count + 1)[1:]
            for labels in (components.ravel(), components[_find_contact_pixels(classes[box])])
        )
        main_label = 1 + (sizes * (contacts >= contacts.max() / 2)).argmax()
        spurious[box] = mask[box] & (components != main_label)
    return spurious


def _label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Label the 26-connected components of a (Z, H, W) `mask`. A single slice is labelled in 2D, which is faster."""
    planes = mask[0] if len(mask) == 1 else mask
    components, component_count = ndimage.label(planes, np.ones((3,) * planes.ndim))
    return components.reshape(mask.shape), component_count


def _find_contact_pixels(classes: np.ndarray) -> np.ndarray:
    """Return the mask of foreground pixels that have a 4-connected neighbour of another structure in their slice."""
    contact = np.zeros(classes.shape, bool)
    for values, output in ((classes, contact), (classes.swapaxes(1, 2), contact.swapaxes(1, 2))):
        previous, following = values[:, :-1], values[:, 1:]
        is_boundary = (previous != following) & (previous > 0) & (following > 0)
        output[:, :-1] |= is_boundary
        output[:, 1:] |= is_boundary
    return contact
