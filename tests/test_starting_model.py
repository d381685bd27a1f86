"""`init_from`: the grid and provenance that come with the weights, and labels that do not fit their images."""

import shutil

import numpy as np
import pytest
from monai.bundle import create_workflow

from sshnn_components import phantoms
from sshnn_components.datasets import EvaluationDataset, TrainingDataset, ValidationDataset
from sshnn_components.files import read_json
from sshnn_components.transforms import Grid
from tests.commands import BUNDLES, TINY_SETTINGS, expect_error, get_config_paths, read_table, run_bundle
from tests.labelled_phantoms import MRI, dilate_lv, write_labelled_phantoms
from tests.sample_scans import AFFINE
from tests.saving import save_nifti


@pytest.fixture(scope="module")
def weak_run(tmp_path_factory):
    """Two steps on p60 to p68, at a spacing of 3 mm."""
    root = tmp_path_factory.mktemp("weak")
    data = write_labelled_phantoms(root / "data", np.asarray, 9)
    run_bundle(
        "acdc_ssl",
        dataset_dir=data,
        output_dir=root / "first_model",
        max_steps=2,
        **TINY_SETTINGS,
        **{"grid::spacing": 3.0},
    )
    return root / "first_model"


def rename_patients(directory, old_names, new_names):
    for old_name, new_name in zip(old_names, new_names, strict=True):
        for path in list(directory.glob(f"*/{old_name}.nii.gz")):
            path.rename(path.with_name(f"{new_name}.nii.gz"))


@pytest.mark.parametrize("recipe", [{"fine_tuning": False}, {}])
def test_the_grid_and_the_provenance_come_with_the_weights(weak_run, tmp_path, recipe):
    data = write_labelled_phantoms(tmp_path / "data", np.asarray, 11)
    rename_patients(data, ["p60", "p61", "p69", "p70"], ["a", "b", "p60", "p61"])
    settings = {"max_steps": 1, "grid#window": [0, 900], "batches::crop": 32, **recipe}
    run_bundle("acdc_ssl", dataset_dir=data, output_dir=tmp_path / "run", init_from=weak_run, **settings)
    grid = read_json(tmp_path / "run/configs/inference.json")["grid"]
    assert (grid["spacing"], grid["window"]) == (3.0, [0, 900])
    assert read_json(tmp_path / "run/split.json")["patients"]["validation"] == ["p60", "p61"]  # the two new scans
    assert read_json(tmp_path / "run/configs/train.json")["starting_model"]["name"] == "first_model"
    assert "first_model" in (tmp_path / "run/docs/README.md").read_text().replace("\\", "")


def test_new_scans_with_the_names_of_training_patients_are_scored_as_unseen(weak_run, tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", np.asarray, 3, first=67)
    rename_patients(data, ["p68", "p69"], ["copy", "p60"])
    run_bundle(weak_run, "evaluate", dataset_dir=data, output_dir=tmp_path / "scores")
    seen_in = {row["patient"]: row["seen_in"] for row in read_table(tmp_path / "scores/metrics.csv")}
    assert seen_in == {"p60": "", "copy": "training"}
    assert len(EvaluationDataset(data, bundle_root=weak_run)) == 2


def test_the_shipped_model_has_not_seen_private_scans_in_acdcs_naming(acdc, tmp_path):
    data = shutil.copytree(acdc / "training/patient003", tmp_path / "data/training/patient003").parents[1]
    run_bundle("acdc_ssl", "evaluate", dataset_dir=data, output_dir=tmp_path / "scores", split="all")
    assert read_json(tmp_path / "scores/summary.json")["patients_seen_in_training"] == 0


def write_phases(directory, heart, transform_labels, is_exchanged):
    images, labels = zip(heart(0), heart(1), strict=True)
    for phase, image, label in zip(("ED", "ES"), images, labels[:: -1 if is_exchanged else 1], strict=True):
        save_nifti(directory / f"images/anna_{phase}.nii.gz", image, AFFINE)
        save_nifti(directory / f"labels/anna_{phase}.nii.gz", np.uint8(transform_labels(label)), AFFINE)
    return directory


@pytest.mark.parametrize(
    ("kind", "heart", "transform_labels"),
    [
        ("short_axis", phantoms.create_short_axis_phantom(5), np.asarray),
        ("short_axis", phantoms.create_short_axis_phantom(6), dilate_lv),
        ("echo", phantoms.create_echo_phantom(5), np.asarray),
    ],
)
def test_one_patients_exchanged_labels_are_refused_in_any_convention(tmp_path, kind, heart, transform_labels):
    correct, exchanged = (write_phases(tmp_path / str(flag), heart, transform_labels, flag) for flag in (False, True))
    assert len(TrainingDataset(correct, MRI, Grid(kind))) == 2
    with expect_error("anna_ED", "anna_ES", "exchanged"):
        len(TrainingDataset(exchanged, MRI, Grid(kind)))
    assert len(TrainingDataset(exchanged, MRI, Grid(kind), check_labels=False)) == 2


@pytest.mark.parametrize("corrupt", [lambda labels: np.roll(labels, 25, axis=1), lambda labels: labels[::-1]])
def test_a_shifted_or_mirrored_label_is_refused_before_fine_tuning(tmp_path, corrupt):
    data = write_labelled_phantoms(tmp_path / "data", corrupt, 1)
    with expect_error("p60", "does not fit its image"):
        run_bundle("acdc_ssl", dataset_dir=data, output_dir=tmp_path / "run", init_from=BUNDLES / "acdc_ssl")
    assert not (tmp_path / "run/checkpoint.pt").exists()


def test_training_and_validation_sets_can_be_indexed(acdc):
    training = TrainingDataset(acdc, MRI, Grid("short_axis"))
    validation = ValidationDataset(training)
    assert len(list(training)) == len(training) > len(training.pool.labelled)
    assert np.array_equal(training[0]["label"][0], training.pool.labelled[0].labels)
    assert training[-1].keys() == {"image"}
    assert [item["image"].shape for item in validation] == [(1, *volume.labels.shape) for volume in validation.volumes]
    assert len(validation) == 2


@pytest.mark.parametrize(("lv_value", "myocardium_value"), [(500, 205), (1, None)])
def test_fine_tuning_the_whole_heart_weights_takes_mmwhs_or_hvsmr_label_values(tmp_path, lv_value, myocardium_value):
    for name, value in (("a_empty", 0), ("b", lv_value)):
        save_nifti(tmp_path / f"images/{name}.nii.gz", np.ones((4, 4, 4), np.uint16), AFFINE)
        save_nifti(tmp_path / f"labels/{name}.nii.gz", np.full((4, 4, 4), value, np.uint16), AFFINE)
    paths = {"dataset_dir": tmp_path, "output_dir": tmp_path / "run", "init_from": BUNDLES / "mmwhs_ssl"}
    workflow = create_workflow(config_file=get_config_paths("mmwhs_ssl"), **paths)
    values = {structure.name: structure.value for structure in workflow.parser.get_parsed_content("anatomy").structures}
    assert (values["LV"], values.get("myocardium"), values["SVC"]) == (lv_value, myocardium_value, 7)
