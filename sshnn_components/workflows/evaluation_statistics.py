"""Aggregation of per-scan scores into an evaluation's summary statistics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.engines.evaluators import ScanScores
from sshnn_components.grouping import group_by
from sshnn_components.io.acquisition_metadata import VALID_RANGES
from sshnn_components.metrics.overlap import DISTANCE_METRICS, OVERLAP_METRICS, compute_agreement
from sshnn_components.outputs.cases import Case, gather_cases
from sshnn_components.protocols import CaseMeasurements, ScanProtocol
from sshnn_components.protocols.short_axis.ef_uncertainty import UNCERTAINTY_SUFFIX

ScoredScans = list[tuple[ScanRecord, ScanScores]]

_MIN_GOOD_DICE = 0.85


def compute_structure_means(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean of each metric over one structure's `rows`, with the counts of images and of misses."""
    columns = {
        name: [row[name] for row in rows if row.get(name) is not None] for name in (*OVERLAP_METRICS, *DISTANCE_METRICS)
    }
    means = {name: float(np.mean(values)) if values else None for name, values in columns.items()}
    return means | {"images": len(rows), "missed": sum(row["missed"] for row in rows)}


def compute_phase_dice(phase: str, rows: list[dict[str, Any]]) -> dict[str, float]:
    """Return each structure's mean Dice over the `rows` whose phase is `phase`."""
    by_structure = group_by((row for row in rows if row["phase"] == phase), lambda row: row["structure"])
    return {group[0]["structure"]: float(np.mean([row["dice"] for row in group])) for group in by_structure}


def summarize_quality_control(results: ScoredScans, protocol: ScanProtocol) -> dict[str, Any]:
    """Return how well uncertainty and flags predict the Dice of the cases that `protocol` measures in `results`."""
    results = [(record, scores) for record, scores in results if scores.rows]
    rows = {record.name: scores.rows for record, scores in results}
    cases = gather_cases([(record, scores.predicted) for record, scores in results], protocol)
    errors = [1 - np.mean([row["dice"] for record, _ in case.scans for row in rows[record.name]]) for case in cases]
    good_cases = [case for case, error in zip(cases, errors, strict=True) if 1 - error >= _MIN_GOOD_DICE]
    return {
        "uncertainty_spearman": _compute_spearman([case.uncertainty for case in cases], errors),
        "well_segmented_cases": len(good_cases),
        "well_segmented_flagged": sum(bool(case.warnings) for case in good_cases),
        "other_cases": len(cases) - len(good_cases),
        "other_flagged": sum(bool(case.warnings) for case in cases) - sum(bool(case.warnings) for case in good_cases),
        "ef_uncertainty": {
            role: _summarize_ef_errors(pairs) for role, pairs in _collect_ef_errors(results, protocol).items()
        },
    }


def _collect_ef_errors(results: ScoredScans, protocol: ScanProtocol) -> dict[str, list[tuple[float, float]]]:
    """Return, by ventricle role, the uncertainty and the absolute error of each case's EF in `results`, in points."""
    pairs = defaultdict(list)
    for predicted, expected in _pair_cases(results, protocol):
        for role in ("lv", "rv"):
            uncertainty, column = predicted.values.get(role + UNCERTAINTY_SUFFIX), f"{role}_ef_percent"
            if uncertainty is not None and column in expected.values:
                pairs[role].append((uncertainty, abs(predicted.values[column] - expected.values[column])))
    return dict(pairs)


def _summarize_ef_errors(pairs: Sequence[tuple[float, float]]) -> dict[str, float | None]:
    uncertainties, errors = zip(*pairs, strict=True)
    return {
        "spearman": _compute_spearman(uncertainties, errors),
        "mean_uncertainty": float(np.mean(uncertainties)),
        "mean_error": float(np.mean(errors)),
    }


def _compute_spearman(first: Sequence[Any], second: Sequence[Any]) -> float | None:
    return compute_agreement(rankdata(first), rankdata(second))["correlation"]


def _pair_cases(results: ScoredScans, protocol: ScanProtocol) -> Iterator[tuple[CaseMeasurements, Case]]:
    """Yield the predicted and the reference measurements of each fully annotated case in `results`."""
    predicted = {scores.scan_record.name: scores.predicted for _, scores in results}
    for case in gather_cases(
        [(scores.scan_record, scores.expected) for _, scores in results if scores.is_fully_annotated], protocol
    ):
        # Flags are removed: they withhold the worst results, which would bias the errors towards zero.
        members = [(record, replace(predicted[record.name], flags=[])) for record, _ in case.scans]
        yield protocol.measurements.measure_case(members), case


def collect_measurement_pairs(results: ScoredScans, protocol: ScanProtocol) -> dict[str, list[tuple[float, float]]]:
    """Return the (predicted, reference) pairs of each measurement of `protocol`, over the cases in `results`.

    The wall segments of all cases are pooled. Acquisition metadata, such as height, is omitted.
    """
    pairs = defaultdict(list)
    for measured, case in _pair_cases(results, protocol):
        rows = [("", measured.values, case.values)]
        rows += [("segment_", *pair) for pair in zip(measured.segments, case.segments, strict=False)]
        for prefix, predicted_values, expected_values in rows:
            for name, expected in expected_values.items():
                if (
                    isinstance(expected, float)
                    and expected
                    and predicted_values.get(name) is not None
                    and name not in VALID_RANGES
                ):
                    pairs[prefix + name].append((predicted_values[name], expected))
    return dict(pairs)
