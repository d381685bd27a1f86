"""A chamber's volume from apical echo views, by Simpson's method of discs, and the length of its outline."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from contourpy import contour_generator
from scipy import ndimage
from scipy.spatial import ConvexHull

from sshnn_components.masks import compute_boundary_points, compute_bounding_box

NUM_DISCS = 20
_CHORD_TOLERANCE_MM = 2.5  # how far the outline may extend past a chord that still counts as the mitral plane


class Discs(TypedDict):
    """One chamber in one frame."""

    length: float  # of the long axis, in mm
    diameters: list[float]  # from base to apex, in mm
    contour: float  # the outline's length between the endpoints of the base, through the apex, in mm


def measure_discs(cavity: np.ndarray, spacing: Sequence[float]) -> Discs | None:
    """Divide an upright (H, W) `cavity` with pixel size `spacing` in mm into discs along its long axis."""
    if not cavity.any():
        return None
    cavity = np.pad(cavity[compute_bounding_box(cavity)], 1)
    points = compute_boundary_points(cavity) * spacing
    hull = points[ConvexHull(points).vertices]
    endpoints = _find_base_endpoints(hull)
    midpoint = endpoints.mean(axis=0)
    base = points[np.linalg.norm(points - midpoint, axis=1).argmin()]
    axis = hull[np.linalg.norm(hull - base, axis=1).argmax()] - base
    length = float(np.linalg.norm(axis))
    step = min(spacing) / 2
    offsets = np.arange(-length, length, step)[:, None] * (axis[1], -axis[0]) / length
    disc_centres = base + np.arange(NUM_DISCS)[:, None] / NUM_DISCS * axis  # each disc's basal face, as in CAMUS
    samples = np.moveaxis((disc_centres[:, None] + offsets) / spacing, -1, 0)
    widths = ndimage.map_coordinates(cavity.astype(np.float32), samples, order=1).sum(axis=1) * step
    return Discs(
        length=length,
        diameters=widths.astype(float).tolist(),
        contour=_measure_contour_length(cavity, spacing, endpoints),
    )


def _measure_contour_length(cavity: np.ndarray, spacing: Sequence[float], endpoints: np.ndarray) -> float:
    """Return the length in mm of the longer smoothed arc of an (H, W) `cavity` between two `endpoints`."""
    lines = map(np.asarray, contour_generator(z=cavity.astype(np.float32)).lines(0.5))
    outline = max(lines, key=len)[:-1, ::-1] * spacing
    first, second = (int(np.linalg.norm(outline - end, axis=1).argmin()) for end in endpoints)
    outline, split = np.roll(outline, -first, axis=0), (second - first) % len(outline)
    arc = max(outline[: split + 1], np.vstack([outline[split:], outline[:1]]), key=len)
    margin = len(arc) // 16 + 1
    # Odd reflection keeps the endpoints fixed under smoothing.
    arc = np.pad(arc, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
    arc = ndimage.gaussian_filter1d(arc, margin / 4, axis=0)[margin:-margin]
    return float(np.linalg.norm(np.diff(arc, axis=0), axis=1).sum())


def _find_base_endpoints(hull: np.ndarray) -> np.ndarray:
    """Return the endpoints of the longest chord of `hull` within 45° of horizontal with almost no area below it."""
    chords = hull[None] - hull[:, None]
    lengths = np.linalg.norm(chords, axis=2)
    normals = np.stack([chords[..., 1], -chords[..., 0]], axis=2) / lengths[..., None].clip(1e-9)
    overshoot = np.einsum("ijd,ikd->ijk", normals, chords).max(axis=2)
    eligible = (chords[..., 1] >= np.abs(chords[..., 0])) & (overshoot <= _CHORD_TOLERANCE_MM)
    first, second = np.unravel_index((lengths * eligible).argmax(), lengths.shape)
    return hull[[first, second]]


def compute_simpson_volume(views: Sequence[Discs], other_phase: Sequence[Discs] = ()) -> float:
    """Return the volume in ml from two `views` (biplane) or one. Disc height is 1/20 of the longest long axis.

    CAMUS's reference values take that axis from both phases, so that ES has ED's disc height. Giving
    `other_phase` does the same. Without it, the result is the volume of the shape itself.
    """
    height = max(view["length"] for view in (*views, *other_phase)) / NUM_DISCS
    return float(np.pi / 4 * height * np.dot(views[0]["diameters"], views[-1]["diameters"]) / 1000)
