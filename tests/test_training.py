"""Training through the bundles' commands: update steps, the run directory, resumption and failures."""

import errno
import itertools
import json
import multiprocessing
import os
import pkgutil
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import create_workflow

from sshnn_components import phantoms
from sshnn_components.engines import Checkpointer, Trainer
from sshnn_components.files import read_json
from sshnn_components.training import BatchBuilder
from sshnn_components.workflows import load_bundle
from tests.commands import (
    BUNDLES,
    TINY_SETTINGS,
    expect_error,
    get_config_paths,
    get_handler_id,
    have_same_weights,
    read_table,
    read_voxels,
    read_weights,
    run_bundle,
    run_subprocess,
)
from tests.sample_scans import AFFINE
from tests.saving import save_nifti
from tests.search_settings import FIXED_TIMES, TINY_SEARCH, WIDE_OPERATIONS


def get_checkpoint_interval_id(bundle):
    return f"{get_handler_id(bundle, Checkpointer)}::interval_seconds"


def test_the_search_alternates_its_updates_and_the_teacher_gets_only_ema_updates(camus, tmp_path):
    settings = {"dataset_dir": str(camus), "output_dir": str(tmp_path), "max_steps": 8, **TINY_SEARCH}
    trainer = create_workflow(config_file=get_config_paths("camus_search"), **settings).trainer
    student, teacher = trainer.method.student, trainer.method.teacher
    groups = {"alpha": [student.alpha, *student.get_gate_parameters()], "gamma": student.get_fusion_parameters()}
    groups["w"] = [p for p in student.parameters() if p not in {*groups["alpha"], *groups["gamma"]}]
    changes, update = [], trainer._update_parameters

    def flatten_parameters(parameters):
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    def record_update(sampler, *names):
        before, old_teacher = (
            {name: flatten_parameters(group) for name, group in groups.items()},
            flatten_parameters(teacher.parameters()),
        )
        losses = update(sampler, *names)
        moved = {name for name, group in groups.items() if not torch.equal(flatten_parameters(group), before[name])}
        changes.append((trainer.samplers.index(sampler), moved))
        direction, displacement = (
            flatten_parameters(student.parameters()) - old_teacher,
            flatten_parameters(teacher.parameters()) - old_teacher,
        )
        torch.testing.assert_close(
            displacement, direction * (displacement.norm() / direction.norm()), atol=1e-5, rtol=1e-3
        )
        return losses

    trainer._update_parameters = record_update
    trainer.set_up()
    trainer.fit()
    assert changes == [(0, {"w", "gamma"})] * 4 + [(0, {"w"}), (1, {"alpha", "gamma"})] * 4
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in teacher.parameters())
    assert torch.equal(teacher.encoder.stem[0][1].running_var != 1, torch.ones(8, dtype=torch.bool))


def test_the_teacher_is_the_students_moving_average(acdc):
    settings = {
        "max_steps": 30,
        "method::ema_decay": 0.8,
        "method::reference_steps": 30,
        "train::handlers": [],
        **TINY_SETTINGS,
    }
    trainer = create_workflow(
        config_file=get_config_paths("acdc_ssl"), dataset_dir=str(acdc), device="cpu", **settings
    ).trainer
    student, teacher = trainer.method.student, trainer.method.teacher
    average = {name: value.clone() for name, value in student.state_dict().items() if value.is_floating_point()}

    @trainer.on(Events.ITERATION_COMPLETED)
    def update_average():
        step = trainer.counters.steps - 1
        momentum = min(0.8, step / (step + 4))
        for name, value in average.items():
            average[name] = momentum * value + (1 - momentum) * student.state_dict()[name]

    trainer.set_up()
    trainer.fit()
    torch.testing.assert_close({name: teacher.state_dict()[name] for name in average}, average, check_stride=False)
    assert (teacher.head.classify.weight - student.head.classify.weight).abs().max() > 1e-4


@pytest.mark.parametrize(("fine_tunes", "crop_sizes"), [(False, [96, 96, 96, 96, 128]), (True, [96] * 5)])
def test_a_run_from_scratch_starts_on_small_crops_and_fine_tuning_does_not(acdc, tmp_path, fine_tunes, crop_sizes):
    batches, build_batch = [], BatchBuilder.build_batch
    settings = {"labelled": 1, "max_steps": 5, "init_from": BUNDLES / "acdc_ssl" if fine_tunes else None}
    settings["fine_tuning::batches::crop"] = 96
    with mock.patch.object(
        BatchBuilder, "build_batch", lambda *arguments: (batches.append(batch := build_batch(*arguments)), batch)[1]
    ):
        run_bundle("acdc_ssl", "train", "supervised", dataset_dir=acdc, output_dir=tmp_path, **settings)
    assert [batch.image.shape[-1] for batch in batches] == crop_sizes


def test_search_then_retrain_then_move_the_run_and_use_it(camus, tmp_path):
    run_bundle("camus_search", dataset_dir=camus, output_dir=tmp_path / "search", max_steps=6, fold=1, **TINY_SEARCH)
    genotype = tmp_path / "search/models/genotype.json"
    assert float(read_table(tmp_path / "search/history.csv")[-1]["strongest_alpha"]) > 1.005 / len(WIDE_OPERATIONS)
    small_settings = {name: value for name, value in TINY_SEARCH.items() if "blocks" not in name}
    run_bundle(
        "camus_retrain",
        dataset_dir=camus,
        output_dir=tmp_path / "echo",
        genotype=genotype,
        max_steps=3,
        **small_settings,
    )
    assert read_json(tmp_path / "echo/models/genotype.json") == read_json(genotype)
    shutil.rmtree(tmp_path / "search")
    moved = shutil.move(tmp_path / "echo", tmp_path / "elsewhere")
    for path in moved.rglob("*.*"):
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path
    run_bundle(moved, "evaluate", dataset_dir=camus, output_dir=tmp_path / "scores")
    summary = read_json(tmp_path / "scores/summary.json")
    assert (summary["patients"], summary["patients_seen_in_training"]) == (1, 1)  # fold 1's search trained on them


def test_evaluation_scores_the_masks_that_inference_writes(mri_run, acdc, tmp_path):
    run_bundle(mri_run, "evaluate", dataset_dir=acdc, output_dir=tmp_path / "scores")
    run_bundle(mri_run, "inference", dataset_dir=acdc / "training/patient007", output_dir=tmp_path / "masks")
    rows, summary = read_table(tmp_path / "scores/metrics.csv"), read_json(tmp_path / "scores/summary.json")
    assert {row["patient"] for row in rows} == {"patient001", "patient007", "patient008"}
    assert summary["mean_dice"] == pytest.approx(np.mean([float(row["dice"]) for row in rows]), abs=1e-5)
    assert summary["mean_dice"] > 0.85
    row = next(row for row in rows if row["image"].endswith("007_frame05") and row["structure"] == "LV")
    mask = read_voxels(tmp_path / "masks/patient007_frame05_seg.nii.gz") == 3
    expected = read_voxels(acdc / "training/patient007/patient007_frame05_gt.nii.gz") == 3
    assert float(row["dice"]) == pytest.approx(2 * (mask & expected).sum() / (mask.sum() + expected.sum()), abs=1e-5)
    assert 0 < float(row["asd_mm"]) <= float(row["hd_mm"])
    for name in ("lv_edv_ml", "lv_esv_ml", "lv_ef_percent"):
        assert summary["measurements"][name]["mean_absolute_error"] < 8
        assert {"bias", "correlation"} < set(summary["measurements"][name])
    run_bundle(mri_run, "evaluate", dataset_dir=acdc, output_dir=tmp_path / "scores", split="train")
    assert {row["seen_in"] for row in read_table(tmp_path / "scores/metrics.csv")} == {"training"}
    assert "were trained on" in (tmp_path / "scores/report.html").read_text()


def test_history_records_confidence_and_sampling_rate_per_class(mri_run):
    history = read_table(mri_run / "history.csv")
    for name in ("background", "RV", "myocardium", "LV"):
        assert float(history[-1][f"confidence_{name}"]) > float(history[0][f"confidence_{name}"])
    assert max(float(value) for name, value in history[-1].items() if name.startswith("sampling_rate_")) == 1
    assert float(history[-1]["sampling_rate_background"]) < 0.5
    assert (history[0]["unsupervised"], float(history[-1]["unsupervised"]) > 0) == ("", True)


def test_deleting_the_hidden_labels_and_the_test_patients_changes_nothing(acdc, tmp_path):
    settings = {"labelled": 1, "max_steps": 10, "device": "cpu", **TINY_SETTINGS}
    run_bundle("acdc_ssl", dataset_dir=acdc, output_dir=tmp_path / "first", **settings)
    split, copy = read_json(tmp_path / "first/split.json"), shutil.copytree(acdc, tmp_path / "copy")
    for patient in set(split["patients"]["train"]) - set(split["labelled"]):
        for label in (copy / "training" / patient).glob("*_gt*"):
            label.unlink()
    for patient in split["patients"]["test"]:
        shutil.rmtree(copy / "training" / patient)
    run_bundle("acdc_ssl", dataset_dir=copy, output_dir=tmp_path / "second", **settings)
    assert have_same_weights(tmp_path / "first", tmp_path / "second")


def train_until_killed(bundle, settings, function_name, call_count):
    """Train, and exit without clean-up, as on SIGKILL, at call number `call_count` of `function_name`."""
    function, call_numbers = pkgutil.resolve_name(function_name), itertools.count(1)

    def call_or_exit(*arguments, **keywords):
        return os._exit(9) if next(call_numbers) == call_count else function(*arguments, **keywords)

    mock.patch(function_name, call_or_exit).start()
    run_bundle(bundle, **settings)


@pytest.mark.parametrize("bundle", ["acdc_ssl", "camus_search", "mmwhs_ssl"])
def test_a_run_killed_mid_step_and_again_while_saving_ends_as_an_uninterrupted_one(
    bundle, acdc, camus, whole_hearts, tmp_path, capsys
):
    volumes = (whole_hearts, TINY_SETTINGS | {"labelled": 2, "batches::crop": 16, "grid::spacing": 4.0})
    search = (camus, TINY_SEARCH | FIXED_TIMES)
    data, small_settings = {"acdc_ssl": (acdc, TINY_SETTINGS), "camus_search": search, "mmwhs_ssl": volumes}[bundle]
    settings = {"dataset_dir": data, "max_steps": 24 if bundle == "acdc_ssl" else 8, "device": "cpu", **small_settings}
    settings[get_checkpoint_interval_id(bundle)] = 0
    run_bundle(bundle, output_dir=tmp_path / "uninterrupted", **settings)
    steps, child_settings = [], settings | {"output_dir": tmp_path / "killed"}
    for kill in (("torch.Tensor.backward", 16 if bundle == "acdc_ssl" else 6), ("os.fsync", 3)):
        child = multiprocessing.Process(target=train_until_killed, args=(bundle, child_settings, *kill))
        child.start()
        child.join()
        assert child.exitcode == 9
        steps.append(torch.load(tmp_path / "killed/checkpoint.pt", weights_only=True)["clock"]["steps"])
    assert 0 < steps[0] == steps[1] - 2
    run_bundle(bundle, output_dir=tmp_path / "killed", **settings)
    assert f"Resuming from step {steps[1]}" in capsys.readouterr().out
    assert have_same_weights(tmp_path / "uninterrupted", tmp_path / "killed")
    losses = [
        [row["loss"] for row in read_table(tmp_path / name / "history.csv")] for name in ("uninterrupted", "killed")
    ]
    assert losses[0] == losses[1]
    assert list((tmp_path / "killed").rglob(".*partial*")) == []


@pytest.mark.parametrize("failure", ["NaN", "No space left"])
def test_the_last_good_checkpoint_survives_a_failure(acdc, tmp_path, monkeypatch, failure):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def inject_failure(trainer):
        if failure == "NaN":
            trainer.method.student.head.classify.bias.data[0] = torch.nan
        else:
            monkeypatch.setattr(os, "fsync", raise_disk_full)

    fit = Trainer.fit
    monkeypatch.setattr(
        Trainer, "fit", lambda t: (t.add_event_handler(Events.ITERATION_STARTED(once=3), inject_failure), fit(t))
    )
    with expect_error(failure, str(tmp_path), error_type=ValueError if failure == "NaN" else OSError):
        run_bundle(
            "acdc_ssl",
            dataset_dir=acdc,
            output_dir=tmp_path,
            max_steps=20,
            **TINY_SETTINGS,
            **{get_checkpoint_interval_id("acdc_ssl"): 0},
        )
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert checkpoint["clock"]["steps"] == 2
    assert all(value.isfinite().all() for value in checkpoint["method"].values())
    assert not (tmp_path / "models").exists()


def test_a_finished_run_is_never_overwritten(acdc, tmp_path, capsys):
    data, run_directory = shutil.copytree(acdc, tmp_path / "data"), tmp_path / "run"
    settings = {"dataset_dir": data, "output_dir": run_directory, "max_steps": 2, "labelled": 1, **TINY_SETTINGS}
    run_bundle("acdc_ssl", **settings)
    before = {path: path.stat().st_mtime_ns for path in run_directory.rglob("[!.]*.*")}
    run_bundle("acdc_ssl", **settings)
    assert "already done" in capsys.readouterr().out
    with expect_error("max_steps was 2, and is now 3"):
        run_bundle("acdc_ssl", **settings | {"max_steps": 3})
    with expect_error("labelled was 1, and is now 1.0"):
        run_bundle("acdc_ssl", **settings | {"labelled": 1.0})
    (data / "training/patient004/patient004_4d.nii.gz").unlink()
    with expect_error("other scans or labels"):
        run_bundle("acdc_ssl", **settings)
    assert before == {path: path.stat().st_mtime_ns for path in run_directory.rglob("[!.]*.*")}
    with expect_error("is not a run", "configs"):
        run_bundle(
            "acdc_ssl", **settings | {"output_dir": get_config_paths("acdc_ssl")[0].removesuffix("/configs/train.json")}
        )


@pytest.mark.parametrize(("budget", "steps"), [({"train::trainer::max_epochs": 0.5}, 6), ({"max_minutes": 1e-9}, 1)])
def test_any_budget_gives_a_finished_run(acdc, tmp_path, budget, steps):
    run_bundle("acdc_ssl", "train", "supervised", dataset_dir=acdc, output_dir=tmp_path, **TINY_SETTINGS, **budget)
    record = read_json(tmp_path / "run.json")
    assert (record["finished"], record["steps"]) == (True, steps)  # 48 labelled images, four in a step


def test_custom_structures_are_fine_tuned_from_one_labelled_scan(mri_run, tmp_path, capsys):
    names = {"left ventricle": 500, "$scar @x #1 <b>": 205, "%absent": 9}
    for index in range(3):
        image, labels = phantoms.create_short_axis_phantom(50 + index)(0)
        save_nifti(tmp_path / f"data/images/{index}.nii.gz", image, AFFINE)
    save_nifti(tmp_path / "data/labels/2.nii.gz", np.float32([0, 0, 205, 500])[labels], AFFINE)
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": names}))
    settings = {"dataset_dir": tmp_path / "data", "init_from": mri_run, "output_dir": tmp_path / "run", "max_steps": 3}
    with expect_error("another network", "train.json"):
        run_bundle("acdc_ssl", **settings, **{"network_def::widths": [8, 24]})
    low_learning_rates = {
        "optimiser::lr": 1e-5,
        "optimiser::adamw_lr": 1e-5,
    }  # the network comes from the starting model
    run_bundle("acdc_ssl", **settings, **low_learning_rates)
    assert "It has no score" in capsys.readouterr().out
    old, new = (
        read_weights(run_directory)["head.classify.bias"].view(-1, 4) for run_directory in (mri_run, tmp_path / "run")
    )
    torch.testing.assert_close(new[[0, 1, 2, 5]], old, atol=1e-3, rtol=0)
    assert "patient003" in read_json(tmp_path / "run/split.json")["trained_on"]

    model = load_bundle(tmp_path / "run")
    assert {structure.name: structure.value for structure in model.segmenter.anatomy.structures} == names | {
        "RV": 1,
        "myocardium": 2,
    }
    run_bundle(tmp_path / "run", "inference", dataset_dir=tmp_path / "data", output_dir=tmp_path / "masks")
    mask = read_voxels(tmp_path / "masks/images/2_seg.nii.gz")
    assert (mask[labels == 3] == 500).mean() > 0.8
    assert "$scar_@x_#1_<b>_volume_ml" in read_table(tmp_path / "masks/measurements.csv")[0]
    assert all(
        "<b>" not in (tmp_path / run_directory / "report.html").read_text() for run_directory in ("run", "masks")
    )

    shutil.copy(tmp_path / "masks/images/0_seg.nii.gz", tmp_path / "data/labels")  # a mask is a valid label
    run_bundle(tmp_path / "run", dataset_dir=tmp_path / "data", output_dir=tmp_path / "again", max_steps=1)
    assert read_json(tmp_path / "again/split.json")["labelled"] == ["0", "2"]


def test_the_starting_models_grid_size_and_window_are_kept(camus, tmp_path):
    small = {"dataset_dir": camus, "labelled": 1, "max_steps": 1, "batches::labelled_batch_size": 2}
    grid = {"grid::size": 32, "grid::window": [0, 200], "network_def::widths": [8, 24]}
    run_bundle("camus_retrain", "train", "unet", output_dir=tmp_path / "first", **small, **grid)
    run_bundle("camus_retrain", output_dir=tmp_path / "second", init_from=tmp_path / "first", **small)
    grid = load_bundle(tmp_path / "second").segmenter.grid
    assert (grid.size, list(grid.window)) == (32, [0, 200])


def test_a_mistyped_override_starts_nothing(tmp_path):
    result = run_subprocess("acdc_ssl", "train", "--datset_dir", "x", "--train::trainer::max_epoch", "3", cwd=tmp_path)
    assert result.returncode == 1
    assert "unknown setting datset_dir. Did you mean dataset_dir?" in result.stderr
    assert "Did you mean train::trainer::max_epochs?" in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset_dir": "nowhere"}, "nowhere does not exist"),
        ({"max_minutes": "soon"}, "max_minutes must be a number"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"seed": 1.5}, "seed must be"),
        ({"labelled": 9}, "only 4 training patients have labels"),
        ({"structures": ["LV"]}, "structures must look like"),
        ({"init_from": "nowhere"}, "nowhere is not a bundle"),
    ],
)
def test_an_invalid_setting_is_named_before_anything_is_written(acdc, tmp_path, settings, message):
    with expect_error(message):
        run_bundle("acdc_ssl", **{"dataset_dir": acdc, "output_dir": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("labelled", "unlabelled_images", "weight"), [(1, 6, 1), (4, 3, 0.5)])
def test_the_unsupervised_weight_falls_with_more_labelled_patients(acdc, labelled, unlabelled_images, weight):
    settings = {
        "labelled": labelled,
        "max_steps": 1,
        "method::unsupervised_start_progress": 0,
        "train::handlers": [],
        "batches::crop": 32,
    }
    settings["survey::_disabled_"] = True
    trainer = create_workflow(config_file=get_config_paths("acdc_ssl"), dataset_dir=str(acdc), **settings).trainer
    trainer.set_up()
    trainer.fit()
    assert trainer.counters.labelled_images == 12 - unlabelled_images
    losses = trainer.losses
    torch.testing.assert_close(losses["loss"], 1.2 * losses["supervised"] + weight * losses["unsupervised"])
