"""A review's fine-tuning as MONAI Label's training task."""

from typing import Any

from pydantic import BaseModel, Field

from sshnn_components.bundle.progress import read_progress
from sshnn_components.review.session import ReviewSession

_STATUSES = {None: "RUNNING", "failed": "ERROR", "cancelled": "STOPPED"}


class TrainingRequest(BaseModel):
    """The options of the plug-in's training panel. 0 leaves the default, and other keys are ignored."""

    max_steps: int = Field(default=0, ge=0)
    max_minutes: float = Field(default=0.0, ge=0, allow_inf_nan=False)


def describe_task(session: ReviewSession) -> dict[str, Any] | None:
    """Return the last fine-tuning round of `session` as a task, or None if there has been none."""
    if not (rounds := session.state_file.state.rounds):
        return None
    status = _STATUSES.get(rounds[-1].outcome, "DONE")
    return {"id": str(len(rounds)), "status": status, "details": [session.fine_tuning.get_status()["message"]]}


def get_training_statistics(session: ReviewSession) -> dict[str, Any]:
    """Return the progress in per cent as `epoch`, and the current model's held-out Dice, if any, as `best_metric`."""
    rows = read_progress(session.bundle).rows
    dice = next((row.after for row in rows if row.patient is None and row.is_higher_better), 0)
    progress = session.fine_tuning.get_status()["progress"] or 0
    return {"epoch": round(100 * progress), "total_epochs": 100, "best_metric": dice}
