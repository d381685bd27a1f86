"""Checks on the published data sets. They run when SSHNN_DATA names a directory that holds them."""

import re
import subprocess

import numpy as np
import pytest

from scripts.flag_rates import check_apical_views, measure_truncated_stacks
from sshnn_components.datasets.labels import read_labels
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.engines import Validation
from sshnn_components.files import read_json
from sshnn_components.io import read_scan
from sshnn_components.protocols import ScanResult, create_protocol
from sshnn_components.transforms import Grid
from sshnn_components.workflows import load_bundle
from tests.commands import BUNDLES, get_handler_id, read_voxels, run_bundle
from tests.exports import require_program
from tests.sample_scans import ECHO_ANATOMY, MRI_ANATOMY, check_encodings


def read_published_ef(directory):
    return float(re.search(r"EF: (\S+)", (directory / "Info_4CH.cfg").read_text())[1])


def measure_labels(directory, protocol_name, anatomy):
    members, protocol = [], create_protocol(Grid(protocol_name), anatomy)
    for record in discover_labelled_scans(directory).scans:
        if record.label_path:
            scan = read_scan(record.source)
            mapping = protocol.geometry.compute_mapping(scan)
            frames = list(read_labels(record.label_path, scan, mapping, anatomy).values())
            members.append(
                (record, ScanResult(protocol.measurements.measure_scan(frames, mapping, scan, record), 0.0, []))
            )
    return protocol.measurements.measure_case(members).values


@pytest.mark.parametrize(
    ("patient", "expected"),
    [("patient001", [139.72, 59.55, 295.51, 225.61, 164.26]), ("patient090", [217.76, 130.26, 77.55, 42.76, 60.01])],
)
def test_acdc_volumes_from_the_experts_labels(real_data, patient, expected):
    values = measure_labels(real_data / "acdc/training" / patient, "short_axis", MRI_ANATOMY)
    names = ["rv_edv_ml", "rv_esv_ml", "lv_edv_ml", "lv_esv_ml", "myocardium_volume_ml"]
    assert [values[name] for name in names] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("patient", ["patient0011", "patient0015"])
def test_camus_ejection_fraction_from_the_experts_labels(real_data, patient):
    directory = real_data / "camus_native/database_nifti" / patient
    values = measure_labels(directory, "echo", ECHO_ANATOMY)
    assert (values["lv_camus_ef_percent"], values["method"]) == (
        pytest.approx(read_published_ef(directory), abs=1),
        "biplane",
    )


def test_camus_ejection_fractions_hold_the_long_axis_fixed(real_data):
    differences = []
    for directory in sorted((real_data / "camus/database_nifti").iterdir())[:50]:
        values = measure_labels(directory, "echo", ECHO_ANATOMY)
        differences.append(
            [values[name] - read_published_ef(directory) for name in ("lv_camus_ef_percent", "lv_ef_percent")]
        )
    assert np.abs(differences).mean(axis=0)[0] < 1
    assert np.mean(differences, axis=0)[1] == pytest.approx(8, abs=0.6)


@pytest.mark.parametrize(("name", "sizes"), [("acdc", [70, 10, 20]), ("camus", [348, 50, 50]), ("hvsmr", [16, 4, 0])])
def test_published_layouts_split_without_errors(real_data, name, sizes):
    catalogue, split = split_data_set(real_data / name)
    assert catalogue.errors == []
    assert [len(split.patients[part]) for part in ("train", "validation", "test")] == sizes


def test_camus_fold_5_is_the_published_split(real_data):
    assert split_data_set(real_data / "camus", fold=5)[1] == split_data_set(real_data / "camus")[1]


def test_a_short_run_on_seven_real_patients_learns(real_data, tmp_path):
    settings = {"network_def::widths": [24, 32, 48, 64], "max_steps": 450, "batches::crop": 64}
    settings |= {"grid::spacing": 2.2, "unlabelled_ratio": 2}
    settings[f"{get_handler_id('acdc_ssl', Validation)}::validation_count"] = 1
    run_bundle("acdc_ssl", dataset_dir=real_data / "acdc", output_dir=tmp_path, labelled=7, **settings)
    assert read_json(tmp_path / "run.json")["validation_dice"] > 0.65


@pytest.mark.parametrize(("bundle", "name"), [("acdc_ssl", "acdc"), ("camus_retrain", "camus")])
def test_shipped_weights_match_their_model_cards_and_recognise_their_patients(real_data, bundle, name, tmp_path):
    run_bundle(bundle, "evaluate", dataset_dir=real_data / name, output_dir=tmp_path, split="validation")
    summary, card = read_json(tmp_path / "summary.json"), (BUNDLES / bundle / "docs/README.md").read_text()
    assert summary["mean_dice"] == pytest.approx(float(re.search(r"validation Dice is (0\.\d+)", card)[1]), abs=0.001)
    assert (summary["patients_seen_in_training"], summary["patients_seen_in_validation"]) == (0, summary["patients"])


def test_a_real_scans_mask_is_independent_of_the_file_encoding(real_data, tmp_path):
    acdc, directory = real_data / "acdc", BUNDLES / "acdc_ssl"
    scans = [read_scan(acdc / f"training/patient001/patient001_frame{frame}.nii.gz") for frame in ("01", "12")]
    clean = check_encodings(
        directory, tmp_path, np.stack([scan.array for scan in scans], axis=-1), (1.5625, 1.5625, 10.0)
    )
    expected = read_voxels(acdc / "training/patient001/patient001_frame01_gt.nii.gz")
    assert (clean[expected == 3] == 3).mean() > 0.8


def segment_real_cine(directory):
    (row,) = load_bundle(BUNDLES / "acdc_ssl").segment(directory).measurements
    assert row["flag_codes"] in ("", "uncertain_ef")  # the model misses part of one of these RVs
    assert 25 < row["lv_ef_percent"] < 35
    return row | {"case": ""}


@require_program("dcmcjpeg")
def test_a_real_cine_gives_the_same_row_as_jpeg_lossless(real_data, tmp_path):
    source = real_data / "sunnybrook_dicom/SC-HF-I-01"
    for path in source.iterdir():
        subprocess.run(["dcmcjpeg", path, tmp_path / path.name], check=True, capture_output=True)
    expected = segment_real_cine(source)
    assert 75 < expected["heart_rate_bpm"] < 90
    assert segment_real_cine(tmp_path) == pytest.approx(expected, abs=0.02)


@require_program("dcm2niix")
def test_a_real_cine_gives_the_same_row_through_dcm2niix_except_for_timing(real_data, tmp_path):
    source = real_data / "sunnybrook_dicom/SC-HF-I-02"
    subprocess.run(["dcm2niix", "-o", tmp_path, source], check=True, capture_output=True)
    expected = segment_real_cine(source)
    assert 75 < expected["heart_rate_bpm"] < 90
    expected |= dict.fromkeys(("heart_rate_bpm", "lv_co_l_min", "lv_per_ml_s", "lv_pfr_ml_s"))
    assert segment_real_cine(tmp_path) == pytest.approx(expected, abs=0.05)  # two voxels


def test_parasternal_frames_are_rejected_and_apical_ones_are_kept(real_data):
    if not (real_data / "other_echo").is_dir():
        pytest.skip("needs other_echo/ in SSHNN_DATA")
    counts = {
        name: check_apical_views(
            load_bundle(BUNDLES / "camus_retrain"), (real_data / "other_echo" / name).rglob("*.gz")
        )
        for name in ("parasternal", "apical", "biplane")
    }
    assert counts["parasternal"]["kept"] <= 1
    assert counts["apical"]["kept"] + counts["biplane"]["kept"] >= 58


def test_flags_are_rare_on_whole_stacks_and_raised_on_those_that_lack_a_third(real_data):
    cases = measure_truncated_stacks(real_data, "validation", variant_count=3)
    whole = cases.pop("whole")
    assert sum(bool(case.warnings) for case in whole) <= 1
    assert all(case.values["lv_ef_percent"] for case in whole)
    assert [sum(bool(case.warnings) for case in truncated) >= 9 for truncated in cases.values()] == [True, True]


@pytest.mark.parametrize("name", ["patient0011_2CH", "patient0011_4CH", "patient0015_2CH", "patient0015_4CH"])
def test_a_real_clips_view_and_ef_hold_when_it_is_mirrored_or_darker_and_a_part_gets_no_ef(real_data, name):
    directory, model = real_data / "camus_native/database_nifti" / name[:11], load_bundle(BUNDLES / "camus_retrain")
    scan = read_scan(directory / f"{name}_half_sequence.nii.gz")
    assert model.segmenter(scan).view == name[-3:]
    systole = scan.array if "ED: 1\n" in (directory / f"Info_{name[-3:]}.cfg").read_text() else scan.array[..., ::-1]
    beat = np.concatenate([systole, systole[..., ::-1]], axis=2)
    clips = (beat, beat[::-1], (255 * (beat / 255) ** 2).round(), systole[..., : systole.shape[2] // 3])
    original, mirrored, darker, part = (model.segment(clip, (0.308, 0.308)).measurements[0] for clip in clips)
    assert mirrored["lv_ef_percent"] == pytest.approx(original["lv_ef_percent"], abs=1)
    assert darker["lv_ef_percent"] == pytest.approx(original["lv_ef_percent"], abs=4)
    assert part["lv_ef_percent"] is None
