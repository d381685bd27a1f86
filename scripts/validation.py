"""Validate the shipped MRI and echo models on held-out patients, and rewrite their tables and Bland–Altman plots.

    python -m scripts.validation DATA

DATA holds acdc/, sunnybrook/, camus/ and other_echo/. The tables go between the markers in docs/results.md and in each
model card, and the plots into the bundles' docs/.
"""

import argparse
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.commands import BUNDLES, REPOSITORY
from scripts.comparison import Comparison, average_dice, compare_patients, list_labelled_scans
from sshnn_components.files import write_text
from sshnn_components.outputs.reports.figures import compute_limits_of_agreement, draw_bland_altman
from sshnn_components.protocols.echo.contours import ATRIUM_COLUMN
from sshnn_components.protocols.echo.contours import SHORTENING_COLUMN as LONGITUDINAL_COLUMN
from sshnn_components.protocols.short_axis.wall_motion import MAX_THICKNESS_COLUMN
from sshnn_components.protocols.short_axis.wall_motion import SHORTENING_COLUMN as CIRCUMFERENTIAL_COLUMN
from sshnn_components.workflows import load_bundle

_TITLES = {
    "lv_edv_ml": "LV EDV (ml)",
    "lv_esv_ml": "LV ESV (ml)",
    "lv_ef_percent": "LV EF (points)",
    "lv_camus_ef_percent": "LV EF, CAMUS's convention (points)",
    "rv_edv_ml": "RV EDV (ml)",
    "rv_esv_ml": "RV ESV (ml)",
    "rv_ef_percent": "RV EF (points)",
    "myocardial_mass_g": "LV mass (g)",
    MAX_THICKNESS_COLUMN: "Maximum wall thickness (mm)",
    CIRCUMFERENTIAL_COLUMN: "Circumferential shortening (points)",
    LONGITUDINAL_COLUMN: "Longitudinal shortening (points)",
    ATRIUM_COLUMN: "Left atrial volume (ml)",
}


class Cohort(NamedTuple):
    """The `comparisons` of a data set's patients. `columns` are the measurements that its reference determines."""

    title: str
    comparisons: Sequence[Comparison]
    columns: Sequence[str] = tuple(_TITLES)

    def list_pairs(self, column: str) -> list[tuple[float, float]]:
        """Return the (predicted, expected) values of `column`, for the patients who have both."""
        pairs = [(patient.predicted.get(column), patient.expected.get(column)) for patient in self.comparisons]
        return [
            (predicted, expected) for predicted, expected in pairs if predicted and expected and column in self.columns
        ]


def compare_mri_cohorts(data_directory: Path) -> Iterator[Cohort]:
    """Yield the MRI model's results on ACDC's test patients and on another hospital's whole cines."""
    bundle = BUNDLES / "acdc_ssl"
    records = [record for record in list_labelled_scans(data_directory / "acdc", "test") if record.phase]
    yield Cohort("ACDC test", list(compare_patients(bundle, records).values()))
    records = list_labelled_scans(data_directory / "sunnybrook", "train", "validation")
    columns = ["lv_edv_ml", "lv_esv_ml", "lv_ef_percent", "myocardial_mass_g"]
    yield Cohort("Sunnybrook", list(compare_patients(bundle, records).values()), columns)


def compare_echo_cohorts(data_directory: Path) -> Iterator[Cohort]:
    """Yield the echo model's results on CAMUS's test patients, and against another laboratory's clinical reports."""
    bundle = BUNDLES / "camus_retrain"
    records = [record for record in list_labelled_scans(data_directory / "camus", "test") if record.phase]
    yield Cohort("CAMUS test", list(compare_patients(bundle, records).values()))
    model, comparisons = load_bundle(bundle), []
    for row in csv.DictReader((data_directory / "other_echo/reference.csv").read_text().splitlines()):
        (predicted,) = model.segment(data_directory / "other_echo/biplane" / row.pop("case")).measurements
        comparisons.append(Comparison({}, predicted, {column: float(value) for column, value in row.items()}))
    yield Cohort("Another laboratory", comparisons)


def format_agreement(pairs: Sequence[tuple[float, float]], patient_count: int) -> str:
    """Return the bias, the 95 % limits of agreement and the mean absolute error of (predicted, expected) `pairs`."""
    if not pairs:
        return ""
    errors = np.subtract(*np.transpose(pairs))
    lower, upper = compute_limits_of_agreement(errors)
    text = f"{errors.mean():+.1f} ({lower:+.1f} to {upper:+.1f}); MAE {np.abs(errors).mean():.1f}".replace("-", "−")
    return text + f"; n = {len(pairs)}" * (len(pairs) < patient_count)


def format_table(cohorts: Sequence[Cohort]) -> str:
    """Return a Markdown table with one column for each of `cohorts`."""
    rows = [["", *(f"{cohort.title}, {len(cohort.comparisons)} patients" for cohort in cohorts)]]
    rows.append(["---"] * len(rows[0]))
    dice = [average_dice(cohort.comparisons) for cohort in cohorts]
    rows += [[f"Dice, {name}", *(f"{means[name]:.3f}" if name in means else "" for means in dice)] for name in dice[0]]
    rows += [
        [title, *(format_agreement(cohort.list_pairs(column), len(cohort.comparisons)) for cohort in cohorts)]
        for column, title in _TITLES.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows if any(row[1:]))


def write_plots(cohorts: Sequence[Cohort], path: Path) -> None:
    """Write the Bland–Altman plots of each ventricle's volumes and EF in `cohorts`, one row per ventricle."""
    rows = [
        (cohort, [f"{role}_{suffix}" for suffix in ("edv_ml", "esv_ml", "ef_percent")])
        for cohort in cohorts
        for role in ("lv", "rv")
        if cohort.list_pairs(f"{role}_ef_percent")
    ]
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "sshnn"}):
        figure = Figure((9, 2.4 * len(rows)), layout="constrained")
        for row_axes, (cohort, columns) in zip(figure.subplots(len(rows), 3, squeeze=False), rows, strict=True):
            for axes, column in zip(row_axes, columns, strict=True):
                draw_bland_altman(axes, cohort.list_pairs(column), f"{cohort.title}: {_TITLES[column]}")
        figure.savefig(path, metadata={"Date": None})


def replace_table(path: Path, bundle: str, table: str) -> None:
    """Put `table` between the two markers of `bundle` in the Markdown file at `path`."""
    pattern = rf"(<!-- validation of {bundle} -->).*?(<!-- end of validation -->)"
    text, count = re.subn(pattern, rf"\1\n\n{table}\n\n\2", path.read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{path} must have the markers of {bundle} once, and has them {count} times.")
    write_text(path, text)


if __name__ == "__main__":
    comparers = {"acdc_ssl": compare_mri_cohorts, "camus_retrain": compare_echo_cohorts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bundles", nargs="+", choices=comparers, default=list(comparers))
    options = parser.parse_args()
    for bundle_name in options.bundles:
        results = list(comparers[bundle_name](options.data))
        print(format_table(results), flush=True)
        write_plots(results, BUNDLES / bundle_name / "docs/bland_altman.svg")
        for page in (REPOSITORY / "docs/results.md", BUNDLES / bundle_name / "docs/README.md"):
            replace_table(page, bundle_name, format_table(results))
