"""Preparing data, and training."""

import time
from pathlib import Path
from unittest import mock

from monai.bundle import create_workflow

from scripts.benchmarks import inputs
from scripts.benchmarks.runner import BenchmarkRunner, Cost, print_row
from scripts.commands import get_config_paths
from sshnn_components.training import BatchBuilder

_WHOLE_CROPS = {"batches::small_until": 0}
_PREPARE_SCRIPT = """import sys, time
from monai.bundle import create_workflow
dataset = create_workflow(config_file=sys.argv[1], workflow_type="train", dataset_dir=sys.argv[2]).train_dataset
start_time = time.perf_counter()
dataset.pool
print(time.perf_counter() - start_time)"""


def _measure_baseline_step(
    runner: BenchmarkRunner,
    recipe: str,
    data_directory: Path,
    step_count: int,
    worker_counts: tuple[int, ...] = (0, 1, 2),
) -> Cost:
    """Return the baseline's time for as many images as one of our steps has, at the best of `worker_counts`."""
    costs = [
        runner.measure_python("-m", "scripts.baselines.monai_training", recipe, data_directory, step_count, count)
        for count in worker_counts
    ]
    batch_size = 2 if recipe == "volumes" else 12
    return min(
        (cost.replace_seconds(batch_size / float(cost.last_line.split()[1])) for cost in costs), key=lambda c: c.seconds
    )


def benchmark_preparation(runner: BenchmarkRunner) -> None:
    """Time the preparation of 30 and of 300 stacks, and a training step on them."""
    for count in (30, 300):
        data_directory = inputs.write_stacks(runner.scratch_directory / f"data{count}", count)
        configs = get_config_paths("acdc_ssl")
        baseline_cost = runner.measure_python("-m", "scripts.baselines.monai_training", "mri", data_directory, 0, 0)
        baseline_cost = baseline_cost.replace_seconds(float(baseline_cost.last_line.split()[0]))
        for job in (f"Preparing {count} stacks", "The same again, from the cache"):
            cost = runner.measure_python("-c", _PREPARE_SCRIPT, configs[0], data_directory)
            print_row(job, cost.replace_seconds(float(cost.last_line)), "MONAI's CacheDataset", baseline_cost)
        print_row(
            "A step on them", runner.measure_step(configs, f"run{count}", dataset_dir=data_directory, max_steps=100)
        )


def benchmark_mri_training(runner: BenchmarkRunner) -> None:
    """Time the default recipe, pseudo-labelling included, against plain MONAI. All use full-size crops."""
    acdc, configs = runner.data_directory / "acdc", get_config_paths("acdc_ssl")
    cost = runner.measure_step(configs, "run", dataset_dir=acdc, labelled=7, max_steps=400, **_WHOLE_CROPS)
    subset_directory = inputs.write_acdc_frames(acdc, runner.scratch_directory / "few", slice(7))
    print_row(
        "An MRI training step, 12 images",
        cost,
        "Plain MONAI, our network",
        _measure_baseline_step(runner, "mri", subset_directory, 40),
    )
    print_row(
        "The same",
        cost,
        "The published recipe, per 12 images",
        _measure_baseline_step(runner, "published", subset_directory, 2, (0,)),
    )

    build_batch, durations = BatchBuilder.build_batch, []

    def measure_sampling(*arguments: object) -> object:
        start_time = time.perf_counter()
        batch = build_batch(*arguments)
        durations.append(time.perf_counter() - start_time)
        return batch

    settings = {"dataset_dir": str(acdc), "labelled": 7, "max_steps": 150, "device": "cpu", "train::handlers": []}
    trainer = create_workflow(config_file=str(configs[0]), **settings, **_WHOLE_CROPS).trainer
    trainer.set_up()
    with mock.patch.object(BatchBuilder, "build_batch", measure_sampling):
        trainer.fit()
    steps, seconds = trainer.counters.steps, trainer.counters.seconds
    print_row("Its loading and augmentation", Cost(sum(durations) / steps), "The whole step", Cost(seconds / steps))


def benchmark_retraining(runner: BenchmarkRunner) -> None:
    """Time a step of camus_retrain against plain MONAI, which has no unlabelled images."""
    baseline_cost = _measure_baseline_step(runner, "echo", runner.data_directory / "camus_native", 25)
    jobs = {"An echo retraining step, 12 images": (), "The same, supervised only": ("supervised",)}
    for job, overlays in jobs.items():
        configs = get_config_paths("camus_retrain", *overlays)
        cost = runner.measure_step(configs, job, dataset_dir=runner.data_directory / "camus", max_steps=100)
        print_row(job, cost, "Plain MONAI, our network", baseline_cost)


def benchmark_volume_training(runner: BenchmarkRunner) -> None:
    """Time a step of mmwhs_ssl against plain MONAI."""
    hvsmr = runner.data_directory / "hvsmr"
    cost = runner.measure_step(get_config_paths("mmwhs_ssl"), "run", dataset_dir=hvsmr, max_steps=200)
    print_row(
        "A 3D training step, two cubes",
        cost,
        "Plain MONAI, our network",
        _measure_baseline_step(runner, "volumes", hvsmr, 30),
    )


def benchmark_search(runner: BenchmarkRunner) -> None:
    """Time search steps against edge-by-edge cells. More edges share an input in the paper's cell."""
    settings = {"grid::size": 96, "network_def::size": "S", "train::trainer::warmup": 0, "max_steps": 15}
    for cell, overlays in {"the default": (), "the paper's": ("paper",)}.items():
        configs = get_config_paths("camus_search", *overlays)
        cost, baseline_cost = (
            runner.measure_step(
                configs, f"{module} {cell}", module=module, dataset_dir=runner.data_directory / "camus", **settings
            )
            for module in ("monai.bundle", "scripts.baselines.edge_by_edge")
        )
        print_row(f"A search step with {cell} cell", cost, "Edge-by-edge cells", baseline_cost)


def benchmark_paper_search(runner: BenchmarkRunner) -> None:
    """Time a step of SSHNN's published recipe, at 256×256 and size L."""
    data_directory = inputs.write_full_camus(runner.scratch_directory / "data")
    cost = runner.measure_step(
        get_config_paths("camus_search", "paper"), "run", dataset_dir=data_directory, max_steps=2
    )
    print_row("A step of the paper's search, on 21,000 frames", cost)


def benchmark_whole_heart(runner: BenchmarkRunner) -> None:
    """Time preparation, training and inference on volumes of MM-WHS's size."""
    data_directory = inputs.write_whole_hearts(runner.scratch_directory / "data")
    settings = {"labelled": 8, "max_steps": 200, "train::handlers::0::validation_count": 1}
    cost = runner.measure_bundle(get_config_paths("mmwhs_ssl"), "run", dataset_dir=data_directory, **settings)
    print_row("Preparing 20 volumes of 512×512×160, and 200 steps", cost)
    image_path = data_directory / "mr_train/mr_train_1001_image.nii.gz"
    print_row(
        "Segmenting one",
        runner.measure_bundle(
            [runner.scratch_directory / "run/configs/inference.json"], "masks", dataset_dir=image_path
        ),
    )
