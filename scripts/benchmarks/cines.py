"""Segmenting real cines with the shipped MRI weights."""

import statistics

from scripts.benchmarks import inputs
from scripts.benchmarks.inference import (
    BASELINE_TITLE,
    FLOAT32,
    MRI_BUNDLE,
    count_images,
    measure_baseline,
    measure_inference,
    measure_python_interface,
    read_ejection_fractions,
)
from scripts.benchmarks.runner import BenchmarkRunner, Cost, print_row

_DICOM_CINE_COUNT, _REVIEW_CINE_COUNT = 28, 10
_SEGMENT_AND_SAVE_SCRIPT = """import sys, time
from sshnn_components.outputs import derived_files
from sshnn_components.workflows import load_bundle
if sys.argv[3] == "False":
    derived_files.create_sprite_sheets = lambda *_: []
model, start_time = load_bundle("acdc_ssl"), time.perf_counter()
model.segment(sys.argv[1]).save(sys.argv[2])
print(time.perf_counter() - start_time)"""


def _average_costs(*costs: Cost) -> Cost:
    """Return the first of `costs` with their mean time. Runs before and after a baseline cancel a drift in speed."""
    return costs[0].replace_seconds(statistics.mean(cost.seconds for cost in costs))


def benchmark_cine(runner: BenchmarkRunner) -> None:
    """Time the inference command on all of Sunnybrook's cines against the plain script, and then its variants."""
    cines = runner.data_directory / inputs.CINE_DIRECTORY
    first_cost = measure_inference(runner, MRI_BUNDLE, cines, "first")
    baseline_cost = measure_baseline(runner, cines)
    cost = _average_costs(first_cost, measure_inference(runner, MRI_BUNDLE, cines, "second"))
    cine_count = len(list(cines.glob("*.nii.gz")))
    print_row(f"Segmenting {cine_count} cines, with the report", cost, BASELINE_TITLE, baseline_cost)
    float32_cost = measure_inference(runner, MRI_BUNDLE, cines, "float32", **FLOAT32)
    print_row("The same in float32", float32_cost, BASELINE_TITLE, baseline_cost)
    print_row(
        "The same from Python", measure_python_interface(runner, MRI_BUNDLE, cines), BASELINE_TITLE, baseline_cost
    )
    print_row("The command again, which finds nothing to do", measure_inference(runner, MRI_BUNDLE, cines, "first"))

    one_cine = inputs.copy_cines(runner.data_directory, runner.scratch_directory / "one_cine", 1)
    single_cost = measure_inference(runner, MRI_BUNDLE, one_cine, "one")
    print_row("Segmenting one cine", single_cost, BASELINE_TITLE, measure_baseline(runner, one_cine))
    if runner.nnunet:
        arguments = runner.data_directory / "acdc", min(one_cine.iterdir()), runner.scratch_directory / "nnunet"
        nnunet_cost = runner.measure_command(runner.nnunet, "scripts/baselines/nnunet_inference.py", *arguments)
        scaled = nnunet_cost.replace_seconds(float(nnunet_cost.last_line) * count_images(cines))
        print_row(f"The {cine_count} by command", cost, "nnU-Net 2D, one fold, scaled from one frame", scaled)


def benchmark_dicom(runner: BenchmarkRunner) -> None:
    """Time the inference command on copies of real DICOM series, against NIfTI files of the same voxels."""
    scratch = runner.scratch_directory
    export = inputs.write_dicom_copies(runner.data_directory / "sunnybrook_dicom", scratch / "dicom", _DICOM_CINE_COUNT)
    converted = inputs.convert_to_nifti(export, scratch / "nifti")
    first_nifti, first_dicom, second_dicom, second_nifti = (
        measure_inference(runner, MRI_BUNDLE, directory, f"masks{index}")
        for index, directory in enumerate((converted, export, export, converted))
    )
    nifti_cost, dicom_cost = _average_costs(first_nifti, second_nifti), _average_costs(first_dicom, second_dicom)
    ef_difference = abs(read_ejection_fractions(scratch / "masks0") - read_ejection_fractions(scratch / "masks1")).max()
    print_row(
        f"{_DICOM_CINE_COUNT} cines from DICOM, in {dicom_cost.seconds / nifti_cost.seconds:.2f} times the time",
        dicom_cost,
        f"From NIfTI, with EFs within {ef_difference:.2f} points",
        nifti_cost,
    )


def benchmark_review(runner: BenchmarkRunner) -> None:
    """Time what the review page's sprite sheets add to some cines, without start-up."""
    scratch = runner.scratch_directory
    cines = inputs.copy_cines(runner.data_directory, scratch / "cines", _REVIEW_CINE_COUNT)
    costs = [
        runner.measure_python("-c", _SEGMENT_AND_SAVE_SCRIPT, cines, scratch / output, has_sprite_sheets)
        for output, has_sprite_sheets in (("with", True), ("without", False))
    ]
    cost, baseline_cost = (cost.replace_seconds(float(cost.last_line)) for cost in costs)
    max_megabytes = max(path.stat().st_size for path in (scratch / "with/review/films").iterdir()) / 1e6
    job = f"{_REVIEW_CINE_COUNT} cines with review pages of up to {max_megabytes:.1f} MB"
    print_row(job, cost, "Without their sprite sheets", baseline_cost)
