"""The closing message of a training run."""

import shlex
from pathlib import Path

from sshnn_components.bundle import configs
from sshnn_components.engines import Trainer


def list_next_steps(trainer: Trainer, source: Path, run_directory: Path, is_demo: bool) -> list[str]:
    """Return the lines that end the output of a run of the bundle `source`, with the commands to run next."""

    def format_command(config: Path, **settings: object) -> str:
        display_path = config.relative_to(Path.cwd()) if config.is_relative_to(Path.cwd()) else config
        paths = {
            "config_file": display_path
        } | settings  # with forward slashes, which need no quotes in any system's shell
        flags = [word for name, path in paths.items() for word in (f"--{name}", Path(str(path)).as_posix())]
        return "  " + shlex.join(["python", "-m", "monai.bundle", "run", *flags])

    lines = [f"The model and its report.html are in {run_directory}."]
    if is_demo:
        return [
            *lines,
            "This was a DEMO on phantoms, and its model is of no use on real scans. Next, train on your data:",
            format_command(source / "configs/train.json", dataset_dir="YOUR_DATA", output_dir="runs/mine"),
        ]
    data = trainer.dataset.data
    if "alpha" in trainer.optimisers:
        retrain = source.with_name("camus_retrain") / "configs/train.json"
        settings = {"dataset_dir": data, "output_dir": "runs/echo", "genotype": run_directory / configs.GENOTYPE}
        return [*lines, "Next, train the genotype that it found:", format_command(retrain, **settings)]
    if any(trainer.dataset.split.patients[split] for split in ("validation", "test")):
        lines += [
            "To score it:",
            format_command(run_directory / "configs/evaluate.json", dataset_dir=data, output_dir="scores"),
        ]
    return [
        *lines,
        "To segment scans:",
        format_command(run_directory / "configs/inference.json", dataset_dir="SCANS", output_dir="masks"),
    ]
