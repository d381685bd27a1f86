"""The uncertainty of each ventricle's EF: its value, its location, and what a correction leaves of it."""

import numpy as np
import pytest
import torch

from sshnn_components.files import read_json
from sshnn_components.io import Scan
from sshnn_components.outputs.cases import gather_cases
from sshnn_components.protocols.short_axis.ef_uncertainty import estimate_area_uncertainty
from sshnn_components.workflows import load_bundle
from tests.commands import read_voxels, run_bundle
from tests.heart_masks import MRI_PROTOCOL, get_codes, measure_member
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, SPACING
from tests.saving import save_nifti

ED, ES = 0, 2
SLICE_COUNT = CINE.shape[2]


def make_probability(end_slice_probability, size=32):
    """Five slices, of which the second has 100 pixels of `end_slice_probability`, and the third 100 of 1."""
    probability = np.full((5, size, size), 0.1, np.float32)
    probability[1:3, :10, :10] = np.reshape([end_slice_probability, 1], (2, 1, 1))
    return probability


def measure_cine(tmp_path, slice_ml, name="a", uncertainty=0.05):
    """Return a member whose slice uncertainties are 0, except for `slice_ml` by (frame index, role, slice index)."""
    record, result = measure_member(MRI_PROTOCOL, tmp_path, name, CINE_LABELS, SPACING)
    result.uncertainty = uncertainty
    result.measurements.slice_uncertainties = [
        {role: [slice_ml.get((frame, role, index), 0.0) for index in range(SLICE_COUNT)] for role in ("lv", "rv")}
        for frame in range(CINE.shape[3])
    ]
    return record, result


def test_an_ambiguous_slice_counts_by_its_area_and_the_background_does_not():
    uncertainties = estimate_area_uncertainty(make_probability(0.6))
    assert uncertainties == pytest.approx([15, 84, 0, 15, 0], abs=1e-3)
    assert estimate_area_uncertainty(make_probability(0.6, size=128)) == pytest.approx(uncertainties)
    assert estimate_area_uncertainty(make_probability(0.4))[1] > uncertainties[1]  # omitted, and as ambiguous


def test_slice_uncertainties_are_in_millilitres():
    probability = torch.from_numpy(make_probability(0.6))
    probabilities = torch.stack([1 - probability, probability, 0 * probability, 0 * probability], dim=1)
    mapping = MRI_PROTOCOL.geometry.compute_mapping(Scan(CINE, AFFINE))
    voxel_ml = SPACING[2] * MRI_PROTOCOL.grid.spacing**2 / 1000
    assert MRI_PROTOCOL.measurements.estimate_slice_uncertainties(probabilities, mapping) == {
        "lv": [0] * 5,
        "rv": pytest.approx(voxel_ml * np.array([15, 84, 0, 15, 0]), abs=1e-3),
    }


def test_propagation_matches_a_simulation_of_independent_slice_errors(tmp_path):
    slice_ml = {(ED, "rv", 0): 3.0, (ED, "rv", 4): 2.0, (ES, "rv", 1): 2.5, (1, "rv", 3): 50.0}
    (case,) = gather_cases([measure_cine(tmp_path, slice_ml)], MRI_PROTOCOL)
    errors = np.random.default_rng(0).normal(0, [3.0, 2.0, 2.5], (20_000, 3))
    edv, esv = case.values["rv_edv_ml"] + errors[:, :2].sum(axis=1), case.values["rv_esv_ml"] + errors[:, 2]
    assert case.values["rv_ef_uncertainty_points"] == pytest.approx(np.std(100 * (1 - esv / edv)), rel=0.03)
    assert (case.values["rv_ef_uncertain_phase"], case.values["rv_ef_uncertain_slice"]) == ("ES", 2)
    assert (case.values["lv_ef_uncertainty_points"], case.values.get("lv_ef_uncertain_slice")) == (0, None)


def test_a_large_uncertainty_is_flagged_at_its_slice_and_is_next_to_label(tmp_path):
    members = [
        measure_cine(tmp_path, {(ES, "rv", 1): 1.0}, "a", uncertainty=0.06),
        measure_cine(tmp_path, {(ES, "rv", 1): 30.0}, "b", uncertainty=0.05),
    ]
    certain, uncertain = gather_cases(members, MRI_PROTOCOL)
    assert "uncertain_ef" not in get_codes(certain.flags)
    (flag,) = (flag for flag in uncertain.flags if flag.code == "uncertain_ef")
    assert (flag.parameters["ventricle"], flag.location) == ("RV", (ES, 1, "b"))
    assert (certain.label_next_rank, uncertain.label_next_rank) == (2, 1)


def test_a_cine_and_its_two_phases_have_the_same_uncertainty_in_python(mri_run):
    model = load_bundle(mri_run)
    cine, phases = (
        model.segment(image, SPACING).measurements[0] for image in (CINE, {"ED": CINE[..., ED], "ES": CINE[..., ES]})
    )
    for role in ("lv", "rv"):
        points, phase = f"{role}_ef_uncertainty_points", f"{role}_ef_uncertain_phase"
        assert cine[points] > 0
        assert (phases[points], phases[phase]) == (pytest.approx(cine[points], rel=0.1), cine[phase])


def test_a_correction_clears_only_the_corrected_slice_of_its_ventricle(mri_run, segment, tmp_path):
    flipped_affine = AFFINE @ np.diag([1, 1, -1, 1])
    save_nifti(tmp_path / "in/a.nii.gz", CINE, flipped_affine)
    original = segment(mri_run)["a"]
    location = original["rv_ef_uncertain_phase"], original["rv_ef_uncertain_slice"]
    mask = read_voxels(tmp_path / "out/a_seg.nii.gz").copy()
    plane = mask[:, :, int(location[1]) - 1, int(original[f"{location[0].lower()}_frame"]) - 1]
    plane[0, 0] = 1
    save_nifti(tmp_path / "out/a_seg.nii.gz", mask, flipped_affine)
    corrected = segment(mri_run)["a"]
    assert 0 < float(corrected["rv_ef_uncertainty_points"]) < float(original["rv_ef_uncertainty_points"])
    assert (corrected["rv_ef_uncertain_phase"], corrected["rv_ef_uncertain_slice"]) != location
    assert corrected["lv_ef_uncertainty_points"] == original["lv_ef_uncertainty_points"]

    (tmp_path / "out/a_seg.nii.gz").unlink()
    assert segment(mri_run)["a"] == original


def test_an_evaluation_reports_the_uncertainty_that_inference_gives(mri_run, tmp_path):
    save_nifti(tmp_path / "data/images/a.nii.gz", CINE[..., [ED, ES]], AFFINE)
    save_nifti(tmp_path / "data/labels/a.nii.gz", CINE_LABELS[..., [ED, ES]].astype(np.uint8), AFFINE)
    run_bundle(mri_run, "evaluate", dataset_dir=tmp_path / "data", output_dir=tmp_path / "scores")
    summary = read_json(tmp_path / "scores/summary.json")
    (row,) = load_bundle(mri_run).segment(tmp_path / "data/images").measurements
    assert summary["quality"]["ef_uncertainty"]["rv"] == {
        "spearman": None,
        "mean_uncertainty": pytest.approx(row["rv_ef_uncertainty_points"], abs=0.01),
        "mean_error": summary["measurements"]["rv_ef_percent"]["mean_absolute_error"],
    }
