"""Overlap scores, Simpson's method, and the choice of ED and ES."""

import numpy as np
import pytest
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from scipy import ndimage
from scipy.spatial.distance import cdist

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.metrics.overlap import (
    compute_agreement,
    compute_mean_dice,
    compute_overlap_scores,
    compute_surface_distances,
)
from sshnn_components.metrics.simpson import compute_simpson_volume, measure_discs
from sshnn_components.protocols import create_protocol
from sshnn_components.transforms import Grid
from tests.heart_masks import ECHO_PROTOCOL, MRI_PROTOCOL, measure_member


def generate_blob(seed, shape=(7, 20, 24)):
    return ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2) > 0.03


def find_surface_points(mask, spacing):
    """Return the positions of the voxels of `mask` that have a background neighbour."""
    padded, steps = np.pad(mask, 1), np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    return np.array([p for p in np.argwhere(padded) if not all(padded[tuple(p + step)] for step in steps)]) * spacing


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(4))
def test_distances_agree_with_brute_force_and_monai_on_anisotropic_volumes(seed):
    first, second, spacing = generate_blob(seed), generate_blob(seed + 10), (8.0, 1.25, 0.7)
    pairs = cdist(find_surface_points(first, spacing), find_surface_points(second, spacing))
    forward, backward = pairs.min(axis=1), pairs.min(axis=0)
    scores = compute_surface_distances(first, second, spacing)
    assert scores == pytest.approx(
        {
            "asd_mm": (forward.sum() + backward.sum()) / (len(forward) + len(backward)),
            "hd_mm": max(forward.max(), backward.max()),
            "hd95_mm": max(np.percentile(forward, 95), np.percentile(backward, 95)),
        }
    )
    tensors = [torch.tensor(mask)[None, None] for mask in (first, second)]
    hd95 = compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing)
    asd = compute_average_surface_distance(*tensors, True, symmetric=True, spacing=spacing)
    assert (scores["hd95_mm"], scores["asd_mm"]) == pytest.approx((hd95.item(), asd.item()), rel=1e-4)


def test_a_single_slice_has_its_outline_as_its_surface():
    outer, inner = np.zeros((2, 1, 20, 20), bool)
    outer[0, 2:18, 2:18], inner[0, 4:16, 4:16] = True, True
    assert compute_surface_distances(inner, outer, (10, 0.5, 0.5))["hd_mm"] == pytest.approx(2**0.5)
    assert compute_surface_distances(inner, outer, (10, 0.5, 0.5))["asd_mm"] >= 1


def test_a_missed_structure_scores_worst_and_an_absent_one_is_excluded():
    expected, empty = np.ones((1, 30, 40), bool), np.zeros((1, 30, 40), bool)
    assert compute_overlap_scores(empty, expected) == {"dice": 0, "iou": 0, "sensitivity": 0}
    assert set(compute_surface_distances(empty, expected, (5, 2, 2)).values()) == {100}
    assert compute_mean_dice(np.array([1, 1, 0, 0]), np.array([1, 0, 0, 3]), num_classes=4) == pytest.approx(1 / 3)


def test_overlap_and_agreement_match_worked_examples():
    scores = compute_overlap_scores(np.array([1, 1, 1, 0], bool), np.array([0, 0, 1, 1], bool))
    assert scores == {"dice": 0.4, "iou": 0.25, "sensitivity": 0.5}
    assert compute_agreement([1, 4, 7], [2, 4, 6]) == pytest.approx(
        {"cases": 3, "mean_absolute_error": 2 / 3, "bias": 0, "error_sd": 1, "correlation": 1}
    )


@pytest.mark.parametrize("tilt", [0, 0.25, -0.4])
def test_simpson_gives_half_an_ellipsoids_volume(tilt):
    spacing, views = (0.4, 0.3), []
    axial, lateral = np.indices((300, 400)) * np.reshape(spacing, (2, 1, 1)) - np.reshape([100, 60], (2, 1, 1))
    along, side = axial * np.cos(tilt) + lateral * np.sin(tilt), lateral * np.cos(tilt) - axial * np.sin(tilt)
    for radius in (20, 26):
        views.append(measure_discs(((along / 80) ** 2 + (side / radius) ** 2 < 1) & (along < 0), spacing))
    assert compute_simpson_volume(views) == pytest.approx(2 / 3 * np.pi * 80 * 20 * 26 / 1000, rel=0.03)
    assert compute_simpson_volume(views[:1]) == pytest.approx(2 / 3 * np.pi * 80 * 20 * 20 / 1000, rel=0.03)


def test_echo_volumes_of_a_ventricle_that_shortens(tmp_path):
    axial, lateral = np.indices((250, 200)) * 0.4 - np.reshape([90, 40], (2, 1, 1))
    frames = [
        ((axial / long_radius) ** 2 + (lateral / short_radius) ** 2 < 1) & (axial < 0)
        for long_radius, short_radius in ((80, 25), (64, 20))
    ]
    classes, echo = np.array(frames, np.uint8).T[:, :, None], Anatomy.from_setting({"LV": 1})
    protocol = create_protocol(Grid("echo"), echo)
    values = protocol.measurements.measure_case(
        [measure_member(protocol, tmp_path, "a", classes, (0.4, 0.4, 1))]
    ).values
    edv = 2 / 3 * np.pi * 80 * 25**2 / 1000
    expected = {"lv_edv_ml": edv, "lv_esv_ml": edv * 0.8**3}
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=0.03)
    assert (values["lv_ef_percent"], values["lv_camus_ef_percent"]) == pytest.approx((48.8, 36), abs=1)


def measure_squares(directory, **files):
    """Each file is the sides of the LV's square in each frame, in three slices of 2 × 2 × 10 mm voxels."""
    protocol, members = MRI_PROTOCOL, []
    for name, sides in files.items():
        classes = np.zeros((20, 20, 3, len(sides)), np.uint8)
        for frame, side in enumerate(sides):
            classes[:side, :side, :, frame], classes[-5:, -5:, :, frame], classes[-1, :10, :, frame] = 3, 1, 2
            classes[-5:, -5:, 0, frame] = side == max(sides)
        members.append(measure_member(protocol, directory, name, classes, (2, 2, 10)))
    measured = protocol.measurements.measure_case(members)
    return measured.values, [flag.code for flag in measured.flags if not flag.code.endswith("_not_covered")]


def test_phases_come_from_the_curve_when_nothing_names_them(tmp_path):
    values, codes = measure_squares(tmp_path, cine=[8, 10, 7, 5, 6])
    expected = {"lv_edv_ml": 12, "lv_esv_ml": 3, "lv_sv_ml": 9, "lv_ef_percent": 75, "myocardial_mass_g": 1.2 * 1.05}
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    assert values["rv_ef_percent"] == pytest.approx(100 / 3)
    assert codes == []


def test_the_info_file_and_file_names_outrank_the_curve(tmp_path):
    assert measure_squares(tmp_path, a_ED=[8], a_ES=[4], a_4d=[10, 5])[0]["lv_edv_ml"] == pytest.approx(7.68)
    (tmp_path / "Info.cfg").write_bytes(b"\xef\xbb\xbfED: 3\r\nES: 1\r\n")
    assert measure_squares(tmp_path, a_4d=[4, 10, 8, 2])[0]["lv_ef_percent"] == pytest.approx(75)
    assert measure_squares(tmp_path, a_frame01=[4], a_frame02=[10], a_frame03=[8])[0]["lv_ef_percent"] == pytest.approx(
        75
    )
    assert measure_squares(tmp_path, a_4d=[4, 10]) == ({}, ["phase_out_of_range"])


@pytest.mark.parametrize("protocol", [MRI_PROTOCOL, ECHO_PROTOCOL])
def test_a_pinned_beat_outranks_the_curve(tmp_path, protocol):
    heart = phantoms.create_short_axis_phantom(1) if protocol is MRI_PROTOCOL else phantoms.create_echo_phantom(1)
    classes = np.stack([np.atleast_3d(heart(contraction)[1]) for contraction in (0, 0.2, 0.7, 1, 0.5, 0)], axis=-1)
    pinned, two_frames = (
        protocol.measurements.measure_case([member]).values
        for member in (
            measure_member(protocol, tmp_path, "a", classes, (1.5, 1.5, 10), pinned_beats=((1, 2),)),
            measure_member(protocol, tmp_path, "a", classes[..., 1:3], (1.5, 1.5, 10)),
        )
    )
    assert (pinned["ed_frame"], pinned["es_frame"]) == (2, 3)
    assert pinned["lv_ef_percent"] == pytest.approx(two_frames["lv_ef_percent"])


def test_undefined_values_are_empty_and_flagged(tmp_path):
    values, codes = measure_squares(tmp_path, a_ED=[10])
    assert (values["lv_edv_ml"], values["lv_esv_ml"], codes) == (pytest.approx(12), None, ["one_phase"])
    assert "lv_ef_percent" not in values
    values, codes = measure_squares(tmp_path, a_ED=[5], a_ES=[10])
    assert "lv_ef_percent" not in values
    assert "no_ejection" in codes
