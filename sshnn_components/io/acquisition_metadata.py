"""Patient and timing metadata that some measurements need, from a header, an info file or a list."""

from typing import Any

import numpy as np
import pydicom

AcquisitionMetadata = dict[str, float]

#: The valid range of each value. Scanners and spreadsheets write 0 or 999 for unknown.
VALID_RANGES = {
    "height_cm": (25, 250),
    "weight_kg": (1.5, 400),
    "bsa_m2": (0.1, 4),
    "heart_rate_bpm": (20, 300),
    "frame_ms": (2, 600),
}


def parse_number(value: Any) -> float:
    """Parse `value` as a float, with a decimal comma or point. Return NaN if it is not a number."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return float("nan")


def filter_valid_metadata(**values: Any) -> AcquisitionMetadata:
    """Parse `values`, and return those in their valid range. A height under 3 is in metres."""
    parsed = {name: parse_number(value) for name, value in values.items()}
    parsed = {name: 100 * value if name == "height_cm" and value < 3 else value for name, value in parsed.items()}
    return {name: value for name, value in parsed.items() if VALID_RANGES[name][0] <= value <= VALID_RANGES[name][1]}


def read_dicom_metadata(header: pydicom.Dataset) -> AcquisitionMetadata:
    """Return the valid metadata among the top-level attributes of `header`."""
    rr_interval_ms = parse_number(header.get("NominalInterval") or header.get("CardiacRRIntervalSpecified") or None)
    # The first value of FrameTimeVector is 0, and each other is the interval since the last frame (PS3.3 C.7.6.5.1.2).
    frame_intervals_ms = [parse_number(value) for value in np.atleast_1d(header.get("FrameTimeVector"))[1:]]
    return filter_valid_metadata(
        heart_rate_bpm=60_000 / rr_interval_ms, frame_ms=header.get("FrameTime")
    ) | filter_valid_metadata(
        height_cm=header.get("PatientSize"),
        weight_kg=header.get("PatientWeight"),
        heart_rate_bpm=header.get("HeartRate"),
        frame_ms=np.mean(frame_intervals_ms) if frame_intervals_ms else None,
    )
