"""The inference command, on the file formats and layouts that users have."""

import gzip
import shutil
import struct

import nibabel as nib
import numpy as np
import pydicom
import pytest

from sshnn_components.workflows import load_bundle
from tests import saving
from tests.cines import get_flag_codes
from tests.commands import compute_dice, expect_error, read_table, read_voxels, run_bundle, run_subprocess
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, CLIP, CLIP_LABELS, ECHO_AFFINE, SPACING, check_encodings
from tests.saving import save_nifti


def test_mask_is_independent_of_the_file_encoding(mri_run, tmp_path):
    assert compute_dice(check_encodings(mri_run, tmp_path, CINE, SPACING), CINE_LABELS[..., 0]) > 0.85


def test_every_dimension_gives_a_mask_of_its_shape(mri_run, segment, tmp_path):
    arrays = {"flat": CINE[:, :, 2, 0], "one slice": CINE[:, :, 2:3, 0], "slice in time": CINE[:, :, 2:3], "full": CINE}
    for name, array in arrays.items():
        save_nifti(tmp_path / f"in/{name}.nii.gz", array, AFFINE)
    rows = segment(mri_run)
    masks = {name: read_voxels(tmp_path / f"out/{name}_seg.nii.gz") for name in arrays}
    assert {name: mask.shape for name, mask in masks.items()} == {name: array.shape for name, array in arrays.items()}
    assert compute_dice(masks["flat"], CINE_LABELS[:, :, 2, 0]) > 0.85
    assert (rows["flat"]["lv_volume_ml"], rows["flat"]["flag_codes"]) == ("", "single_slice")
    expected_ef = 100 * (1 - (CINE_LABELS[..., 2] == 3).sum() / (CINE_LABELS[..., 0] == 3).sum())
    assert float(rows["full"]["lv_ef_percent"]) == pytest.approx(expected_ef, abs=5)


def test_only_images_are_segmented_and_mask_names_are_unique(mri_run, segment, tmp_path):
    names = ["p1/cine.nii.gz", "p2/cine.nii.gz", "a.nii", "a.nii.gz", "a_gt.nii.gz", "a_label.nii", "b_seg.nii.gz"]
    for name in [*names, "labels/a.nii.gz"]:
        save_nifti(tmp_path / "in" / name, CINE[..., 0], AFFINE)
    for name in ("._a.nii.gz", ".DS_Store", "notes.txt"):
        (tmp_path / "in" / name).write_bytes(b"\0\5\26\7")
    assert len(segment(mri_run)) == 4
    masks = sorted(path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*.nii.gz"))
    assert [name for name in masks if not name.startswith(".sshnn/")] == [
        "a_nii_gz_seg.nii.gz",
        "a_nii_seg.nii.gz",
        "p1/cine_seg.nii.gz",
        "p2/cine_seg.nii.gz",
    ]


@pytest.mark.parametrize("layout", ["one directory", "a directory and series for each slice", "enhanced"])
def test_cine_dicom_is_sorted_and_other_views_are_named(mri_run, segment, tmp_path, capsys, layout):
    input_directory = tmp_path / "in/p1"
    if layout == "enhanced":
        saving.save_enhanced_dicom(input_directory / "cine.dcm", CINE, SPACING)
    else:
        saving.save_cine_dicom(input_directory, CINE, SPACING, per_slice=layout != "one directory")
    saving.save_cine_dicom(
        input_directory, CINE[:, :, :1], SPACING, 20, orientation=(1, 0, 0, 0, 0, 1), description="cine_4ch"
    )
    saving.save_cine_dicom(
        input_directory, CINE[:, :, :3], SPACING, 21, orientation=(0, 1, 0, 0, 0, 1), description="tf2d"
    )
    assert list(segment(mri_run)) == ["p1_series5"]
    image = nib.load(tmp_path / "out/p1/p1_series5_image.nii.gz")
    assert np.array_equal(image.dataobj, CINE)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-5)
    assert compute_dice(read_voxels(tmp_path / "out/p1/p1_series5_seg.nii.gz"), CINE_LABELS) > 0.85
    output = capsys.readouterr().out
    assert "series 20" in output
    assert "series 21" in output
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"Secret" not in content
        assert saving.BIRTH_DATE.encode() not in content


def test_dicom_with_a_missing_slice_is_refused(mri_run, segment, tmp_path):
    saving.save_cine_dicom(tmp_path / "in", CINE, SPACING)
    for path in sorted((tmp_path / "in").iterdir()):
        if pydicom.dcmread(path).ImagePositionPatient[2] == 20:
            path.unlink()
    with expect_error("DICOM series 5", "unevenly spaced"):
        segment(mri_run)


def test_ultrasound_dicom_is_calibrated_and_loses_its_burned_in_text(echo_run, segment, tmp_path):
    save_nifti(tmp_path / "in/clean.nii.gz", CLIP, ECHO_AFFINE)
    saving.save_itk(tmp_path / "in/first release.mhd", CLIP, (1.2, 1.2, 1.54))
    saving.save_ultrasound(tmp_path / "in/grey.dcm", CLIP, 1.2)
    saving.save_ultrasound(tmp_path / "in/colour", CLIP, 1.2, colour=True)
    saving.save_ultrasound(tmp_path / "in/no_region.dcm", CLIP)
    rows = segment(echo_run)
    reference_mask, sector_box = (
        read_voxels(tmp_path / "out/clean_seg.nii.gz"),
        (slice(saving.MARGIN, -saving.MARGIN),) * 2,
    )
    assert compute_dice(reference_mask, CLIP_LABELS) > 0.85
    assert np.array_equal(read_voxels(tmp_path / "out/first release_seg.nii.gz"), reference_mask)
    for name in ("grey", "colour", "no_region"):
        assert compute_dice(read_voxels(tmp_path / f"out/{name}_seg.nii.gz")[sector_box], reference_mask) > 0.93
        written_image = read_voxels(tmp_path / f"out/{name}_image.nii.gz")
        assert written_image.sum() == written_image[sector_box][CLIP > 0].sum() > 0.98 * CLIP.sum()
    for name in ("grey.dcm", "colour"):
        assert float(rows[name]["lv_edv_ml"]) == pytest.approx(float(rows["clean"]["lv_edv_ml"]), rel=0.06)
    assert (rows["no_region.dcm"]["lv_edv_ml"], rows["no_region.dcm"]["lv_area_cm2"]) == ("", "")
    assert "uncalibrated" in rows["no_region.dcm"]["flag_codes"]


def test_echo_views_are_paired_and_an_info_file_sets_the_phases(echo_run, segment, tmp_path):
    for name in ("both_2CH", "both_4CH", "reversed_4CH"):
        save_nifti(
            tmp_path / f"in/{name}/{name}_sequence.nii.gz", CLIP[..., :: -1 if "rev" in name else 1], ECHO_AFFINE
        )
    shutil.move(tmp_path / "in/both_2CH/both_2CH_sequence.nii.gz", tmp_path / "in/both_4CH")
    (tmp_path / "in/reversed_4CH/Info_4CH.cfg").write_bytes(b"\xef\xbb\xbfED: 4\r\nES: 2\r\nSex: F\r\n")
    rows = segment(echo_run)
    assert (rows["both_4CH/both"]["method"], rows["reversed_4CH/reversed"]["method"]) == ("biplane", "single-plane")
    assert 35 < float(rows["both_4CH/both"]["lv_ef_percent"]) < 65
    assert float(rows["reversed_4CH/reversed"]["lv_ef_percent"]) == pytest.approx(
        float(rows["both_4CH/both"]["lv_ef_percent"]), abs=0.1
    )


def test_mismatched_data_is_flagged_and_not_measured(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/good.nii.gz", CINE, AFFINE)
    save_nifti(tmp_path / "in/blank.nii.gz", np.full_like(CINE, 7), AFFINE)
    save_nifti(tmp_path / "in/echo.nii.gz", CLIP, ECHO_AFFINE)
    saving.save_ultrasound(tmp_path / "in/echo dicom.dcm", CLIP, 1.2)
    save_nifti(tmp_path / "in/no heart.nii.gz", np.tile(CINE[:20, :, :, 0], (4, 1, 1)), AFFINE)
    rows = segment(mri_run)
    assert rows.pop("good")["flag_codes"] in ("", "uncertain_ef")  # the small model segments the RV poorly
    assert rows["blank"]["flag_codes"] == "blank_image"
    assert "no_heart" in rows["no heart"]["flag_codes"]
    assert "distribution_shift" in rows["echo"]["flag_codes"]
    assert (rows["in"]["flag_codes"], rows["in"]["left_out"]) == (
        "no_usable_scan",
        "echo dicom.dcm in in: an ultrasound clip",
    )
    assert {
        value for row in rows.values() for name, value in row.items() if name.endswith(("_ml", "_percent", "_g"))
    } == {""}
    assert rows["blank"]["flags"] in (tmp_path / "out/report.html").read_text()


def test_invalid_files_are_reported_and_valid_ones_segmented(mri_run, tmp_path):
    """Also through a real shell, with directory names that Fire and MONAI would rewrite."""
    input_directory = tmp_path / "scans#2"
    valid_content = save_nifti(input_directory / "good.nii", CINE[..., 0], AFFINE).read_bytes()
    (input_directory / "truncated.nii.gz").write_bytes(gzip.compress(valid_content)[:3000])
    (input_directory / "text.mha").write_text("not an image")
    (input_directory / "text.dcm").write_text("not an image")
    (input_directory / "huge.nii").write_bytes(
        valid_content[:42] + struct.pack("<3h", 30000, 30000, 30000) + valid_content[48:]
    )
    (input_directory / "huge.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n"
    )
    (input_directory / "inconsistent.nii").write_bytes(valid_content[:80] + struct.pack("<f", 0.9) + valid_content[84:])
    save_nifti(input_directory / "tiny.nii", CINE[..., 0], np.diag([0.0018, 0.0018, 0.01, 1]))
    result = run_subprocess(mri_run, "inference", "--dataset_dir", "scans#2", "--output_dir=2024_01", cwd=tmp_path)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    causes = {
        "truncated.nii.gz": "may be truncated",
        "text.mha": "unreadable",
        "text.dcm": "unreadable",
        "tiny.nii": "field of view",
        "huge.nii": "over the limit",
        "huge.nrrd": "over the limit",
        "inconsistent.nii": "[0.9, 1.8, 10.0] and the affine",
    }
    for name, cause in causes.items():
        assert any(f"{name}:" in line and cause in line for line in result.stderr.splitlines()), name
    assert [row["case"] for row in read_table(tmp_path / "2024_01/measurements.csv") if row["lv_volume_ml"]] == ["good"]


def test_missing_inputs_or_weights_raise_descriptive_errors(mri_run, segment, tmp_path):
    with expect_error("in does not exist"):
        segment(mri_run)
    (tmp_path / "in").mkdir()
    with expect_error("No images", ".nii.gz", "DICOM"):
        segment(mri_run)
    with expect_error("--dataset_dir"):
        segment(mri_run, dataset_dir=None)
    save_nifti(tmp_path / "in/a.nii.gz", CINE[..., 0], AFFINE)
    with expect_error("no weights", "models/model.pt", "camus_search/configs/train.json"):
        segment("camus_search")
    with expect_error("holds a training run"):
        segment(mri_run, output_dir=mri_run)


def test_rerun_recomputes_only_changed_scans_and_keeps_corrections(mri_run, segment, tmp_path):
    names = ("unchanged", "changed", "corrected", "deleted", "manual")
    for name in names:
        save_nifti(tmp_path / f"in/{name}.nii.gz", CINE[..., 0], AFFINE)
    masks = {name: tmp_path / f"out/{name}_seg.nii.gz" for name in names}
    manual_mask = save_nifti(masks["manual"], CINE_LABELS[..., 0], AFFINE).read_bytes()
    first = segment(mri_run)
    corrected = save_nifti(masks["corrected"], CINE_LABELS[..., 2], AFFINE).read_bytes()
    save_nifti(tmp_path / "in/changed.nii.gz", CINE[..., 2], AFFINE)
    masks["deleted"].unlink()
    inode = masks["unchanged"].stat().st_ino
    second = segment(mri_run)
    assert masks["unchanged"].stat().st_ino == inode
    assert second["unchanged"]["lv_volume_ml"] == first["unchanged"]["lv_volume_ml"]
    assert compute_dice(read_voxels(masks["changed"]), CINE_LABELS[..., 2]) > 0.85
    assert masks["deleted"].read_bytes() == masks["unchanged"].read_bytes()
    row = second["corrected"]
    assert float(row["lv_volume_ml"]) == pytest.approx(
        (CINE_LABELS[..., 2] == 3).sum() * np.prod(SPACING) / 1000, abs=0.01
    )
    assert ("corrected" in get_flag_codes(row), row["label_next_rank"]) == (True, "")

    segment(mri_run, **{"inferer::views": 1})  # another model
    assert masks["unchanged"].stat().st_ino != inode
    assert (masks["corrected"].read_bytes(), masks["manual"].read_bytes()) == (corrected, manual_mask)


def test_masks_in_the_input_directory_are_not_segmented(mri_run, tmp_path):
    saving.save_cine_dicom(tmp_path / "p1", CINE, SPACING)
    for _ in range(2):
        run_bundle(mri_run, "inference", dataset_dir=tmp_path, output_dir=tmp_path)
        assert len(read_table(tmp_path / "measurements.csv")) == 1


def test_python_interface_matches_the_command(mri_run, segment, tmp_path):
    path = save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    row = segment(mri_run, dataset_dir=path)["a"]
    model = load_bundle(mri_run)
    for result in (model.segment(path), model.segment(CINE, spacing=SPACING)):
        assert np.array_equal(result.mask, read_voxels(tmp_path / "out/a_seg.nii.gz"))
        assert list(result.measurements[0]) == list(row)
        assert result.measurements[0]["lv_ef_percent"] == float(row["lv_ef_percent"])
    with expect_error("needs a spacing"):
        model.segment(CINE)
    assert '3 0 190 130 1 1 1 "LV"' in (tmp_path / "out/labels_itksnap.txt").read_text().splitlines()
    assert "3 LV 0 190 130 255" in (tmp_path / "out/labels_slicer.ctbl").read_text().splitlines()


def test_bfloat16_barely_changes_a_mask_or_its_measurements(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    rows, masks = [], []
    for bfloat16 in (True, False):
        rows.append(segment(mri_run, **{"inferer::bfloat16": bfloat16})["a"])
        masks.append(read_voxels(tmp_path / "out/a_seg.nii.gz"))
    assert 0.997 < compute_dice(*masks) < 1
    for column in ("lv_ef_percent", "rv_ef_percent"):
        assert float(rows[0][column]) == pytest.approx(float(rows[1][column]), abs=0.3)
