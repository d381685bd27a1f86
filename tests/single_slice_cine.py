"""A protocol from outside the package: a single-slice cine, with the LV's fractional area change."""

from sshnn_components import phantoms
from sshnn_components.flags import define_flag, has_flag
from sshnn_components.protocols import (
    CaseMeasurements,
    FrameMeasurements,
    Measurements,
    QualityChecks,
    ScanProtocol,
    SeriesSelection,
)
from sshnn_components.protocols.records import collect_flags
from sshnn_components.protocols.short_axis import StackGeometry

MULTIPLE_SLICES = define_flag("multiple_slices", "it has {slice_count} slices, and not one")


class SingleSliceChecks(QualityChecks):
    blocking_flags = (*QualityChecks.blocking_flags, MULTIPLE_SLICES)

    def check_image(self, scan, mapping, images):
        if images.shape[1] > 1:
            return [MULTIPLE_SLICES(slice_count=images.shape[1])], None
        return super().check_image(scan, mapping, images)


class AreaChangeMeasurements(Measurements):
    size_unit = "area_cm2"

    @property
    def columns(self):
        return ["lv_fac_percent"]

    def measure_scan(self, frames, mapping, scan, record):
        areas = self.count_voxels(frames) * mapping.spacing[1] * mapping.spacing[2] / 100
        return FrameMeasurements(areas.tolist(), self.get_size_curve(areas), {})

    def measure_case(self, members):
        case = CaseMeasurements(list(members), flags=collect_flags(members))
        if not has_flag(case.flags, *self.blocking_flags):
            areas = [area for _, result in members for area in result.measurements.curve]
            case.values["lv_fac_percent"] = 100 * (1 - min(areas) / max(areas))
        return case


def select_single_slices(stacks):
    return [None if stack.shape[2] == 1 else "more than one slice" for stack in stacks]


def write_phantoms(directory, modality):
    phantoms.write_acdc(directory)


class SingleSliceCine(ScanProtocol):
    def __init__(self, grid, anatomy):
        super().__init__(
            grid=grid,
            anatomy=anatomy,
            title="single-slice cine",
            series_selection=SeriesSelection(select_single_slices),
            geometry=StackGeometry(grid),
            checks=SingleSliceChecks(anatomy),
            measurements=AreaChangeMeasurements(anatomy, SingleSliceChecks.blocking_flags),
            write_phantoms=write_phantoms,
        )
