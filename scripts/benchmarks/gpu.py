"""The benchmarks that need a GPU."""

import sys

import torch

from scripts.benchmarks.runner import BenchmarkRunner, print_row
from scripts.commands import get_config_paths
from sshnn_components.files import read_json

_VARIANTS = {"eager": {}, "CUDA graphs": {"train::trainer::compile": {"mode": "reduce-overhead"}}}


def benchmark_gpu(runner: BenchmarkRunner) -> None:
    """Time the CUDA tests, a minute of ACDC with and without CUDA graphs, and steps of the paper's search."""
    if not torch.cuda.is_available():
        sys.exit("Torch finds no CUDA device.")
    tests = runner.measure_command(sys.executable, "-m", "pytest", "-q", "tests/test_devices.py", gpu=True)
    print_row(f"The tests on {torch.cuda.get_device_name()}: {tests.last_line}", tests)
    acdc = {"dataset_dir": runner.data_directory / "acdc", "gpu": True}
    for name, settings in _VARIANTS.items():
        cost = runner.measure_bundle(get_config_paths("acdc_ssl"), name, labelled=7, max_minutes=1, **acdc, **settings)
        runner.measure_bundle([runner.scratch_directory / name / "configs/evaluate.json"], f"{name}/scores", **acdc)
        run, scores = (
            read_json(runner.scratch_directory / name / file) for file in ("run.json", "scores/summary.json")
        )
        print_row(f"ACDC, 7 patients, 60 s, {name}: {run['steps']} steps, test Dice {scores['mean_dice']:.4f}", cost)
    settings = {"dataset_dir": runner.data_directory / "camus", "train::trainer::warmup": 0, "max_steps": 20}
    print_row(
        "A step of the paper's search",
        runner.measure_step(get_config_paths("camus_search", "paper"), "search", True, **settings),
    )
