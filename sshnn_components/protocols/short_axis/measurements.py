"""Ventricular volumes, mass, timing and wall motion from a short-axis stack."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import has_flag
from sshnn_components.io import Scan
from sshnn_components.metrics.cycle import spans_systole
from sshnn_components.protocols import flags
from sshnn_components.protocols.derived import (
    TIMING_COLUMNS,
    add_indexed_values,
    add_timing_values,
    get_indexed_columns,
)
from sshnn_components.protocols.geometry import list_slice_numbers
from sshnn_components.protocols.measurements import VolumeMeasurements
from sshnn_components.protocols.phases import ONE_PHASE, PHASES, add_ejection, get_declared_phases, get_ejection_columns
from sshnn_components.protocols.records import (
    CaseMeasurements,
    FrameMeasurements,
    Frames,
    MeasuredFrame,
    SliceUncertainties,
)
from sshnn_components.protocols.short_axis import plausibility
from sshnn_components.protocols.short_axis.checks import ALL_SLICES_DUPLICATED, get_slice_number
from sshnn_components.protocols.short_axis.ef_uncertainty import (
    add_ef_uncertainty,
    estimate_area_uncertainty,
    get_uncertainty_columns,
)
from sshnn_components.protocols.short_axis.wall_motion import (
    MAX_THICKNESS_COLUMN,
    SHORTENING_COLUMN,
    add_wall_values,
    measure_frame_wall,
)
from sshnn_components.transforms import GridMapping

MYOCARDIUM_G_PER_ML = 1.05


class ShortAxisMeasurements(VolumeMeasurements):
    """Adds each ventricle's ejection, and the LV's mass, timing and wall motion, to the structures' volumes."""

    def measure_scan(self, frames: Frames, mapping: GridMapping, scan: Scan, record: ScanRecord) -> FrameMeasurements:
        measurements = super().measure_scan(frames, mapping, scan, record)
        curve = measurements.curve
        # Only these frames can be a case's ED or ES. The others would cost time and storage.
        by_volume = sorted((index for index, volume in enumerate(curve) if volume), key=curve.__getitem__)
        beat = record.pinned_beats[0] if record.pinned_beats else (*by_volume[-1:], *by_volume[:1], 0)
        candidate_indices = {*beat, *record.phase_frames.values()}
        profiles = [
            plausibility.measure_area_profile(frame, mapping.spacing, self.anatomy)
            if frame_index in candidate_indices
            else None
            for frame_index, frame in enumerate(frames)
        ]
        ed_profile = profiles[beat[0]]
        assert ed_profile is not None
        base_first = plausibility.is_base_first(ed_profile)
        centre = scan.affine @ (*np.subtract(scan.voxels.shape[:3], 1) / 2, 1)
        normal = np.cross(*scan.affine[:3, mapping.axes[2:]].T)
        measurements.details |= {
            "spacing": mapping.spacing,
            "middle": centre[:3].tolist(),
            "oblique": bool(np.abs(normal).max() < 0.999 * np.linalg.norm(normal)),
            "profiles": profiles,
            "base_first": base_first,
            "walls": [
                profile and measure_frame_wall(frame, base_first, mapping, scan.affine, self.anatomy)
                for frame, profile in zip(frames, profiles, strict=True)
            ],
            "blank_slices_at_lv": _find_blank_slices_at_lv(scan, mapping, ed_profile["cavity"]),
            "slice_numbers": list_slice_numbers(len(frames[0]), mapping),
        }
        return measurements

    def estimate_slice_uncertainties(self, probabilities: Tensor, mapping: GridMapping) -> SliceUncertainties:
        voxel_ml = mapping.spacing[0] * mapping.grid.spacing**2 / 1000
        return {
            role: [
                round(area * voxel_ml, 3)
                for area in estimate_area_uncertainty(probabilities[:, class_index].float().cpu().numpy()).tolist()
            ]
            for role, class_index in self._ventricle_classes.items()
        }

    @property
    def _ventricle_classes(self) -> dict[str, int]:
        return {role: class_index for role in ("lv", "rv") if (class_index := self.anatomy.get_class_index(role))}

    @property
    def columns(self) -> list[str]:
        has_myocardium = bool(self.anatomy.get_class_index("myocardium"))
        columns = [column for role in self._ventricle_classes for column in get_ejection_columns(role)]
        columns += ["myocardial_mass_g"] * has_myocardium + self.size_columns
        if "lv" in self._ventricle_classes:
            wall_columns = [MAX_THICKNESS_COLUMN, SHORTENING_COLUMN]
            columns += TIMING_COLUMNS + wall_columns * has_myocardium
        columns += get_indexed_columns(columns)
        return columns + [column for role in self._ventricle_classes for column in get_uncertainty_columns(role)]

    def add_function_values(
        self, case: CaseMeasurements, phases: dict[str, MeasuredFrame], reference_frame: MeasuredFrame
    ) -> None:
        if myocardium := self.anatomy.get_class_index("myocardium"):
            volume = reference_frame.measurements.structure_sizes[reference_frame.frame_index][myocardium - 1]
            case.values["myocardial_mass_g"] = volume * MYOCARDIUM_G_PER_ML
        for role, class_index in self._ventricle_classes.items():
            edv, esv = (
                phases[phase].measurements.structure_sizes[phases[phase].frame_index][class_index - 1] or None
                if phase in phases
                else None
                for phase in PHASES
            )
            if len(phases) < 2:
                case.values |= {f"{role}_edv_ml": edv, f"{role}_esv_ml": esv}
            elif add_ejection(case, role, edv, esv):
                add_ef_uncertainty(case, role, [phases[phase] for phase in PHASES])
        if self._ventricle_classes and len(phases) < 2:
            case.flags.append(ONE_PHASE())
        if "lv" in self._ventricle_classes:
            is_diastole = "ED" in phases or not phases
            systole = phases.get("ES") if "ED" in phases else None
            _check_case(case, reference_frame, systole, is_diastole)
            add_timing_values(case, is_gated=True)
            if is_diastole:
                has_mismatch = has_flag(case.flags, plausibility.PHASE_GEOMETRY_MISMATCH)
                add_wall_values(case, reference_frame, None if has_mismatch else systole)
        if has_flag(case.flags, ALL_SLICES_DUPLICATED, plausibility.IMPLAUSIBLE_VOXEL_SIZE):
            case.drop_physical_units()
        add_indexed_values(case)


def _check_case(
    case: CaseMeasurements, reference_frame: MeasuredFrame, systole: MeasuredFrame | None, is_diastole: bool
) -> None:
    case.flags += plausibility.check_stack_shape(case.members, reference_frame, systole, is_diastole)
    case.flags += plausibility.check_stroke_volumes(case.values.get("lv_sv_ml"), case.values.get("rv_sv_ml"))
    curve = [volume for _, result in case.members for volume in result.measurements.curve]
    if len(curve) > 2 and len(get_declared_phases(case.members)) < 2 and not spans_systole(curve):
        case.flags.append(flags.INCOMPLETE_SYSTOLE())


def _find_blank_slices_at_lv(scan: Scan, mapping: GridMapping, lv_areas: Sequence[float]) -> list[list[int]]:
    """Return the index and the number in the file of each constant slice that adjoins an end of the LV."""
    image, lv_indices = mapping.reorient_voxels(scan.voxels)[0], np.flatnonzero(lv_areas).tolist()
    neighbours = (lv_indices[0] - 1, lv_indices[-1] + 1) if lv_indices else ()
    return [
        [index, get_slice_number(index, mapping)]
        for index in neighbours
        if 0 <= index < len(image) and image[index].min() == image[index].max()
    ]
