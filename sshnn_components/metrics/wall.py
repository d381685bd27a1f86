"""The left ventricle's wall in a short-axis stack: its thickness in the AHA's 16 segments, and its circumference."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

_SIX_SEGMENTS = ("anterior", "anteroseptal", "inferoseptal", "inferior", "inferolateral", "anterolateral")
_LEVELS = {"basal": _SIX_SEGMENTS, "mid": _SIX_SEGMENTS, "apical": ("anterior", "septal", "inferior", "lateral")}
#: In the order of their numbers, from 1 (Cerqueira et al., Circulation 105, 2002).
SEGMENTS = [f"{level} {side}" for level, sides in _LEVELS.items() for side in sides]

_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)  # of the rays, from the rows' direction to the columns'
_SECTOR_DEGREES = 15  # divides the segments of 60° and of 90°
_STEP_MM = 0.5
_SMOOTHING_SIGMA = 2  # in rays, to smooth pixel steps
_ARC_RAY_COUNT = 11  # about 30°, over which the maximum thickness is averaged to reduce pixel noise
_MIN_WALL_FRACTION = 0.9  # of the rays, which must cross myocardium. The base opens into the outflow tract.
_MIN_CAVITY_FRACTION = 0.1  # of the largest. Nearer the apex, a slice cuts the wall too obliquely.
_RV_CONTACT_MM = 3  # an RV this far outside the wall makes it septum


class WallSlice(TypedDict):
    """One slice's wall, in mm. The keys of this and of `Wall` are stored in output directories."""

    depth: int  # the slice index, from the stack's basal end
    circumference: float  # of the endocardium
    #: The thickness in each 15°, from the middle of the septum towards the anterior wall. 0 where there is no wall.
    sectors: list[float]


class Wall(TypedDict):
    """One frame's wall."""

    thickest: float  # in mm
    slices: list[WallSlice]  # those with a ring of myocardium, from base to apex
    #: The angle in degrees by which the RV is more anterior at the base than at the apex. None without an RV.
    rv_drift: float | None


class _Ring(NamedTuple):
    thickness: np.ndarray  # along the rays, and 0 where there is no wall
    circumference: float
    septum: complex  # the sum of the directions in which the RV lies against the wall


def measure_wall(
    cavity: np.ndarray, myocardium: np.ndarray, rv: np.ndarray, spacing: Sequence[float], right_handed: bool
) -> Wall | None:
    """Measure the wall in three (Z, H, W) masks, ordered from base to apex. None if no slice has a ring of myocardium.

    Args:
        cavity: the LV cavity.
        myocardium: the LV myocardium.
        rv: the RV, which locates the septum.
        spacing: the voxel size in mm.
        right_handed: whether the three axes are right-handed in patient space.
    """
    areas = np.count_nonzero(cavity, axis=(1, 2))
    slice_indices = np.flatnonzero(areas > _MIN_CAVITY_FRACTION * areas.max()).tolist()
    rings = {
        slice_index: ring
        for slice_index in slice_indices
        if (ring := _measure_ring(cavity[slice_index], myocardium[slice_index], rv[slice_index], np.array(spacing[1:])))
    }
    if not rings:
        return None
    base, apex = (half.sum() for half in np.array_split(np.array([ring.septum for ring in rings.values()]), 2))
    towards_anterior = -1 if right_handed else 1  # seen from the apex, the anterior wall follows the septum clockwise
    sectors = (
        np.degrees(towards_anterior * (_ANGLES - np.angle(base + apex))) // _SECTOR_DEGREES % (360 // _SECTOR_DEGREES)
    ).astype(int)

    def compute_sector_means(ring: _Ring) -> list[float]:
        return (
            (np.bincount(sectors, ring.thickness) / np.bincount(sectors, ring.thickness > 0).clip(1)).round(3).tolist()
        )

    return Wall(
        thickest=float(
            ndimage.uniform_filter1d([r.thickness for r in rings.values()], _ARC_RAY_COUNT, mode="wrap").max()
        ),
        slices=[
            WallSlice(depth=slice_index, circumference=ring.circumference, sectors=compute_sector_means(ring))
            for slice_index, ring in rings.items()
        ],
        rv_drift=float(towards_anterior * np.angle(base * np.conj(apex), deg=True)) if base + apex else None,
    )


def split_into_levels(wall: Wall) -> list[list[int]]:
    """Return the slice indices of the basal, mid and apical third of `wall`, or [] if it has under three slices."""
    slice_indices = [ring["depth"] for ring in wall["slices"]]
    thirds = ((np.arange(len(slice_indices)) + 0.5) * len(_LEVELS) / len(slice_indices)).astype(int)
    return (
        [np.array(slice_indices)[thirds == third].tolist() for third in range(len(_LEVELS))]
        if len(slice_indices) > 2
        else []
    )


def compute_segment_thickness(wall: Wall, levels: Sequence[Sequence[int]], mirrored: bool) -> list[float | None]:
    """Return the mean thickness of `wall` in each of the 16 `SEGMENTS`, over the slice indices in `levels`.

    `mirrored` swaps anterior and inferior.
    """
    sector_angles = (np.arange(360 // _SECTOR_DEGREES) + 0.5) * _SECTOR_DEGREES * (-1 if mirrored else 1)
    means: list[float | None] = []
    for slice_indices, sides in zip(levels, _LEVELS.values(), strict=True):
        width = 360 / len(sides)
        sectors = np.reshape(
            [ring["sectors"] for ring in wall["slices"] if ring["depth"] in slice_indices], (-1, len(sector_angles))
        )
        segment_indices = (90 + width / 2 - sector_angles) % 360 // width  # the anterior one is centred on 90°
        parts = (sectors[:, segment_indices == side] for side in range(len(sides)))
        means += [float(part[part > 0].mean()) if part.any() else None for part in parts]
    return means


def _measure_ring(cavity: np.ndarray, myocardium: np.ndarray, rv: np.ndarray, spacing: np.ndarray) -> _Ring | None:
    """Measure one slice's (H, W) masks along rays from the centroid of `cavity`."""
    epicardial_mask = cavity | myocardium
    centre, directions = np.argwhere(cavity).mean(axis=0), np.exp(1j * _ANGLES)
    max_radius = np.linalg.norm((np.argwhere(epicardial_mask) - centre) * spacing, axis=1).max() + 2 * spacing.max()

    def sample_rays(masks: list[np.ndarray], radii: np.ndarray) -> np.ndarray:
        """Interpolate `masks` linearly at `radii` along each ray. Torch is several times as fast as SciPy here."""
        origin = (2 * centre + 1) / cavity.shape - 1  # `grid_sample` maps the image's extent to [-1, 1]
        grid = np.empty((1, len(directions), radii.shape[-1], 2), np.float32)
        for axis, steps in enumerate((directions.real, directions.imag)):
            grid[..., 1 - axis] = origin[axis] + (2 * steps / spacing[axis] / cavity.shape[axis])[:, None] * radii
        channels = torch.from_numpy(np.array([masks], np.float32))
        return F.grid_sample(channels, torch.from_numpy(grid), align_corners=False)[0].numpy()

    radii = np.arange(_STEP_MM / 2, max_radius, _STEP_MM)
    in_cavity, in_epicardium = sample_rays([cavity, epicardial_mask], radii)
    # Muscle with cavity beyond it is papillary, and myocardium beyond a gap is not this wall.
    inner_radii = np.maximum.accumulate(in_cavity[:, ::-1], axis=1).sum(axis=1) * _STEP_MM
    outer_radii = (
        np.minimum.accumulate(np.where(radii < inner_radii[:, None], 1, in_epicardium), axis=1).sum(axis=1) * _STEP_MM
    )
    has_wall = outer_radii - inner_radii > spacing.min() / 2
    if has_wall.mean() < _MIN_WALL_FRACTION:
        return None
    endocardium, epicardium = (
        directions * ndimage.gaussian_filter1d(radius, _SMOOTHING_SIGMA, mode="wrap")
        for radius in (inner_radii, outer_radii)
    )
    thickness = np.abs(endocardium[:, None] - epicardium).min(axis=1)
    touches_rv = sample_rays([rv], (outer_radii + _RV_CONTACT_MM)[:, None])[0, :, 0] > 0.5
    circumference = np.abs(endocardium - np.roll(endocardium, 1)).sum()
    return _Ring(thickness * has_wall, float(circumference), complex(directions[touches_rv].sum()))
