"""Runs that earlier releases stored, and configs with earlier names."""

import shutil

import monai.bundle
import numpy as np
import pytest
import torch

from sshnn_components import phantoms
from sshnn_components.bundle.configs import upgrade_bundle
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.files import read_json
from sshnn_components.migrations import config_names
from sshnn_components.migrations.run import FORMAT, upgrade_checkpoint, upgrade_config, upgrade_split
from sshnn_components.workflows import load_bundle
from tests.commands import BUNDLES, compute_dice, expect_error, get_config_paths, read_table, run_bundle
from tests.labelled_phantoms import write_labelled_phantoms
from tests.stored import STORED, UNFINISHED, write_run_inputs

FINISHED = STORED / "release_0_2/finished"


def test_a_finished_run_of_the_first_release_segments_scores_and_fine_tunes(acdc, tmp_path):
    stored = STORED / "format_1"
    image, labels = phantoms.create_short_axis_phantom(1)(0)
    assert compute_dice(np.asarray(load_bundle(stored).segment(image, (1.8, 1.8, 10.0)).mask), labels) > 0.8
    run_bundle(stored, "evaluate", dataset_dir=acdc, output_dir=tmp_path / "scores")
    assert read_json(tmp_path / "scores/summary.json")["mean_dice"] > 0.75
    run_bundle(stored, dataset_dir=acdc, output_dir=tmp_path / "more", init_from=stored, max_steps=1)
    assert read_json(tmp_path / "more/configs/metadata.json")["sshnn_format"] == FORMAT
    assert "preprocessing" in read_json(tmp_path / "more/configs/inference.json")
    assert "patient003" in Provenance.read_from_bundle(tmp_path / "more").matched_by_name


def test_the_structures_override_of_an_earlier_evaluate_config_names_the_labels(tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", lambda labels: labels == 3, 1)
    run_bundle(STORED / "format_1", "evaluate", dataset_dir=data, output_dir=tmp_path / "scores", structures={"LV": 1})
    (row,) = read_table(tmp_path / "scores/metrics.csv")
    assert (row["structure"], float(row["dice"]) > 0.8) == ("LV", True)


def test_a_finished_run_of_0_2_is_not_repeated_and_recognises_its_scans(tmp_path, capsys):
    arguments, directory = write_run_inputs(BUNDLES, "acdc_ssl", tmp_path), shutil.copytree(FINISHED, tmp_path / "run")
    monai.bundle.run(**arguments)
    assert "already done" in capsys.readouterr().out
    run_bundle(directory, "evaluate", dataset_dir=tmp_path / "data", output_dir=tmp_path / "scores", split="train")
    assert read_json(tmp_path / "scores/summary.json")["patients_seen_in_training"] == 2
    (tmp_path / "data/images/2.nii").unlink()
    with expect_error("other scans or labels"):
        monai.bundle.run(**arguments)


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("**/unfinished/*")), ids=lambda path: path.relative_to(STORED).as_posix()
)
def test_an_unfinished_run_resumes_with_its_original_recipe(stored, tmp_path, capsys):
    assert stored.name in UNFINISHED
    arguments, directory = write_run_inputs(BUNDLES, stored.name, tmp_path), shutil.copytree(stored, tmp_path / "run")
    for separator in ("::", "#"):
        with expect_error("optimiser::lr was 0.015, and is now 0.5"):
            monai.bundle.run(**arguments | {f"optimiser{separator}lr": 0.5})
    monai.bundle.run(**arguments)
    assert "Resuming from step 3" in capsys.readouterr().out
    assert [row["step"] for row in read_table(directory / "history.csv")] == list("123456")
    checkpoint = torch.load(directory / "checkpoint.pt", weights_only=True)
    assert upgrade_checkpoint(torch.load(stored / "checkpoint.pt", weights_only=True)).keys() == checkpoint.keys()
    assert read_json(directory / "run.json")["format"] == checkpoint["format"] == FORMAT
    assert load_bundle(directory).segment(tmp_path / "data/images/0.nii").mask.shape[:2] == (40, 40)
    monai.bundle.run(**arguments)
    assert "already done" in capsys.readouterr().out


@pytest.mark.parametrize("stored", [STORED / "format_1", FINISHED])
def test_an_upgraded_run_exports_with_monais_command(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "run")
    assert directory / "configs/inference.json" in upgrade_bundle(directory)
    assert upgrade_bundle(directory) == []
    config_file = str(directory / "configs/inference.json")
    monai.bundle.ckpt_export("network_def", config_file=config_file, bundle_root=str(directory))
    images = torch.rand(1, 1, 32, 32)
    expected = load_bundle(stored, "cpu").segmenter.model(images)
    torch.testing.assert_close(
        torch.jit.load(directory / "models/model.ts", "cpu")(images), expected, atol=1e-4, rtol=0
    )


def test_a_config_with_a_syntax_error_is_named_with_its_line(tmp_path):
    path = shutil.copytree(FINISHED, tmp_path / "run") / "configs/inference.json"
    path.write_text('{\n"seed": 1\n"device": null}')
    with expect_error(str(path), "line 3"):
        load_bundle(tmp_path / "run")


def test_an_earlier_split_is_matched_by_name_only_where_it_has_no_digests():
    patients = {"train": ["a"], "validation": ["b"], "test": ["c"], "testing": []}
    stored = {"patients": patients, "trained_on": ["a", "c"]}
    assert upgrade_split(stored)["matched_by_name"] == ["a", "b", "c"]
    assert upgrade_split(stored | {"scans": {"0": "labelled"}})["matched_by_name"] == ["c"]


def test_overlays_and_overrides_with_earlier_names_reach_the_renamed_component(tmp_path, monkeypatch):
    target = read_json(BUNDLES / "acdc_ssl/configs/train.json")["grid"]["_target_"]
    monkeypatch.setitem(config_names.TARGETS, "earlier.Grid", target)
    monkeypatch.setitem(config_names.ARGUMENTS, target, {"pixel_mm": "spacing"})
    (tmp_path / "overlay.yaml").write_text("grid: {_target_: earlier.Grid, kind: short_axis, pixel_mm: 2.0}")
    overlay = [str(tmp_path / "overlay.yaml")]
    for files, overrides, expected in [
        (overlay, {}, 2),
        (overlay, {"grid::spacing": 3}, 3),
        ([], {"grid#pixel_mm": 4}, 4),
    ]:
        workflow = monai.bundle.create_workflow(config_file=get_config_paths("acdc_ssl") + files, **overrides)
        assert workflow.parser.get_parsed_content("grid").spacing == expected


def test_the_shipped_configs_are_current():
    for path in BUNDLES.glob("*/configs/*.json"):
        metadata = read_json(path.with_name("metadata.json"))
        assert metadata["sshnn_format"] == FORMAT
        assert upgrade_config(read_json(path), metadata) == read_json(path), path
