"""The part of a protocol that turns masks into rows of measurements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import FlagDefinition, define_flag, has_flag
from sshnn_components.io import Scan
from sshnn_components.masks import view_in_memory_order
from sshnn_components.protocols.derived import build_curve
from sshnn_components.protocols.phases import check_phase_range, find_phases
from sshnn_components.protocols.records import (
    Acquisition,
    CaseMeasurements,
    CaseMember,
    FrameMeasurements,
    Frames,
    MeasuredFrame,
    ScanResult,
    SliceUncertainties,
    collect_flags,
)
from sshnn_components.transforms import GridMapping

SINGLE_SLICE = define_flag("single_slice", "single slice, no volumes", is_warning=False)


@dataclass(frozen=True)
class Measurements(ABC):
    """Measures each scan once, into data that can be stored, and then each case from its scans' data.

    Args:
        anatomy: the model's structures.
        blocking_flags: the flags under which a scan gets no measurements, usually those of the protocol's checks.
    """

    anatomy: Anatomy
    blocking_flags: tuple[FlagDefinition, ...]

    #: The suffix of each structure's size column.
    size_unit: ClassVar[str] = "volume_ml"

    @abstractmethod
    def measure_scan(self, frames: Frames, mapping: GridMapping, scan: Scan, record: ScanRecord) -> FrameMeasurements:
        """Measure `frames`, the (Z, H, W) class indices of all or some frames of `scan` in the view of `mapping`.

        `record` has the scan's declared phases and pinned beats.
        """

    @abstractmethod
    def measure_case(self, members: Sequence[CaseMember]) -> CaseMeasurements:
        """Combine `members`, the records and results of one case's scans, into its row."""

    def estimate_slice_uncertainties(self, probabilities: Tensor, mapping: GridMapping) -> SliceUncertainties:
        """Return the slice uncertainties that `measure_case` uses: by default none.

        `probabilities` is one frame's (Z, C, h, w) region of the working grid of `mapping`.
        """
        return {}

    @property
    def columns(self) -> list[str]:
        """The protocol's columns of measurements.csv."""
        return self.size_columns

    @property
    def size_columns(self) -> list[str]:
        """One column for each structure."""
        return [f"{name.lower().replace(' ', '_')}_{self.size_unit}" for name in self.anatomy.names]

    def get_preview_frames(self, record: ScanRecord, measurements: FrameMeasurements) -> list[int]:
        """Return the frame indices to preview for the scan with `record` and `measurements`: ED and ES, if known."""
        phases = sorted(find_phases([(record, ScanResult(measurements, None, []))]).items())
        return [frame.frame_index for _, frame in phases if frame.frame_index < len(measurements.curve)] or [0]

    def get_key_frames(self, record: ScanRecord, measurements: FrameMeasurements) -> list[int]:
        """Return the frame indices of the scan with `record` and `measurements` that its row may be measured on."""
        return self.get_preview_frames(record, measurements)

    def count_voxels(self, frames: Frames) -> np.ndarray:
        """Return the (T, structures) voxel counts of `frames`."""
        flat_frames = (view_in_memory_order(frame)[0].ravel("K") for frame in frames)
        class_indices = range(1, self.anatomy.num_classes)
        return np.array([[np.count_nonzero(frame == index) for index in class_indices] for frame in flat_frames])

    def get_size_curve(self, structure_sizes: np.ndarray) -> list[float]:
        """Return the LV column of (T, structures) `structure_sizes`, or the row sums if the model has no LV."""
        lv = self.anatomy.get_class_index("lv")
        return (structure_sizes[:, lv - 1] if lv else structure_sizes.sum(axis=1)).tolist()


class VolumeMeasurements(Measurements):
    """Each structure's volume at ED, by counting voxels."""

    def measure_scan(self, frames: Frames, mapping: GridMapping, scan: Scan, record: ScanRecord) -> FrameMeasurements:
        volumes = self.count_voxels(frames) * scan.voxel_ml
        return FrameMeasurements(
            volumes.tolist(), self.get_size_curve(volumes), {"slices": len(frames[0])}, metadata=scan.metadata
        )

    def measure_case(self, members: Sequence[CaseMember]) -> CaseMeasurements:
        case = CaseMeasurements(list(members), flags=collect_flags(members))
        if has_flag(case.flags, *self.blocking_flags):
            return case
        if any(result.measurements.details["slices"] == 1 for _, result in members):
            case.flags.append(SINGLE_SLICE())
        elif range_flag := check_phase_range(members):
            case.flags.append(range_flag)
        else:
            phases = find_phases(members)
            reference_frame = phases.get("ED") or MeasuredFrame(members[0][1].measurements, 0)
            measurements, frame_index = reference_frame
            case.values = dict(zip(self.size_columns, measurements.structure_sizes[frame_index], strict=True))
            beats = [(phases["ED"], phases["ES"])] if len(phases) == 2 else []
            case.acquisitions = [Acquisition(case.members, beats, build_curve(members, self.size_columns))]
            self.add_function_values(case, phases, reference_frame)
        return case

    def add_function_values(
        self, case: CaseMeasurements, phases: dict[str, MeasuredFrame], reference_frame: MeasuredFrame
    ) -> None:
        """Hook that adds cardiac function at `phases` to `case`, whose volumes are from `reference_frame`."""
