"""A training run's report and model card."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sshnn_components.anatomy import Anatomy
from sshnn_components.networks import Genotype
from sshnn_components.outputs.comparison import DICE, Comparison
from sshnn_components.outputs.reports import figures
from sshnn_components.outputs.reports.pages import write_page

#: Each plot's title, and the history columns that it shows: their names, or their common start.
_PLOTS = {
    "Losses": ("supervised", "unsupervised", "architecture"),
    "Validation Dice of the teacher": ("validation_dice",),
    "Confidence in each class": "confidence_",
    "Sampling rate of each class": "sampling_rate_",
    "α: each operation's mean weight over the edges": "alpha_",
    "α: mean weight of each edge's strongest operation": ("strongest_alpha",),
    "Probability of keeping each branch (layer, scale, source)": "branch_",
}


@dataclass(frozen=True)
class TrainingOutcome:
    """The content of a run's report and model card."""

    data: list[str]
    anatomy: Anatomy
    network: str
    parameters: int
    steps: int
    minutes: float
    hardware: str
    seed: int
    dice: float | None
    history: list[dict[str, Any]]
    genotype: Genotype | None
    demo: bool
    comparison: Comparison | None = None
    is_fine_tuned: bool = False
    is_score_pending: bool = False
    starting_model: dict[str, str] | None = None  # its "name" and "weights_digest"

    @property
    def score_text(self) -> str:
        if self.comparison:
            return self.comparison.format_decision()
        if self.is_score_pending:
            return "Its held-out score is not finished. The command that trained it resumes the score."
        if self.is_fine_tuned:
            return (
                "It has no score, and may be worse than the model that it started from. A score needs two or more "
                "labelled patients who are new to that model, and fine_tuning::folds above 0."
            )
        if self.dice is None:
            return (
                "It has no score, because no patient was held out. With two or more labelled, `--fold all` gives one."
            )
        return f"Best validation Dice: {self.dice:.4f}, on the working grid."


def write_training_report(path: Path, outcome: TrainingOutcome) -> None:
    """Write the HTML report of `outcome` to `path`."""
    recorded = dict.fromkeys(name for row in outcome.history for name, value in row.items() if value is not None)
    plots, colours = {}, dict(zip(outcome.anatomy.names, outcome.anatomy.colours, strict=True), background=(90, 90, 90))
    for title, selector in _PLOTS.items():
        if isinstance(selector, str):
            columns = {name: name.removeprefix(selector) for name in recorded if name.startswith(selector)}
        else:
            columns = {name: name for name in selector if name in recorded}
        if columns:
            plots[title] = figures.plot_history(outcome.history, columns, colours)
    cell = outcome.genotype and figures.plot_cell(outcome.genotype)
    write_page(
        path,
        "training.html",
        dice_metric=DICE,
        outcome=outcome,
        plots=plots,
        cell=cell,
        anatomy=outcome.anatomy,
        demo=outcome.demo,
    )


def write_model_card(path: Path, outcome: TrainingOutcome) -> None:
    """Write the Markdown model card of `outcome` to `path`."""
    write_page(path, "model_card.md", outcome=outcome)
