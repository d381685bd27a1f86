"""A batch run and an editor that use one output directory from two processes."""

import multiprocessing
from unittest import mock

import numpy as np

from sshnn_components.inference import Segmenter
from sshnn_components.outputs import CaseEditor, open_output_directory
from sshnn_components.workflows import load_bundle
from tests.cines import ED, ES, approximate_volume, get_flag_codes
from tests.commands import read_table, read_voxels, run_bundle
from tests.sample_scans import AFFINE
from tests.saving import save_nifti

TIMEOUT_SECONDS = 120


def run_batch_with_barrier(barrier, bundle, **settings):
    """Run inference, and wait twice at `barrier` before each scan's prediction: for an edit to start, and to end."""
    predict = Segmenter.__call__

    def wait_and_predict(segmenter, scan, **options):
        barrier.wait()
        barrier.wait()
        return predict(segmenter, scan, **options)

    with mock.patch.object(Segmenter, "__call__", wait_and_predict):
        run_bundle(bundle, "inference", **settings)


def test_edits_made_during_a_batch_run_in_another_process_are_kept(mri_run, segment, tmp_path):
    for name, image in {"a": ED, "b": ES}.items():
        save_nifti(tmp_path / f"in/{name}.nii.gz", image, AFFINE)
    segment(mri_run)
    expected_mask = read_voxels(tmp_path / "out/a_seg.nii.gz") * (np.arange(ED.shape[2]) != 2)
    editor = CaseEditor(open_output_directory(tmp_path / "out"), load_bundle(mri_run).segmenter)
    barrier = multiprocessing.Barrier(2, timeout=TIMEOUT_SECONDS)
    settings = {"dataset_dir": tmp_path / "in", "output_dir": tmp_path / "out", "grid::spacing": 1.7}  # another model
    batch = multiprocessing.Process(target=run_batch_with_barrier, args=(barrier, mri_run), kwargs=settings)
    batch.start()
    for edit_case_a in (
        lambda revision: editor.save_correction("a", {(0, 2): np.zeros(ED.shape[1::-1], np.uint8)}, revision),
        lambda revision: editor.set_verdict("a", "accepted", "good", revision),
    ):
        barrier.wait()
        edit_case_a(editor.read_case("a").record.revision)
        barrier.wait()
    batch.join(TIMEOUT_SECONDS)

    assert batch.exitcode == 0
    assert np.array_equal(read_voxels(tmp_path / "out/a_seg.nii.gz"), expected_mask)
    edited, other = read_table(tmp_path / "out/measurements.csv")
    assert (float(edited["lv_volume_ml"]), edited["verdict"]) == (approximate_volume(expected_mask == 3), "accepted")
    assert not get_flag_codes(other) & {"earlier_model", "rerun_failed", "pending"}
    assert editor.read_case("b").case.row["lv_volume_ml"] == float(other["lv_volume_ml"])
