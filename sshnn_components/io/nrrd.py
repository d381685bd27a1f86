"""NRRD, with 3D Slicer's sequences and segmentations. ITK ignores NRRD's units, and rejects a time axis."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.files import write_atomically
from sshnn_components.io.acquisition_metadata import filter_valid_metadata
from sshnn_components.io.scan import LPS_TO_RAS, Scan, Segment, check_size

_MILLIMETRES_PER_UNIT = {
    spelling: scale
    for scale, spellings in (
        (1, ("", "???", "none", "pixel", "mm", "millimeter", "millimetre")),
        (10, ("cm", "centimeter", "centimetre")),
        (1000, ("m", "meter", "metre")),
        (0.001, ("um", "µm", "micron", "micrometer", "micrometre")),
    )
    for spelling in spellings
}
_MILLISECONDS_PER_UNIT = {"ms": 1, "msec": 1, "millisecond": 1, "s": 1000, "sec": 1000, "second": 1000}
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def read_nrrd(path: Path) -> Scan:
    """Read `path` as (X, Y[, Z[, T]]), whatever the order of its axes. Colour channels are averaged."""
    with path.open("rb") as stream:
        header = nrrd.read_header(stream)
        sizes = [int(size) for size in header["sizes"]]
        kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(sizes))]
        units = [_normalize_unit(unit) for unit in header.get("units", [""] * len(sizes))]
        spacings = header.get("spacings", np.ones(len(sizes)))
        directions = header.get("space directions")
        if directions is None:
            directions = [np.eye(len(sizes))[axis] * spacing for axis, spacing in enumerate(spacings)]
        spatial_axes = [
            axis
            for axis, (kind, unit, step) in enumerate(zip(kinds, units, directions, strict=True))
            if kind in _SPATIAL_KINDS and unit not in _MILLISECONDS_PER_UNIT
            if step is not None and np.isfinite(step).all()
        ][:3]
        segments = _parse_segments(header)
        other_axes = [axis for axis in range(len(sizes)) if axis not in spatial_axes]
        is_uint8 = re.fullmatch(r"uchar|unsigned char|uint8(_t)?", header["type"])
        colour_axes = [
            axis
            for axis in other_axes
            if "color" in kinds[axis] or (kinds[axis] == "vector" and is_uint8 and sizes[axis] == 3)
            if sizes[axis] in (3, 4) and not segments
        ][:1]
        time_axes = [axis for axis in other_axes if axis not in colour_axes]
        check_size([sizes[axis] for axis in (*spatial_axes, *time_axes)])
        array = nrrd.read_data(header, stream, str(path)).transpose(*spatial_axes, *time_axes, *colour_axes)
    if colour_axes:
        array = array[..., :3].mean(axis=-1, dtype=np.float32)
    if time_axes:
        array = array.reshape(*(*array.shape[: len(spatial_axes)], 1)[:3], -1)
    steps = np.array([directions[axis] for axis in spatial_axes], float).T
    steps = steps[:3] if "space directions" in header else steps[spatial_axes]
    if "space units" not in header:
        steps = steps * [_get_unit_scale(units[axis], "units") for axis in spatial_axes]
    frame_ms = sum(spacings[axis] * _MILLISECONDS_PER_UNIT.get(units[axis], 0) for axis in time_axes)
    metadata = filter_valid_metadata(frame_ms=frame_ms) if "spacings" in header else {}
    return Scan(array, _compute_affine(header, steps), metadata=metadata, segments=segments)


def write_segmentation(
    path: Path, labels: np.ndarray, affine: np.ndarray, segments: Sequence[tuple[str, int, tuple[int, ...]]]
) -> None:
    """Write (X, Y, Z) `labels` with the voxel-to-RAS `affine` to `path`, as a 3D Slicer segmentation.

    Each of `segments` is a name, a label value and an RGB colour.
    """
    to_lps, extent = LPS_TO_RAS @ affine, " ".join(f"0 {size - 1}" for size in labels.shape)
    header = {"space": "left-posterior-superior", "space directions": to_lps[:3, :3].T, "space origin": to_lps[:3, 3]}
    header |= {"kinds": ["domain"] * 3, "Segmentation_ContainedRepresentationNames": "Binary labelmap|"}
    header |= {"Segmentation_MasterRepresentation": "Binary labelmap"}
    for index, (name, value, colour) in enumerate(segments):
        fields = {"ID": f"Segment_{value}", "LabelValue": value, "Layer": 0, "Extent": extent}
        fields |= {"Name": encode_segment_name(name), "Color": " ".join(f"{channel / 255:.3f}" for channel in colour)}
        header |= {f"Segment{index}_{key}": str(text) for key, text in fields.items()}
    with write_atomically(path) as temporary_path:
        nrrd.write(str(temporary_path), labels, header, compression_level=1)


def encode_segment_name(name: str) -> str:
    """Return `name` as a NRRD header field can store it: one line of ASCII."""
    return " ".join(name.encode("ascii", "ignore").decode().split())


def _normalize_unit(unit: str) -> str:
    """Return `unit` in lower case and in the singular."""
    return re.sub(r"(?<=\w{3})s$", "", unit.strip().lower())


def _get_unit_scale(unit: str, field: str) -> float:
    """Return the length of `unit` in mm. `field` names the header field for the error."""
    if _normalize_unit(unit) not in _MILLIMETRES_PER_UNIT:
        raise InputError(f"its {field}, {unit!r}, are not mm, cm, m or um")
    return _MILLIMETRES_PER_UNIT[_normalize_unit(unit)]


def _compute_affine(header: dict[str, Any], steps: np.ndarray) -> np.ndarray:
    """Return voxel to RAS in mm, from (world axes, voxel axes) `steps` in the space and space units of `header`."""
    affine = np.eye(4)
    row_count, column_count = steps.shape
    affine[:row_count, :column_count] = steps
    affine[:row_count, 3] = header.get("space origin", np.zeros(3))[:row_count]
    if steps.shape == (3, 2):
        affine[:3, 2] = np.cross(*steps.T) / np.linalg.norm(np.cross(*steps.T))
    for axis, unit in enumerate(header.get("space units", [])[:row_count]):
        affine[axis] *= _get_unit_scale(unit, "space units")
    space = header.get("space", "").upper()
    axis_codes = "".join(word[0] for word in space.split("-")) if "-" in space else space
    is_right, is_anterior = axis_codes.startswith("R"), axis_codes[1:2] == "A"  # the default is LPS, as in ITK
    return np.diag([1 if is_right else -1, 1 if is_anterior else -1, 1, 1]) @ affine


def _parse_segments(header: dict[str, Any]) -> tuple[Segment, ...]:
    """Return the segments in `header`. Before Slicer 4.11, each had a separate layer and the value 1."""
    indices = [match[1] for key in header if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    return tuple(
        Segment(
            header[f"Segment{index}_Name"],
            int(header.get(f"Segment{index}_LabelValue", 1)),
            int(header.get(f"Segment{index}_Layer") or index),
        )
        for index in indices
    )
