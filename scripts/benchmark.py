"""Time and memory, beside baselines in the same run. Use a quiet machine.

    python -m scripts.benchmark DATA [NAME ...] [--nnunet nnunet/bin/python]

DATA holds acdc/, camus/, camus_native/, hvsmr/, sunnybrook/ and sunnybrook_dicom/.
Without names, all but `gpu` run, and on the CPU alone.
"""

import argparse
import compileall
import tempfile
from pathlib import Path

from scripts.benchmarks.cines import benchmark_cine, benchmark_dicom, benchmark_review
from scripts.benchmarks.gpu import benchmark_gpu
from scripts.benchmarks.inference import (
    benchmark_cohort,
    benchmark_echo,
    benchmark_evaluation,
    benchmark_shortcuts,
)
from scripts.benchmarks.review_server import benchmark_review_server
from scripts.benchmarks.runner import HEADER, BenchmarkRunner
from scripts.benchmarks.training import (
    benchmark_mri_training,
    benchmark_paper_search,
    benchmark_preparation,
    benchmark_retraining,
    benchmark_search,
    benchmark_volume_training,
    benchmark_whole_heart,
)
from scripts.commands import REPOSITORY

_TRAINING = (
    benchmark_preparation,
    benchmark_mri_training,
    benchmark_retraining,
    benchmark_volume_training,
    benchmark_search,
    benchmark_paper_search,
    benchmark_whole_heart,
)
BENCHMARKS = {
    job.__name__.removeprefix("benchmark_"): job
    for job in (
        *_TRAINING,
        benchmark_cine,
        benchmark_dicom,
        benchmark_review,
        benchmark_review_server,
        benchmark_shortcuts,
        benchmark_echo,
        benchmark_cohort,
        benchmark_evaluation,
        benchmark_gpu,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--nnunet", type=Path, help="a Python interpreter that has nnunetv2")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    compileall.compile_dir(REPOSITORY / "sshnn_components", quiet=1)  # as pip does, and did for the baselines' packages
    print(HEADER)
    for name in options.names or [name for name in BENCHMARKS if name != "gpu"]:
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](
                BenchmarkRunner(options.data.absolute(), Path(scratch), options.nnunet and options.nnunet.absolute())
            )
