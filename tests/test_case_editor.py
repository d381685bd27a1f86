"""Reviewing an output directory through `CaseEditor`, also beside other editors and a batch run."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sshnn_components.errors import InputError
from sshnn_components.inference import Segmenter
from sshnn_components.outputs import CaseEditor, StaleRevisionError, open_output_directory, read_accepted_scans
from sshnn_components.workflows import load_bundle
from tests.cines import ED, approximate_volume
from tests.commands import read_voxels
from tests.exports import CineExport, save_frames
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, SPACING
from tests.saving import save_nifti

ANOTHER_MODEL = {"grid::spacing": 1.7}


@pytest.fixture
def make_editor(mri_run, segment, tmp_path):
    """Returns a factory of independent editors of a directory with the cine a and the still b."""
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    save_nifti(tmp_path / "in/b.nii.gz", ED, AFFINE)
    segment(mri_run)
    segmenter = load_bundle(mri_run).segmenter
    return lambda: CaseEditor(open_output_directory(tmp_path / "out"), segmenter)


def get_revision(editor, name="a"):
    return editor.read_case(name).record.revision


def clear_slice(editor, slice_index, name="a"):
    """Remove all structures from one slice of the first frame."""
    loaded = editor.load_scan(name)
    plane = np.zeros_like(loaded.grid_mapping.reorient_voxels(loaded.classes)[0, slice_index])
    return editor.save_correction(name, {(0, slice_index): plane}, get_revision(editor, name))


def test_an_edit_is_the_documented_correction_and_needs_no_network(
    make_editor, mri_run, segment, tmp_path, monkeypatch
):
    monkeypatch.delattr(Segmenter, "__call__")
    editor, model_mask = make_editor(), read_voxels(tmp_path / "out/a_seg.nii.gz")
    row = clear_slice(editor, 2).case.row
    mask = read_voxels(tmp_path / "out/a_seg.nii.gz")
    assert np.count_nonzero((mask != model_mask).any(axis=(0, 1))) == 1
    assert (row["lv_edv_ml"], row["ed_frame"]) == (approximate_volume(mask[..., 0] == 3), 1)
    assert editor.list_cases()[0].to_case().row == row
    loaded = make_editor().load_scan("a")
    assert np.array_equal(loaded.classes, mask)
    assert np.array_equal(loaded.model_classes, model_mask)
    assert float(segment(mri_run)["a"]["lv_edv_ml"]) == row["lv_edv_ml"]


def test_reverting_or_undoing_restores_the_models_row(make_editor, tmp_path):
    editor = make_editor()
    expected, loaded = editor.read_case("a").case.row | {"label_next_rank": None}, editor.load_scan("a")
    model_file = (tmp_path / "out/a_seg.nii.gz").read_bytes()
    revision = clear_slice(editor, 2).record.revision
    undone = editor.save_correction(
        "a", {(0, 2): loaded.grid_mapping.reorient_voxels(loaded.model_classes)[0, 2]}, revision
    )
    assert undone.case.row == expected
    save_nifti(tmp_path / "out/a_seg.nii", CINE_LABELS, AFFINE)
    assert editor.revert_to_model("a", get_revision(editor)).case.row == expected
    assert (tmp_path / "out/a_seg.nii.gz").read_bytes() == model_file
    assert np.array_equal(read_voxels(tmp_path / "out/replaced/1/a_seg.nii"), CINE_LABELS)


def test_an_edit_builds_on_a_correction_from_another_program(make_editor, mri_run, segment, tmp_path):
    editor = make_editor()
    editor.load_scan("a")
    revision = get_revision(editor)
    save_nifti(tmp_path / "out/a_seg.nii", CINE_LABELS, AFFINE)
    with pytest.raises(StaleRevisionError):
        editor.set_verdict("a", "accepted", "", revision)
    clear_slice(editor, 2)
    editor.export_case("a")
    mask = read_voxels(tmp_path / "out/a_seg.nii.gz")
    assert np.count_nonzero((mask != CINE_LABELS).any(axis=(0, 1))) == 1
    assert float(segment(mri_run)["a"]["lv_edv_ml"]) == approximate_volume(mask[..., 0] == 3)


def test_of_simultaneous_edits_with_one_revision_exactly_one_is_saved(make_editor, tmp_path):
    editors = [make_editor() for _ in range(3)]
    model_mask, revision = read_voxels(tmp_path / "out/a_seg.nii.gz"), get_revision(editors[0])

    def try_edit(index):
        try:
            return editors[index].save_correction("a", {(0, index + 1): np.zeros(ED.shape[1::-1], np.uint8)}, revision)
        except StaleRevisionError:
            return None

    with ThreadPoolExecutor(3) as pool:
        (saved,) = filter(None, pool.map(try_edit, range(3)))
    assert np.count_nonzero((read_voxels(tmp_path / "out/a_seg.nii.gz") != model_mask).any(axis=(0, 1))) == 1
    assert get_revision(editors[0]) == saved.record.revision


def test_a_review_made_while_another_model_segments_the_scan_is_kept(
    make_editor, mri_run, segment, tmp_path, monkeypatch
):
    editor, original_call, snapshots = make_editor(), Segmenter.__call__, {}
    accepted_mask = (tmp_path / "out/b_seg.nii.gz").read_bytes()

    def review_and_segment(segmenter, scan, **options):
        if scan.array.ndim == 4:
            snapshots["a"] = clear_slice(editor, 2)
        else:
            snapshots["b"] = editor.set_verdict("b", "accepted", "good", get_revision(editor, "b"))
        return original_call(segmenter, scan, **options)

    monkeypatch.setattr(Segmenter, "__call__", review_and_segment)
    rows = segment(mri_run, **ANOTHER_MODEL)
    assert float(rows["a"]["lv_ef_percent"]) == snapshots["a"].case.row["lv_ef_percent"]
    assert (rows["b"]["verdict"], rows["b"]["verdict_note"]) == ("accepted", "good")
    assert (tmp_path / "out/b_seg.nii.gz").read_bytes() == accepted_mask


def test_a_verdict_outlasts_edits_and_files_that_were_read_before(make_editor, mri_run, segment, tmp_path):
    (tmp_path / "out/verdicts.csv").write_text("case,verdict\na,accepted\nb,accepted\n")
    segment(mri_run)
    editor = make_editor()
    editor.set_verdict("a", "rejected", "base", get_revision(editor))
    editor.set_verdict("b", None, "", get_revision(editor, "b"))
    clear_slice(editor, 2)
    assert [(row["verdict"], row["verdict_note"]) for row in segment(mri_run).values()] == [
        ("rejected", "base"),
        ("", ""),
    ]


def test_phases_can_be_set_and_unset_and_outlast_another_model(make_editor, mri_run, segment):
    editor = make_editor()
    with pytest.raises(InputError, match="below 4"):
        editor.set_beats("a", [(0, 4)], get_revision(editor))
    row = editor.set_beats("a", [(3, 1)], get_revision(editor)).case.row
    assert row["lv_esv_ml"] == approximate_volume(editor.load_scan("a").classes[..., 1] == 3)
    row = segment(mri_run, **ANOTHER_MODEL)["a"]
    assert (row["ed_frame"], row["es_frame"]) == ("4", "2")
    assert editor.set_beats("a", [], get_revision(editor)).case.row["es_frame"] == 3


@pytest.mark.parametrize(
    ("index", "plane", "cause"),
    [
        ((4, 0), np.zeros(ED.shape[1::-1], np.uint8), "index"),
        ((0, 0), np.zeros((3, 3), np.uint8), "shape"),
        ((0, 0), np.full(ED.shape[1::-1], 4), "class indices"),
    ],
)
def test_an_invalid_plane_is_refused(make_editor, index, plane, cause):
    editor = make_editor()
    with pytest.raises(InputError, match=cause):
        editor.save_correction("a", {index: plane}, get_revision(editor))


def test_accepted_scans_give_their_measured_frames_and_both_masks(make_editor, mri_run, segment, tmp_path):
    save_frames(tmp_path / "in/p", CineExport(CINE, SPACING).create_frames(3))
    (name,) = segment(mri_run).keys() - {"a", "b"}
    editor, scan_name = make_editor(), "p/p_series3"
    loaded = editor.load_scan(scan_name)
    snapshot = editor.save_correction(
        scan_name, {(0, 2): 0 * loaded.grid_mapping.reorient_voxels(loaded.classes)[0, 2]}, get_revision(editor, name)
    )
    editor.set_verdict(name, "accepted", "", snapshot.record.revision)
    editor.set_verdict("a", "rejected", "", get_revision(editor))
    (accepted,) = read_accepted_scans(editor.directory)
    assert (accepted.case_name, accepted.frame_indices) == (name, [0, 2])
    assert accepted.record.source.files[0].is_relative_to(tmp_path / "in/p")
    assert np.array_equal(accepted.classes, read_voxels(tmp_path / f"out/{scan_name}_seg.nii.gz"))
    assert np.array_equal(accepted.model_classes, loaded.model_classes)
    assert not np.array_equal(accepted.classes, accepted.model_classes)


def test_a_verdict_survives_a_kill_between_writing_an_edit_and_measuring_it(make_editor, monkeypatch):
    editor = make_editor()
    editor.set_verdict("a", "accepted", "good", get_revision(editor))
    editor.load_scan("a")
    monkeypatch.setattr(editor._processor, "measure_scan", lambda *args: sys.exit())
    with pytest.raises(SystemExit):
        clear_slice(editor, 2)
    record = make_editor().read_case("a").record
    assert (record.is_corrected, record.verdict, record.note) == (True, "accepted", "good")
