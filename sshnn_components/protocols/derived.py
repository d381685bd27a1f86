"""The measurements that follow from volumes, given a cine's timing or the patient's body size."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from sshnn_components.discovery.scan_record import parse_tags
from sshnn_components.flags import define_flag, has_flag
from sshnn_components.io.acquisition_metadata import VALID_RANGES, AcquisitionMetadata
from sshnn_components.io.stack_flags import PHASES_TRUNCATED
from sshnn_components.metrics.cycle import compute_peak_rates, estimate_frames_per_beat, find_beats
from sshnn_components.protocols.records import CaseMeasurements, CaseMember, VolumeCurve, find_member

TIMING_COLUMNS = ["ed_frame", "es_frame", "heart_rate_bpm", "lv_co_l_min", "lv_per_ml_s", "lv_pfr_ml_s"]
IMPLAUSIBLE_BMI = define_flag("implausible_bmi", "implausible height or weight, no indexed values", is_warning=False)
IMPLAUSIBLE_FRAME_INTERVAL = define_flag(
    "implausible_frame_interval", "implausible frame interval ({frame_ms:.3g} ms) ignored"
)

_BMI_RANGE = (7, 90)  # outside it, the height or the weight is in another unit
_SYSTOLE_RANGE_MS = (70, 1200)  # about a third of a beat at 300 and at 20 bpm
#: For each column, the column of its value divided by the body surface area.
_INDEXED_COLUMNS = {
    f"{chamber}_{volume}_ml": f"{chamber}_{volume}i_ml_m2"
    for chamber in ("lv", "rv", "la")
    for volume in ("edv", "esv", "sv")
} | {"myocardial_mass_g": "myocardial_mass_index_g_m2", "lv_co_l_min": "lv_ci_l_min_m2"}


def get_indexed_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that `add_indexed_values` derives from `columns`."""
    return ["bsa_m2", *(_INDEXED_COLUMNS[column] for column in columns if column in _INDEXED_COLUMNS)]


def merge_metadata(members: Sequence[CaseMember]) -> AcquisitionMetadata:
    """Merge the metadata of `members`. A list or an info file overrides headers, and earlier members later ones."""
    sources = [record.metadata for record, _ in members] + [result.measurements.metadata for _, result in members]
    return {name: value for metadata in reversed(sources) for name, value in metadata.items()}


def add_timing_values(case: CaseMeasurements, is_gated: bool) -> None:
    """Add `TIMING_COLUMNS` to `case` from its first acquisition. If `is_gated`, a cine's frames span one beat."""
    acquisition, values = case.acquisitions[0], case.values
    for column, frame in zip(TIMING_COLUMNS, acquisition.beats[0] if acquisition.beats else (), strict=False):
        record, _ = find_member(frame, acquisition.members)
        name_tag = parse_tags(PurePosixPath(record.name).name)[1].get("frame")
        declared = int(name_tag) if name_tag else record.phase_frames.get(record.phase or "", -1) + 1 or None
        values[column] = frame.frame_index + 1 if len(frame.measurements.curve) > 1 else declared
    is_truncated = has_flag(case.flags, PHASES_TRUNCATED)
    is_periodic = is_gated and not is_truncated
    for curve in filter(None, (other.curve for other in case.acquisitions)):
        if curve.frame_ms and not _is_frame_interval_plausible(curve.lv_volumes, curve.frame_ms, is_periodic):
            case.flags.append(IMPLAUSIBLE_FRAME_INTERVAL(frame_ms=curve.frame_ms))
            curve.frame_ms = None
    heart_rate, first_curve = merge_metadata(case.members).get("heart_rate_bpm"), acquisition.curve
    if first_curve and (frame_ms := first_curve.frame_ms) and "lv_ef_percent" in values:
        frame_count = estimate_frames_per_beat(first_curve.lv_volumes, is_periodic)
        heart_rate = heart_rate or (frame_count and 60_000 / (frame_count * frame_ms))
        values["lv_per_ml_s"], filling_rate = compute_peak_rates(first_curve.lv_volumes, frame_ms, is_periodic)
        values["lv_pfr_ml_s"] = None if is_truncated else filling_rate
    values["heart_rate_bpm"] = heart_rate
    values["lv_co_l_min"] = heart_rate and values.get("lv_sv_ml") and heart_rate * values["lv_sv_ml"] / 1000


def _is_frame_interval_plausible(volumes: Sequence[float], frame_ms: float, is_periodic: bool) -> bool:
    """Test the heart rate that `frame_ms` implies, or the duration of systole if `volumes` has no whole beat."""
    if frame_count := estimate_frames_per_beat(volumes, is_periodic):
        min_bpm, max_bpm = VALID_RANGES["heart_rate_bpm"]
        return min_bpm <= 60_000 / (frame_count * frame_ms) <= max_bpm
    min_ms, max_ms = _SYSTOLE_RANGE_MS
    return all(min_ms <= (es - ed) * frame_ms <= max_ms for ed, es in find_beats(volumes))


def add_indexed_values(case: CaseMeasurements) -> None:
    """Add the values per body surface area to `case`. The area is Mosteller's, unless the metadata has it."""
    metadata = merge_metadata(case.members)
    area, height, weight = (metadata.get(name) for name in ("bsa_m2", "height_cm", "weight_kg"))
    if not area and height and weight:
        if _BMI_RANGE[0] < weight / (height / 100) ** 2 < _BMI_RANGE[1]:
            area = (height * weight / 3600) ** 0.5
        else:
            case.flags.append(IMPLAUSIBLE_BMI())
    if area:
        indexed_values = {
            _INDEXED_COLUMNS[name]: value / area
            for name, value in case.values.items()
            if name in _INDEXED_COLUMNS and value
        }
        case.values |= {"bsa_m2": area} | indexed_values


def build_curve(members: Sequence[CaseMember], columns: Sequence[str]) -> VolumeCurve | None:
    """Return the curve of the longest of `members`, if it has over two frames. `columns` name its structure sizes."""
    record, result = member = max(members, key=lambda member: len(member[1].measurements.curve))
    if len(result.measurements.curve) <= 2:
        return None
    series = dict(zip(columns, map(list, zip(*result.measurements.structure_sizes, strict=True)), strict=True))
    return VolumeCurve(record.name, merge_metadata([member]).get("frame_ms"), result.measurements.curve, series)
