"""Verdicts and columns that users type into verdicts*.csv and measurements.csv."""

import csv
import os

import numpy as np
import pytest

from tests.cines import ED, ES, get_flag_codes
from tests.commands import read_table, read_voxels
from tests.sample_scans import AFFINE
from tests.saving import save_nifti

ANOTHER_MODEL = {"grid::spacing": 1.7}


@pytest.fixture
def output_directory(mri_run, segment, tmp_path):
    """An output directory with the cases a and b."""
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE)
    save_nifti(tmp_path / "in/b.nii.gz", ES, AFFINE)
    segment(mri_run)
    return tmp_path / "out"


def edit_table(output_directory, delimiter=",", **cells_by_case):
    rows = [row | cells_by_case.get(row["case"], {}) for row in read_table(output_directory / "measurements.csv")]
    with (output_directory / "measurements.csv").open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.DictWriter(stream, list(rows[0] | rows[1]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def get_verdicts(rows):
    return [row["verdict"] for row in rows.values()]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_verdict_and_a_column_typed_into_the_table_are_kept(mri_run, segment, output_directory, delimiter):
    edit_table(output_directory, delimiter, a={"verdict": "Reject", "verdict_note": "-base", "my_note": "007"})
    for _ in range(2):
        rows = segment(mri_run)
        assert [rows["a"][column] for column in ("verdict", "verdict_note", "my_note")] == ["rejected", "'-base", "007"]
    edit_table(output_directory, a={"verdict": "", "my_note": "7"})
    assert [segment(mri_run)["a"][column] for column in ("verdict", "my_note")] == ["", "7"]
    assert not (output_directory / "replaced").exists()


def test_other_edits_of_the_table_are_saved_in_a_backup_that_is_named(mri_run, segment, output_directory, capsys):
    edit_table(output_directory, a={"lv_volume_ml": "123"})
    edited = (output_directory / "measurements.csv").read_bytes()
    assert segment(mri_run)["a"]["lv_volume_ml"] != "123"
    assert (output_directory / "replaced/measurements_edited1.csv").read_bytes() == edited
    assert "replaced/measurements_edited1.csv" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["scan", "mask"])
def test_a_typed_verdict_lapses_with_its_scan_or_mask(mri_run, segment, output_directory, tmp_path, change):
    (output_directory / "verdicts.csv").write_text("case,verdict\na,accepted\nb,accepted\n")
    assert get_verdicts(segment(mri_run)) == ["accepted", "accepted"]
    if change == "scan":
        save_nifti(tmp_path / "in/a.nii.gz", ED[::-1], AFFINE)
    else:  # the volumes stay the same
        save_nifti(
            output_directory / "a_seg.nii.gz",
            np.roll(read_voxels(output_directory / "a_seg.nii.gz"), 1, axis=0),
            AFFINE,
        )
    for _ in range(2):
        rows = segment(mri_run)
        assert get_verdicts(rows) == ["", "accepted"]
        assert "verdict_lapsed" in get_flag_codes(rows["a"])
    edit_table(output_directory, a={"verdict": "rejected"})
    assert get_verdicts(segment(mri_run)) == ["rejected", "accepted"]


def test_a_verdict_typed_with_a_correction_applies_to_the_correction(mri_run, segment, output_directory):
    save_nifti(
        output_directory / "a_seg.nii.gz", np.roll(read_voxels(output_directory / "a_seg.nii.gz"), 1, axis=0), AFFINE
    )
    edit_table(output_directory, a={"verdict": "accepted"})
    assert get_verdicts(segment(mri_run)) == ["accepted", ""]


@pytest.mark.parametrize("newer_file", ["verdicts.csv", "verdicts (1).csv"])
def test_conflicting_files_are_reported_regardless_of_modification_times(
    mri_run, segment, output_directory, capsys, newer_file
):
    (output_directory / "verdicts.csv").write_text("case,verdict\na,reject\nb,rejected")
    (output_directory / "verdicts (1).csv").write_text(
        "\ufeffCase;Verdict\r\na;Accept\r\nb;maybe\r\nc;accept\r\n", "utf-8"
    )
    (output_directory / "verdicts_old.csv").write_text("a,accepted")
    os.utime(output_directory / newer_file, (2e9, 2e9))
    rows, output = segment(mri_run), capsys.readouterr().out
    assert (get_verdicts(rows), "verdict_conflict" in get_flag_codes(rows["a"])) == (["", "rejected"], True)
    for cause in ("accepted in verdicts (1).csv", "'maybe' is neither", "no case c", "verdicts_old.csv is not used"):
        assert cause in output
    (output_directory / "verdicts.csv").unlink()
    assert get_verdicts(segment(mri_run)) == ["accepted", "rejected"]


def test_another_model_replaces_only_unreviewed_masks(mri_run, segment, output_directory):
    masks = {name: (output_directory / f"{name}_seg.nii.gz").read_bytes() for name in "ab"}
    (output_directory / "verdicts.csv").write_text("case,verdict\na,accepted\nb,rejected\n")
    rows = segment(mri_run, **ANOTHER_MODEL)
    assert [(output_directory / f"{name}_seg.nii.gz").read_bytes() == masks[name] for name in "ab"] == [True, False]
    assert get_verdicts(rows) == ["accepted", ""]
    assert ["earlier_model" in get_flag_codes(row) for row in rows.values()] == [True, False]
