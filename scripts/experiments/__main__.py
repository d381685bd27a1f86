"""Run experiments through the bundles' own commands, and rewrite their tables and plot in docs/.

    python -m scripts.experiments DATA acdc class_aware --jobs 2 --test

DATA holds acdc/, camus/ and hvsmr/. Name groups or single experiments, or none to rewrite the tables alone. Each
finished run adds a line to the record and is not run again, on any machine. A stopped run resumes.
"""

import argparse
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock

from scripts.commands import REPOSITORY, build_bundle_command, get_config_paths
from scripts.experiments.plan import EXPERIMENTS, GROUPS
from scripts.experiments.publish import write_experiment_pages
from sshnn_components.files import read_json, write_text


def read_record(path: Path) -> dict[tuple[str, int, int | None], dict[str, Any]]:
    runs = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(run["experiment"], run["seed"], run["fold"]): run for run in runs}


def run_experiment(name: str, seed: int, fold: int | None, options: argparse.Namespace) -> None:
    experiment = EXPERIMENTS[name]
    run_directory = options.output / (f"{name}_seed{seed}" + (f"_fold{fold}" if fold else ""))
    run_directory.parent.mkdir(parents=True, exist_ok=True)

    def run_command(configs: list[Path], **settings: object) -> None:
        line = build_bundle_command(configs, dataset_dir=options.data / experiment.data, **settings)
        with run_directory.with_suffix(".log").open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
            subprocess.run(line, stdout=log, stderr=log, env=environment, check=True)

    if not ((run_directory / "run.json").exists() and read_json(run_directory / "run.json")["finished"]):
        configs = get_config_paths(experiment.bundle, *experiment.overlays)
        start = experiment.start and options.output / f"{experiment.start}_seed{seed}"
        run_command(configs, output_dir=run_directory, seed=seed, fold=fold, init_from=start, **experiment.settings)
    trained = read_json(run_directory / "run.json")
    run = {"experiment": name, "seed": seed, "fold": fold, "steps": trained["steps"], "hardware": trained["hardware"]}
    run |= {key: round(trained[key], 1) for key in ("minutes", "cpu_minutes")}
    for split in ["validation", "test"][: 1 + options.test]:
        run_command(
            [run_directory / "configs/evaluate.json"],
            output_dir=run_directory / split,
            split=split,
        )
        summary = read_json(run_directory / split / "summary.json")
        run[summary["split"]] = extract_scores(summary)  # a set without test patients is scored on validation
        run["parameters"] = summary["parameters"]
    with FileLock(options.output / "record.lock"):
        runs = read_record(options.record) | {(name, seed, fold): run}
        write_text(options.record, sorted(json.dumps(run) + "\n" for run in runs.values()))
    print(
        run_directory.name, {split: run[split]["dice"] for split in ("validation", "test") if split in run}, flush=True
    )


def extract_scores(summary: dict[str, Any]) -> dict[str, Any]:
    scores = {
        "dice": summary["mean_dice"],
        "structures": {name: means["dice"] for name, means in summary["structures"].items()},
        "phases": summary["phases"],
        "measurement_errors": {
            name: errors["mean_absolute_error"] for name, errors in summary["measurements"].items() if "_ef_" in name
        },
        **summary["quality"],
    }
    return json.loads(json.dumps(scores), parse_float=lambda text: round(float(text), 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(GROUPS))
    parser.add_argument("--output", type=Path, default=Path("runs/experiments"), help="where the runs are kept")
    parser.add_argument("--record", type=Path, default=REPOSITORY / "docs/experiments/runs.jsonl")
    parser.add_argument("--test", action="store_true", help="score test patients too, once the recipe is settled")
    parser.add_argument("--again", action="store_true", help="replace recorded runs, rescoring those that are kept")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    options = parser.parse_args()
    names = dict.fromkeys(member for name in options.names for member in GROUPS.get(name, [name]))
    if unknown := names.keys() - EXPERIMENTS.keys():
        parser.error(f"not in scripts/experiments/plan/: {', '.join(unknown)}")

    done = {key for key, run in read_record(options.record).items() if "test" in run or not options.test}
    requested = [key for name in names for key in product([name], EXPERIMENTS[name].seeds, EXPERIMENTS[name].folds)]

    def try_experiment(key: tuple[str, int, int | None]) -> bool:
        try:
            run_experiment(*key, options)
        except subprocess.CalledProcessError as error:
            print(
                f"{key[0]}, seed {key[1]}, ended with status {error.returncode}. Its log is in {options.output}.",
                flush=True,
            )
            return False
        return True

    with ThreadPoolExecutor(options.jobs) as pool:
        succeeded = list(pool.map(try_experiment, [key for key in requested if options.again or key not in done]))
    write_experiment_pages(list(read_record(options.record).values()), options.record.parent)
    if not all(succeeded):
        parser.exit(1, "Some runs failed. The same command tries them again.\n")


if __name__ == "__main__":
    main()
