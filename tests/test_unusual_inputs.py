"""The rows that the inference command writes for unusual acquisitions and damaged files."""

import numpy as np
import pydicom
import pytest

from sshnn_components import phantoms
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.outputs import OutputDirectory
from sshnn_components.outputs.case_records import update_all_cases
from sshnn_components.outputs.reports.cohort import summarize_cohorts
from tests.cines import get_flag_codes
from tests.commands import expect_error, read_table
from tests.exports import CineExport, save_frames
from tests.heart_masks import generate_contractions, render_parasternal_clip
from tests.sample_scans import AFFINE, CINE, CLIP, SPACING, make_cine
from tests.saving import save_nifti, save_ultrasound

EXPORT = CineExport(CINE, SPACING)


def read_rows(tmp_path):
    return {row["case"]: row for row in read_table(tmp_path / "out/measurements.csv")}


def test_an_ungated_cine_gets_a_flag_and_no_ef(mri_run, segment, tmp_path):
    unsynchronised = np.stack([np.roll(CINE[:, :, index], index, axis=2) for index in range(CINE.shape[2])], axis=2)
    save_frames(tmp_path / "in/anna", EXPORT.create_frames(1, cine=unsynchronised, TriggerTime=None))
    (row,) = segment(mri_run).values()
    assert (row["flag_codes"], row["lv_ef_percent"], row["lv_edv_ml"]) == ("ungated_cine", "", "")


def test_the_series_setting_selects_the_series_that_is_measured(mri_run, segment, tmp_path):
    save_frames(
        tmp_path / "in/anna", EXPORT.create_frames(3), EXPORT.create_frames(7, cine=CINE + 1, InversionTime=200)
    )
    rows = segment(mri_run, series=7)
    assert list(rows) == ["anna_series7"]
    assert float(rows["anna_series7"]["lv_ef_percent"]) > 0
    assert "series 3" in rows["anna_series7"]["left_out"]


def test_a_repetition_time_in_pixdim_gives_no_rates_and_no_cardiac_output(mri_run, segment, tmp_path):
    cine, _ = make_cine(phantoms.create_short_axis_phantom(100), generate_contractions((1, 10)))
    for name, interval_ms in {"frame_time": 80, "repetition_time": 3.3}.items():

        def set_interval(image, interval_ms=interval_ms):
            image.header.set_xyzt_units("mm", "msec")
            image.header["pixdim"][4] = interval_ms

        save_nifti(tmp_path / f"in/{name}.nii.gz", cine, AFFINE, set_interval)
    rows = segment(mri_run)
    for column in ("heart_rate_bpm", "lv_co_l_min", "lv_per_ml_s", "lv_pfr_ml_s"):
        assert (float(rows["frame_time"][column]) > 0, rows["repetition_time"][column]) == (True, "")
    assert rows["repetition_time"]["lv_ef_percent"] == rows["frame_time"]["lv_ef_percent"]


def test_a_3d_echo_gets_a_row_with_the_reason_and_no_values(echo_run, segment, tmp_path):
    header = pydicom.dcmread(path := save_ultrasound(tmp_path / "in/a.dcm", np.tile(CLIP, 4), 1.2))
    header.NumberOfFrames = 2
    header.save_as(path)
    with expect_error("a.dcm", "3D"):
        segment(echo_run)
    (row,) = read_rows(tmp_path).values()
    assert (row["flag_codes"], "3D" in row["flags"], row["lv_ef_percent"]) == ("segmentation_failed", True, "")


def test_a_parasternal_clip_is_named_and_excluded_from_the_cohort_summary(echo_run, segment, tmp_path):
    save_ultrasound(tmp_path / "in/apical.dcm", CLIP, 1.2)
    save_ultrasound(tmp_path / "in/clip7.dcm", render_parasternal_clip([0, 0.5, 1, 0]), 1.2)
    apical, parasternal = segment(echo_run).values()
    assert {"not_apical", "non_apical_clip"} <= get_flag_codes(parasternal)
    assert "clip7" in parasternal["flags"]
    assert {value for name, value in parasternal.items() if name.endswith(("_ml", "_percent", "_cm2"))} == {""}
    (summary,) = summarize_cohorts(update_all_cases(OutputDirectory(tmp_path / "out"))).values()
    means = {entry["column"]: entry["mean"] for entry in summary}
    assert means["lv_ef_percent"] == pytest.approx(float(apical["lv_ef_percent"]), abs=0.01)


def test_a_list_gives_the_same_rows_as_its_directory(mri_run, segment, tmp_path):
    save_frames(tmp_path / "in/anna", EXPORT.create_frames(1, range(4)), EXPORT.create_frames(2, [4, 5]))
    for phase, frame_index in {"ED": 0, "ES": 2}.items():
        save_nifti(tmp_path / f"in/ben_{phase}.nii.gz", CINE[..., frame_index], AFFINE)
    expected = segment(mri_run)
    assert [float(row["lv_ef_percent"]) > 0 for row in expected.values()] == [True, True]
    (tmp_path / "out").rename(tmp_path / "without_list")
    (tmp_path / "in/list.csv").write_text("image\nanna\nben_ED.nii.gz\nben_ES.nii.gz\n")
    assert segment(mri_run, dataset_dir=tmp_path / "in/list.csv") == expected


def test_a_damaged_file_and_a_long_axis_file_affect_no_other_scan_and_no_later_run(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/anna_4d.nii.gz", CINE, AFFINE)
    expected_ef = segment(mri_run, dataset_dir=tmp_path / "in/anna_4d.nii.gz")["anna"]["lv_ef_percent"]
    (tmp_path / "out").rename(tmp_path / "alone")
    save_nifti(tmp_path / "in/anna_4ch.nii.gz", CINE[:, 50:51].swapaxes(1, 2), AFFINE)
    (path,) = save_frames(tmp_path / "in/ben", EXPORT.create_frames(1)[:1])
    header = pydicom.dcmread(path)
    del header.Columns
    header.save_as(path)
    with expect_error(path.name):
        segment(mri_run)
    assert "anna_4ch" in read_rows(tmp_path)["anna"]["left_out"]
    rows = segment(mri_run, dataset_dir=save_nifti(tmp_path / "batch2/carl.nii.gz", CINE[..., 0], AFFINE))
    assert (rows["anna"]["lv_ef_percent"], rows["ben"]["flag_codes"]) == (expected_ef, "unreadable_examination")
    assert float(rows["carl"]["lv_volume_ml"]) > 0


def test_the_output_directory_may_be_inside_the_input_directory(mri_run, segment, tmp_path):
    save_frames(tmp_path / "anna", EXPORT.create_frames(1))
    expected = segment(mri_run, dataset_dir=tmp_path)
    assert list(expected) == ["anna_series1"]
    assert segment(mri_run, dataset_dir=tmp_path) == expected
    assert [(scan.name, scan.label_path) for scan in discover_labelled_scans(tmp_path).scans] == [
        ("anna/anna_series1", None)
    ]
