"""A case as the review page reads it, from the server and offline alike. review/static/types.js has the schema."""

from itertools import zip_longest
from typing import Any

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import Flag, FlagLocation, get_flag_definition, has_flag
from sshnn_components.outputs.cases import CORRECTED, Case
from sshnn_components.outputs.reports.pages import format_heading, format_measurement
from sshnn_components.outputs.review_files import get_review_id
from sshnn_components.protocols.records import (
    RELATIVE_VOLUME_COLUMN,
    Acquisition,
    EfUncertainty,
    MeasuredFrame,
    ScanResult,
    VolumeCurve,
    find_member,
)
from sshnn_components.protocols.short_axis.ef_uncertainty import get_uncertainty_columns

_PRIMARY_SUFFIXES = ("_edv_ml", "_esv_ml", "lv_ef_percent", "rv_ef_percent", "_mass_g")


def describe_worklist_entry(case: Case) -> dict[str, Any]:
    """Return the `WorklistEntry` of `case`, without the server's `revision`."""
    return _identify_case(case) | {
        "uncertainty": case.combined_uncertainty,
        "warningCount": len(case.warnings),
        "isCorrected": has_flag(case.flags, CORRECTED),
        "efPercent": case.values.get("lv_ef_percent"),
    }


def describe_case(case: Case) -> dict[str, Any]:
    """Return the `CaseDetail` of `case`, without the server's `revision` and `scans`."""
    return _identify_case(case) | {
        "structures": _describe_structures(case),
        "flags": [_describe_flag(flag) for flag in case.warnings + case.notes],
        "efUncertainties": [
            {"ventricle": role.upper(), "points": points, "location": _describe_location(location)}
            for role, points, location in _list_ef_uncertainties(case)
        ],
        "measurements": _describe_measurements(case),
        "segments": case.segment_rows,
        "acquisitions": [_describe_acquisition(acquisition, case) for acquisition in case.acquisitions],
        "usedSeries": [_describe_series(scan, result) for scan, result in case.scans],
        "skippedSeries": case.skipped_series,
    }


def _identify_case(case: Case) -> dict[str, Any]:
    return {"id": get_review_id(case.name), "name": case.name, "verdict": case.verdict, "note": case.verdict_note or ""}


def _describe_structures(case: Case) -> list[dict[str, Any]]:
    if case.protocol is None:
        return []
    return [
        {"name": structure.name, "role": structure.role, "color": f"rgb{color}"}
        for structure, color in zip(case.protocol.anatomy.structures, case.protocol.anatomy.colours, strict=True)
    ]


def _describe_flag(flag: Flag) -> dict[str, Any]:
    template = get_flag_definition(flag.code).template
    parameters = (
        f"{format_heading(name)}: "
        + (f"{value:.3g}" if isinstance(value, float) and abs(value) < 100 else format_measurement(name, value))
        for name, value in flag.parameters.items()
        if f"{{{name}" not in template
    )
    return {
        "code": flag.code,
        "message": flag.message,
        "parameterText": ", ".join(parameters),
        "isWarning": flag.is_warning,
        "location": flag.location and _describe_location(flag.location),
    }


def _describe_location(location: FlagLocation) -> dict[str, Any]:
    frame_index, slice_index, scan_name = location
    return {"scanId": get_review_id(str(scan_name)), "frameIndex": frame_index, "sliceIndex": slice_index}


def _list_ef_uncertainties(case: Case) -> list[EfUncertainty]:
    return [uncertainty for acquisition in case.acquisitions for uncertainty in acquisition.ef_uncertainties]


def _describe_measurements(case: Case) -> list[dict[str, Any]]:
    """Ventricular function is primary, or without it each structure's size. The user's extra columns come last."""
    all_columns = (
        case.protocol.measurements.columns if case.protocol else list(case.values)
    )  # a stored row has no protocol
    shown_separately = {
        column for item in _list_ef_uncertainties(case) for column in get_uncertainty_columns(item.role)
    }
    columns = [
        column for column in all_columns if case.values.get(column) is not None and column not in shown_separately
    ]
    primary_columns = [column for column in columns if column.endswith(_PRIMARY_SUFFIXES)] or columns
    rows = [
        (format_heading(column), format_measurement(column, case.values[column]), column in primary_columns)
        for column in columns
    ]
    rows += [(name, text, False) for name, text in case.extra_columns.items() if text]
    return [{"label": label, "text": text, "isPrimary": is_primary} for label, text, is_primary in rows]


def _describe_series(scan: ScanRecord, result: ScanResult) -> str:
    detail = scan.view or result.view or scan.source_description
    return f"{scan.name} ({detail})" if detail else scan.name


def _describe_acquisition(acquisition: Acquisition, case: Case) -> dict[str, Any]:
    def describe_frame(frame: MeasuredFrame, label: str) -> dict[str, Any]:
        scan, _ = find_member(frame, acquisition.members)
        return {"scanId": get_review_id(scan.name), "frameIndex": frame.frame_index, "label": label}

    beats = [
        {"frames": [describe_frame(ed, "ED"), describe_frame(es, "ES")], "efPercent": ef_percent}
        for (ed, es), ef_percent in zip_longest(acquisition.beats, acquisition.beat_ef_percent)
    ]
    first_frames = [
        describe_frame(MeasuredFrame(result.measurements, 0), scan.phase or "") for scan, result in acquisition.members
    ]
    return {
        "view": acquisition.view,
        "scanIds": [get_review_id(scan.name) for scan, _ in acquisition.members],
        "beats": beats or [{"frames": first_frames, "efPercent": None}],
        "isBaseFirst": acquisition.members[0][1].measurements.details.get("base_first"),
        "curve": acquisition.curve and _describe_curve(acquisition.curve, acquisition, case),
    }


def _describe_curve(curve: VolumeCurve, acquisition: Acquisition, case: Case) -> dict[str, Any]:
    """The cavities' volumes, and the cine's ED and ES frame indices."""
    assert case.protocol is not None
    lines = []
    for column, structure in zip(case.protocol.measurements.size_columns, _describe_structures(case), strict=True):
        if structure["role"] == "lv":
            values = curve.series.get(RELATIVE_VOLUME_COLUMN, curve.lv_volumes)
        else:
            is_cavity_volume = column.endswith("_ml") and structure["role"] != "myocardium"
            values = curve.series.get(column, []) if is_cavity_volume else []
        if values:
            rounded = [round(value, 1) for value in values]
            lines.append({"name": structure["name"], "color": structure["color"], "values": rounded})
    scan, result = next(member for member in acquisition.members if member[0].name == curve.scan_name)
    measured_beats = [
        (ed.frame_index, es.frame_index)
        for ed, es in acquisition.beats
        if ed.measurements is es.measurements is result.measurements
    ]
    listed_beats = [(scan.phase_frames["ED"], scan.phase_frames["ES"])] if scan.phase_frames else []
    return {
        "scanId": get_review_id(curve.scan_name),
        "frameMs": curve.frame_ms,
        "unit": "%" if RELATIVE_VOLUME_COLUMN in curve.series else "ml",
        "lines": lines,
        "beats": measured_beats or listed_beats,
    }
