"""The record of runs, as tables and a plot."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.experiments.plan import GROUPS
from sshnn_components.files import write_text

Run = dict[str, Any]

_TITLES = {
    "acdc": "ACDC, by the number of labelled patients",
    "camus": "CAMUS",
    "few_echoes": "Unlabelled scans: CAMUS, 5 labelled patients",
    "few_cines": "Unlabelled scans: Sunnybrook from scratch, 1 labelled patient",
    "class_aware": "The class-aware loss, untuned: ACDC, 1 labelled patient",
    "search": "The searched network and its controls: CAMUS, all labels",
    "architecture": "The paper's network and its ablations: CAMUS, all labels",
    "mean_teacher": "Mean Teacher: CAMUS, 10 % of patients labelled",
    "whole_heart": "Whole heart: HVSMR",
    "ten_folds": "Cross-validation: CAMUS",
}
_INTRODUCTION = """# Experiments

`python -m scripts.experiments` writes this page from [runs.jsonl](runs.jsonl). Figures are means over the runs, with
the standard deviation after ±. Structures and EF are of test patients, or of validation patients if there is no test
score. [Results](../results.md) has the method and the conclusions.

![Each run's Dice](dice.svg)
"""


def write_experiment_pages(runs: list[Run], output_directory: Path) -> None:
    groups = {
        _TITLES[group]: {
            plan.title: [run for run in runs if run["experiment"] == name] for name, plan in members.items()
        }
        for group, members in GROUPS.items()
    }
    sections = [f"\n## {title}\n\n{_format_table(rows)}\n" for title, rows in groups.items()]
    write_text(output_directory / "README.md", [_INTRODUCTION, *sections])
    measured = {title: {name: entry for name, entry in rows.items() if entry} for title, rows in groups.items()}
    if runs:
        _plot_dice({title: rows for title, rows in measured.items() if rows}, output_directory / "dice.svg")


def _get_scores(run: Run) -> dict[str, Any]:
    return run.get("test") or run["validation"]


def _format_mean(values: list[float | None], digits: int = 3, spread: bool = False) -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    deviation = f" ± {np.std(known, ddof=1):.{digits}f}" if spread and len(known) > 1 else ""
    return f"{np.mean(known):,.{digits}f}{deviation}"


def _build_row(title: str, runs: list[Run]) -> dict[str, str]:
    scores = [_get_scores(run) for run in runs]
    return {
        "": title,
        "Runs": str(len(runs)),
        "Steps": _format_mean([run["steps"] for run in runs], 0),
        "CPU minutes": _format_mean([run["cpu_minutes"] for run in runs], 1),
        **{
            split.title(): _format_mean([run.get(split, {}).get("dice") for run in runs], 4, spread=True)
            for split in ("validation", "test")
        },
        **{name: _format_mean([entry["structures"][name] for entry in scores]) for name in scores[0]["structures"]},
        "LV EF error": _format_mean([entry["measurement_errors"].get("lv_ef_percent") for entry in scores], 1),
        "Uncertainty ρ": _format_mean([entry["uncertainty_spearman"] for entry in scores], 2),
        "Good cases flagged": " of ".join(
            str(sum(entry[key] for entry in scores)) for key in ("well_segmented_flagged", "well_segmented_cases")
        ),
    }


def _format_table(experiments: dict[str, list[Run]]) -> str:
    rows = [_build_row(title, runs) for title, runs in experiments.items() if runs]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    missing = "; ".join(title for title, runs in experiments.items() if not runs)
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join(filter(None, [table, missing and f"Not recorded: {missing}."]))


def _plot_dice(groups: dict[str, dict[str, list[Run]]], path: Path) -> None:
    heights = [len(rows) + 1 for rows in groups.values()]
    figure = Figure(figsize=(7, 0.25 * sum(heights) + 0.5 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(panels, groups.items(), strict=True):
        row_indices, dice = np.array(
            [(row, _get_scores(run)["dice"]) for row, runs in enumerate(rows.values()) for run in runs]
        ).T
        near = dice > dice.max() - 0.1  # a failed run would squash the rest, so it is written out at the edge
        left, right = dice[near].min() - 0.01, dice.max() + 0.01  # these margins keep noise from filling a panel
        axes.plot(dice[near], row_indices[near], "o", color="tab:blue", alpha=0.7)
        for row_index, value in zip(row_indices[~near], dice[~near], strict=True):
            axes.text(left, row_index, f" ← {value:.3f}", va="center")
        axes.set(yticks=range(len(rows)), yticklabels=list(rows), xlim=(left, right), ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("Mean Dice of each run")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sshnn"}):  # the same runs give the same file
        figure.savefig(path, metadata={"Date": None})
