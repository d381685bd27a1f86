"""Resampling between a file's grid and the working grid, on which the network runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sshnn_components.errors import InputError
from sshnn_components.masks import compute_bounding_box

_MAX_SLAB_VOXELS = 2**21  # probabilities are interpolated one slab at a time, to bound memory


@dataclass(frozen=True)
class Grid:
    """The working grid and the intensity normalisation of a model.

    Args:
        kind: the protocol. "echo" resizes each frame's sector to `size`², and takes a file's third axis as time.
            "short_axis" slices a stack along its coarsest axis, and resamples each slice to `spacing`.
            "axial" resamples a volume to `spacing` on all axes, in axial slices. A dotted path names a protocol class.
        size: an echo's height and width in pixels, a multiple of 32.
        spacing: the voxel size in mm.
        window: the intensities that map to 0 and 1, for CT. Default: each frame's 0.5th and 99.5th percentiles.
        usual_side: mirror an echo that has the LV on the left.
    """

    kind: str
    size: int = 128
    spacing: float = 1.5
    window: tuple[float, float] | None = None
    usual_side: bool = False

    def __post_init__(self) -> None:
        if self.size % 32 or self.size <= 0:
            raise InputError(f"grid::size must be a multiple of 32 above 0, got {self.size}.")
        if self.spacing <= 0:
            raise InputError(f"grid::spacing must be above 0, got {self.spacing}.")

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {
            "protocol": self.kind,
            "size": self.size,
            "spacing": self.spacing,
            "window": self.window,
            "normalize_laterality": self.usual_side,
        }


@dataclass(frozen=True)
class GridMapping:
    """The mapping between one file's (X, Y, Z, T) voxels and the (T, Z, H, W) working grid.

    Args:
        grid: the working grid.
        axes: the file's axes in the order time, slice, row, column.
        flips: the file's axes that are reversed.
        spacing: the file's voxel size in mm: slice, row, column.
        shape: a frame's (Z, H, W) on the working grid.
        crop: the rows and columns of the reoriented frame that the working grid covers.
        sector_mask: (H, W) mask of an echo's sector in the reoriented frame. Pixels outside it are treated as blank.
        is_calibrated: whether `spacing` is known, and not assumed.
        has_second_sector: whether the screen has a second sector of similar size outside `sector_mask`.
        flip_rows_for_display: whether the row index increases towards the head, so that rows are flipped for display.
    """

    grid: Grid
    axes: tuple[int, ...]
    flips: tuple[int, ...]
    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    crop: tuple[slice, ...] = (slice(None), slice(None))
    sector_mask: np.ndarray | None = field(default=None, compare=False)
    is_calibrated: bool = True
    has_second_sector: bool = False
    flip_rows_for_display: bool = False

    def reorient_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Reorient (X, Y, Z, T) `voxels` to (T, Z, H, W). The result is a view: writing to it changes `voxels`."""
        return np.flip(voxels, self.flips).transpose(self.axes)

    def mask_outside_sector(self, frame: np.ndarray) -> np.ndarray:
        """Return a reoriented (Z, H, W) `frame` with its minimum value outside the sector."""
        return frame if self.sector_mask is None else np.where(self.sector_mask, frame, np.nanmin(frame))

    def compute_index_transform(self, file_shape: Sequence[int]) -> np.ndarray:
        """Return the 4×4 matrix from (Z, H, W) working indices to the (X, Y, Z) indices of a file of `file_shape`."""
        matrix = np.diag([0.0, 0.0, 0.0, 1.0])
        for working_axis, (file_axis, span) in enumerate(zip(self.axes[1:], (slice(None), *self.crop), strict=True)):
            start, stop, _ = span.indices(file_shape[file_axis])
            scale = (stop - start) / self.shape[working_axis]
            offset = start + (scale - 1) / 2
            if file_axis in self.flips:
                scale, offset = -scale, file_shape[file_axis] - 1 - offset
            matrix[min(file_axis, 2), [working_axis, 3]] = scale, offset  # an (X, Y, T) clip's slice axis is 3
        return matrix

    def resample_image(self, frame: np.ndarray) -> Tensor:
        """Resample a reoriented (Z, H, W) `frame` to `shape`, and normalise it to about [0, 1], as float16."""
        frame = self.mask_outside_sector(frame)[:, *self.crop]
        stride = max(1, round((frame.size / 50_000) ** 0.5))
        low, high = self.grid.window or _compute_percentiles(frame[:, ::stride, ::stride], (0.5, 99.5))
        scaled = torch.from_numpy(frame.astype(np.float32, order="C")).sub_(low).div_((high - low) or 1.0)
        if frame.dtype.kind == "f":
            scaled.nan_to_num_(0.0)
        return self._resample_frame(scaled.clamp_(0, 1.5)).half()

    def resample_labels(self, frame: np.ndarray) -> Tensor:
        """Resample a reoriented (Z, H, W) `frame` of classes to `shape`. Each voxel takes its majority class."""
        classes = torch.from_numpy(frame[:, *self.crop].copy())
        result, max_fraction = torch.zeros(self.shape, dtype=torch.uint8), torch.zeros(self.shape)
        for class_index in classes.flatten().bincount().nonzero().flatten().tolist():
            fraction = self._resample_frame((classes == class_index).float())
            result[fraction > max_fraction] = class_index
            max_fraction = torch.maximum(max_fraction, fraction)
        return result

    def write_native_classes(self, probabilities: Tensor, origin: tuple[int, int], output: np.ndarray) -> None:
        """Interpolate `probabilities` linearly to the file's grid, and write their argmax to `output`.

        Args:
            probabilities: (Z, C, h, w), a box of the working grid outside which everything is background.
            origin: the box's first row and column.
            output: a reoriented (Z, H, W) frame of zeros.
        """
        output = output[:, *self.crop]
        # Where the background has at least 0.5, it is also the argmax after interpolation.
        if not (box := compute_bounding_box((probabilities[:, 0] < 0.5).cpu().numpy())):
            return
        spans, coordinates, window = [], [], []
        for span, offset, file_size, size in zip(box, (0, *origin), output.shape, self.shape, strict=True):
            first, last = max(offset + span.start - 1, 0), min(offset + span.stop, size - 1)
            file_span, positions = _map_index_range(file_size, size, first, last)
            spans.append(file_span)
            coordinates.append(torch.tensor(positions - first, dtype=torch.float32, device=probabilities.device))
            window.append(range(first - offset, last + 1 - offset))
        probabilities = _extract_window(probabilities, window)
        target = output[tuple(spans)]
        slab_size = max(1, _MAX_SLAB_VOXELS // max(1, target[:1].size))
        for start in range(0, len(target) if target.size else 0, slab_size):
            if len(output) == self.shape[0]:  # slices are not resampled
                slab = probabilities[start : start + slab_size]
            else:
                slab = _interpolate_axis(probabilities, 0, coordinates[0][start : start + slab_size])
            # Selecting contiguous rows is faster than selecting columns, so those are interpolated transposed.
            slab = _interpolate_axis(_interpolate_axis(slab, 2, coordinates[1]).mT.contiguous(), 2, coordinates[2])
            target[start : start + slab_size] = argmax_classes(slab).mT

    def resample_probabilities(self, probabilities: Tensor, file_shape: Sequence[int]) -> np.ndarray:
        """Interpolate (T, Z, C, H, W) `probabilities` linearly to (C, *`file_shape`). Outside `crop` is background."""
        result = np.zeros((probabilities.shape[2], *file_shape), np.float32)
        result[0] = 1
        for class_index, voxels in enumerate(result):
            target = self.reorient_voxels(voxels)[:, :, *self.crop]
            resampled = F.interpolate(probabilities[:, None, :, class_index], target.shape[1:], mode="trilinear")
            target[:] = resampled[:, 0].cpu().numpy()
        return result

    def _resample_frame(self, frame: Tensor) -> Tensor:
        # Antialiasing takes twice as long, and changes nothing in an enlarged image.
        is_reduced = frame.shape[1] > self.shape[1] or frame.shape[2] > self.shape[2]
        frame = F.interpolate(frame[None], self.shape[1:], mode="bilinear", antialias=is_reduced)[0]
        if len(frame) != self.shape[0]:
            columns = frame.view(1, 1, len(frame), -1)
            frame = F.interpolate(columns, (self.shape[0], columns.shape[3]), mode="bilinear", antialias=True)
        return frame.view(self.shape)


def argmax_classes(probabilities: Tensor) -> np.ndarray:
    """Return the (Z, H, W) uint8 argmax of (Z, C, H, W) `probabilities`.

    On a CPU, torch vectorises neither `argmax` nor a comparison into booleans, so this stays in floating point.
    """
    maximum = probabilities[:, 0].clone()
    classes, is_greater = torch.zeros_like(maximum), torch.empty_like(maximum)
    for class_index in range(1, probabilities.shape[1]):
        torch.gt(probabilities[:, class_index], maximum, out=is_greater)
        torch.maximum(classes, is_greater.mul_(class_index), out=classes)
        torch.maximum(maximum, probabilities[:, class_index], out=maximum)
    return classes.byte().cpu().numpy()


def _extract_window(probabilities: Tensor, window: Sequence[range]) -> Tensor:
    """Return the (Z, H, W) index ranges `window` of (Z, C, h, w) `probabilities`, padded with background."""
    slices, rows, columns = window
    source = probabilities[
        slices.start : slices.stop, :, max(rows.start, 0) : rows.stop, max(columns.start, 0) : columns.stop
    ]
    top, left = max(-rows.start, 0), max(-columns.start, 0)
    result = probabilities.new_zeros(len(slices), probabilities.shape[1], len(rows), len(columns))
    result[:, 0] = 1
    result[:, :, top : top + source.shape[2], left : left + source.shape[3]] = source
    return result


def _compute_percentiles(values: np.ndarray, percents: Sequence[float]) -> list[float]:
    """Return the `percents` of the finite `values`, or zeros. NumPy's vectorised sort beats its `percentile`."""
    values = values.astype(np.float32)
    ordered = np.sort(values[np.isfinite(values)])
    ranks = np.multiply(percents, (len(ordered) - 1) / 100)
    return np.interp(ranks, np.arange(len(ordered)), ordered).tolist() if len(ordered) else [0.0] * len(percents)


def _map_index_range(file_size: int, working_size: int, first: int, last: int) -> tuple[slice, np.ndarray]:
    """Return the file's indices between working indices `first` and `last`, and their working coordinates."""
    coordinates = ((np.arange(file_size) + 0.5) * working_size / file_size - 0.5).clip(0, working_size - 1)
    span = slice(int(np.searchsorted(coordinates, first - 1e-6)), int(np.searchsorted(coordinates, last + 1e-6)))
    return span, coordinates[span].clip(first, last)


def _interpolate_axis(values: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    lower, upper = (values.index_select(axis, index.long()) for index in (coordinates.floor(), coordinates.ceil()))
    return lower.lerp_(upper, coordinates.frac().view(-1, *[1] * (values.ndim - 1 - axis)))
