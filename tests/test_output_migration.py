"""Output directories of earlier releases open with their rows, corrections and verdicts.

`stored/output_format_2.zip` holds phantoms in `in/`, and in `out/` what release 6573ea8 wrote for them, without
its pages and images. Its cases are named after what happened to them. The ED of `cine` was corrected in Slicer.
"""

import hashlib
import shutil
from pathlib import Path

import nrrd
import pytest

from sshnn_components.files import digest_values, write_json
from sshnn_components.migrations.flag_messages import parse_flag_message
from sshnn_components.outputs import open_output_directory
from tests.cines import ED, approximate_volume, get_flag_codes, remove_largest_slices
from tests.commands import expect_error, read_table, read_voxels
from tests.sample_scans import AFFINE, CINE_LABELS
from tests.saving import save_nifti


@pytest.fixture
def released_rows(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/output_format_2.zip", tmp_path)
    return {row["case"]: row for row in read_table(tmp_path / "out/measurements.csv")}


def test_opening_keeps_every_row_and_verdict(released_rows, tmp_path):
    records = open_output_directory(tmp_path / "out").cases.read_all_records()
    assert [record.name for record in records] == sorted(released_rows)
    for row, expected in ((record.to_case().row, released_rows[record.name]) for record in records):
        assert (row["lv_volume_ml"], row["verdict"] or "") == (float(expected["lv_volume_ml"]), expected["verdict"])
        messages = filter(None, expected["flags"].split("; "))
        assert {parse_flag_message(message)["code"] for message in messages} <= set(get_flag_codes(row))
        assert "message" not in get_flag_codes(row)


def test_a_new_model_keeps_the_corrections_the_accepted_masks_and_the_rows_without_inputs(
    released_rows, mri_run, segment, tmp_path
):
    names = ("accepted_seg.nii.gz", "corrected_seg.nii.gz", "cine_seg.nii.gz", "for_slicer/labels/cine_ED.seg.nrrd")
    contents = [(tmp_path / "out" / name).read_bytes() for name in names]
    archived_table = read_table(tmp_path / "out/replaced/measurements.csv")
    for _ in range(2):
        rows = segment(mri_run, **{"grid::spacing": 1.7})
        assert [(tmp_path / "out" / name).read_bytes() for name in names] == contents
        for name in ("accepted", "corrected", "missing"):
            for column in ("lv_volume_ml", "verdict", "verdict_note"):
                assert rows[name][column] == released_rows[name][column]
        assert [name for name, row in rows.items() if "stale_findings" in get_flag_codes(row)] == ["missing"]
        assert (rows["rejected"]["verdict"], "verdict_lapsed" in get_flag_codes(rows["rejected"])) == ("", True)
        assert float(rows["cine"]["lv_edv_ml"]) == approximate_volume(
            nrrd.read(str(tmp_path / "out" / names[3]))[0] == 3
        )
    assert read_table(tmp_path / "out/replaced/measurements.csv") == archived_table
    assert not list(tmp_path.glob("out/replaced/*edited*"))


def test_scans_of_another_batch_are_measured_again_and_a_later_edit_lapses_its_verdict(
    released_rows, mri_run, segment, tmp_path
):
    edited = remove_largest_slices(read_voxels(tmp_path / "out/accepted_seg.nii.gz"))
    save_nifti(tmp_path / "out/accepted_seg.nii.gz", edited, AFFINE)
    rows = segment(mri_run, dataset_dir=save_nifti(tmp_path / "batch2/new.nii.gz", ED[::-1], AFFINE))
    assert [name for name, row in rows.items() if "stale_findings" in get_flag_codes(row)] == ["missing"]
    assert [rows[name]["verdict"] for name in ("accepted", "corrected", "rejected")] == ["", "accepted", "rejected"]


def test_format_1_keeps_its_table_its_masks_and_its_corrections(mri_run, segment, tmp_path):
    masks = {}
    for name in ("generated", "edited"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", ED, AFFINE)
        masks[name] = save_nifti(tmp_path / f"out/{name}_seg.nii.gz", CINE_LABELS[..., 1], AFFINE).read_bytes()
        digest = hashlib.sha256(masks[name] if name == "generated" else b"another").hexdigest()
        write_json(tmp_path / f"out/.sshnn/{digest_values(name)}.json", {"written": [digest, None]})
    (tmp_path / "out/measurements.csv").write_text("case\nearlier\n")
    rows = segment(mri_run)
    assert ["corrected" in get_flag_codes(rows[name]) for name in masks] == [False, True]
    assert (tmp_path / "out/replaced/1/generated_seg.nii.gz").read_bytes() == masks["generated"]
    assert read_table(tmp_path / "out/replaced/1/measurements.csv") == [{"case": "earlier"}]


def test_a_newer_format_is_refused(tmp_path):
    write_json(tmp_path / ".sshnn/directory.json", {"format": 4, "new_field": 1})
    with expect_error("newer"):
        open_output_directory(tmp_path)
