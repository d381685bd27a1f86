"""The output directory keeps every mask, correction and row, and assigns each to the right scan."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import slicerio

from sshnn_components.engines import Checkpointer
from sshnn_components.inference import Segmenter
from sshnn_components.outputs import OutputDirectory
from sshnn_components.outputs.case_records import update_all_cases
from sshnn_components.outputs.reports.cohort import summarize_cohorts
from sshnn_components.workflows.segmentation import remove_from_output
from tests.cines import ED, ES, approximate_volume, get_flag_codes
from tests.commands import TINY_SETTINGS, expect_error, get_handler_id, read_table, read_voxels, run_bundle
from tests.exports import CineExport, save_frames
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, CLIP, ECHO_AFFINE, SPACING
from tests.saving import LPS, save_nifti


def read_report(tmp_path):
    return (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("as_files", [False, True])
def test_a_second_patient_of_the_same_names_leaves_the_first_unchanged(mri_run, segment, tmp_path, as_files):
    for name, image in {"anna/sa_ED": ED, "anna/sa_ES": ES, "ben/sa_ED": CINE[..., 1], "ben/sa_ES": ES[::-1]}.items():
        save_nifti(tmp_path / f"{name}.nii.gz", image, AFFINE)

    def segment_patient(patient):
        inputs = sorted((tmp_path / patient).iterdir()) if as_files else [tmp_path / patient]
        return [segment(mri_run, dataset_dir=path) for path in inputs][-1]

    anna = segment_patient("anna")["sa"]
    mask = (tmp_path / "out/sa_ED_seg.nii.gz").read_bytes()
    for patient in ("ben", "anna", "ben"):
        rows = segment_patient(patient)
        assert set(rows) == {"sa", "ben/sa"}
        assert rows["sa"]["lv_ef_percent"] == anna["lv_ef_percent"] != rows["ben/sa"]["lv_ef_percent"]
    assert (tmp_path / "out/sa_ED_seg.nii.gz").read_bytes() == mask
    assert (tmp_path / "out/ben/sa_ED_seg.nii.gz").exists()


def test_one_patients_ed_is_never_paired_with_anothers_es(mri_run, segment, tmp_path):
    segment(mri_run, dataset_dir=save_nifti(tmp_path / "anna/sa_ED.nii.gz", ED, AFFINE))
    rows = segment(mri_run, dataset_dir=save_nifti(tmp_path / "ben/sa_ES.nii.gz", ES, AFFINE))
    assert [row["lv_ef_percent"] for row in rows.values()] == ["", ""]


def test_inputs_that_moved_or_are_listed_from_a_parent_directory_keep_their_rows_and_corrections(
    mri_run, segment, tmp_path
):
    save_nifti(tmp_path / "in/p/a.nii.gz", ED, AFFINE)
    segment(mri_run, dataset_dir=tmp_path / "in/p")
    save_nifti(tmp_path / "out/a_seg.nii.gz", CINE_LABELS[..., 1], AFFINE)
    for directory in ("in", "moved"):
        shutil.move(tmp_path / "in", tmp_path / directory)
        (row,) = segment(mri_run, dataset_dir=tmp_path / directory).values()
        assert (float(row["lv_volume_ml"]), "input_missing" in get_flag_codes(row)) == (
            approximate_volume(CINE_LABELS[..., 1] == 3),
            False,
        )


def test_a_stack_that_grows_by_a_series_has_one_row(mri_run, segment, tmp_path):
    export = CineExport(CINE, SPACING)
    for series_number, slice_indices in enumerate([range(4), range(4, 6)], 1):
        save_frames(
            tmp_path / "in", export.create_frames(series_number, slice_indices, subdirectory=f"S{series_number}")
        )
        rows = segment(mri_run)
    assert list(rows) == ["in_series1"]


@pytest.mark.parametrize("action", ["saved again", "saved as .nii", "copied elsewhere"])
def test_an_unchanged_mask_keeps_its_flags(mri_run, segment, tmp_path, action):
    save_nifti(tmp_path / "in/a.nii.gz", ED[44:], AFFINE)
    before, mask = segment(mri_run)["a"], tmp_path / "out/a_seg.nii.gz"
    assert "cut_by_image_edge" in get_flag_codes(before)
    if action == "copied elsewhere":
        shutil.rmtree(tmp_path / "out/.sshnn")
    else:
        save_nifti(mask.with_suffix("") if ".nii" in action else mask, read_voxels(mask).astype(np.float32), AFFINE)
    assert segment(mri_run)["a"] == before


@pytest.mark.parametrize(
    ("correction", "code"),
    [
        (np.uint8([0, 3, 2, 1])[CINE_LABELS[..., 0]], "swapped_labels"),
        (np.roll(CINE_LABELS[..., 0], 45, axis=1), "correction_far_from_model"),
        (CINE_LABELS[..., 0] * (CINE_LABELS[..., 0] != 2), "broken_myocardial_ring"),
    ],
)
def test_a_corrected_mask_is_checked(mri_run, segment, tmp_path, correction, code):
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE)
    save_nifti(tmp_path / "out/a_seg.nii.gz", correction, AFFINE)
    assert code in get_flag_codes(segment(mri_run)["a"])


def test_a_replaced_scan_archives_its_old_mask_and_row_and_a_deleted_one_keeps_both(mri_run, segment, tmp_path):
    for name in ("replaced", "deleted"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", ED, AFFINE)
    segment(mri_run)
    correction = save_nifti(tmp_path / "out/replaced_seg.nii.gz", CINE_LABELS[..., 0], AFFINE).read_bytes()
    before = segment(mri_run)
    save_nifti(tmp_path / "in/replaced.nii.gz", ES, AFFINE)
    (tmp_path / "in/deleted.nii.gz").unlink()
    for _ in range(2):
        rows = segment(mri_run)
        assert float(rows["replaced"]["lv_volume_ml"]) < 0.6 * float(before["replaced"]["lv_volume_ml"])
        assert "corrected" not in get_flag_codes(rows["replaced"])
        assert rows["deleted"]["lv_volume_ml"] == before["deleted"]["lv_volume_ml"]
        assert "input_missing" in get_flag_codes(rows["deleted"])
        assert (tmp_path / "out/replaced/1/replaced_seg.nii.gz").read_bytes() == correction
        assert "replaced/1/replaced_seg.nii.gz was set aside: its scan was replaced" in read_report(tmp_path)
    (archived_row,) = read_table(tmp_path / "out/replaced/measurements.csv")
    assert float(archived_row["lv_volume_ml"]) == approximate_volume(CINE_LABELS[..., 0] == 3)


def test_a_scan_saved_again_with_the_same_voxels_keeps_its_correction(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE)
    segment(mri_run)
    save_nifti(tmp_path / "out/a_seg.nii.gz", CINE_LABELS[..., 1], AFFINE)
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE, lambda image: image.header.set_xyzt_units("mm"))
    assert float(segment(mri_run)["a"]["lv_volume_ml"]) == approximate_volume(CINE_LABELS[..., 1] == 3)


def test_a_correction_from_slicer_is_mapped_by_segment_names_and_may_be_cropped(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE)
    segment(mri_run)
    segments = [{"name": name, "labelValue": n} for n, name in enumerate(["Left ventricle", "RV", "myocardium"], 1)]
    to_lps = LPS @ AFFINE @ np.array([[1, 0, 0, 4], [0, 1, 0, 6], [0, 0, 1, 0], [0, 0, 0, 1]])
    correction = {
        "voxels": np.uint8([0, 2, 3, 1])[CINE_LABELS[4:-3, 6:, :, 1]],
        "ijkToLPS": to_lps,
        "segments": segments,
    }
    slicerio.write_segmentation(str(tmp_path / "out/a_seg.seg.nrrd"), correction)
    row = segment(mri_run)["a"]
    assert (float(row["lv_volume_ml"]), "swapped_labels" in get_flag_codes(row)) == (
        approximate_volume(CINE_LABELS[..., 1] == 3),
        False,
    )
    save_nifti(tmp_path / "out/a_seg.nii", CINE_LABELS[..., 0], AFFINE)
    with expect_error("a_seg.nii and", "a_seg.seg.nrrd are different corrections"):
        segment(mri_run)
    assert {"rerun_failed", "mask_changed"} <= get_flag_codes(read_table(tmp_path / "out/measurements.csv")[0])


def test_erased_frames_of_a_correction_keep_the_models_mask(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    before = segment(mri_run)["a"]
    save_nifti(tmp_path / "out/a_seg.nii", CINE_LABELS * np.uint8([1, 0, 0, 0]), AFFINE)
    row = segment(mri_run)["a"]
    assert (float(row["lv_edv_ml"]), row["lv_esv_ml"]) == (
        approximate_volume(CINE_LABELS[..., 0] == 3),
        before["lv_esv_ml"],
    )


def test_two_acquisitions_with_similar_names_get_two_rows(echo_run, segment, tmp_path):
    for name in ("echo_4CH", "echo_A4C"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", CLIP, ECHO_AFFINE)
    assert set(segment(echo_run)) == {"echo_4CH", "echo_A4C"}


@pytest.mark.parametrize("input_name", ["in", "in/list.csv"])
def test_a_lists_patient_column_groups_scans_into_rows(mri_run, segment, tmp_path, input_name):
    for frame, image in enumerate((ED, ES), 1):
        save_nifti(tmp_path / f"in/scan_frame0{frame}.nii.gz", image, AFFINE)
    (tmp_path / "in/list.csv").write_text("image,patient\nscan_frame01.nii.gz,A\nscan_frame02.nii.gz,B\n")
    assert set(segment(mri_run, dataset_dir=tmp_path / input_name)) == {"scan (A)", "scan (B)"}


def test_one_info_file_among_many_patients_sets_no_phases(mri_run, segment, tmp_path):
    for name in ("a_4d", "b_4d"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", CINE, AFFINE)
    (tmp_path / "in/Info.cfg").write_text("ED: 1\nES: 2\n")
    for name, row in segment(mri_run).items():
        assert float(row["lv_esv_ml"]) == approximate_volume(
            read_voxels(tmp_path / f"out/{name}_4d_seg.nii.gz")[..., 2] == 3
        )
        assert "ambiguous_info_file" in get_flag_codes(row)


def test_every_skipped_file_that_may_be_a_scan_is_reported(mri_run, segment, tmp_path):
    for name in ("a.nii.gz", "a_gt.nii.gz", "Masks/b.nii.gz"):
        save_nifti(tmp_path / "in" / name, ED, AFFINE)
    (tmp_path / "in/c.par").write_text("another format")
    (tmp_path / "in/d").symlink_to(tmp_path / "unplugged")
    assert list(segment(mri_run)) == ["a"]
    for line in ("Masks/b.nii.gz: named as labels are", "c.par: not a format", "d: a broken symbolic link"):
        assert f"Skipped {line}" in read_report(tmp_path)
    assert "a_gt" not in read_report(tmp_path)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_scan_that_runs_out_of_memory_does_not_stop_the_others(mri_run, segment, tmp_path, monkeypatch, error):
    save_nifti(tmp_path / "in/large.nii.gz", CINE, AFFINE)
    save_nifti(tmp_path / "in/small.nii.gz", ED, AFFINE)
    original_call = Segmenter.__call__

    def fail_on_cines(segmenter, scan, **options):
        if scan.array.ndim == 4:
            raise error
        return original_call(segmenter, scan, **options)

    monkeypatch.setattr(Segmenter, "__call__", fail_on_cines)
    with expect_error("large.nii.gz: there is too little memory"):
        segment(mri_run)
    assert [row["case"] for row in read_table(tmp_path / "out/measurements.csv")] == ["large", "small"]


def test_a_table_that_is_open_in_excel_is_written_under_another_name(
    mri_run, acdc, segment, tmp_path, monkeypatch, capsys
):
    replace = Path.replace

    def replace_as_on_windows(path, target):
        if target.name in ("measurements.csv", "history.csv") and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    for name in "ab":
        save_nifti(tmp_path / f"in/{name}.nii.gz", ED, AFFINE)
        segment(mri_run)
    assert len(read_table(tmp_path / "out/measurements_new1.csv")) == 2
    assert "The table is in measurements_new1.csv" in capsys.readouterr().out
    run_bundle(
        "acdc_ssl",
        dataset_dir=acdc,
        output_dir=tmp_path / "run",
        max_steps=3,
        **TINY_SETTINGS,
        **{f"{get_handler_id('acdc_ssl', Checkpointer)}::interval_seconds": 0},
    )
    assert read_table(tmp_path / "run/history_new1.csv")[-1]["step"] == "3"


@pytest.mark.parametrize("input_name", ["in", "lists/list.csv"])
def test_no_description_and_no_absolute_path_is_written(mri_run, segment, tmp_path, input_name):
    export = CineExport(CINE, SPACING)
    save_frames(
        tmp_path / "in/p", export.create_frames(1), export.create_frames(2, [0], SeriesDescription="4ch Mrs Secret")
    )
    (tmp_path / "in/truncated.nii.gz").write_bytes(b"\x1f\x8b")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/list.csv").write_text(f"image\n{tmp_path}/in/p\n{tmp_path}/in/truncated.nii.gz\n")
    with expect_error("truncated.nii.gz"):
        segment(mri_run, dataset_dir=tmp_path / input_name)
    assert "series 2" in read_table(tmp_path / "out/measurements.csv")[0]["left_out"]
    assert "truncated.nii.gz" in read_report(tmp_path)
    for path in (path for path in (tmp_path / "out").rglob("*") if path.is_file()):
        content = path.read_bytes().lower() + str(path.relative_to(tmp_path)).encode()
        assert b"secret" not in content
        assert tmp_path.name.lower().encode() not in content


def assert_name_is_absent(root, name):
    for path in root.rglob("*"):
        assert name not in path.name
        assert not path.is_file() or name.encode() not in path.read_bytes(), path


@pytest.mark.parametrize("is_exported_again", [False, True])
def test_a_renamed_scan_keeps_its_correction_and_verdict_and_loses_its_old_name(
    mri_run, segment, tmp_path, is_exported_again
):
    source = save_nifti(tmp_path / "in/Doe_Jane/Doe_Jane.nii.gz", CINE, AFFINE)
    segment(mri_run)
    correction = save_nifti(tmp_path / "out/Doe_Jane/Doe_Jane_seg.nii", CINE_LABELS, AFFINE).read_bytes()
    (tmp_path / "out/verdicts.csv").write_text("case,verdict,note\nDoe_Jane,accepted,good\n")
    expected = segment(mri_run)["Doe_Jane"] | {"case": "P001"}
    assert (expected["verdict"], float(expected["lv_edv_ml"])) == (
        "accepted",
        approximate_volume(CINE_LABELS[..., 0] == 3),
    )
    source.rename(tmp_path / "in/P001.nii.gz")
    if is_exported_again:
        save_nifti(tmp_path / "in/P001.nii.gz", CINE, AFFINE, lambda image: image.header.set_xyzt_units("mm"))
    assert segment(mri_run) == {"P001": expected}
    assert (tmp_path / "out/P001_seg.nii").read_bytes() == correction
    assert_name_is_absent(tmp_path / "out", "Doe")


def test_scans_that_exchange_names_keep_their_corrections_and_verdicts(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE)
    save_nifti(tmp_path / "in/b.nii.gz", ES, AFFINE)
    save_nifti(tmp_path / "out/a_seg.nii.gz", CINE_LABELS[..., 0], AFFINE)
    (tmp_path / "out/verdicts.csv").write_text("case,verdict\na,accepted\nb,rejected\n")
    before = segment(mri_run)
    save_nifti(tmp_path / "in/a.nii.gz", ES, AFFINE)
    save_nifti(tmp_path / "in/b.nii.gz", ED, AFFINE)
    assert segment(mri_run) == {"a": before["b"] | {"case": "a"}, "b": before["a"] | {"case": "b"}}
    assert before["a"]["verdict"] == "accepted"
    assert not (tmp_path / "out/replaced").exists()


def test_failed_cases_keep_their_rows_until_they_are_fixed_or_removed(mri_run, segment, tmp_path):
    export = CineExport(CINE, SPACING)
    save_frames(tmp_path / "in/no_cine", export.create_frames(1, ImageType=["DERIVED", "SECONDARY"], Modality="US"))
    for name in ("truncated", "fixed"):
        (tmp_path / f"in/{name}.nii.gz").write_bytes(b"\x1f\x8b")
    with expect_error("truncated.nii.gz"):
        segment(mri_run)
    save_nifti(tmp_path / "batch2/anna.nii.gz", ED, AFFINE)
    rows = segment(mri_run, dataset_dir=tmp_path / "batch2")
    assert {name: row["flag_codes"] for name, row in rows.items() if name != "anna"} == {
        "no_cine": "no_usable_scan",
        "truncated": "segmentation_failed",
        "fixed": "segmentation_failed",
    }
    assert "truncated.nii.gz" in rows["truncated"]["flags"]
    rows = segment(mri_run, dataset_dir=save_nifti(tmp_path / "in/fixed.nii.gz", ED, AFFINE))
    assert rows["fixed"]["flag_codes"] == rows["anna"]["flag_codes"]

    save_nifti(tmp_path / "out/anna_seg.nii", CINE_LABELS[..., 0], AFFINE)
    with expect_error("no case 'ben'"):
        remove_from_output(tmp_path / "out", ["ben"])
    remove_from_output(tmp_path / "out", ["truncated", "anna"])
    assert [row["case"] for row in read_table(tmp_path / "out/measurements.csv")] == ["fixed", "no_cine"]
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("out/**/anna*")] == [
        "out/replaced/1/anna_seg.nii"
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_path_that_is_not_utf8_is_stored_and_recognised(mri_run, segment, tmp_path, capsys):
    source = save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE).rename(tmp_path / os.fsdecode(b"in/M\xfcller.nii.gz"))
    (row,) = segment(mri_run).values()
    assert list(segment(mri_run).values()) == [row]
    assert "1 were already there" in capsys.readouterr().out
    source.unlink()
    save_nifti(tmp_path / "in/b.nii.gz", ES, AFFINE)
    assert "input_missing" in get_flag_codes(segment(mri_run)[row["case"]])


def test_echo_and_mri_in_one_directory_get_separate_rows_and_summaries(mri_run, echo_run, segment, tmp_path):
    segment(mri_run, dataset_dir=save_nifti(tmp_path / "in/anna_4d.nii.gz", CINE, AFFINE))
    rows = segment(echo_run, dataset_dir=save_nifti(tmp_path / "in/anna_4CH.nii.gz", CLIP, ECHO_AFFINE))
    summaries = summarize_cohorts(update_all_cases(OutputDirectory(tmp_path / "out")))
    means = {title: {row["column"]: row["mean"] for row in summary} for title, summary in summaries.items()}
    assert {title: mean["lv_ef_percent"] for title, mean in means.items()} == {
        "short-axis cine": pytest.approx(float(rows["anna"]["lv_ef_percent"]), abs=0.01),
        "apical echo": pytest.approx(float(rows["anna (echo)"]["lv_ef_percent"]), abs=0.01),
    }
    assert read_report(tmp_path).count("<caption>") == 2
