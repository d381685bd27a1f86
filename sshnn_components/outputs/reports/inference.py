"""The inference report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.outputs.cases import Case, list_protocols
from sshnn_components.outputs.reports.cohort import summarize_cohorts
from sshnn_components.outputs.reports.pages import write_page
from sshnn_components.outputs.reports.review import get_case_url, write_review_page
from sshnn_components.protocols import ScanProtocol
from sshnn_components.protocols.short_axis.ef_uncertainty import UNCERTAINTY_SUFFIX

_THUMBNAIL_BUDGET_BYTES = 3_000_000  # flagged and uncertain cases get thumbnails first
_MAX_THUMBNAILS_PER_CASE = 2
#: The review page shows the other columns.
_MAIN_SUFFIXES = ("_edv_ml", "_esv_ml", "_ef_percent", "_mass_g", UNCERTAINTY_SUFFIX)


def write_inference_report(
    path: Path,
    cases: Sequence[Case],
    protocol: ScanProtocol,
    read_preview: Callable[[ScanRecord], str],
    errors: Sequence[str],
    notes: Sequence[str],
    is_demo: bool,
) -> None:
    """Write the report to `path`, and the review page and its files beside it.

    Args:
        path: the HTML file.
        cases: the rows.
        protocol: the protocol of the legend and of the first columns.
        read_preview: returns a scan's thumbnail as a base64 JPEG, or "".
        errors: a message for each scan that failed.
        notes: messages on skipped and archived files.
        is_demo: whether the model was trained on phantoms.
    """
    sorted_cases = sorted(cases, key=lambda case: (not case.warnings, -(case.combined_uncertainty or 0)))
    protocols = list_protocols(cases, protocol)
    columns = list(dict.fromkeys(column for other in protocols for column in _get_main_columns(other)))
    write_review_page(path.parent, sorted_cases, is_demo)
    write_page(
        path,
        "inference.html",
        rows=_generate_rows(sorted_cases, read_preview),
        case_count=len(cases),
        flagged_count=sum(bool(case.warnings) for case in cases),
        columns=columns,
        has_ef_uncertainty=any(column.endswith(UNCERTAINTY_SUFFIX) for column in columns),
        cohorts=summarize_cohorts(cases),
        verdicts=Counter(case.verdict for case in cases if case.verdict),
        has_curves=any(len(result.measurements.curve) > 2 for case in cases for _, result in case.scans),
        anatomy=protocol.anatomy,
        curve_colour=protocol.anatomy.colours[(protocol.anatomy.get_class_index("lv") or 1) - 1],
        errors=errors,
        notes=notes,
        demo=is_demo,
    )


def _get_main_columns(protocol: ScanProtocol) -> list[str]:
    columns = [
        name
        for name in protocol.measurements.columns
        if name.endswith(_MAIN_SUFFIXES) and not name.endswith("_camus_ef_percent")
    ]
    return columns or protocol.measurements.size_columns


def _generate_rows(cases: Sequence[Case], read_preview: Callable[[ScanRecord], str]) -> Iterator[dict[str, Any]]:
    used_bytes = 0
    for case in cases:
        cines = [(record, result.measurements) for record, result in case.scans if len(result.measurements.curve) > 2]
        stills = [record for record, result in case.scans if len(result.measurements.curve) <= 2]
        previewed = stills[:_MAX_THUMBNAILS_PER_CASE] or [record for record, _ in cines[:1]]
        thumbnails = [
            (_make_caption(record, record in stills), record.name, jpeg)
            for record in (previewed if used_bytes < _THUMBNAIL_BUDGET_BYTES else [])
            if (jpeg := read_preview(record))
        ]
        used_bytes += sum(len(jpeg) for _, _, jpeg in thumbnails)
        has_volumes = any(name.endswith("volume_ml") for name in case.values)  # an echo's curve is approximate
        curves = [_plot_curve(record, measurements.curve, has_volumes) for record, measurements in cines[:1]]
        yield {"case": case, "link": get_case_url(case), "thumbnails": thumbnails, "curves": curves}


def _make_caption(record: ScanRecord, is_still: bool) -> str:
    return " ".join(filter(None, (record.view, record.phase if is_still else "ED and ES")))


def _plot_curve(record: ScanRecord, volumes: Sequence[float], has_volumes: bool) -> dict[str, str]:
    """Return the caption and the points of a polyline in a 100 × 50 box whose bottom is 0 ml."""
    maximum = max(volumes) or 1
    points = (
        f"{100 * index / (len(volumes) - 1):.0f},{50 - 48 * volume / maximum:.1f}"
        for index, volume in enumerate(volumes)
    )
    caption = f"{len(volumes)} frames" + (f", {min(volumes):.0f}–{max(volumes):.0f} ml" if has_volumes else "")
    return {"points": " ".join(points), "caption": " ".join(filter(None, (record.view, caption)))}
