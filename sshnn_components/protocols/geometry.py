"""The part of a protocol that maps a scan's voxels to the working grid."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from nibabel.orientations import io_orientation

from sshnn_components.errors import InputError
from sshnn_components.io import Scan
from sshnn_components.transforms import Grid, GridMapping

_FIELD_OF_VIEW_RANGE_MM = (16, 1500)


def get_patient_axes(affine: np.ndarray) -> tuple[list[int], tuple[int, ...]]:
    """Return the array axes of `affine` in the order superior, posterior, left, and the axes that run the other way."""
    world_axes, signs = io_orientation(affine).T
    flips = tuple(axis for axis in range(3) if signs[axis] != (1 if world_axes[axis] == 2 else -1))
    return [int(axis) for axis in np.argsort(-world_axes)], flips


def list_slice_numbers(slice_count: int, mapping: GridMapping) -> list[int]:
    """Return the number in the file, from 1, of each of the `slice_count` slices in the view of `mapping`."""
    return list(range(1, slice_count + 1))[:: -1 if mapping.axes[1] in mapping.flips else 1]


@dataclass(frozen=True)
class Geometry(ABC):
    """Maps scans to `grid`."""

    grid: Grid

    #: True if an array's third axis holds slices, and False if it holds time.
    has_slices: ClassVar[bool] = True

    @abstractmethod
    def compute_mapping(self, scan: Scan) -> GridMapping:
        """Return the mapping from the (X, Y, Z, T) voxels of `scan` to (T, Z, H, W) images on the working grid."""


class SlicedGeometry(Geometry):
    """Orients a stack or a volume by its affine, and resamples each slice to `grid.spacing`."""

    @abstractmethod
    def select_slice_axis(self, axes: list[int], spacing: np.ndarray, shape: tuple[int, ...]) -> int:
        """Return the slice axis, one of `axes` (superior first), of an array of `shape` with `spacing` in mm."""

    @abstractmethod
    def count_working_slices(self, slice_count: int, extent_mm: float) -> int:
        """Return the number of slices on the working grid for `slice_count` slices that span `extent_mm`."""

    def compute_mapping(self, scan: Scan) -> GridMapping:
        spacing, shape = np.linalg.norm(scan.affine[:3, :3], axis=0), scan.voxels.shape
        axes, flips = get_patient_axes(scan.affine)
        superior_axis = axes[0]
        is_planar = 1 in shape[:3]
        slice_axis = min(axes, key=shape.__getitem__) if is_planar else self.select_slice_axis(axes, spacing, shape)
        axes = [slice_axis, *(axis for axis in axes if axis != slice_axis)]
        extent = np.array(shape)[axes] * spacing[axes]
        min_mm, max_mm = _FIELD_OF_VIEW_RANGE_MM
        if extent[1:].min() < min_mm or extent.max() > max_mm:
            raise InputError(
                f"its header gives a field of view of {' × '.join(f'{mm:.4g}' for mm in extent[::-1])} mm, outside "
                f"{min_mm} to {max_mm} mm. Check its voxel size and units"
            )
        in_plane_shape = (max(1, round(mm / self.grid.spacing)) for mm in extent[1:])
        working_shape = (self.count_working_slices(shape[slice_axis], extent[0]), *in_plane_shape)
        native_spacing = tuple(spacing[axes].tolist())
        return GridMapping(
            self.grid, (3, *axes), flips, native_spacing, working_shape, flip_rows_for_display=axes[1] == superior_axis
        )
