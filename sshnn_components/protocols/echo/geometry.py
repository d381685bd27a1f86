"""Mapping an ultrasound screen to the working grid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from sshnn_components.io import Scan
from sshnn_components.masks import compute_bounding_box
from sshnn_components.protocols.echo.views import is_mirrored, sample_frame_indices
from sshnn_components.protocols.geometry import Geometry, get_patient_axes
from sshnn_components.transforms import GridMapping
from sshnn_components.transforms.sector import find_sector, find_upright_transform

_IMAGING_DEPTH_RANGE_MM = (30, 400)  # of any scanner's sector. Outside it, the spacing is in another unit.
_TYPICAL_IMAGING_DEPTH_MM = 140


class SectorGeometry(Geometry):
    """Rotates the sector upright, and resizes it to a square of `grid.size`. A file's third axis is time.

    A screen without a sector gets an empty `sector_mask`, so that none of its pixels is used or written.
    """

    has_slices = False

    def compute_mapping(self, scan: Scan) -> GridMapping:
        voxels, spacing = scan.voxels, np.linalg.norm(scan.affine[:3, :3], axis=0)
        axes, flips = get_patient_axes(scan.affine)
        outer_axes = (2, 3) if voxels.shape[3] == 1 else (3, 2)
        plane_axes = [axis for axis in axes if axis != 2]

        def create_mapping(plane_axes: list[int], flips: Sequence[int]) -> GridMapping:
            shape = (voxels.shape[outer_axes[1]], self.grid.size, self.grid.size)
            native_spacing = (1.0, *spacing[plane_axes].tolist())
            return GridMapping(self.grid, (*outer_axes, *plane_axes), tuple(flips), native_spacing, shape)

        stored = create_mapping(plane_axes, [axis for axis in flips if axis in plane_axes])
        sector_mask, second_sector_fraction = find_sector(stored.reorient_voxels(voxels)[:, 0])
        if not sector_mask.any():
            return replace(stored, sector_mask=sector_mask, is_calibrated=False)
        transpose, rotate = find_upright_transform(sector_mask[compute_bounding_box(sector_mask)])
        mapping = create_mapping(
            plane_axes[::-1] if transpose else plane_axes,
            [axis for axis in plane_axes if (axis in stored.flips) != rotate],
        )
        sector_mask = np.flip(sector_mask.T if transpose else sector_mask, (0, 1) if rotate else ())
        crop = _compute_crop(sector_mask, mapping.spacing[1:])
        height_mm = len(sector_mask[crop]) * mapping.spacing[1]
        min_mm, max_mm = _IMAGING_DEPTH_RANGE_MM
        is_calibrated = mapping.spacing[1:] != (1.0, 1.0) and min_mm < height_mm < max_mm
        if not is_calibrated:  # locating the mitral plane needs approximately correct lengths
            assumed_spacing = (mm * _TYPICAL_IMAGING_DEPTH_MM / height_mm for mm in mapping.spacing[1:])
            mapping = replace(mapping, spacing=(1.0, *assumed_spacing))
        is_dual_view = second_sector_fraction > 0.5
        mapping = replace(
            mapping, crop=crop, sector_mask=sector_mask, is_calibrated=is_calibrated, has_second_sector=is_dual_view
        )
        return _normalize_laterality(mapping, voxels) if self.grid.usual_side else mapping


def _normalize_laterality(mapping: GridMapping, voxels: np.ndarray) -> GridMapping:
    """Return `mapping` with its columns flipped if the clip shows the LV on the left."""
    frames = mapping.reorient_voxels(voxels)
    samples = [mapping.resample_image(frames[index])[:1] for index in sample_frame_indices(len(frames))]
    if not is_mirrored(torch.cat(samples)):
        return mapping
    assert mapping.sector_mask is not None
    width, (rows, columns) = frames.shape[3], mapping.crop
    start, stop, _ = columns.indices(width)
    flips = tuple({*mapping.flips} ^ {mapping.axes[3]})
    crop = (rows, slice(width - stop, width - start))
    return replace(mapping, flips=flips, crop=crop, sector_mask=mapping.sector_mask[:, ::-1])


def _compute_crop(sector_mask: np.ndarray, spacing: Sequence[float]) -> tuple[slice, slice]:
    """Return the rows and columns of a sector's (H, W) `sector_mask`. An axis that it nearly fills is not cropped.

    The crop is at least as wide as it is high, or resizing a narrow sector to a square would stretch the heart.
    """
    rows, columns = compute_bounding_box(sector_mask)
    padding = max(0, round(((rows.stop - rows.start) * spacing[0] / spacing[1] - (columns.stop - columns.start)) / 2))
    columns = slice(max(columns.start - padding, 0), min(columns.stop + padding, sector_mask.shape[1]))
    height, width = sector_mask.shape
    return (
        rows if rows.stop - rows.start < 0.9 * height else slice(None),
        columns if columns.stop - columns.start < 0.9 * width else slice(None),
    )
