"""The cross-validation runs that score a fine-tuning. Each one's result is stored, so that the score resumes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from torch import nn

from sshnn_components import distributed
from sshnn_components.engines import ProgressCallback
from sshnn_components.files import write_text
from sshnn_components.outputs.comparison import Comparison, HeldOutScore
from sshnn_components.workflows.fine_tuning import FineTuningPlan
from sshnn_components.workflows.fine_tuning_score import score_patients

logger = logging.getLogger(__name__)

HELD_OUT_SCORES = "held_out_scores.json"


class _StoredScores(BaseModel):
    """The content of `HELD_OUT_SCORES`: the scores of each finished fold."""

    format: Literal[1] = 1
    folds: list[list[HeldOutScore]] = []


def compare_with_starting_model(
    plan: FineTuningPlan, network: nn.Module, run_directory: Path, report_progress: Callable[[float], None]
) -> Comparison | None:
    """Score the fine-tuned `network` on the validation patients, or else cross-validate. None if nobody is held out.

    Every rank calls this. `report_progress` gets the completed fraction, and the finished folds in `run_directory`
    are not repeated.
    """
    path, folds = run_directory / HELD_OUT_SCORES, plan.folds
    text = distributed.broadcast_from_rank_zero(distributed.is_rank_zero() and path.exists() and path.read_bytes())
    stored = _StoredScores.model_validate_json(text) if text else _StoredScores()
    for held_out in folds[len(stored.folds) :]:
        logger.info("Scoring: held-out run %d of %d.", len(stored.folds) + 1, len(folds))
        trainer = plan.build_trainer(held_out)
        ProgressCallback(lambda fraction: report_progress((len(stored.folds) + fraction) / len(folds))).attach(trainer)
        trainer.set_up()
        trainer.fit()
        stored.folds.append(score_patients(plan, trainer.method.teacher, held_out))
        if distributed.is_rank_zero():
            write_text(path, stored.model_dump_json())
    scores = [score for fold in stored.folds for score in fold]
    if validation_patients := {volume.patient for volume in plan.dataset.validation}:
        scores += score_patients(plan, network, validation_patients)
    return Comparison(sorted(scores, key=lambda score: score.patient)) if scores else None
