"""Sprite sheets: every slice and frame of a scan and its mask, small enough for the offline review page."""

import base64
import io
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib
from PIL import Image
from scipy import ndimage

from sshnn_components.masks import compute_maximum_projection
from sshnn_components.outputs.preview import compute_display_box
from sshnn_components.protocols import ScanProtocol
from sshnn_components.protocols.geometry import list_slice_numbers
from sshnn_components.transforms import GridMapping

#: The `SpriteSheet` of review/static/file_source.js. Its keys are a stored format.
SpriteSheet = dict[str, Any]

_MAX_TILE_SIZE = 320  # pixels on a tile's longer side
_MAX_PIXEL_COUNT = 7_000_000  # of all tiles of a scan, about 2 MB encoded
_MAX_FRAME_COUNT = 240  # a longer clip is subsampled, but keeps its key frames
_MAX_VOLUME_SIZE = 128  # voxels on a volume's longest side
_VOLUME_MARGIN_MM = 15


def create_sprite_sheets(
    images: np.ndarray,
    classes: np.ndarray,
    grid_mapping: GridMapping,
    protocol: ScanProtocol,
    key_frames: Collection[int],
) -> list[SpriteSheet]:
    """Return the content of a scan's sprite sheet file: a list whose first item the page displays.

    Args:
        images: (T, Z, H, W) intensities in the view of `grid_mapping`.
        classes: (T, Z, H, W) class indices in the same view.
        grid_mapping: the scan's grid mapping.
        protocol: the scan's protocol.
        key_frames: the frame indices that subsampling must keep.
    """
    box = compute_display_box(compute_maximum_projection(classes), grid_mapping, protocol)
    if has_three_planes(classes, protocol):
        image, mask = images[0, :, *box], classes[0, :, *box]
        return [
            _create_volume_sheet(convert_to_bytes(image, *compute_window(image, mask, protocol)), mask, grid_mapping)
        ]
    frame_step = math.ceil(len(images) / _MAX_FRAME_COUNT)
    frame_indices = sorted({*range(0, len(images), frame_step), *key_frames} & {*range(len(images))})
    box_shape = np.array(classes[0, 0][box].shape)
    extent_mm = box_shape * grid_mapping.spacing[1:]
    pixels_per_tile = _MAX_PIXEL_COUNT / len(frame_indices) / classes.shape[1]
    longer_side = min(_MAX_TILE_SIZE, (pixels_per_tile * extent_mm.max() / extent_mm.min()) ** 0.5)
    tile_shape = np.minimum(box_shape, np.ceil(extent_mm * longer_side / extent_mm.max())).astype(int).tolist()
    rows = slice(None, None, -1 if grid_mapping.flip_rows_for_display else 1)
    window = compute_window(grid_mapping.mask_outside_sector(images[0])[:, *box], classes[0][:, *box], protocol)
    frames = (
        convert_to_bytes(grid_mapping.mask_outside_sector(images[index])[:, *box][:, rows], *window)
        for index in frame_indices
    )
    image_tiles = np.array([_resize_slices(frame, tile_shape, Image.Resampling.BILINEAR) for frame in frames])
    masks = (classes[index][:, *box][:, rows] for index in frame_indices)
    mask_tiles = np.array([_resize_slices(mask, tile_shape, Image.Resampling.NEAREST) for mask in masks])
    indices = {"frames": frame_indices, "slices": list_slice_numbers(classes.shape[1], grid_mapping)}
    return [_encode_tiles(image_tiles, mask_tiles, extent_mm.tolist()) | indices]


def has_three_planes(classes: np.ndarray, protocol: ScanProtocol) -> bool:
    """Return whether `protocol` displays a scan with (T, Z, H, W) `classes` in three planes."""
    return protocol.display.orthogonal_planes and classes.shape[1] > 1


def find_slice_range(mask: np.ndarray, grid_mapping: GridMapping) -> tuple[int, int]:
    """Return the start and stop of the slices that contain the foreground of a (Z, H, W) `mask`, with a margin.

    `grid_mapping` gives the slice spacing.
    """
    foreground_indices = np.flatnonzero(mask.any(axis=(1, 2))).tolist() or [0, len(mask)]
    margin = round(_VOLUME_MARGIN_MM / grid_mapping.spacing[0])
    return max(foreground_indices[0] - margin, 0), min(foreground_indices[-1] + margin + 1, len(mask))


def compute_window(image: np.ndarray, mask: np.ndarray, protocol: ScanProtocol) -> tuple[float, float]:
    """Return the intensities that become black and white in a (Z, H, W) `image`.

    If `protocol` crops to the heart, the foreground of `mask` limits the upper one, since fat may be far brighter.
    """
    sample = image[:, ::2, ::2].astype(np.float32)
    is_finite = np.isfinite(sample)
    low, high = np.percentile(sample[is_finite], [0.5, 99.7]).tolist() if is_finite.any() else (0, 1)
    heart = sample[is_finite & (mask[:, ::2, ::2] > 0)]
    if protocol.display.crop_to_heart and heart.size:
        high = min(high, low + 1.2 * float(np.percentile(heart, 98) - low))
    return low, high


def convert_to_bytes(image: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return `image` as uint8, with `low` and NaN at 0 and `high` at 255."""
    scaled = image.astype(np.float32)
    scaled -= low
    scaled *= 255 / ((high - low) or 1)
    if image.dtype.kind == "f":
        np.fmax(scaled, 0, out=scaled)
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def _create_volume_sheet(image: np.ndarray, mask: np.ndarray, grid_mapping: GridMapping) -> SpriteSheet:
    """Resample a (Z, H, W) uint8 volume to cubic voxels, and store its axial slices head first."""
    start, stop = find_slice_range(mask, grid_mapping)
    image, mask = image[start:stop][::-1], mask[start:stop][::-1]
    extent_mm = np.multiply(image.shape, grid_mapping.spacing)
    voxel_mm = max(min(grid_mapping.spacing), extent_mm.max() / _MAX_VOLUME_SIZE)
    zoom = np.maximum(np.rint(extent_mm / voxel_mm), 1) / image.shape
    image = ndimage.zoom(image, zoom, order=1, grid_mode=True, mode="nearest")
    mask = ndimage.zoom(mask, zoom, order=0, grid_mode=True, mode="nearest")
    tile_indices = ((stop - 0.5 - np.arange(stop)) * zoom[0]).clip(0, len(image) - 1).astype(int)
    indices = {"frames": [0], "tiles": tile_indices.tolist()}
    return _encode_tiles(image[None], mask[None], extent_mm[1:].tolist()) | indices


def _resize_slices(frame: np.ndarray, shape: Sequence[int], resample: Image.Resampling) -> np.ndarray:
    if frame.shape[1:] == tuple(shape):
        return frame
    return np.array([Image.fromarray(plane).resize((shape[1], shape[0]), resample) for plane in frame])


def _encode_tiles(images: np.ndarray, classes: np.ndarray, extent_mm: list[float]) -> SpriteSheet:
    """Tile (T, Z, H, W) `images` row by row into one JPEG, and deflate `classes` losslessly."""
    tiles, (height, width) = images.reshape(-1, *images.shape[2:]), images.shape[2:]
    column_count = math.ceil(len(tiles) ** 0.5)
    grid = np.pad(tiles, [(0, -len(tiles) % column_count), (0, 0), (0, 0)]).reshape(-1, column_count, height, width)
    sheet = Image.fromarray(grid.swapaxes(1, 2).reshape(-1, column_count * width))
    sheet.save(stream := io.BytesIO(), "JPEG", quality=80)
    return {
        "shape": images.shape,
        "extent": extent_mm,
        "columns": column_count,
        "grey": base64.b64encode(stream.getvalue()).decode(),
        "classes": base64.b64encode(isal_zlib.compress(classes.tobytes())).decode(),
    }
