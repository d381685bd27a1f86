"""A cohort's summary statistics, as in a paper's first table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sshnn_components.grouping import group_by
from sshnn_components.outputs.cases import Case, list_protocols


def summarize_cohorts(cases: Sequence[Case]) -> dict[str, list[dict[str, Any]]]:
    """Return a row of statistics for each measurement, by protocol title. Rejected `cases` are excluded.

    Protocols are never pooled, since an echo's volumes are not comparable with an MRI's.
    """
    included = [(case.protocol, case) for case in cases if case.protocol and case.verdict != "rejected"]
    summaries = {}
    for group in group_by(included, lambda pair: pair[0].title):
        group_cases = [case for _, case in group]
        columns = dict.fromkeys(name for other in list_protocols(group_cases) for name in other.measurements.columns)
        summaries[group[0][0].title] = list(_summarize_columns(group_cases, list(columns)))
    return {title: rows for title, rows in summaries.items() if rows}


def _summarize_columns(cases: Sequence[Case], columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    for column in columns:
        if values := [value for case in cases if isinstance(value := case.values.get(column), float)]:
            minimum, lower, median, upper, maximum = np.percentile(values, [0, 25, 50, 75, 100]).tolist()
            yield {
                "column": column,
                "count": len(values),
                "mean": float(np.mean(values)),
                "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                "median": median,
                "quartiles": (lower, upper),
                "range": (minimum, maximum),
            }
