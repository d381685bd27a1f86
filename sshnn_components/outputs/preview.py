"""Thumbnails of a mask's outline over its image."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from sshnn_components.masks import compute_bounding_box
from sshnn_components.protocols import ScanProtocol
from sshnn_components.transforms import GridMapping

TILE_SIZE = 160
_MIN_CROP_MM = 100  # the side of a crop around the heart


def compute_display_box(foreground: np.ndarray, mapping: GridMapping, protocol: ScanProtocol) -> tuple[slice, slice]:
    """Return the rows and columns to display for a (Z, H, W) `foreground` mask: a square, clipped to the image.

    It is the crop of `mapping` unless `protocol` crops to the heart.
    """
    box = compute_bounding_box(foreground.any(axis=0)) if protocol.display.crop_to_heart else ()
    if not box:
        return mapping.crop[0], mapping.crop[1]
    spacing, ends = np.array(mapping.spacing[1:]), np.array([(span.start, span.stop) for span in box])
    sides = np.minimum(max(1.3 * (np.ptp(ends, axis=1) * spacing).max(), _MIN_CROP_MM) / spacing, foreground.shape[1:])
    starts = np.rint(ends.mean(axis=1) - sides / 2).clip(0, foreground.shape[1:] - sides).astype(int).tolist()
    return slice(starts[0], starts[0] + int(sides[0])), slice(starts[1], starts[1] + int(sides[1]))


def _render_tile(image: np.ndarray, classes: np.ndarray, mapping: GridMapping, protocol: ScanProtocol) -> np.ndarray:
    """Render an (H, W) `image` and its `classes` as (TILE_SIZE, TILE_SIZE, 3) RGB with square pixels."""
    spacing = np.array(mapping.spacing[1:])
    centre, half_extent = np.array(image.shape) / 2, (spacing * image.shape).max() / 2
    corners = (*(centre - half_extent / spacing)[::-1], *(centre + half_extent / spacing)[::-1])

    def resample_layer(layer: np.ndarray, resample: Image.Resampling) -> np.ndarray:
        layer_image = Image.fromarray(np.nan_to_num(layer.astype(np.float32), posinf=0, neginf=0))
        return np.asarray(layer_image.transform((TILE_SIZE, TILE_SIZE), Image.Transform.EXTENT, corners, resample))

    grey = resample_layer(image, Image.Resampling.BILINEAR)
    mask = resample_layer(classes, Image.Resampling.NEAREST).astype(int)
    low, high = np.percentile(grey, [0.5, 99.5])
    tile = (255 * ((grey - low) / ((high - low) or 1)).clip(0, 1)).astype(np.uint8)[..., None].repeat(3, axis=2)
    outline = (mask > 0) & (ndimage.minimum_filter(mask, 3) != ndimage.maximum_filter(mask, 3))
    tile[outline] = np.array(protocol.anatomy.colours)[mask[outline] - 1]
    return tile[::-1] if mapping.flip_rows_for_display else tile


def render_preview(
    frames: Sequence[tuple[np.ndarray, np.ndarray]], mapping: GridMapping, protocol: ScanProtocol
) -> str:
    """Return a base64 JPEG of one central slice of each of `frames`, which are (Z, H, W) image and class pairs.

    The arrays are in the view of `mapping`. `protocol` gives the colours and the crop.
    """
    foreground_slice_indices = np.flatnonzero(frames[0][1].any(axis=(1, 2)))
    slice_index = (
        int(foreground_slice_indices[len(foreground_slice_indices) * 2 // 5])
        if len(foreground_slice_indices)
        else len(frames[0][1]) // 2
    )
    box = compute_display_box(np.any([classes for _, classes in frames], axis=0), mapping, protocol)
    planes = [
        (mapping.mask_outside_sector(image[[slice_index]])[0][box], classes[slice_index][box])
        for image, classes in frames
    ]
    tiles = np.hstack([_render_tile(*plane, mapping, protocol) for plane in planes])
    Image.fromarray(tiles).save(stream := io.BytesIO(), "JPEG", quality=70, subsampling=0)
    return base64.b64encode(stream.getvalue()).decode()
