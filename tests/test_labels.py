"""Labels as people draw and save them, fine-tuning on a few, and who has seen whom."""

import json
import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import slicerio
from hypothesis import given, settings
from hypothesis import strategies as st

from sshnn_components import phantoms
from sshnn_components.anatomy import IGNORE_INDEX, Anatomy
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.labels import read_classes
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.discovery import choose_anatomy
from sshnn_components.errors import InputError
from sshnn_components.files import read_json
from sshnn_components.io import read_scan
from sshnn_components.transforms import Grid
from sshnn_components.workflows import load_bundle
from tests.commands import (
    TINY_SETTINGS,
    compute_dice,
    expect_error,
    have_same_weights,
    read_table,
    read_voxels,
    run_bundle,
    run_subprocess,
)
from tests.labelled_phantoms import MRI, dilate_lv, write_labelled_phantoms
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, SPACING
from tests.saving import LPS, save_nifti

IMAGE, LABELS = phantoms.create_short_axis_phantom(40)(0)


def build_training_set(directory, labels, kind="short_axis", **settings):
    for name, label in labels.items():
        save_nifti(directory / f"images/{name}.nii.gz", IMAGE, AFFINE)
        save_nifti(directory / f"labels/{name}.nii.gz", np.uint8(label), AFFINE)
    anatomy = choose_anatomy(None, directory, {"RV": 1, "myocardium": 2, "LV": 3})
    return TrainingDataset(directory, anatomy, Grid(kind, spacing=1.8), **settings)


@pytest.mark.parametrize(
    ("settings", "undrawn"),
    [
        ({}, [(1,), (1, 2)]),
        ({"kind": "axial"}, [(1,), (1,)]),
        ({"undrawn": []}, [(), ()]),
        ({"undrawn": ["Myo"]}, [(), (2,)]),
    ],
)
def test_a_missing_structure_is_undrawn_unless_such_a_heart_can_lack_it(tmp_path, settings, undrawn):
    dataset = build_training_set(tmp_path, {"a_ED": LABELS * (LABELS > 1), "a_ES": LABELS * (LABELS > 2)}, **settings)
    assert [volume.unannotated_classes for volume in dataset.pool.labelled] == undrawn
    assert ("Not drawn" in dataset.format_summary()[-1]) == any(undrawn)


@pytest.mark.parametrize(("drawn", "unknown"), [([0, 3], [1, 2, 4, 5]), ([2], [0, 1, 3, 4, 5]), ([1, 2, 3], [])])
def test_empty_slices_are_unknown_only_where_some_were_skipped(tmp_path, drawn, unknown):
    labels = LABELS * np.isin(np.arange(6), drawn)
    (volume,) = build_training_set(tmp_path, {"a": labels}).pool.labelled
    assert np.flatnonzero((volume.labels == IGNORE_INDEX).all(axis=(1, 2))).tolist() == unknown
    assert np.array_equal(build_training_set(tmp_path, {}, undrawn=[]).pool.labelled[0].labels, labels.T)


def test_nnunets_ignore_label_is_unknown_and_is_no_structure(tmp_path):
    labels = np.where(np.arange(104)[:, None] > 60, 4, LABELS)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"RV": 1, "myocardium": 2, "LV": 3, "ignore": 4}}))
    dataset = build_training_set(tmp_path, {"a": labels})
    assert np.array_equal(dataset.pool.labelled[0].labels, np.where(labels == 4, IGNORE_INDEX, labels).T)
    run_bundle("acdc_ssl", dataset_dir=tmp_path, output_dir=tmp_path / ".run", max_steps=2, **TINY_SETTINGS)
    assert load_bundle(tmp_path / ".run").segmenter.anatomy.names == ["RV", "myocardium", "LV"]
    run_bundle(tmp_path / ".run", dataset_dir=tmp_path, output_dir=tmp_path / ".again", max_steps=1)


def test_a_run_from_scratch_on_every_other_slice_finds_the_heart_in_all(tmp_path):
    write_labelled_phantoms(tmp_path / "data", lambda labels: labels * (np.arange(6) % 2), count=4)
    small = {
        "network_def::widths": [16, 24, 32],
        "batches::crop": 64,
        "batches::labelled_batch_size": 3,
        "batches::unlabelled_batch_size": 3,
    }
    run_bundle("acdc_ssl", dataset_dir=tmp_path / "data", output_dir=tmp_path / "run", max_steps=300, **small)
    assert compute_dice(load_bundle(tmp_path / "run").segment(IMAGE, SPACING).mask[..., 2], LABELS[..., 2]) > 0.8


def test_slicers_segments_count_by_name_in_any_layer(tmp_path):
    save_nifti(tmp_path / "images/a.nii.gz", IMAGE, AFFINE)
    layers = np.stack([(LABELS > 1) + 2 * (LABELS == 1), LABELS == 3]).astype(np.uint8)
    segments = [("Myocardium", 1, 0), ("right_ventricle", 2, 0), ("LV", 1, 1)]
    segments = [{"name": name, "labelValue": value, "layer": layer} for name, value, layer in segments]
    (tmp_path / "labels").mkdir()
    path = str(tmp_path / "labels/a.seg.nrrd")
    slicerio.write_segmentation(path, {"voxels": layers, "ijkToLPS": LPS @ AFFINE, "segments": segments})
    assert np.array_equal(build_training_set(tmp_path, {}).pool.labelled[0].labels, LABELS.T)


def fine_tune(start, data, directory, **settings):
    run_bundle(start, dataset_dir=data, output_dir=directory, init_from=start, **{"max_steps": 40} | settings)
    return read_json(directory / "run.json")["held_out_dice"]


def test_fine_tuning_learns_a_laboratorys_way_keeps_the_rest_and_shows_it(mri_run, tmp_path, capsys):
    data = write_labelled_phantoms(tmp_path / "data", lambda labels: dilate_lv(labels) // 3)
    before, after = fine_tune(mri_run, data, tmp_path / "run", structures={"left ventricle": 1})
    assert after > before + 0.05
    assert f"On 3 held-out patients, Dice went from {before:.3f} to {after:.3f}" in capsys.readouterr().out
    assert (tmp_path / "run/report.html").read_text().count('alt="After"') == 3
    model = load_bundle(tmp_path / "run")
    values, mask = {s.name: s.value for s in model.segmenter.anatomy.structures}, model.segment(IMAGE, SPACING).mask
    assert compute_dice(mask == values["left ventricle"], dilate_lv(LABELS) > 0) > 0.94
    assert compute_dice(mask == values["RV"], LABELS == 1) > 0.85
    assert "p60" not in (tmp_path / "run/docs/README.md").read_text()


def test_a_fine_tuning_that_does_harm_says_so_and_keeps_the_starting_weights(mri_run, tmp_path, capsys):
    data = write_labelled_phantoms(tmp_path / "data", lambda labels: labels, count=2)
    before, after = fine_tune(mri_run, data, tmp_path / "run", **{"fine_tuning::rate": 40, "max_steps": 4})
    assert after < before
    assert "the starting weights are kept" in capsys.readouterr().out
    assert have_same_weights(mri_run, tmp_path / "run")


def test_values_that_clash_with_the_models_stop_with_the_mapping_that_then_works(mri_run, tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", lambda labels: np.array([0, 3, 2, 1])[labels], count=2)
    mapping = {"LV": 1, "myocardium": 2, "RV": 3}
    small = {"network_def::widths": [16, 24, 32], "init_from": mri_run}
    with expect_error(f'--structures "{mapping}"'):
        run_bundle("acdc_ssl", dataset_dir=data, output_dir=tmp_path / "run", **small)
    with expect_error(f'--structures "{mapping}"'):
        run_bundle(mri_run, "evaluate", dataset_dir=data, output_dir=tmp_path / "scores")
    run_bundle(mri_run, "evaluate", dataset_dir=data, output_dir=tmp_path / "scores", structures=mapping)
    (data / "dataset.json").write_text(json.dumps({"labels": mapping}))
    run_bundle(mri_run, "evaluate", dataset_dir=data, output_dir=tmp_path / "named")
    assert read_json(tmp_path / "named/summary.json") == read_json(tmp_path / "scores/summary.json")
    assert read_json(tmp_path / "scores/summary.json")["mean_dice"] > 0.85


def test_what_was_not_drawn_is_not_scored(mri_run, tmp_path):
    data = write_labelled_phantoms(
        tmp_path / "data", lambda labels: labels * (labels == 3) * (np.arange(6) % 2), count=2
    )
    run_bundle(mri_run, "evaluate", dataset_dir=data, output_dir=tmp_path / "scores")
    assert [(row["structure"], float(row["dice"]) > 0.9) for row in read_table(tmp_path / "scores/metrics.csv")] == [
        ("LV", True)
    ] * 2
    assert read_json(tmp_path / "scores/summary.json")["measurements"] == {}


def touch_acdc_files(root, patient_count):
    for patient in (f"patient{index + 1:03}" for index in range(patient_count)):
        (root / "training" / patient).mkdir(parents=True)
        for suffix in ("", "_gt"):
            (root / f"training/{patient}/{patient}_frame01{suffix}.nii.gz").touch()
    return root


def test_an_extraneous_file_leaves_a_published_split_as_it_is(tmp_path):
    expected = split_data_set(touch_acdc_files(tmp_path, 30))[1]
    for name in ("training/patient003/patient003_frame01 copy.nii.gz", "training/patient001_again.nii.gz"):
        (tmp_path / name).touch()
    catalogue, split = split_data_set(tmp_path)
    assert split == expected
    assert "patient003_frame01 copy" in catalogue.notes[0]


def test_a_scan_that_a_held_out_patient_has_too_is_not_trained_on(tmp_path):
    write_labelled_phantoms(tmp_path / "train", lambda labels: labels, count=2)
    save_nifti(
        tmp_path / "test/images/other.nii", np.float32(phantoms.create_short_axis_phantom(60)(0)[0][::-1]), AFFINE
    )
    save_nifti(tmp_path / "test/labels/other.nii", LABELS, AFFINE)
    dataset = TrainingDataset(tmp_path, MRI, Grid("short_axis"))
    assert [volume.patient for volume in dataset.pool.labelled] == ["p61"]
    assert "p60 is not trained on" in dataset.notes[-1]
    for path in tmp_path.glob("train/*/p61*"):
        path.unlink()
    with pytest.raises(InputError, match="held-out patients have the same scans as train/images/p60"):
        TrainingDataset(tmp_path, MRI, Grid("short_axis")).format_summary()


def test_a_training_scan_under_another_name_is_never_scored_as_unseen(mri_run, acdc, tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", lambda labels: labels, count=1)
    for ending, directory in (("", "images"), ("_gt", "labels")):
        shutil.copy(
            acdc / f"training/patient003/patient003_frame01{ending}.nii.gz", data / directory / "renamed.nii.gz"
        )
    fine_tune(mri_run, write_labelled_phantoms(tmp_path / "own", dilate_lv, 1, 70), tmp_path / "second", max_steps=1)
    for bundle in (mri_run, tmp_path / "second"):
        run_bundle(bundle, "evaluate", dataset_dir=data, output_dir=tmp_path / "scores")
        assert {row["patient"]: row["seen_in"] for row in read_table(tmp_path / "scores/metrics.csv")} == {
            "p60": "",
            "renamed": "training",
        }


def test_new_patients_beside_known_ones_are_scored(mri_run, tmp_path):
    fine_tune(mri_run, write_labelled_phantoms(tmp_path / "data", dilate_lv, 1), tmp_path / "run", max_steps=1)
    run_bundle(
        tmp_path / "run",
        "evaluate",
        dataset_dir=write_labelled_phantoms(tmp_path / "data", dilate_lv, 2, 61),
        output_dir=tmp_path / "scores",
    )
    assert {row["patient"] for row in read_table(tmp_path / "scores/metrics.csv")} == {"p61", "p62"}


def test_joined_structures_keep_the_users_values_and_find_free_ones():
    joined = Anatomy.from_setting({"left ventricle": 1, "scar": 2, "ignore": 3}).merge_structures(MRI)
    assert {s.name: s.value for s in joined.structures} == {"left ventricle": 1, "scar": 2, "RV": 4, "myocardium": 5}


def test_a_second_round_validates_on_no_patient_whose_labels_trained_the_first(tmp_path):
    def write_patients(count):
        for index in range(count):
            write_small_scan(f"{tmp_path}/{{0}}/s{index:03}.nii.gz", index)

    write_patients(10)
    first = TrainingDataset(tmp_path, MRI, Grid("short_axis"))
    pretraining = Provenance(scans=first.get_scan_uses())
    for count in range(11, 40, 4):
        write_patients(count)
        validation = TrainingDataset(tmp_path, MRI, Grid("short_axis"), pretraining=pretraining).split.patients[
            "validation"
        ]
        assert set(first.split.patients["validation"]) <= set(validation)
        assert (len(validation), set(validation) & set(first.split.labelled)) == (round(count / 5), set())


def test_a_second_round_is_scored_only_on_patients_who_are_new_to_the_model(mri_run, tmp_path, capsys):
    fine_tune(mri_run, write_labelled_phantoms(tmp_path / "data", dilate_lv, 1), tmp_path / "first", max_steps=1)
    for directory in ("images", "labels"):
        (tmp_path / f"data/{directory}/p60.nii.gz").rename(tmp_path / f"data/{directory}/renamed.nii.gz")
    fine_tune(
        tmp_path / "first",
        write_labelled_phantoms(tmp_path / "data", dilate_lv, 2, 61),
        tmp_path / "second",
        max_steps=1,
    )
    assert "On 2 held-out patients" in capsys.readouterr().out


def test_one_command_runs_all_folds_and_pools_them(tmp_path):
    write_labelled_phantoms(tmp_path / "2024_01", lambda labels: labels)
    flags = [f"--{name}={value}" for name, value in TINY_SETTINGS.items()]
    result = run_subprocess(
        "acdc_ssl",
        "train",
        "--dataset_dir",
        "2024_01",
        "--output_dir",
        "cv",
        "--fold",
        "all",
        "--max_steps",
        20,
        *flags,
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    rows = [row for fold in (1, 2, 3) for row in read_table(tmp_path / f"cv/fold{fold}/scores/metrics.csv")]
    assert sorted((row["patient"], row["seen_in"]) for row in rows[::3]) == [("p60", ""), ("p61", ""), ("p62", "")]
    pooled = read_json(tmp_path / "cv/summary.json")["mean_dice"]
    assert pooled == pytest.approx(np.mean([float(row["dice"]) for row in rows]), abs=1e-5)


@pytest.mark.parametrize("qform", [None, LPS @ np.diag([1.8, 1.8, 10, 1]) + 7 * np.eye(4, k=3)])
def test_a_label_that_itk_saved_pairs_with_an_image_without_forms_or_with_two_at_odds(tmp_path, qform):
    image = nib.Nifti1Image(IMAGE, None)
    image.header.set_zooms(SPACING)
    if qform is not None:
        image.header.set_qform(qform, 1)
        image.header.set_sform(np.diag([*SPACING, 1]), 2)
    (tmp_path / "images").mkdir()
    nib.save(image, tmp_path / "images/a.nii.gz")
    label = sitk.GetImageFromArray(np.ascontiguousarray(LABELS.T))
    label.CopyInformation(sitk.ReadImage(tmp_path / "images/a.nii.gz"))
    sitk.WriteImage(label, tmp_path / "images/a_gt.nii.gz")
    assert np.array_equal(
        read_classes(tmp_path / "images/a_gt.nii.gz", read_scan(tmp_path / "images/a.nii.gz"), MRI)[..., 0], LABELS
    )


def test_a_cines_ed_and_es_go_through_slicer_and_back_and_then_train(mri_run, segment, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", CINE, AFFINE)
    before, path = segment(mri_run)["a"], str(tmp_path / "out/for_slicer/labels/a_ES.seg.nrrd")
    opened = slicerio.read_segmentation(path)
    assert slicerio.segment_names(opened) == ["RV", "myocardium", "LV"]
    assert np.array_equal(opened["voxels"], read_voxels(tmp_path / "out/a_seg.nii.gz")[..., 2])
    np.testing.assert_allclose(opened["ijkToLPS"], LPS @ AFFINE, atol=1e-5)
    slicerio.write_segmentation(path, opened)
    assert segment(mri_run)["a"] == before
    slicerio.write_segmentation(path, opened | {"voxels": CINE_LABELS[..., 1]})
    for views in (4, 1):  # also after another model
        row = segment(mri_run, **{"inferer::views": views})["a"]
        assert np.array_equal(slicerio.read_segmentation(path)["voxels"], CINE_LABELS[..., 1])
        assert float(row["lv_esv_ml"]) == pytest.approx(
            (CINE_LABELS[..., 1] == 3).sum() * np.prod(SPACING) / 1000, rel=0.05
        )
    labelled = TrainingDataset(tmp_path / "out/for_slicer", MRI, Grid("short_axis", spacing=1.8)).pool.labelled
    assert np.array_equal(labelled[1].labels, CINE_LABELS[..., 1].T)


def test_the_recipe_can_be_turned_off(mri_run, tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", dilate_lv, 2)
    run_bundle(
        mri_run, dataset_dir=data, output_dir=tmp_path / "run", init_from=mri_run, max_steps=1, fine_tuning=False
    )
    assert read_json(tmp_path / "run/run.json")["held_out_dice"] is None


def write_small_scan(path, seed):
    labels = np.zeros((20, 20, 2), np.uint8)
    labels[5:9, 5:9] = 3
    image = np.random.default_rng(seed).integers(0, 99, labels.shape).astype(np.int16)
    save_nifti(Path(str(path).format("labels", "_gt")), labels, AFFINE)
    return save_nifti(Path(str(path).format("images", "")), image, AFFINE)


def get_digests_by_use(data):
    """The digests of the scans that train, and of those that are held out."""
    held = {patient for split in ("validation", "test") for patient in data.split.patients[split]}
    trained = {digest for digest, part in data.get_scan_uses().items() if part != "validation"}
    return trained, {entry.voxel_digest for entry in data.prepared if entry.record.patient in held}


#: Each adds a new scan, or copies or renames one of the first twelve.
EDITS = st.lists(
    st.tuples(st.sampled_from(["add", "copy", "rename"]), st.integers(1, 12), st.text("abcxyz", min_size=3)),
    min_size=1,
    max_size=4,
    unique_by=(lambda edit: edit[1], lambda edit: edit[2]),
)


@pytest.mark.parametrize("is_published", [True, False])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(edits=EDITS)
def test_adding_or_renaming_files_never_moves_a_held_out_patient_into_training(is_published, edits):
    with tempfile.TemporaryDirectory() as directory:

        def get_path_pattern(index, name=""):
            if is_published:
                patient = f"patient{index:03}"
                return f"{directory}/training/{patient}/{patient}_frame01{name and ' '}{name}{{1}}.nii.gz"
            return f"{directory}/{{0}}/{name or index}.nii.gz"

        for index in range(1, 31 if is_published else 13):
            write_small_scan(get_path_pattern(index), index)
            if is_published:
                write_small_scan(get_path_pattern(index).replace("frame01", "frame09"), 50 + index)
                Path(get_path_pattern(index)).with_name("Info.cfg").write_text("ED: 1\nES: 9\n")
        first = TrainingDataset(directory, MRI, Grid("short_axis"))
        held_out = get_digests_by_use(first)[1]
        pretraining = Provenance(scans={} if is_published else first.get_scan_uses())
        for edit, index, name in edits:
            write_small_scan(get_path_pattern(index, name), index + 100 * (edit == "add"))
            for names in [("images", ""), ("labels", "_gt")] * (edit == "rename"):
                Path(get_path_pattern(index).format(*names)).unlink()
        trained, still_held_out = get_digests_by_use(
            TrainingDataset(directory, MRI, Grid("short_axis"), pretraining=pretraining)
        )
        assert held_out and trained
        assert not trained & (held_out | still_held_out)


def test_a_model_without_a_record_of_its_scans_says_that_it_cannot_know_them(mri_run, tmp_path, capsys):
    stored = read_json(shutil.copytree(mri_run, tmp_path / "run") / "split.json")
    (tmp_path / "run/split.json").write_text(
        json.dumps({name: entry for name, entry in stored.items() if name != "scans"})
    )
    run_bundle(
        tmp_path / "run",
        "evaluate",
        dataset_dir=write_labelled_phantoms(tmp_path / "data", np.asarray, 1),
        output_dir=tmp_path / "out",
    )
    assert "by name alone" in capsys.readouterr().out
    assert "by name alone" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("text", "cause"), [('\ufeff{"seed": 1}', "BOM"), ('{"seed": 1,\n}', "line [12] column")])
def test_an_overlay_that_is_no_json_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "overlay.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        run_bundle("acdc_ssl", "train", str(tmp_path / "overlay"), output_dir=tmp_path / "run")


def test_fine_tuning_on_one_patient_says_that_it_is_unchecked(mri_run, tmp_path, capsys):
    run_bundle(
        mri_run,
        dataset_dir=write_labelled_phantoms(tmp_path / "data", dilate_lv, 1),
        output_dir=tmp_path / "run",
        init_from=mri_run,
        max_steps=2,
    )
    assert "may be worse than the model that it started from" in capsys.readouterr().out
