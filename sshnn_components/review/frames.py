"""A scan's voxels as the review page exchanges them: at full resolution, in the (T, Z, H, W) view."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.outputs.preview import compute_display_box
from sshnn_components.outputs.sprite_sheets import (
    compute_window,
    convert_to_bytes,
    find_slice_range,
    has_three_planes,
)
from sshnn_components.protocols import ScanProtocol
from sshnn_components.protocols.geometry import list_slice_numbers
from sshnn_components.transforms import GridMapping

_WINDOW_HEADROOM = 2  # the bytes span at most this many initial window widths, so that the page can widen the window


class ScanImages:
    """A scan's intensities as bytes, and its geometry.

    Args:
        images: (T, Z, H, W) intensities in the view of `grid_mapping`.
        classes: (T, Z, H, W) class indices in the same view. They set the initial window and region.
        grid_mapping: the scan's grid mapping.
        protocol: the scan's protocol.

    Attributes:
        geometry: the `ScanGeometry` of static/types.js.
    """

    def __init__(
        self, images: np.ndarray, classes: np.ndarray, grid_mapping: GridMapping, protocol: ScanProtocol
    ) -> None:
        self._images, self._grid_mapping = images, grid_mapping
        frame_count, slice_count, height, width = images.shape
        foreground = classes.max(axis=0)
        rows, columns = compute_display_box(foreground, grid_mapping, protocol)
        close_up = grid_mapping.mask_outside_sector(images[0])[:, rows, columns]
        low, high = compute_window(close_up, classes[0][:, rows, columns], protocol)
        brightest = float(np.max(close_up, where=np.isfinite(close_up), initial=close_up.dtype.type(high)))
        self._byte_range = low, min(brightest, low + _WINDOW_HEADROOM * (high - low))
        self.geometry: dict[str, Any] = {
            "shape": images.shape[1:],
            "spacing": grid_mapping.spacing,
            "frameIndices": list(range(frame_count)),
            "sliceNumbers": list_slice_numbers(slice_count, grid_mapping),
            "heartBox": [
                find_slice_range(foreground, grid_mapping),
                rows.indices(height)[:2],
                columns.indices(width)[:2],
            ],
            "window": [0, int(convert_to_bytes(np.array(high), *self._byte_range)) or 255],
            "isVolume": has_three_planes(classes, protocol),
            "isUpsideDown": grid_mapping.flip_rows_for_display,
        }

    def encode_frame(self, frame_index: int) -> bytes:
        """Return a frame as (Z, H, W) uint8. An echo is blanked outside its sector, where names are burned in."""
        frame = self._grid_mapping.mask_outside_sector(self._images[frame_index])
        return b"".join(convert_to_bytes(plane, *self._byte_range).tobytes() for plane in frame)


def decode_runs(runs: Sequence[int], shape: Sequence[int], class_count: int) -> np.ndarray:
    """Return the (H, W) uint8 class indices of a run-length encoded slice.

    Args:
        runs: alternating class indices and run lengths, in row-major order.
        shape: the slice's (H, W).
        class_count: the number of classes, including the background.
    """
    class_indices, lengths = runs[::2], runs[1::2]
    if len(runs) % 2 or sum(lengths) != shape[0] * shape[1] or min(lengths) < 1:
        raise InputError(f"runs must be pairs whose positive lengths sum to {shape[0] * shape[1]}, got {sum(lengths)}.")
    if invalid := [index for index in class_indices if not 0 <= index < class_count]:
        raise InputError(f"runs must have class indices from 0 to {class_count - 1}, got {invalid[0]}.")
    return np.repeat(np.array(class_indices, np.uint8), lengths).reshape(shape)
