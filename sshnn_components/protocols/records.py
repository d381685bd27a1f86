"""The plain records that protocols produce, for one scan and for one case."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import Flag, FlagLocation
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata

Frames = Sequence[np.ndarray] | np.ndarray  # each (Z, H, W) class indices, in a grid mapping's view
#: For one frame, by a structure's role: the uncertainty of its volume in each slice of the view, in ml.
SliceUncertainties = dict[str, list[float]]
RELATIVE_VOLUME_COLUMN = "lv_percent_of_largest"  # a curve's only column if millilitres are unknown
_PHYSICAL_UNITS = ("_ml", "_cm2", "_g", "_mm", "_ml_s", "_l_min")


@dataclass
class FrameMeasurements:
    """The measurements of each frame of one scan's mask."""

    structure_sizes: list[list[float]]  # (T, structures): ml, or cm² in an echo
    curve: list[float]  # (T,): the LV volume in ml, or the sum over structures if the model has no LV
    details: dict[str, Any]  # protocol-specific JSON data. It is stored, so its keys are part of the file format.
    is_calibrated: bool = True
    metadata: AcquisitionMetadata = field(default_factory=dict)  # from the file's header
    slice_uncertainties: list[SliceUncertainties] = field(default_factory=list)  # (T,), or empty if there are none


class MeasuredFrame(NamedTuple):
    """One frame of a measured scan."""

    measurements: FrameMeasurements
    frame_index: int  # from 0


@dataclass
class ScanResult:
    """The result for one scan. It holds no arrays, so that thousands can be stored and kept in memory."""

    measurements: FrameMeasurements
    uncertainty: float | None  # None for a corrected mask or a label
    flags: list[Flag]
    view: str | None = None  # the echo view, as classified from the image


CaseMember = tuple[ScanRecord, ScanResult]  # one scan of a case, with its result


@dataclass
class VolumeCurve:
    """A cine's structure sizes over time."""

    scan_name: str
    frame_ms: float | None
    lv_volumes: list[float]  # (T,): the LV volume in ml
    series: dict[str, list[float]]  # by column of curves.csv


class EfUncertainty(NamedTuple):
    """The uncertainty of one ventricle's EF."""

    role: str
    points: float
    location: FlagLocation  # the slice that contributes most


@dataclass
class Acquisition:
    """One acquisition of a case: an MRI stack, or one echo view. Its phases may be separate files."""

    members: list[CaseMember]
    beats: list[tuple[MeasuredFrame, MeasuredFrame]] = field(default_factory=list)  # each beat's ED and ES
    curve: VolumeCurve | None = None
    view: str | None = None
    #: For an echo with an EF, each beat's single-plane LV EF, in the order of `beats`. None if a frame has no LV.
    beat_ef_percent: list[float | None] = field(default_factory=list)
    ef_uncertainties: list[EfUncertainty] = field(default_factory=list)


@dataclass
class CaseMeasurements:
    """One case's row of measurements.csv."""

    members: list[CaseMember]  # the scans that the values come from
    values: dict[str, Any] = field(default_factory=dict)
    flags: list[Flag] = field(default_factory=list)
    skipped_series: list[str] = field(default_factory=list)  # a line for each skipped scan, with the reason
    acquisitions: list[Acquisition] = field(default_factory=list)  # empty if nothing was measured
    segments: list[dict[str, Any]] = field(default_factory=list)  # its rows of segments.csv

    def drop_physical_units(self) -> None:
        """Keep only the values that are independent of the voxel size."""
        self.values = {name: value for name, value in self.values.items() if not name.endswith(_PHYSICAL_UNITS)}
        self.segments = []
        for curve in filter(None, (acquisition.curve for acquisition in self.acquisitions)):
            max_volume = max(curve.lv_volumes) or 1
            curve.series = {RELATIVE_VOLUME_COLUMN: [100 * volume / max_volume for volume in curve.lv_volumes]}


def find_member(frame: MeasuredFrame, members: Iterable[CaseMember]) -> CaseMember:
    """Return the one of `members` that `frame` belongs to."""
    return next(member for member in members if member[1].measurements is frame.measurements)


def collect_flags(members: Iterable[CaseMember]) -> list[Flag]:
    """Return the distinct flags of the scans and masks of `members`, with the scan's name in each location."""
    return list(
        dict.fromkeys(
            flag.replace_location(flag.location and flag.location._replace(scan_name=record.name))
            for record, result in members
            for flag in (*result.flags, *record.flags)
        )
    )
