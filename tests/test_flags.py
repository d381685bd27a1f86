"""The flag messages that release 0.2.0 stored are migrated to codes and parameters."""

import pytest

import sshnn_components.workflows  # noqa: F401  (imports every module that defines a flag)
from sshnn_components.flags import Flag, format_flags
from sshnn_components.migrations.flag_messages import parse_flag_message

RELEASED_MESSAGES = {
    "all_slices_duplicated": "every slice is there twice, so no millilitres",
    "ambiguous_info_file": "a.cfg is not used, since its folder holds several cases",
    "apex_not_covered": "the stack doesn't reach the apex",
    "atrium_outside_sector": "the atrium is not whole in the sector, so no LA volume",
    "base_not_covered": "the stack doesn't reach the base",
    "blank_image": "blank image",
    "broken_myocardial_ring": "broken myocardial ring",
    "colour_doppler": "colour Doppler",
    "corrected": "mask corrected by hand",
    "correction_far_from_model": "the corrected mask lies far from the model's, and may be another scan's",
    "cut_by_image_edge": "LV cut by the image's edge",
    "distribution_shift": "unlike the training data",
    "dual_view": "two pictures side by side",
    "earlier_model": "from an earlier run, with another model",
    "high_uncertainty": "high uncertainty",
    "implausible_bmi": "the height and the weight don't fit as cm and kg, so no indexed values",
    "implausible_list_value": "the list's height, 999, is not plausible and is not used",
    "implausible_voxel_size": "the heart's shape doesn't fit the header's voxel size, so no millilitres",
    "incomplete_systole": "the frames don't span a systole",
    "input_missing": "its input is no longer there",
    "irregular_end_slice": "the RV is ragged or hollow in an end slice",
    "large_slice_spacing": "its slices are 17 mm apart",
    "lv_wider_than_long": "the LV is wider than it is long",
    "mask_changed": "its mask has changed since it was measured",
    "no_ejection": "the LV is no smaller at ES than at ED",
    "no_heart": "no heart found",
    "no_ventricle": "no RV at ED or ES",
    "not_a_clip": "it has slices, and is no echo",
    "not_apical": "not an apical view",
    "one_phase": "one phase only",
    "phase_geometry_mismatch": "ED and ES have different slices",
    "phase_out_of_range": "the info file or the list names a frame past the last of 20",
    "rerun_failed": "from an earlier run, since this one failed on it",
    "single_slice": "one slice only, so no volumes",
    "slice_reacquired": "slice 3 was acquired again, and the later one is used",
    "slices_are_frames": "its slices show one place over time, and are no stack",
    "stroke_volume_mismatch": "LV and RV stroke volumes are far apart",
    "swapped_labels": "label values seem swapped: its LV is the model's RV",
    "uncalibrated": "no calibration",
    "verdict_lapsed": "accepted before its mask changed",
    "volume_curve_jump": "jumping volume curve",
}


@pytest.mark.parametrize(("code", "message"), RELEASED_MESSAGES.items())
def test_a_released_message_is_migrated_to_its_code_and_parameters(code, message):
    stored = parse_flag_message(message)
    cells = format_flags([Flag(stored["code"], stored["parameters"])])
    assert cells["flag_codes"] == code != cells["flags"]
    assert all(str(value) in cells["flags"] for value in stored["parameters"].values())


def test_an_unknown_message_is_kept_verbatim():
    stored = parse_flag_message(message := "a {message} of a plug-in")
    assert format_flags([Flag(stored["code"], stored["parameters"])]) == {"flags": message, "flag_codes": "message"}
