"""The projection, the bounding box and the boundary of a mask."""

import numpy as np
from scipy import ndimage


def view_in_memory_order(array: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return a view of `array` without the negative strides that slow NumPy down, and the axes that were flipped."""
    flipped_axes = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    return np.flip(array, flipped_axes), flipped_axes


def compute_maximum_projection(array: np.ndarray) -> np.ndarray:
    """Return `array.max(axis=0)`, as fast for a flipped view as for any other."""
    view, flipped_axes = view_in_memory_order(array)
    return np.flip(view.max(axis=0, keepdims=True), flipped_axes)[0]


def crop_to_foreground(classes: np.ndarray, margin: int = 0) -> np.ndarray:
    """Return a contiguous copy of all slices of (Z, H, W) `classes`, cropped to their foreground and `margin` more."""
    return np.ascontiguousarray(classes[:, *compute_bounding_box(compute_maximum_projection(classes), margin)])


def compute_bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """Return one slice per axis that encloses the true voxels of `mask` and `margin` more, or () if there are none.

    Each axis crops the mask for the next, which is several times as fast as SciPy's `find_objects`.
    """
    box = []
    for axis, size in enumerate(mask.shape):
        indices = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis))).tolist()
        if not indices:
            return ()
        mask = mask[*[slice(None)] * axis, indices[0] : indices[-1] + 1]
        box.append(slice(max(indices[0] - margin, 0), min(indices[-1] + 1 + margin, size)))
    return tuple(box)


def compute_boundary_points(mask: np.ndarray) -> np.ndarray:
    """Return the (N, 2) edge midpoints of the boundary pixels of an (H, W) `mask`, whose convex hull is the mask's."""
    boundary_indices = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    return (boundary_indices[:, None] + [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]).reshape(-1, 2)
