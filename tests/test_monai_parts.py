"""MONAI's networks, losses, inferers and handlers, each configured by an overlay."""

import ast
import json
import logging

import monai.bundle
import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sshnn_components import phantoms
from sshnn_components.bundle import launch
from sshnn_components.engines import Validation
from sshnn_components.files import read_json
from sshnn_components.workflows import load_bundle
from tests.commands import (
    TINY_SETTINGS,
    compute_dice,
    expect_error,
    get_config_paths,
    get_handler_id,
    read_table,
    read_voxels,
    read_weights,
    run_bundle,
)

VALIDATION_ID = get_handler_id("acdc_ssl", Validation)
STACK = "training/patient001/patient001_frame01"


@pytest.fixture
def train_with_overlay(acdc, whole_hearts, tmp_path):
    """Trains with an overlay into tmp_path/run, and returns its history."""

    def train_with_overlay(overlay, bundle="acdc_ssl", steps=12):
        small_settings = {name: value for name, value in TINY_SETTINGS.items() if name.split("::")[0] not in overlay}
        (tmp_path / "overlay.json").write_text(json.dumps(small_settings | overlay))
        paths = {
            "dataset_dir": str(acdc if bundle == "acdc_ssl" else whole_hearts),
            "output_dir": str(tmp_path / "run"),
        }
        monai.bundle.run(
            config_file=[*get_config_paths(bundle), str(tmp_path / "overlay.json")], max_steps=steps, **paths
        )
        return read_table(tmp_path / "run/history.csv")

    return train_with_overlay


def is_loss_decreasing(history):
    losses = [float(row["supervised"]) for row in history]
    return np.mean(losses[-4:]) < 0.9 * np.mean(losses[:2])


@pytest.mark.parametrize(("bundle", "dims"), [("acdc_ssl", 2), ("mmwhs_ssl", 3)])
@pytest.mark.parametrize(
    "network",
    [
        {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]},
        {
            "_target_": "DynUNet",
            "kernel_size": [3, 3, 3],
            "strides": [1, 2, 2],
            "upsample_kernel_size": [2, 2],
            "filters": [4, 8, 24],
        },
    ],
    ids=lambda network: network["_target_"],
)
def test_monai_networks_train_and_segment_in_2d_and_3d(train_with_overlay, tmp_path, network, bundle, dims):
    shape = {"spatial_dims": dims, "in_channels": 1, "out_channels": "$@anatomy.num_classes"}
    settings = {"optimiser::adamw_lr": 0.02, "survey::_disabled_": True}
    settings |= {"batches::crop": 32} if dims == 2 else {"batches::crop": 16, "grid::spacing": 4.0}
    assert is_loss_decreasing(train_with_overlay({"network_def": network | shape, **settings}, bundle, steps=20))
    model, image = load_bundle(tmp_path / "run"), phantoms.create_whole_heart_phantom(0, (30, 28, 20))[0]
    assert type(model.segmenter.model).__name__ == network["_target_"]
    assert model.segment(image, (2.2, 2.2, 2.8)).mask.shape == image.shape


def test_monai_dice_ce_loss_matches_the_default_loss(train_with_overlay, tmp_path):
    default_history = train_with_overlay({})
    (tmp_path / "run").rename(tmp_path / "default")
    loss = {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True, "batch": True, "include_background": False}
    monai_history = train_with_overlay({"method::supervised": loss | {"smooth_nr": 1, "smooth_dr": 1}})
    assert [float(row["loss"]) for row in monai_history[:4]] == pytest.approx(
        [float(row["loss"]) for row in default_history[:4]], rel=1e-3
    )


@pytest.mark.parametrize("config_id", ["inferer", "inferer::runner"])
def test_sliding_window_inferer_runs_as_inferer_or_runner(config_id, mri_run, acdc, tmp_path, monkeypatch):
    original_call, shapes = SlidingWindowInferer.__call__, []
    monkeypatch.setattr(
        SlidingWindowInferer,
        "__call__",
        lambda *arguments: (shapes.append(arguments[1].shape), original_call(*arguments))[1],
    )
    window = {"_target_": "SlidingWindowInferer", "roi_size": [64, 64], "overlap": 0.5, "sw_batch_size": 8}
    (tmp_path / "overlay.json").write_text(json.dumps({config_id: window}))
    paths = {"dataset_dir": str(acdc / f"{STACK}.nii.gz"), "output_dir": str(tmp_path)}
    monai.bundle.run(config_file=[*get_config_paths(mri_run, "inference"), str(tmp_path / "overlay.json")], **paths)
    assert shapes
    assert config_id != "inferer" or shapes == [(6, 1, 128, 112)]  # one pass, without a region of interest
    assert (
        compute_dice(read_voxels(tmp_path / "patient001_frame01_seg.nii.gz"), read_voxels(acdc / f"{STACK}_gt.nii.gz"))
        > 0.85
    )


def make_saver_config(**settings):
    save_directory = "$str(@output_dir) + '/saved'"
    return {
        "_target_": "CheckpointSaver",
        "save_dir": save_directory,
        "save_dict": {"model": "$@method.teacher"},
        **settings,
    }


def test_the_checkpoint_saver_saves_each_epoch_the_best_and_the_last(train_with_overlay, tmp_path):
    overlay = {
        "+train::handlers": [make_saver_config(save_interval=1, save_final=True)],
        "validate::handlers": [make_saver_config(save_key_metric=True)],
    }
    train_with_overlay(overlay, steps=30)  # 48 labelled images, four in a step
    saved = {path.stem.split("=0.")[0]: path for path in (tmp_path / "run/saved").iterdir()}
    assert set(saved) == {
        "model_epoch=1",
        "model_epoch=2",
        "model_epoch=3",
        "model_final_iteration=30",
        "model_key_metric",
    }
    torch.testing.assert_close(
        torch.load(saved["model_key_metric"], "cpu"), read_weights(tmp_path / "run"), check_stride=False
    )


def test_the_stats_handlers_report_losses_and_validation(train_with_overlay, tmp_path, caplog):
    tensorboard_handler = {"_target_": "TensorBoardStatsHandler", "log_dir": "$str(@output_dir) + '/board'"}
    stats = {"_target_": "StatsHandler", "name": "statistics"}
    logging.getLogger("statistics").addHandler(caplog.handler)
    overlay = {
        "+train::handlers": [stats, tensorboard_handler],
        "validate::handlers": [stats | {"iteration_log": False}, tensorboard_handler | {"iteration_log": False}],
    }
    history = train_with_overlay(
        overlay | {"+initialize": ["$__import__('logging').getLogger('statistics').setLevel('INFO')"]}
    )
    logging.getLogger("statistics").removeHandler(caplog.handler)
    score = read_json(tmp_path / "run/run.json")["validation_dice"]
    assert f"Epoch: 1/1, Iter: 12/12 -- loss: {float(history[-1]['loss']):.4f}" in caplog.text
    assert f"val_mean_dice: {score:.4f}" in caplog.text
    events = EventAccumulator(str(tmp_path / "run/board")).Reload()
    assert events.Scalars("val_mean_dice")[-1].value == pytest.approx(score)


def test_monai_validation_handler_and_mean_dice_match_the_key_metric(train_with_overlay, capsys):
    metric = {
        "_target_": "MeanDice",
        "include_background": False,
        "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
    }
    handler = {"_target_": "ValidationHandler", "interval": 1, "validator": "@validate::evaluator"}
    print_metrics = "$print(dict(@validate::evaluator.state.metrics))"
    train_with_overlay(
        {
            VALIDATION_ID: handler,
            "grid::spacing": 1.6,
            "validate::evaluator::additional_metrics": {"monai_dice": metric},
            "+run": [print_metrics],
        },
        steps=48,
    )
    metrics = ast.literal_eval(capsys.readouterr().out.splitlines()[-1])
    assert metrics["monai_dice"] == pytest.approx(metrics["val_mean_dice"], abs=1e-5)
    assert metrics["monai_dice"] > 0.05


def test_an_early_stop_ends_the_run_as_a_finished_one(train_with_overlay, tmp_path):
    score = "$lambda engine: engine.state.metrics['val_mean_dice']"
    stop = {"_target_": "EarlyStopHandler", "patience": 1, "min_delta": 1.0, "score_function": score}
    train_with_overlay({"validate::handlers": [stop], f"{VALIDATION_ID}::validation_count": 20}, steps=1000)
    record = read_json(tmp_path / "run/run.json")
    assert (record["finished"], record["steps"]) == (True, 100)
    assert torch.load(tmp_path / "run/checkpoint.pt")["progress"] == 1


def test_monai_internals_that_cannot_be_read_stop_the_command(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "_iterate_monai_frames", lambda: iter([{"renamed": None}]))
    with expect_error("MONAI", "doesn't show the config"):
        launch.get_bundle_root()
    with expect_error("MONAI", "doesn't show its running workflow"):
        run_bundle("acdc_ssl", output_dir=tmp_path)
