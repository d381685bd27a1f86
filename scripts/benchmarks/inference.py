"""Segmenting, scoring and reporting, with the shipped weights."""

import csv
import math
from pathlib import Path

import nibabel as nib
import numpy as np

from scripts.benchmarks import inputs
from scripts.benchmarks.runner import BenchmarkRunner, Cost, print_row
from scripts.commands import BUNDLES, build_bundle_command
from sshnn_components.files import read_json

MRI_BUNDLE, _ECHO_BUNDLE = BUNDLES / "acdc_ssl", BUNDLES / "camus_retrain"
BASELINE_TITLE = "Plain MONAI, the zoo's U-Net"
FLOAT32 = {"inferer::bfloat16": False}
_SEGMENT_SCRIPT = """import sys
from sshnn_components.workflows import load_bundle
load_bundle(sys.argv[1]).segment(sys.argv[2])"""


def measure_inference(
    runner: BenchmarkRunner, bundle: Path, input_directory: Path, output: str, **settings: object
) -> Cost:
    """Return the cost of the inference command of `bundle` with `settings`, into the scratch subdirectory `output`."""
    return runner.measure_bundle([bundle / "configs/inference.json"], output, dataset_dir=input_directory, **settings)


def measure_python_interface(runner: BenchmarkRunner, bundle: Path, input_directory: Path) -> Cost:
    """Return the cost of a process that segments `input_directory` with `bundle`, and writes no files."""
    return runner.measure_python("-c", _SEGMENT_SCRIPT, bundle, input_directory)


def measure_baseline(runner: BenchmarkRunner, input_directory: Path) -> Cost:
    """Return the cost of the plain MONAI script on `input_directory`."""
    return runner.measure_python(
        "-m", "scripts.baselines.monai_inference", input_directory, runner.scratch_directory / "plain_masks"
    )


def count_images(input_directory: Path) -> int:
    """Return the number of 2D images in the NIfTI files in `input_directory`."""
    return sum(math.prod(nib.load(path).shape[2:]) for path in input_directory.rglob("*.nii.gz"))


def _read_table(output_directory: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((output_directory / "measurements.csv").read_text("utf-8").splitlines()))


def read_ejection_fractions(output_directory: Path) -> np.ndarray:
    """Return the LV's and the RV's EF of each case in `output_directory`, as (cases, 2)."""
    return np.array([[row["lv_ef_percent"], row["rv_ef_percent"]] for row in _read_table(output_directory)], float)


def benchmark_echo(runner: BenchmarkRunner) -> None:
    """Time the segmentation of short and long echo clips."""
    native = runner.data_directory / "camus_native"
    for input_directory in (
        inputs.write_echo_clips(native, runner.scratch_directory / "short"),
        inputs.write_long_clips(native, runner.scratch_directory / "long", 3),
    ):
        baseline_cost = measure_baseline(runner, input_directory)
        print_row(
            f"Segmenting {count_images(input_directory):,} echo frames",
            measure_inference(runner, _ECHO_BUNDLE, input_directory, f"{input_directory.name}_masks"),
            BASELINE_TITLE,
            baseline_cost,
        )
    print_row(
        "The same in float32",
        measure_inference(runner, _ECHO_BUNDLE, input_directory, "float32", **FLOAT32),
        BASELINE_TITLE,
        baseline_cost,
    )
    print_row(
        "The same from Python",
        measure_python_interface(runner, _ECHO_BUNDLE, input_directory),
        BASELINE_TITLE,
        baseline_cost,
    )


def benchmark_evaluation(runner: BenchmarkRunner) -> None:
    """Time the evaluation of 2 and of 20 patients."""
    for patients in (2, 20):
        input_directory = inputs.write_acdc_frames(
            runner.data_directory / "acdc", runner.scratch_directory / f"frames{patients}", slice(patients)
        )
        cost = runner.measure_bundle(
            [MRI_BUNDLE / "configs/evaluate.json"], f"scores{patients}", dataset_dir=input_directory
        )
        print_row(
            f"Scoring {2 * patients} stacks, with the report",
            cost,
            BASELINE_TITLE,
            measure_baseline(runner, input_directory),
        )


def benchmark_cohort(runner: BenchmarkRunner) -> None:
    """Time 100 and 1,000 scans, and two processes. A second run reuses the masks, and so times the report."""
    for count in (100, 1000):
        input_directory = inputs.write_small_stacks(runner.scratch_directory / f"stacks{count}", count)
        print_row(
            f"Segmenting {count:,} small stacks",
            single_process_cost := measure_inference(
                runner, MRI_BUNDLE, input_directory, f"{input_directory.name}_masks"
            ),
        )
    output_directory = runner.scratch_directory / f"{input_directory.name}_masks"
    distributed_directory = runner.scratch_directory / "shared"
    rerun_cost = measure_inference(runner, MRI_BUNDLE, input_directory, f"{input_directory.name}_masks")
    print_row(f"Their report alone, of {(output_directory / 'report.html').stat().st_size / 1e6:.1f} MB", rerun_cost)
    command = build_bundle_command(
        [MRI_BUNDLE / "configs/inference.json"], dataset_dir=input_directory, output_dir=distributed_directory
    )
    cost = runner.measure_python("-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2, *command[1:])
    table = "the same" if _read_table(distributed_directory) == _read_table(output_directory) else "ANOTHER"
    print_row(f"The 1,000 in two processes, with {table} table", cost, "One process", single_process_cost)


def benchmark_shortcuts(runner: BenchmarkRunner) -> None:
    """Measure each optimisation's effect on time, Dice and ejection fractions, on validation patients."""
    input_directory = inputs.write_acdc_frames(
        runner.data_directory / "acdc", runner.scratch_directory / "frames", slice(20, 30)
    )
    ejection_fractions = []
    for name, settings in {
        "with every shortcut": {},
        "in float32": FLOAT32,
        "and with all four views of every slice": FLOAT32 | {"inferer::tta_early_stop_tolerance": 0},
        "and of whole images": FLOAT32 | {"inferer::tta_early_stop_tolerance": 0, "inferer::min_roi_size": 0},
    }.items():
        data = {"dataset_dir": runner.data_directory / "acdc", "split": "validation"}
        cost = runner.measure_bundle([MRI_BUNDLE / "configs/evaluate.json"], name, **settings, **data)
        dice = read_json(runner.scratch_directory / name / "summary.json")["mean_dice"]
        measure_inference(runner, MRI_BUNDLE, input_directory, f"{name} masks", **settings)
        ejection_fractions.append(read_ejection_fractions(runner.scratch_directory / f"{name} masks"))
        ef_change = (
            np.abs(ejection_fractions[-1] - ejection_fractions[max(len(ejection_fractions) - 2, 0)])
            .mean(axis=0)
            .round(2)
        )
        print_row(f"Validation Dice {dice:.4f} {name}. LV and RV EF move by {ef_change} from the row above", cost)
