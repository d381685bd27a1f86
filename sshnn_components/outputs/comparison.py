"""The held-out comparison of a fine-tuned model with its starting model, and the decision to keep its weights."""

from dataclasses import dataclass
from statistics import fmean, stdev

from pydantic import BaseModel, ConfigDict

from sshnn_components.grouping import group_by

DICE = "Dice"
SIZE_ERROR = "Size error (%)"
EF_ERRORS = {"lv": "LV EF error (points)", "rv": "RV EF error (points)"}

#: A mean loss is evidence of harm if it exceeds its metric's margin by one standard error.
_MARGINS = {DICE: 0.02} | dict.fromkeys(EF_ERRORS.values(), 5.0)
_MIN_UNCHANGED_DICE = 0.6
_MIN_LEARNED_DICE = 0.7


class ComparisonRow(BaseModel):
    """One metric of the starting model and of the fine-tuned one, on patients whom neither was trained on.

    Args:
        metric: its display name with the unit, such as "Dice" or "LV EF error (points)".
        before, after: the values of the starting and the fine-tuned model.
        is_higher_better: the metric's direction.
        patient: the patient, or None for the mean over all held-out patients.
    """

    model_config = ConfigDict(frozen=True)

    metric: str
    before: float
    after: float
    is_higher_better: bool
    patient: str | None = None

    @property
    def gain(self) -> float:
        """The improvement, which is negative for a loss."""
        return self.after - self.before if self.is_higher_better else self.before - self.after


class HeldOutScore(BaseModel):
    """One held-out patient's scores.

    Args:
        patient: the patient's name.
        rows: the metrics of the structures that were drawn or changed. Empty if the labels equal the starting masks.
        unchanged_dice: the fine-tuned model's lowest Dice of a structure, counting errors in unchanged slices only.
        preview_before, preview_after: base64 JPEGs of the label beside each model's mask.
    """

    patient: str
    rows: list[ComparisonRow]
    unchanged_dice: float
    preview_before: str
    preview_after: str


@dataclass(frozen=True)
class Comparison:
    """The held-out `scores` of at least one patient."""

    scores: list[HeldOutScore]

    @property
    def patient_rows(self) -> list[ComparisonRow]:
        return [row for score in self.scores for row in score.rows]

    @property
    def mean_rows(self) -> dict[str, ComparisonRow]:
        """Each metric's mean over the patients who have it."""
        return {
            rows[0].metric: ComparisonRow(
                metric=rows[0].metric,
                before=fmean(row.before for row in rows),
                after=fmean(row.after for row in rows),
                is_higher_better=rows[0].is_higher_better,
            )
            for rows in group_by(self.patient_rows, lambda row: row.metric)
        }

    @property
    def harm(self) -> str | None:
        """The evidence that fine-tuning did harm, as a clause. None if the new weights are to be kept.

        A few patients give a noisy score, and each held-out run has fewer labels than the model itself. So a small or
        inconsistent loss is no evidence.
        """
        if (unchanged_dice := fmean(score.unchanged_dice for score in self.scores)) < _MIN_UNCHANGED_DICE:
            return f"Dice on the contours that needed no correction fell to {unchanged_dice:.2f}"
        for metric, margin in _MARGINS.items():
            if losses := [-row.gain for row in self.patient_rows if row.metric == metric]:
                standard_error = stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else margin
                if fmean(losses) - standard_error > margin:
                    return f"{metric} is consistently worse"
        dice = self.mean_rows.get(DICE)
        if dice and dice.after < _MIN_LEARNED_DICE and dice.gain < _MARGINS[DICE]:
            return "Neither model matches the labels, which may be wrong or inconsistent"
        return None

    def format_decision(self) -> str:
        """Return the means and the decision as sentences that name no patient."""
        changes = [
            f"{metric} went from {row.before:.{digits}f} to {row.after:.{digits}f}"
            for metric, row in self.mean_rows.items()
            for digits in [3 if metric == DICE else 1]
            if metric != SIZE_ERROR
        ]
        summary = ", and ".join(changes) or "no label differs from the starting model's masks"
        decision = f"{self.harm}, so the starting weights are kept." if self.harm else "The new weights are kept."
        return f"On {len(self.scores)} held-out patient{'s' * (len(self.scores) > 1)}, {summary}. {decision}"
