"""Detection of slices that hold no image."""

import numpy as np

_MIN_RELATIVE_CONTRAST = 0.15


def find_blank_slices(frame: np.ndarray) -> np.ndarray:
    """Return the indices of the blank slices of a (Z, H, W) `frame` that lie between slices that are not blank.

    A slice is blank if it is constant, or if its standard deviation is below 15 % of the median over the slices that
    are not constant, as that of noise is. Blank slices at either end are padding, and are not returned.
    """
    contrast = frame[:, ::2, ::2].astype(np.float32).std(axis=(1, 2))
    nonzero_contrast = contrast[contrast > 1e-4 * contrast.max()]
    if not nonzero_contrast.size:
        return np.empty(0, np.intp)
    is_blank = contrast < _MIN_RELATIVE_CONTRAST * np.median(nonzero_contrast)
    first_index, last_index = np.flatnonzero(~is_blank)[[0, -1]]
    return first_index + np.flatnonzero(is_blank[first_index:last_index])
