"""The end-diastolic (ED) and end-systolic (ES) frames of a case, and the ejection between them."""

from collections.abc import Sequence

from sshnn_components.flags import Flag, define_flag
from sshnn_components.protocols.records import CaseMeasurements, CaseMember, MeasuredFrame

PHASES = ("ED", "ES")
ONE_PHASE = define_flag("one_phase", "single phase, no EF", is_warning=False)
PHASE_OUT_OF_RANGE = define_flag(
    "phase_out_of_range", "specified ED or ES frame exceeds the frame count ({frame_count})"
)
NO_VENTRICLE = define_flag("no_ventricle", "{ventricle} missing at ED or ES")
NO_EJECTION = define_flag("no_ejection", "{ventricle} ESV is not smaller than EDV")


def get_declared_phases(members: Sequence[CaseMember]) -> dict[str, MeasuredFrame]:
    """Return the phases that the file names of `members` declare, or else their info file or list."""
    phases: dict[str, MeasuredFrame] = {}
    for record, result in members:
        if len(result.measurements.curve) > 1:
            phases = {
                phase: MeasuredFrame(result.measurements, index) for phase, index in record.phase_frames.items()
            } | phases
        elif record.phase:
            phases[record.phase] = MeasuredFrame(result.measurements, 0)
    return phases


def find_phases(members: Sequence[CaseMember]) -> dict[str, MeasuredFrame]:
    """Return the declared phases of `members`, completed by a pinned beat, or else by the extreme non-zero volumes."""
    phases = get_declared_phases(members)
    for record, result in members:
        for beat in record.pinned_beats[:1]:
            phases = {
                phase: MeasuredFrame(result.measurements, index) for phase, index in zip(PHASES, beat, strict=True)
            } | phases
    frames = [
        MeasuredFrame(result.measurements, frame_index)
        for _, result in members
        for frame_index, volume in enumerate(result.measurements.curve)
        if volume > 0
    ]
    if len(phases) < 2 and len(frames) > 1:
        frames.sort(key=lambda frame: frame.measurements.curve[frame.frame_index])
        phases = {"ED": frames[-1], "ES": frames[0]} | phases
    return phases


def check_phase_range(members: Sequence[CaseMember]) -> Flag | None:
    """Return a flag if a declared phase of one of `members` is past its last frame."""
    for record, result in members:
        if 1 < len(result.measurements.curve) <= max(record.phase_frames.values(), default=0):
            return PHASE_OUT_OF_RANGE(frame_count=len(result.measurements.curve))
    return None


def add_ejection(case: CaseMeasurements, role: str, edv: float | None, esv: float | None) -> bool:
    """Add the values of the ventricle `role` from `edv` and `esv` in ml to `case`, or flags for the missing ones.

    Returns whether it has an EF.
    """
    case.values |= {f"{role}_edv_ml": edv, f"{role}_esv_ml": esv}
    if not (edv and esv):
        case.flags.append(NO_VENTRICLE(ventricle=role.upper()))
    elif esv >= edv:
        case.flags.append(NO_EJECTION(ventricle=role.upper()))
    else:
        case.values |= {f"{role}_sv_ml": edv - esv, f"{role}_ef_percent": 100 * (edv - esv) / edv}
    return f"{role}_ef_percent" in case.values


def get_ejection_columns(role: str) -> list[str]:
    """Return the columns that `add_ejection` fills for the ventricle `role`."""
    return [f"{role}_{suffix}" for suffix in ("edv_ml", "esv_ml", "sv_ml", "ef_percent")]
