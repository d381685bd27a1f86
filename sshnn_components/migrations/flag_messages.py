"""The flag sentences that formats before 3 stored, and their codes."""

import re
from typing import Any

#: A sentence's named groups are the flag's parameters.
_PATTERNS = {
    "all_slices_duplicated": "every slice is there twice, so no millilitres",
    "ambiguous_info_file": "(?P<file_name>.+) is not used, since its folder holds several cases",
    "apex_not_covered": "the stack doesn't reach the apex",
    "atrium_outside_sector": "the atrium is not whole in the sector, so no LA volume",
    "base_not_covered": "the stack doesn't reach the base",
    "blank_image": "blank image",
    "broken_myocardial_ring": "broken myocardial ring",
    "colour_doppler": "colour Doppler",
    "corrected": "mask corrected by hand",
    "correction_far_from_model": "the corrected mask lies far from the model's, and may be another scan's",
    "cut_by_image_edge": "(?P<structure>.+) cut by the image's edge",
    "distribution_shift": "unlike the training data",
    "dual_view": "two pictures side by side",
    "earlier_model": "from an earlier run, with another model",
    "high_uncertainty": "high uncertainty",
    "implausible_bmi": "the height and the weight don't fit as cm and kg, so no indexed values",
    "implausible_list_value": "the list's (?P<column>.+?), (?P<value>.+), is not plausible and is not used",
    "implausible_voxel_size": "the heart's shape doesn't fit the header's voxel size, so no millilitres",
    "incomplete_systole": "the frames don't span a systole",
    "input_missing": "its input is no longer there",
    "irregular_end_slice": "the (?P<ventricle>.+) is ragged or hollow in an end slice",
    "large_slice_spacing": r"its slices are (?P<spacing_mm>\d+) mm apart",
    "lv_wider_than_long": "the LV is wider than it is long",
    "mask_changed": "its mask has changed since it was measured",
    "no_ejection": "the (?P<ventricle>.+) is no smaller at ES than at ED",
    "no_heart": "no heart found",
    "no_ventricle": "no (?P<ventricle>.+) at ED or ES",
    "not_a_clip": "it has slices, and is no echo",
    "not_apical": "not an apical view",
    "one_phase": "one phase only",
    "phase_geometry_mismatch": "ED and ES have different slices",
    "phase_out_of_range": r"the info file or the list names a frame past the last of (?P<frame_count>\d+)",
    "rerun_failed": "from an earlier run, since this one failed on it",
    "single_slice": "one slice only, so no volumes",
    "slice_reacquired": r"slice (?P<slice_number>\d+) was acquired again, and the later one is used",
    "slices_are_frames": "its slices show one place over time, and are no stack",
    "stroke_volume_mismatch": "LV and RV stroke volumes are far apart",
    "swapped_labels": "label values seem swapped: its (?P<structure>.+) is the model's (?P<model_structure>.+)",
    "uncalibrated": "no calibration",
    "verdict_lapsed": "(?P<verdict>accepted|rejected) before its mask changed",
    "volume_curve_jump": "jumping volume curve",
}
_INTEGER_PARAMETERS = ("spacing_mm", "frame_count", "slice_number")


def parse_flag_message(message: str, location: list[int | None] | None = None) -> dict[str, Any]:
    """Return the stored flag for `message`, raised at the (frame index, slice index) `location`.

    An unknown sentence is kept as the parameter of the code `message`.
    """
    code, parameters = "message", dict[str, Any](message=message)
    for candidate, pattern in _PATTERNS.items():
        if match := re.fullmatch(pattern, message):
            groups = match.groupdict().items()
            code, parameters = candidate, {k: int(text) if k in _INTEGER_PARAMETERS else text for k, text in groups}
            break
    stored_location = location and {"frame_index": location[0], "slice_index": location[1]}
    return {"code": code, "parameters": parameters, "location": stored_location}
