"""A run reads each input once to identify it."""

from sshnn_components.io import reader
from tests.cines import ED
from tests.sample_scans import AFFINE
from tests.saving import save_nifti


def test_the_first_run_and_a_rerun_each_digest_an_input_once(mri_run, segment, tmp_path, monkeypatch):
    path, digested_paths, digest_files = save_nifti(tmp_path / "in/a.nii.gz", ED, AFFINE), [], reader.digest_files
    monkeypatch.setattr(reader, "digest_files", lambda paths: (digested_paths.extend(paths), digest_files(paths))[1])
    for run_count in (1, 2):
        segment(mri_run)
        assert digested_paths == [path] * run_count
