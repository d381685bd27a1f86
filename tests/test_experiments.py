"""The experiment runner, on phantoms."""

import json
import sys

import pytest

from scripts.commands import get_config_paths
from scripts.experiments import __main__ as runner
from scripts.experiments.experiment import Experiment
from scripts.experiments.plan import EXPERIMENTS
from sshnn_components.files import read_json
from tests.commands import TINY_SETTINGS


def test_every_experiment_names_configs_that_exist():
    paths = [path for plan in EXPERIMENTS.values() for path in get_config_paths(plan.bundle, *plan.overlays)]
    assert [path for path in paths if not path.is_file()] == []


def test_a_run_is_recorded_tabulated_and_not_repeated(acdc, tmp_path, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS, "acdc1", Experiment("", "acdc_ssl", TINY_SETTINGS | {"max_steps": 20}))
    record = tmp_path / "docs/runs.jsonl"
    monkeypatch.setattr(sys, "argv", ["", str(acdc.parent), "acdc1", f"--output={tmp_path}", f"--record={record}"])
    runner.main()
    dice = read_json(tmp_path / "acdc1_seed0/validation/summary.json")["mean_dice"]
    assert json.loads(record.read_text())["validation"]["dice"] == pytest.approx(dice, abs=1e-4)
    assert "test" not in json.loads(record.read_text())
    page = (tmp_path / "docs/README.md").read_text()
    assert "| 1 labelled patient | 1 | 20 |" in page
    assert f"| {dice:.4f} |" in page
    assert "1 labelled patient" in (tmp_path / "docs/dice.svg").read_text()
    monkeypatch.setattr(runner, "run_experiment", lambda *_: pytest.fail("it ran again"))
    runner.main()
