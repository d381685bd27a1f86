"""A CSV list's optional columns: phases, acquisition metadata, and the user's extra columns."""

import re
from collections.abc import Iterable
from dataclasses import replace

from sshnn_components.discovery.scan_record import ScanRecord, normalize_text, parse_phases
from sshnn_components.flags import define_flag
from sshnn_components.io.acquisition_metadata import filter_valid_metadata

IMPLAUSIBLE_LIST_VALUE = define_flag(
    "implausible_list_value", "implausible {column} ({value}) in the CSV list ignored", is_warning=False
)

#: The headings of each column, without case and punctuation.
_HEADING_PATTERNS = {
    "ED": r"ed(frame)?",
    "ES": r"es(frame)?",
    "height_cm": r"height(c?m)?",
    "weight_kg": r"weight(kg)?",
    "bsa_m2": r"bsa(m[2²])?",
    "heart_rate_bpm": r"(heartrate|hr)(bpm)?",
    "frame_ms": r"frame(time)?ms",
}
_OUTPUT_COLUMNS = ("ED", "ES", "bsa_m2", "heart_rate_bpm")  # measurements.csv already has these
_UNIT_SUFFIX = re.compile(r"(?i)(c?m|kg|m2|bpm|ms)$")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")


def add_list_details(scan: ScanRecord, cells: Iterable[tuple[str, str]]) -> ScanRecord:
    """Return `scan` with the values of `cells`, each of which is a column's heading and its text."""
    phases, metadata, extra_columns, flags = [], dict(scan.metadata), dict(scan.extra_columns), list(scan.flags)
    for heading, text in cells:
        normalized = re.sub(r"[\W_]", "", heading.lower())
        column = next((name for name, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, normalized)), None)
        if heading and column not in _OUTPUT_COLUMNS:
            extra_columns[heading] = text or extra_columns.get(heading, "")
        if column is None or text.lower() in _MISSING_VALUES:
            continue
        if column in ("ED", "ES"):
            phases.append((column, text))
        elif valid_entry := filter_valid_metadata(**{column: _UNIT_SUFFIX.sub("", normalize_text(text))}):
            metadata |= valid_entry
        else:
            flags.append(IMPLAUSIBLE_LIST_VALUE(column=heading, value=text))
    phase_frames = parse_phases(phases) or scan.phase_frames
    return replace(scan, phase_frames=phase_frames, metadata=metadata, extra_columns=extra_columns, flags=tuple(flags))
