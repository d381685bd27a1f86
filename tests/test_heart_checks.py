"""Short-axis results that can't be a whole heart's are flagged, and lose their millilitres only if those are unsafe."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sshnn_components import phantoms
from sshnn_components.io import Scan
from sshnn_components.io.stack_flags import UNGATED_CINE
from sshnn_components.metrics.cycle import spans_systole
from sshnn_components.workflows import load_bundle
from tests.cines import get_flag_codes
from tests.heart_masks import MRI_PROTOCOL, get_codes, measure_member
from tests.sample_scans import AFFINE, SPACING, make_cine

MASK_SPACING = (1.5, 1.5, 8.0)
CONTRACTIONS = np.sin(np.linspace(0, np.pi, 12, endpoint=False)) ** 2


def render_mask(contraction):
    """Return (X, Y, Z) classes. The base is in slice 1 at ED, and descends in systole."""
    x, y, z = (np.indices((90, 80, 13)).T * MASK_SPACING - (80, 60, 4)).T
    radius, base = 26 - 8 * contraction, 10 * contraction

    def fill_ellipsoid(centre, short_radius, long_radius):
        return (((x - centre) ** 2 + y**2) / short_radius**2 + ((z - 20) / long_radius) ** 2 < 1) & (z > base)

    regions = [fill_ellipsoid(0, radius, 64), fill_ellipsoid(0, radius + 9, 71), fill_ellipsoid(-32, radius + 6, 56)]
    return np.select(regions, [3, 2, 1]).astype(np.uint8)


CINE = np.stack([render_mask(contraction) for contraction in CONTRACTIONS], axis=-1)


def measure_case(directory, spacing=MASK_SPACING, **masks):
    return MRI_PROTOCOL.measurements.measure_case(
        [
            measure_member(MRI_PROTOCOL, directory, name, mask.reshape(*mask.shape[:3], -1), spacing)
            for name, mask in masks.items()
        ]
    )


@pytest.mark.parametrize("kept_slices", [slice(None), slice(1, 11), slice(None, None, -1)])
@pytest.mark.parametrize("scale", [1, 0.4])
def test_a_whole_heart_has_no_flag_in_either_slice_order_and_at_a_childs_size(tmp_path, kept_slices, scale):
    cine = np.roll(CINE[:, :, kept_slices], int(5 * scale), axis=3)
    case = measure_case(tmp_path, np.multiply(MASK_SPACING, scale), cine=cine)
    assert case.flags == []
    expected = (CINE[..., 0] == 3).sum() * np.prod(MASK_SPACING) * scale**3 / 1000
    assert case.values["lv_edv_ml"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("kept_slices", "code"), [(slice(5, None), "base_not_covered"), (slice(8), "apex_not_covered")]
)
def test_a_truncated_stack_is_flagged_at_that_end_and_keeps_its_values(tmp_path, kept_slices, code, direction):
    case = measure_case(tmp_path, cine=CINE[:, :, kept_slices][:, :, ::direction])
    assert [flag.code for flag in case.flags if flag.code.endswith("_not_covered")] == [code]
    assert case.values["lv_edv_ml"] > 0


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1.5, 1.5, 1), (1.5, 1.5, 16), (15, 15, 80)])
def test_a_heart_with_an_implausible_voxel_size_gets_no_millilitres(tmp_path, spacing):
    case = measure_case(tmp_path, spacing, cine=CINE)
    assert get_codes(case.flags) == ["implausible_voxel_size"]
    columns = {name for name, value in case.values.items() if value is not None and "shortening" not in name}
    assert columns == {"lv_ef_percent", "rv_ef_percent", "ed_frame", "es_frame"}


@pytest.mark.parametrize("frames", [slice(4), slice(3, 10), slice(7, None)])
def test_frames_that_miss_part_of_systole_are_flagged(tmp_path, frames):
    assert "incomplete_systole" in get_codes(measure_case(tmp_path, cine=CINE[..., frames]).flags)


@pytest.mark.parametrize(
    "volumes",
    [
        [200, 130, 120, 155, 160, 200],  # atrial contraction makes both ends steep
        [178, 110, 100, 140, 205, 195],  # the first frame is already in systole
    ],
)
def test_a_whole_cycle_spans_a_systole(volumes):
    assert spans_systole(np.interp(range(20), [0, 4, 6, 12, 17, 19], volumes).tolist())


def test_many_frames_around_es_do_not_span_a_systole():
    assert not spans_systole((100 + 45 * np.cos(np.linspace(0.5, 1.5, 20) * np.pi)).tolist())


def test_exchanged_phases_and_phases_with_different_slices_are_flagged(tmp_path):
    ed, es = CINE[..., 0], CINE[..., 6]
    assert measure_case(tmp_path, a_ED=ed, a_ES=es).flags == []
    assert "no_ejection" in get_codes(measure_case(tmp_path, a_ED=es, a_ES=ed).flags)
    assert "phase_geometry_mismatch" in get_codes(measure_case(tmp_path, a_ED=ed, a_ES=es[:, :, 3:]).flags)


def test_unequal_stroke_volumes_are_flagged(tmp_path):
    static_rv = np.where(CINE[..., :1] == 1, 1, CINE * (CINE > 1))
    static_rv[:20, :, :, 6] = 0
    assert get_codes(measure_case(tmp_path, cine=static_rv).flags) == ["stroke_volume_mismatch"]


@pytest.mark.parametrize("erased_region", [np.s_[48:60, 34:46], np.s_[46:60, 34:]])
def test_a_hollow_or_irregular_end_slice_is_flagged(tmp_path, erased_region):
    cine = CINE.copy()
    cine[*erased_region, 1] = 0
    (flag,) = measure_case(tmp_path, cine=cine).flags
    assert (flag.code, flag.parameters, flag.location.slice_index) == ("irregular_end_slice", {"ventricle": "LV"}, 1)


def test_an_ungated_stack_gets_no_values(tmp_path):
    member = measure_member(MRI_PROTOCOL, tmp_path, "cine", CINE, MASK_SPACING, flags=(UNGATED_CINE(),))
    case = MRI_PROTOCOL.measurements.measure_case([member])
    assert (case.values, get_codes(case.flags)) == ({}, ["ungated_cine"])


def check_cine(cine, slice_direction=1):
    scan = Scan(cine, AFFINE @ np.diag([1, 1, slice_direction, 1]))
    mapping = MRI_PROTOCOL.geometry.compute_mapping(scan)
    images = torch.stack([mapping.resample_image(frame) for frame in mapping.reorient_voxels(scan.voxels)])
    return [(flag.code, flag.parameters) for flag in MRI_PROTOCOL.checks.check_image(scan, mapping, images)[0]]


@pytest.mark.parametrize("slice_direction", [1, -1])
def test_a_blank_or_repeated_slice_is_named_by_its_position_in_the_file(slice_direction):
    cine = make_cine(phantoms.create_short_axis_phantom(100), [0, 1])[0]
    assert check_cine(cine, slice_direction) == []
    assert check_cine(np.pad(cine, [(0, 0), (0, 0), (2, 3), (0, 0)]), slice_direction) == []
    for slice_number in (3, 6):
        repeated = np.insert(cine, slice_number - 1, cine[:, :, 1], axis=2)
        expected = ("duplicate_slice", {"slice_number": slice_number, "original_slice_number": 2})
        assert check_cine(repeated, slice_direction) == [expected]
    cine[:, :, 1, 1] = 0
    assert check_cine(cine, slice_direction) == [("blank_slice", {"slice_number": 2})]


def test_a_blank_end_slice_is_flagged_only_next_to_the_lv(mri_run):
    image = np.pad(phantoms.create_short_axis_phantom(100)(0)[0], [(0, 0), (0, 0), (2, 0)])
    (flag,) = (
        flag for flag in load_bundle(mri_run).segment(image, SPACING).scan_results[0].flags if "blank" in flag.code
    )
    assert (flag.code, flag.parameters) == ("blank_slice", {"slice_number": 2})


def test_duplicated_or_transposed_slices_get_no_millilitres_and_distant_slices_a_flag(mri_run):
    model, cine = load_bundle(mri_run), make_cine(phantoms.create_short_axis_phantom(100), CONTRACTIONS[::2])[0]
    for code, array in [
        ("all_slices_duplicated", cine.repeat(2, axis=2)),
        ("slices_are_frames", cine.swapaxes(2, 3)),
        ("slices_are_frames", cine[:, :, 2]),
    ]:
        (row,) = model.segment(array, SPACING).measurements
        assert code in get_flag_codes(row)
        assert {value for name, value in row.items() if name.endswith(("_ml", "_g"))} == {None}
    (row,) = model.segment(cine[:, :, ::2], (1.8, 1.8, 17)).measurements
    assert ("large_slice_spacing" in get_flag_codes(row), row["lv_edv_ml"] > 0) == (True, True)


def test_distribution_shift_is_flagged_and_keeps_the_values(mri_run):
    model = load_bundle(mri_run)
    statistics = model.segmenter.training_statistics
    model.segmenter.training_statistics = replace(
        statistics, feature_median=np.add(statistics.feature_median, 1).tolist()
    )
    (row,) = model.segment(phantoms.create_short_axis_phantom(100)(0)[0], SPACING).measurements
    assert ("distribution_shift" in get_flag_codes(row), row["lv_volume_ml"] > 0) == (True, True)
