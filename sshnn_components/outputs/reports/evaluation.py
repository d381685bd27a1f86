"""The evaluation report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sshnn_components.anatomy import Anatomy
from sshnn_components.metrics.overlap import DISTANCE_METRICS, OVERLAP_METRICS
from sshnn_components.outputs.reports import figures
from sshnn_components.outputs.reports.pages import format_heading, write_page


def write_evaluation_report(
    path: Path,
    summary: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    measurement_pairs: Mapping[str, Sequence[tuple[float, float]]],
    worst_images: Sequence[tuple[Any, str, str]],
    anatomy: Anatomy,
) -> None:
    """Write an evaluation's HTML report.

    Args:
        path: the HTML file.
        summary: the content of summary.json.
        rows: the rows of metrics.csv.
        measurement_pairs: the (predicted, reference) values of each measurement.
        worst_images: the (Dice, name, base64 JPEG) of the images with the lowest Dice.
        anatomy: the model's structures.
    """
    clinical_columns = [name for name in measurement_pairs if not name.endswith(("_volume_ml", "_area_cm2"))] or list(
        measurement_pairs
    )
    scores = {name: [row["dice"] for row in rows if row["structure"] == name] for name in anatomy.names}
    write_page(
        path,
        "evaluation.html",
        summary=summary,
        overlaps=OVERLAP_METRICS,
        distances=DISTANCE_METRICS,
        dice_plot=figures.plot_dice_by_structure(scores, anatomy.colours),
        plots={
            name: figures.plot_bland_altman(measurement_pairs[name], format_heading(name))
            for name in clinical_columns
            if not name.endswith("_m2")
        },
        measurements=clinical_columns,
        worst_images=worst_images,
        anatomy=anatomy,
        demo=summary["demo"],
    )
