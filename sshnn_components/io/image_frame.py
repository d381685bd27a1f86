"""The header of one 2D frame of an MR or CT examination, from DICOM or from a NIfTI conversion."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

AttributeGetter = Callable[[str], Any]  # from a DICOM keyword to its value, or None

#: Techniques. The values are displayed to users as the reason for skipping a series.
NOT_MAGNITUDE = "not a magnitude image"
PARAMETRIC_MAP = "a T1 or T2 map"
INVERSION_RECOVERY = "inversion recovery, as in maps and late enhancement"
PERFUSION = "perfusion"
TAGGING_OR_FLOW = "tagging or flow"

_NON_MAGNITUDE_TERMS = {"P", "PHASE", "PHASE MAP", "VELOCITY", "R", "REAL", "I", "IMAGINARY"}


@dataclass(frozen=True)
class Plane:
    """The geometry of a frame, in LPS coordinates and mm."""

    position: tuple[float, ...]  # of the first pixel
    orientation: tuple[float, ...]  # direction cosines along a row, then down a column
    spacing: tuple[float, ...]  # along a row, then down a column
    size: tuple[int, int]  # columns, rows
    thickness: float

    @cached_property
    def pixel_to_world(self) -> np.ndarray:
        """(3, 2): maps a (column, row) offset to a displacement."""
        return np.reshape(self.orientation, (2, 3)).T * self.spacing

    @cached_property
    def world_to_pixel(self) -> np.ndarray:
        """(2, 3): maps a displacement to a (column, row) offset."""
        return np.linalg.pinv(self.pixel_to_world)

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return normal / np.linalg.norm(normal)

    @cached_property
    def centre(self) -> np.ndarray:
        return self.position + self.pixel_to_world @ np.subtract(self.size, 1) / 2


@dataclass(frozen=True)
class Series:
    """The series-level attributes of a frame."""

    uid: str
    number: int
    description: str  # lower case, with spaces for underscores. It may contain a name, so it is never displayed.
    modality: str
    technique: str | None  # from coded attributes only; None for a plain magnitude image
    is_derived: bool
    echo_time_ms: float
    flip_angle_degrees: float

    @classmethod
    def from_attributes(cls, uid: str, get_value: AttributeGetter) -> "Series":
        """Build the series with identifier `uid` from the attributes that `get_value` returns."""
        image_type = _parse_terms(get_value("FrameType") or get_value("ImageType"))
        return cls(
            uid,
            int(get_value("SeriesNumber") or 0),
            normalize_description(str(get_value("SeriesDescription") or get_value("ProtocolName") or "")),
            str(get_value("Modality") or "MR"),
            _detect_technique(image_type, get_value),
            "DERIVED" in image_type,
            float(get_value("EchoTime") or get_value("EffectiveEchoTime") or 0),
            float(get_value("FlipAngle") or 0),
        )


class Gating(NamedTuple):
    """What a frame's header states about cardiac gating. 0 means not stated."""

    phase_count: int = 0  # CardiacNumberOfImages
    rr_interval_ms: float = 0.0


class SequenceNumbers(NamedTuple):
    """Orders the frames that trigger times do not. 0 means not stated."""

    temporal_position: float = 0
    instance_number: float = 0
    frame_index: int = 0


class PixelDataLocation(NamedTuple):
    """Locates a DICOM file's pixel data, so that decoding does not parse the header again."""

    offset: int  # of the Pixel Data element, in bytes
    is_implicit_vr: bool
    transfer_syntax: str
    decoder_options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, slots=True)
class ImageFrame:
    """One 2D frame: frame `index` of the file at `path`."""

    path: Path
    index: int
    plane: Plane
    series: Series
    trigger_ms: float | None
    acquisition_number: int = 0
    sequence_numbers: SequenceNumbers = SequenceNumbers()  # noqa: RUF009 (immutable)
    rescale: tuple[float, float] = (1.0, 0.0)  # slope, intercept
    pixel_location: PixelDataLocation | None = None
    gating: Gating = Gating()  # noqa: RUF009 (immutable)
    frame_of_reference_uid: str = ""
    has_synthetic_trigger: bool = False  # the file has no trigger times, and `trigger_ms` only orders its frames


def normalize_description(description: str) -> str:
    """Return `description` in lower case, with spaces for underscores."""
    return description.lower().replace("_", " ")


def _detect_technique(image_type: set[str], get_value: AttributeGetter) -> str | None:
    """Return the technique that coded attributes state. Each test lists classic attributes before Enhanced MR's."""
    contrast = _parse_terms(get_value("AcquisitionContrast"))
    if (image_type | _parse_terms(get_value("ComplexImageComponent"))) & _NON_MAGNITUDE_TERMS:
        return NOT_MAGNITUDE
    if any(term.endswith("MAP") for term in image_type):
        return PARAMETRIC_MAP
    if (
        float(get_value("InversionTime") or 0) > 0
        or "IR" in _parse_terms(get_value("ScanningSequence"))
        or get_value("InversionRecovery") == "YES"
        or ((inversion_times := get_value("InversionTimes")) and np.any(inversion_times))
    ):
        return INVERSION_RECOVERY
    if "PERFUSION" in contrast | image_type:
        return PERFUSION
    if (
        contrast & {"TAGGING", "FLOW_ENCODED"}
        or get_value("Tagging") in ("GRID", "LINE")
        or get_value("PhaseContrast") == "YES"
    ):
        return TAGGING_OR_FLOW
    return None


def _parse_terms(value: Any) -> set[str]:
    """Return the values of a single- or multi-valued attribute in upper case."""
    terms = value.split("\\") if isinstance(value, str) else value or ()
    return {str(term).strip().upper() for term in terms}
