"""Segmenting, evaluating and fine-tuning from Python."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from monai.transforms import LoadImage

from sshnn_components.errors import InputError
from sshnn_components.inference import Segmenter
from sshnn_components.workflows import load_bundle, train_bundle
from tests.commands import BUNDLES, expect_error, have_same_weights, read_table, read_voxels, run_bundle
from tests.exports import CineExport, save_frames
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, CLIP, ECHO_AFFINE, SPACING
from tests.saving import save_nifti

READERS = {
    "nibabel": (nib.load, np.asarray),
    "SimpleITK": (lambda path: sitk.ReadImage(str(path)), np.transpose),
    "MONAI": (LoadImage(), np.asarray),
    "channels first": (
        LoadImage(ensure_channel_first=True),
        lambda mask: np.moveaxis(mask.reshape(*mask.shape[:3], -1), -1, 0),
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("image", [CINE, CINE[..., 0]], ids=["cine", "stack"])
def test_another_librarys_image_gives_what_its_file_does_in_its_layout(mri_run, tmp_path, reader, image):
    model, path = load_bundle(mri_run), CineExport(CINE, SPACING).save_nifti_part(tmp_path / "a.nii.gz")
    save_nifti(path, image, nib.load(path).affine)
    (read, restore_layout), expected = READERS[reader], model.segment(path)
    result = model.segment(read(path), probabilities=True)
    assert result.probabilities["array"].shape == (4, *result.mask.shape)
    assert (result.probabilities["array"].argmax(0) == result.mask).mean() > 0.9999
    assert np.array_equal(result.mask, restore_layout(expected.mask))
    assert result.measurements[0] == pytest.approx(expected.measurements[0] | {"case": "array"}, abs=0.011)
    assert len(result.curves) == 4 * (image.ndim == 4)


def test_a_list_of_paths_is_named_from_their_common_directory(mri_run, tmp_path):
    paths = [save_nifti(tmp_path / f"{name}/sax.nii.gz", CINE, AFFINE) for name in ("a", "b", "unlisted")]
    slices = save_frames(tmp_path / "c", CineExport(CINE, SPACING).create_frames(3))
    model = load_bundle(mri_run)
    assert [row["case"] for row in model.segment([str(paths[0]), paths[1].parent, *slices]).measurements] == [
        "a/sax",
        "b/sax",
        "c_series3",
    ]
    with expect_error("do not exist", "gone.nii"):
        model.segment([paths[0], tmp_path / "gone.nii"])
    with expect_error("a path, an image or a numeric array"):
        model.segment(object())


def test_a_result_is_saved_as_the_command_would_without_segmenting_again(mri_run, tmp_path, monkeypatch):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    save_frames(tmp_path / "in/b", CineExport(CINE, SPACING).create_frames(3))
    run_bundle(mri_run, "inference", dataset_dir=tmp_path / "in", output_dir=tmp_path / "command")
    result = load_bundle(mri_run).segment(tmp_path / "in")
    monkeypatch.delattr(Segmenter, "__call__")
    result.save(tmp_path / "saved")
    saved, command = (
        {
            path.relative_to(tmp_path / name): path.read_bytes()
            for path in (tmp_path / name).rglob("*.*")
            if path.is_file()
        }
        for name in ("saved", "command")
    )
    timestamped = {path for path in saved if path.suffix == ".nrrd" or path.parts[0] == ".sshnn"}
    assert saved.keys() == command.keys()
    assert [path for path in saved.keys() - timestamped if saved[path] != command[path]] == []
    assert [float(row["lv_volume_ml"]) for row in read_table(tmp_path / "saved/curves.csv")] == [
        row["lv_volume_ml"] for row in result.curves
    ]


def test_two_arrays_saved_into_one_directory_both_stay(mri_run, tmp_path):
    results = [load_bundle(mri_run).segment(CINE[..., frame], SPACING) for frame in (0, 2)]
    for result in results:
        result.save(tmp_path)
    assert {read_voxels(path).tobytes() for path in tmp_path.glob("*_seg.nii.gz")} == {
        result.mask.tobytes() for result in results
    }
    assert len(read_table(tmp_path / "measurements.csv")) == 2


def test_a_shipped_bundle_loads_by_its_name_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_bundle("acdc_ssl").segmenter.bundle_root == BUNDLES / "acdc_ssl"
    with expect_error("acdc is not a bundle"):
        load_bundle("acdc")


def test_probabilities_sum_to_one_and_are_returned_only_on_request(echo_run, tmp_path):
    model, path = load_bundle(echo_run), save_nifti(tmp_path / "a.nii.gz", CLIP, ECHO_AFFINE)
    result = model.segment(path, probabilities=True)
    assert result.probabilities["a"].sum(0) == pytest.approx(np.ones(CLIP.shape), abs=0.01)
    assert (result.probabilities["a"].argmax(0) == result.mask).mean() > 0.9999
    assert model.segment(path).probabilities == {}


@pytest.mark.parametrize(
    ("bundle", "images", "affine"),
    [
        ("mri_run", {"ES": CINE[..., 2], "ED": CINE[..., 0]}, AFFINE),
        (
            "echo_run",
            {f"{view}_{phase}": CLIP[..., index] for view in ("2CH", "4CH") for phase, index in (("ED", 0), ("ES", 2))},
            ECHO_AFFINE,
        ),
    ],
    ids=["mri", "echo"],
)
def test_phases_in_memory_are_measured_and_saved_as_their_files_are(request, tmp_path, bundle, images, affine):
    model = load_bundle(request.getfixturevalue(bundle))
    paths = {key: save_nifti(tmp_path / f"in/array_{key}.nii.gz", image, affine) for key, image in images.items()}
    expected, result = model.segment(tmp_path / "in"), model.segment({key: nib.load(paths[key]) for key in paths})
    assert result.measurements == expected.measurements
    assert all(np.array_equal(result.masks[key], expected.masks[f"array_{key}"]) for key in images)
    result.save(tmp_path / "out")
    (row,) = read_table(tmp_path / "out/measurements.csv")
    assert float(row["lv_ef_percent"]) == result.measurements[0]["lv_ef_percent"] > 20


@pytest.mark.parametrize("keys", [[], ["image"], ["ED", "ed"], ["anna_ED", "ben_ES"]])
def test_keys_that_are_not_distinct_phases_or_views_are_refused(mri_run, keys):
    with pytest.raises(InputError, match="keys of scans"):
        load_bundle(mri_run).segment(dict.fromkeys(keys, CINE[..., 0]), SPACING)


def test_a_printed_model_is_a_summary(mri_run):
    text = str(load_bundle(mri_run))
    assert "RV = 1, myocardium = 2, LV = 3" in text
    assert len(text.splitlines()) == 5


def test_fine_tuning_and_evaluation_equal_the_commands(mri_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_nifti(tmp_path / "@data#1/images/a.nii.gz", CINE[..., 0], AFFINE)
    save_nifti(tmp_path / "@data#1/labels/a.nii.gz", CINE_LABELS[..., 0], AFFINE)
    settings = {"max_steps": 2, "batches::crop": 32, "batches::labelled_batch_size": 2}
    tuned = load_bundle(mri_run).fine_tune("@data#1", "python", **settings)
    run_bundle("acdc_ssl", dataset_dir=tmp_path / "@data#1", output_dir="command", init_from=mri_run, **settings)
    assert have_same_weights(tuned.root, tmp_path / "command")
    assert not have_same_weights(tuned.root, mri_run)
    run_bundle(tuned.root, "evaluate", dataset_dir=tmp_path / "@data#1", output_dir="scores", split="all")
    assert tuned.evaluate("@data#1", split="all") == json.loads((tmp_path / "scores/summary.json").read_text())


def test_bad_settings_raise_input_errors(mri_run, acdc, tmp_path):
    with pytest.raises(InputError, match="max_minuets"):
        load_bundle(mri_run).fine_tune(acdc, tmp_path / "run", max_minuets=1)
    with pytest.raises(InputError, match="fold='all'"):
        train_bundle("acdc_ssl", acdc, tmp_path / "run", fold="all")
