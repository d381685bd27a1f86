"""Frame headers from dcm2niix's output: NIfTI files that may each hold part of a cine, and their JSON sidecars."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sshnn_components.io.image_frame import ImageFrame, Plane, Series
from sshnn_components.io.scan import LPS_TO_RAS, Scan

TRIGGER_SUFFIX = re.compile(r"_t(\d+(?:\.\d+)?)(?=(_ph|_real|_imaginary)?$)")
_COMPONENTS_BY_SUFFIX = {"ph": "PHASE", "real": "REAL", "imaginary": "IMAGINARY"}
_SYNTHETIC_INTERVAL_MS = 30.0  # a 4D file has no trigger times, so its frames get those of a typical cine


class ConvertedFile(NamedTuple):
    """The header and sidecar of one NIfTI file."""

    path: Path
    stem: str
    grid: Scan
    sidecar: dict[str, Any]
    file_index: int  # in its directory. It is the series number if the sidecar has none.


def read_sidecar(path: Path, stem: str) -> dict[str, Any]:
    """Return the content of `stem`.json beside `path`, or an empty dict if that is no MR or CT sidecar."""
    try:
        content = json.loads(path.with_name(f"{stem}.json").read_bytes(), strict=False)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and content.get("Modality") in ("MR", "CT") else {}


def list_converted_frames(file: ConvertedFile) -> list[ImageFrame]:
    """Return the header of each slice and phase of `file`."""
    (column_count, row_count, slice_count, phase_count), affine = file.grid.voxels.shape, LPS_TO_RAS @ file.grid.affine
    component = _COMPONENTS_BY_SUFFIX.get(file.stem.rpartition("_")[2])
    attributes = {"SeriesNumber": file.file_index, "ComplexImageComponent": component} | file.sidecar
    attributes["EchoTime"] = 1000 * float(file.sidecar.get("EchoTime") or 0)
    series = Series.from_attributes(TRIGGER_SUFFIX.sub("", file.stem), attributes.get)
    match, is_4d = TRIGGER_SUFFIX.search(file.stem), phase_count > 1
    trigger_times_ms = _SYNTHETIC_INTERVAL_MS * np.arange(phase_count) if is_4d else [float(match[1]) if match else 0.0]
    voxel_size = np.linalg.norm(affine[:3, :3], axis=0)
    orientation, spacing = tuple((affine[:3, :2] / voxel_size[:2]).T.ravel().tolist()), tuple(voxel_size[:2].tolist())
    positions = (tuple((affine @ (0, 0, slice_index, 1))[:3].tolist()) for slice_index in range(slice_count))
    planes = [Plane(position, orientation, spacing, (column_count, row_count), voxel_size[2]) for position in positions]
    return [
        ImageFrame(
            file.path,
            phase_index * slice_count + slice_index,
            plane,
            series,
            float(trigger_ms),
            has_synthetic_trigger=is_4d,
        )
        for phase_index, trigger_ms in enumerate(trigger_times_ms)
        for slice_index, plane in enumerate(planes)
    ]
