"""Timing commands, and printing comparisons."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from scripts.commands import REPOSITORY, build_bundle_command
from sshnn_components.files import read_json

HEADER = "| Job | Ours | Peak memory | Baseline | Its time | Its memory | Ratio |\n" + "| --- " * 7 + "|"

# A child starts with its parent's peak memory, so a bare interpreter stands between this process and the command.
_PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclass(frozen=True)
class Cost:
    """The wall time and the peak memory of a command."""

    seconds: float
    gigabytes: float | None = None
    last_line: str = ""  # of the command's standard output

    def format_cells(self) -> list[str]:
        """Return the table cells of the time and the memory."""
        duration = f"{1000 * self.seconds:.3g} ms" if self.seconds < 1 else f"{self.seconds:,.1f} s"
        return [duration, f"{self.gigabytes:.2f} GB" if self.gigabytes else ""]

    def replace_seconds(self, seconds: float) -> "Cost":
        """Return a copy with the time `seconds`."""
        return replace(self, seconds=seconds)


@dataclass(frozen=True)
class BenchmarkRunner:
    """Runs commands in subprocesses, on the data in `data_directory`, with outputs in `scratch_directory`."""

    data_directory: Path
    scratch_directory: Path
    nnunet: Path | None  # an interpreter that has nnunetv2

    def measure_command(self, *command: object, gpu: bool = False) -> Cost:
        """Return the cost of `command`, start-up included. CUDA is hidden from it unless `gpu` is true."""
        environment = os.environ | {"SSHNN_CACHE": str(self.scratch_directory / "cache")}
        environment |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        arguments = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *map(str, command)]
        start_time = time.perf_counter()
        result = subprocess.run(arguments, capture_output=True, text=True, env=environment, cwd=REPOSITORY)
        seconds = time.perf_counter() - start_time
        if result.returncode:
            sys.exit(result.stdout + result.stderr)
        *_, last_line, peak_memory = ["", *result.stdout.splitlines()]
        return Cost(seconds, int(peak_memory) / (1e9 if sys.platform == "darwin" else 1e9 / 1024), last_line)

    def measure_python(self, *arguments: object) -> Cost:
        """Return the cost of this interpreter with `arguments`."""
        return self.measure_command(sys.executable, *arguments)

    def measure_bundle(self, configs: list[Path], output: str, gpu: bool = False, **settings: object) -> Cost:
        """Return the cost of running `configs` with `settings`, into the scratch subdirectory `output`."""
        return self.measure_command(
            *build_bundle_command(configs, output_dir=self.scratch_directory / output, **settings), gpu=gpu
        )

    def measure_step(self, configs: list[Path], output: str, gpu: bool = False, **settings: object) -> Cost:
        """Return the cost of `measure_bundle` without validation, with the mean step time as its time."""
        cost = self.measure_bundle(configs, output, gpu, **settings, **{"train::handlers::0::_disabled_": True})
        record = read_json(self.scratch_directory / output / "run.json")
        return cost.replace_seconds(60 * record["minutes"] / record["steps"])


def print_row(job: str, cost: Cost, baseline: str = "", baseline_cost: Cost | None = None) -> None:
    """Print a row under `HEADER` that compares the `cost` of `job` with the `baseline_cost` of `baseline`."""
    baseline_cells = (
        [*baseline_cost.format_cells(), f"{baseline_cost.seconds / cost.seconds:.1f}"] if baseline_cost else [""] * 3
    )
    print(f"| {' | '.join([job, *cost.format_cells(), baseline, *baseline_cells])} |", flush=True)
