"""progress.json: the state of a training run, for the programs that display it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sshnn_components.files import write_text
from sshnn_components.outputs.comparison import ComparisonRow

PROGRESS = "progress.json"
Stage = Literal["preparing", "training", "scoring", "finished"]


class RunProgress(BaseModel):
    """The content of progress.json.

    Args:
        stage: the current stage. They come in the order of `Stage`.
        fraction: the completed fraction of that stage.
        is_model_ready: whether the run directory is a complete bundle. It is from the stage "scoring" on.
        keeps_new_weights: None until the score is known. If False, the bundle has the starting weights again.
        reason: a sentence that explains `keeps_new_weights`.
        rows: the held-out score: the means, and then each patient's values. Empty if no patient could be held out.
    """

    format: Literal[1] = 1
    stage: Stage = "preparing"
    fraction: float = 0.0
    is_model_ready: bool = False
    keeps_new_weights: bool | None = None
    reason: str = ""
    rows: list[ComparisonRow] = []


def read_progress(run_directory: Path) -> RunProgress:
    """Return the progress of the run in `run_directory`. A run that has not yet written any is "preparing"."""
    path = run_directory / PROGRESS
    return RunProgress.model_validate_json(path.read_bytes()) if path.exists() else RunProgress()


def write_progress(run_directory: Path, progress: RunProgress) -> None:
    """Write `progress` into `run_directory` atomically."""
    write_text(run_directory / PROGRESS, progress.model_dump_json(indent=2) + "\n")
