"""Checks of a short-axis case against cardiac anatomy.

Most limits are ratios and not sizes, so that they also hold for a child. They were set on ACDC's training and
validation patients, to lie outside nearly all of them.
"""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from sshnn_components.anatomy import Anatomy
from sshnn_components.flags import Flag, FlagLocation, define_flag
from sshnn_components.masks import compute_boundary_points, compute_bounding_box, crop_to_foreground
from sshnn_components.protocols.records import CaseMember, MeasuredFrame, find_member

IMPLAUSIBLE_VOXEL_SIZE = define_flag("implausible_voxel_size", "implausible voxel spacing, volumes withheld")
BASE_NOT_COVERED = define_flag("base_not_covered", "base not covered by the stack")
APEX_NOT_COVERED = define_flag("apex_not_covered", "apex not covered by the stack")
PHASE_GEOMETRY_MISMATCH = define_flag("phase_geometry_mismatch", "ED and ES differ in slice geometry")
STROKE_VOLUME_MISMATCH = define_flag("stroke_volume_mismatch", "LV and RV stroke volumes are inconsistent")
IRREGULAR_END_SLICE = define_flag("irregular_end_slice", "irregular {ventricle} contour in an end slice")

_STROKE_TOLERANCE_ML = 40  # the RV's stroke volume can be off by this much in a good mask
_MAX_LV_WIDTH_MM = 130  # with its wall
_MIN_CHECKED_AREA_MM2 = 800  # a smaller region of an end slice has little effect on a volume


class AreaProfile(TypedDict):
    """One frame's areas in each slice, in mm²."""

    cavity: list[float]
    outer: list[float]  # the LV with its wall
    rv: list[float]
    ragged: dict[str, int]  # the slice index of each ventricle that is irregular in an end slice


def measure_area_profile(classes: np.ndarray, spacing: Sequence[float], anatomy: Anatomy) -> AreaProfile:
    """Measure the ventricles of `anatomy` in (Z, H, W) `classes`, whose voxel size in mm is `spacing`."""
    classes, pixel_area = crop_to_foreground(classes), spacing[1] * spacing[2]
    masks = {role: classes == (anatomy.get_class_index(role) or -1) for role in ("lv", "myocardium", "rv")}
    cavity, wall, rv = (np.count_nonzero(mask, axis=(1, 2)) * pixel_area for mask in masks.values())
    irregular_slices = {
        role.upper(): int(index)
        for role, areas in (("lv", cavity), ("rv", rv))
        for index in {*np.flatnonzero(areas)[:1], *np.flatnonzero(areas)[-1:]}
        if areas[index] > _MIN_CHECKED_AREA_MM2 and not _is_solid(masks[role][index], is_round=role == "lv")
    }
    return AreaProfile(cavity=cavity.tolist(), outer=(cavity + wall).tolist(), rv=rv.tolist(), ragged=irregular_slices)


def is_base_first(profile: AreaProfile) -> bool:
    """Return whether the first slices of `profile` are the basal ones, which are the wider half of the heart."""
    areas, lv_indices = np.add(profile["outer"], profile["rv"]), np.flatnonzero(profile["cavity"])
    half_count = max(1, len(lv_indices) // 2)
    return bool(areas[lv_indices[:half_count]].sum() >= areas[lv_indices[-half_count:]].sum())


def _is_solid(mask: np.ndarray, is_round: bool) -> bool:
    """Return whether the (H, W) `mask` has high solidity and no large hole.

    The limit is lower unless `is_round`, since the RV is a crescent and may have two components at the base.
    """
    mask = np.pad(mask[compute_bounding_box(mask)], 1)
    solidity = mask.sum() / ConvexHull(compute_boundary_points(mask)).volume
    return solidity > (0.8 if is_round else 0.4) and mask.sum() > 0.9 * ndimage.binary_fill_holes(mask).sum()


def check_stack_shape(
    members: Sequence[CaseMember], reference_frame: MeasuredFrame, systole: MeasuredFrame | None, is_diastole: bool
) -> Iterator[Flag]:
    """Yield the flags on the ventricles' shape and on the stack's coverage.

    Args:
        members: the case's scans.
        reference_frame: ED, or the case's only frame.
        systole: ES, if the case has both phases.
        is_diastole: whether `reference_frame` is, or may be, ED.
    """

    def locate_slice(frame: MeasuredFrame, slice_index: int) -> FlagLocation:
        return FlagLocation(frame.frame_index, slice_index, find_member(frame, members)[0].name)

    frames = [reference_frame, systole] if systole else [reference_frame]
    profiles: list[AreaProfile] = [frame.measurements.details["profiles"][frame.frame_index] for frame in frames]
    for frame, profile in zip(frames, profiles, strict=True):
        for ventricle, slice_index in profile["ragged"].items():
            yield IRREGULAR_END_SLICE(locate_slice(frame, slice_index), ventricle=ventricle)
    if systole and not _have_same_slices(reference_frame, systole):
        yield PHASE_GEOMETRY_MISMATCH()
        profiles.pop()
    cavity, outer = np.array(profiles[0]["cavity"]), np.array(profiles[0]["outer"])
    if not cavity.any():
        return
    slice_spacing, *pixel_spacing = reference_frame.measurements.details["spacing"]
    width = 2 * np.sqrt(outer.max() / np.pi)
    aspect_ratio = np.count_nonzero(cavity) * slice_spacing / width  # 0.85 to 1.5 for a whole LV at ED
    max_aspect_ratio = 1.5 if pixel_spacing == [1, 1] else 1.9  # pixels of exactly 1 mm are often a default value
    if (slice_spacing < 3 and aspect_ratio < 0.6) or aspect_ratio > max_aspect_ratio or width > _MAX_LV_WIDTH_MM:
        yield IMPLAUSIBLE_VOXEL_SIZE()
    elif is_diastole:
        for flag, slice_index in _check_coverage(profiles, aspect_ratio):
            yield flag.replace_location(locate_slice(reference_frame, slice_index))


def _have_same_slices(first_frame: MeasuredFrame, second_frame: MeasuredFrame) -> bool:
    first, second = first_frame.measurements.details, second_frame.measurements.details
    spacing, offset = first["spacing"][0], np.linalg.norm(np.subtract(first["middle"], second["middle"]))
    has_same_spacing = np.isclose(spacing, second["spacing"][0], rtol=0.02)
    return bool(first["slices"] == second["slices"] and has_same_spacing and offset < spacing / 2)


def _check_coverage(profiles: list[AreaProfile], aspect_ratio: float) -> Iterator[tuple[Flag, int]]:
    """Yield a flag and a slice index if the stack lacks the apex or the base. `profiles` are those of ED and ES.

    Many stacks start exactly at the base, so a large area in the end slice is not sufficient.

    The base is missing if the LV is widest in that slice, and too short although it has its apex. It is also missing
    if the LV is rather short and that slice is still the largest at ES, since a true base descends out of it.
    """
    cavity, outer = np.array(profiles[0]["cavity"]), np.array(profiles[0]["outer"])
    base, apex = (0, len(cavity) - 1) if is_base_first(profiles[0]) else (len(cavity) - 1, 0)
    if lacks_apex := cavity[apex] > 0.5 * cavity.max():
        yield APEX_NOT_COVERED(), apex
    if outer[base] > 0.95 * outer.max():
        es_areas = [np.array(areas) for profile in profiles[1:] for areas in (profile["outer"], profile["rv"])]
        is_largest_at_es = bool(es_areas) and all(areas[base] >= 0.97 * areas.max() for areas in es_areas)
        if aspect_ratio < (0.88 if is_largest_at_es else 0 if lacks_apex else 0.8):
            yield BASE_NOT_COVERED(), base


def check_stroke_volumes(lv_ml: float | None, rv_ml: float | None) -> Iterator[Flag]:
    """Yield a flag if `lv_ml` and `rv_ml` differ widely. They are equal without a shunt or regurgitation."""
    if lv_ml and rv_ml and min(lv_ml, rv_ml) < 0.4 * max(lv_ml, rv_ml) and abs(lv_ml - rv_ml) > _STROKE_TOLERANCE_ML:
        yield STROKE_VOLUME_MISMATCH()
