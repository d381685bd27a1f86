"""A corrected ED or ES is the frame that is measured, and no correction is overwritten."""

import shutil

import nrrd
import numpy as np
import pytest
from scipy import ndimage

from sshnn_components import phantoms
from sshnn_components.outputs.corrections import FrameChanges, pin_beats
from tests.cines import ED, ES, approximate_volume, get_flag_codes, remove_largest_slices
from tests.commands import read_voxels
from tests.sample_scans import AFFINE, CINE, ECHO_AFFINE, make_cine
from tests.saving import save_nifti

TWO_BEATS, TWO_BEAT_CURVE = ((0, 3), (6, 9)), [100, 98, 70, 40, 55, 85, 102, 95, 60, 42]


def correct_ed_in_slicer(output_directory, name="a"):
    path = str(output_directory / f"for_slicer/labels/{name}_ED.seg.nrrd")
    labels, header = nrrd.read(path)
    nrrd.write(path, corrected := remove_largest_slices(labels), header)
    return corrected


@pytest.mark.parametrize("method", ["slicer", "in place", "beside", "others erased"])
def test_a_corrected_ed_is_measured_though_it_is_no_longer_the_largest(mri_run, segment, tmp_path, method):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    before, mask = segment(mri_run)["a"], read_voxels(tmp_path / "out/a_seg.nii.gz").copy()
    ed_index = int(before["ed_frame"]) - 1
    mask[..., ed_index] = remove_largest_slices(mask[..., ed_index])
    if method == "slicer":
        correct_ed_in_slicer(tmp_path / "out")
    else:
        saved = mask * (np.arange(4) == ed_index) if method == "others erased" else mask
        save_nifti(tmp_path / ("out/a_seg.nii" if method == "beside" else "out/a_seg.nii.gz"), saved, AFFINE)
    for _ in range(2):
        row = segment(mri_run)["a"]
        assert float(row["lv_edv_ml"]) == approximate_volume(mask[..., ed_index] == 3)
        assert all(row[column] == before[column] for column in ("ed_frame", "es_frame", "lv_esv_ml"))


def test_a_corrected_cine_is_measured_instead_of_uncorrected_ed_and_es_files(mri_run, segment, tmp_path):
    for name, image in {"a_4d": CINE, "a_ED": ED, "a_ES": ES}.items():
        save_nifti(tmp_path / f"in/{name}.nii.gz", image, AFFINE)
    segment(mri_run)
    corrected = correct_ed_in_slicer(tmp_path / "out", "a_4d")
    assert float(segment(mri_run)["a"]["lv_edv_ml"]) == approximate_volume(corrected == 3)


def test_a_correction_of_no_measured_frame_is_flagged(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    before, mask = segment(mri_run)["a"], read_voxels(tmp_path / "out/a_seg.nii.gz").copy()
    mask[..., 1][mask[..., 1] == 1] = 0
    save_nifti(tmp_path / "out/a_seg.nii.gz", mask, AFFINE)
    row = segment(mri_run)["a"]
    assert (row["lv_ef_percent"], "correction_not_measured" in get_flag_codes(row)) == (before["lv_ef_percent"], True)


def test_a_corrected_echo_frame_stays_ed_and_the_other_beats_are_still_measured(echo_run, segment, tmp_path):
    contractions = 0.5 - 0.5 * np.cos(np.arange(-2, 24) * 2 * np.pi / 12)
    save_nifti(tmp_path / "in/a.nii.gz", make_cine(phantoms.create_echo_phantom(1000), contractions)[0], ECHO_AFFINE)
    before, mask = segment(echo_run)["a"], read_voxels(tmp_path / "out/a_seg.nii.gz").copy()
    frame = mask[..., int(before["ed_frame"]) - 1]
    frame[(frame == 1) & ~ndimage.binary_erosion(frame == 1, iterations=2)] = 2
    save_nifti(tmp_path / "out/a_seg.nii.gz", mask, ECHO_AFFINE)
    row = segment(echo_run)["a"]
    assert (row["ed_frame"], row["beats"]) == (before["ed_frame"], "2")
    assert float(row["lv_area_cm2"]) == pytest.approx(np.count_nonzero(frame == 1) * 1.2**2 / 100, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (FrameChanges([6], []), TWO_BEATS),
        (FrameChanges([1], []), ((1, 3), (6, 9))),
        (FrameChanges([5], []), ()),
        (FrameChanges([5], [5, 9]), ((0, 3), (5, 9))),
    ],
)
def test_a_reviewed_frame_is_pinned_only_near_an_extremum(changes, expected):
    assert pin_beats(TWO_BEATS, TWO_BEAT_CURVE, changes, {}) == expected


def test_without_records_no_corrected_file_is_overwritten(mri_run, segment, tmp_path):
    for name in ("a", "replaced"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", CINE, AFFINE)
    segment(mri_run)
    contents = {}
    for name in ("a", "replaced"):
        correct_ed_in_slicer(tmp_path / "out", name)
        contents[name] = (tmp_path / f"out/for_slicer/labels/{name}_ED.seg.nrrd").read_bytes()
    expected = segment(mri_run)["a"]
    shutil.rmtree(tmp_path / "out/.sshnn")
    save_nifti(tmp_path / "in/replaced.nii.gz", CINE + 1, AFFINE)
    assert segment(mri_run)["a"] == expected
    assert (tmp_path / "out/for_slicer/labels/a_ED.seg.nrrd").read_bytes() == contents["a"]
    assert (tmp_path / "out/replaced/1/for_slicer/labels/replaced_ED.seg.nrrd").read_bytes() == contents["replaced"]


@pytest.mark.parametrize("method", ["slicer", "in place"])
def test_a_corrected_es_is_measured_though_it_is_no_longer_the_smallest(mri_run, segment, tmp_path, method):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    before, mask = segment(mri_run)["a"], read_voxels(tmp_path / "out/a_seg.nii.gz").copy()
    mask[..., 2] = make_cine(phantoms.create_short_axis_phantom(100), [0.3])[1][..., 0]
    assert np.count_nonzero(mask == 3, axis=(0, 1, 2)).argmin() == 1
    if method == "slicer":
        path = str(tmp_path / "out/for_slicer/labels/a_ES.seg.nrrd")
        nrrd.write(path, mask[..., 2], nrrd.read_header(path))
    else:
        save_nifti(tmp_path / "out/a_seg.nii.gz", mask, AFFINE)
    row = segment(mri_run)["a"]
    assert (row["es_frame"], row["lv_edv_ml"]) == ("3", before["lv_edv_ml"])
    assert float(row["lv_esv_ml"]) == approximate_volume(mask[..., 2] == 3)
