"""Areas, LV volumes and timing from apical echo views."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import Flag, FlagLocation, define_flag, has_flag
from sshnn_components.io import Scan
from sshnn_components.metrics.cycle import find_beats
from sshnn_components.metrics.simpson import measure_discs
from sshnn_components.protocols import derived
from sshnn_components.protocols.echo.atrium import is_atrium_implausible, measure_atrium
from sshnn_components.protocols.echo.checks import NOT_APICAL, is_lv_round
from sshnn_components.protocols.echo.contours import ATRIUM_COLUMN, SHORTENING_COLUMN, add_contour_values
from sshnn_components.protocols.echo.recordings import (
    Recording,
    add_simpson_values,
    group_recordings,
    select_recordings,
)
from sshnn_components.protocols.echo.views import sample_frame_indices
from sshnn_components.protocols.measurements import Measurements
from sshnn_components.protocols.phases import check_phase_range, get_ejection_columns
from sshnn_components.protocols.records import (
    Acquisition,
    CaseMeasurements,
    CaseMember,
    FrameMeasurements,
    Frames,
    ScanResult,
    collect_flags,
)
from sshnn_components.transforms import GridMapping

UNCALIBRATED = define_flag("uncalibrated", "pixel spacing unknown, no volumes", is_warning=False)
NON_APICAL_CLIP = define_flag("non_apical_clip", "{clip} not measured")

_MIN_SYSTOLE_MS = 130
_MIN_FRAME_MS = 7  # a shorter interval is rarely true, so no beat is discarded on its evidence


class EchoMeasurements(Measurements):
    """Each structure's area, and the LV's and the left atrium's volumes by Simpson's method."""

    size_unit = "area_cm2"

    def measure_scan(self, frames: Frames, mapping: GridMapping, scan: Scan, record: ScanRecord) -> FrameMeasurements:
        lv, (_, row_mm, column_mm) = self.anatomy.get_class_index("lv"), mapping.spacing
        areas = self.count_voxels(frames) * (row_mm * column_mm / 100)
        if not lv:
            size_curve = self.get_size_curve(areas)
            return FrameMeasurements(
                areas.tolist(), size_curve, {"beats": [], "discs": {}}, mapping.is_calibrated, scan.metadata
            )
        # One disc for each row of pixels: approximate, but fast enough for every frame.
        diameters = np.array([np.count_nonzero(frame[0] == lv, axis=1) for frame in frames]) * column_mm
        curve = (np.pi / 4 * (diameters**2).sum(axis=1) * row_mm / 1000).tolist()
        images = mapping.reorient_voxels(scan.voxels)
        has_all_frames = len(frames) == len(images)
        frame_ms = scan.metadata.get("frame_ms", 0) if has_all_frames else 0
        min_systole_frames = _MIN_SYSTOLE_MS / frame_ms if frame_ms >= _MIN_FRAME_MS else 0
        beats = list(record.pinned_beats) or [(ed, es) for ed, es in find_beats(curve) if es - ed >= min_systole_frames]
        key_indices = {*np.ravel(beats).tolist(), *record.phase_frames.values(), *range(2 * (len(frames) <= 2))}
        key_masks = {str(index): frames[index][0] for index in key_indices if index < len(frames)}
        atrium = self.anatomy.get_class_index("atrium") or -1
        is_implausible = [
            has_all_frames and is_atrium_implausible(images[index, 0], frames[index][0], mapping, self.anatomy)
            for index in sample_frame_indices(len(frames))
        ]
        details = {
            "beats": beats,
            "discs": {key: measure_discs(mask == lv, (row_mm, column_mm)) for key, mask in key_masks.items()},
            "atrium": {key: measure_atrium(mask == atrium, mapping) for key, mask in key_masks.items()},
            "implausible_atrium_fraction": float(np.mean(is_implausible)),
        }
        return FrameMeasurements(areas.tolist(), curve, details, mapping.is_calibrated, scan.metadata)

    @property
    def columns(self) -> list[str]:
        if not self.anatomy.get_class_index("lv"):
            return self.size_columns
        columns = [*get_ejection_columns("lv"), "lv_camus_ef_percent", "method", "beats", "lv_ef_sd_percent"]
        columns += [*self.size_columns, *derived.TIMING_COLUMNS, SHORTENING_COLUMN]
        columns += [ATRIUM_COLUMN] if self.anatomy.get_class_index("atrium") else []
        return columns + derived.get_indexed_columns(columns)

    def measure_case(self, members: Sequence[CaseMember]) -> CaseMeasurements:
        members = [(record, _check_lv_shape(result)) for record, result in members]
        if range_flag := check_phase_range(members):
            return CaseMeasurements(list(members), flags=[*collect_flags(members), range_flag])
        recordings = group_recordings(members)
        selected, skip_reasons = select_recordings(recordings, self._find_blocking_flag)
        if not selected:
            clip_flags = [
                NON_APICAL_CLIP(FlagLocation(0, None, recording.members[0][0].name), clip=recording.name)
                for recording in recordings
                if has_flag(collect_flags(recording.members), NOT_APICAL)
            ]
            return CaseMeasurements(list(members), flags=collect_flags(members) + clip_flags)
        used_members = [member for recording in selected for member in recording.members]
        measurements, frame_index = selected[0].reference_frame
        values = dict(zip(self.size_columns, measurements.structure_sizes[frame_index], strict=True))
        case = CaseMeasurements(used_members, values, collect_flags(used_members), skip_reasons)
        case.acquisitions = [
            Acquisition(r.members, r.beats, derived.build_curve(r.members, self.size_columns), r.view) for r in selected
        ]
        if self.anatomy.get_class_index("lv"):
            add_simpson_values(case, selected)
            add_contour_values(case, has_atrium=bool(self.anatomy.get_class_index("atrium")))
            derived.add_timing_values(case, is_gated=False)
        if not all(result.measurements.is_calibrated for _, result in used_members):
            case.drop_physical_units()
            case.flags.append(UNCALIBRATED())
        if self.anatomy.get_class_index("lv"):
            derived.add_indexed_values(case)
        return case

    def _find_blocking_flag(self, recording: Recording) -> Flag | None:
        """Return the flag that excludes `recording`, if any. With a declared view, `NOT_APICAL` does not exclude it."""
        definitions = self.blocking_flags if recording.members[0][0].view else (*self.blocking_flags, NOT_APICAL)
        return next((flag for flag in collect_flags(recording.members) if has_flag([flag], *definitions)), None)

    def get_preview_frames(self, record: ScanRecord, measurements: FrameMeasurements) -> list[int]:
        beats = Recording([(record, ScanResult(measurements, None, []))]).beats
        return (
            [frame.frame_index for frame in beats[0] if frame.frame_index < len(measurements.curve)] if beats else [0]
        )

    def get_key_frames(self, record: ScanRecord, measurements: FrameMeasurements) -> list[int]:
        return sorted(map(int, measurements.details["discs"])) or [0]


def _check_lv_shape(result: ScanResult) -> ScanResult:
    if is_lv_round(result.measurements) and not has_flag(result.flags, NOT_APICAL):
        return replace(result, flags=[*result.flags, NOT_APICAL()])
    return result
