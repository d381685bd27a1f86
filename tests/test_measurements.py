"""The measurements beyond volumes, on hearts of known shape and motion."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.spatial.transform import Rotation

from sshnn_components import phantoms
from sshnn_components.discovery.scan_record import ScanRecord, format_case_name
from sshnn_components.io import Scan, read_scan
from sshnn_components.metrics.cycle import compute_peak_rates, estimate_frames_per_beat
from sshnn_components.outputs.cases import gather_cases
from sshnn_components.protocols import ScanResult
from tests.cines import get_flag_codes
from tests.commands import read_table
from tests.exports import CineExport, save_frames
from tests.heart_masks import ECHO_PROTOCOL, MRI_PROTOCOL, get_codes, measure_mask, render_clip
from tests.sample_scans import AFFINE, SPACING, make_cine
from tests.saving import LPS, save_nifti, save_ultrasound

#: Columns: towards the lateral wall, the anterior wall and the apex of a usual heart, in RAS.
APEX, LATERAL = np.array([-0.67, 0.62, -0.41]), np.array([-0.68, -0.735, 0])
HEART_AXES = np.column_stack([LATERAL, np.cross(APEX, LATERAL), APEX])
HEART_AXES /= np.linalg.norm(HEART_AXES, axis=0)


def render_ventricles(radius=26.0, wall=lambda degrees, level: 8.0, rotation_degrees=0.0, drift=0.0, pixel=1.25):
    """Nine slices from base to apex. The wall is given by the angle from the lateral wall towards the anterior one."""
    x, y = (np.indices((120, 120)) - 59.3) * pixel
    distance, degrees = np.hypot(x, y), np.degrees(np.arctan2(y, x)) - rotation_degrees
    slices = []
    for slice_index in range(9):
        inner = radius * (1 - 0.04 * slice_index)
        outer = inner + wall(degrees % 360, slice_index // 3)
        is_rv = (np.abs((degrees + drift * (4 - slice_index) / 4) % 360 - 180) < 60) & (
            distance < outer + 22 - slice_index
        )
        slices.append(np.select([distance < inner, distance < outer, is_rv], [3, 2, 1]))
    return np.stack(slices, axis=-1).astype(np.uint8)


def measure_case(protocol, classes, affine, image=None, **metadata):
    scan = Scan(classes if image is None else image, affine)
    record = ScanRecord(Path("a"), "a", "a", "a", metadata=metadata)
    return gather_cases(
        [(record, ScanResult(measure_mask(protocol, scan, record, classes), 0.0, [], "4CH"))], protocol
    )[0]


def build_affine(axes, pixel=1.25):
    return nib.affines.from_matvec(axes * [pixel, pixel, 10])


@pytest.mark.parametrize("pixel", [0.9, 1.25, 1.7])
@pytest.mark.parametrize("thickness", [5.0, 8.3, 19.0])
def test_thickness_thickening_and_shortening_are_those_of_the_shape(pixel, thickness):
    frames = [
        render_ventricles(r, lambda *_, t=t: t, pixel=pixel) for r, t in ((26, thickness), (19.5, 1.5 * thickness))
    ]
    case = measure_case(MRI_PROTOCOL, np.stack(frames, axis=-1), build_affine(HEART_AXES, pixel))
    assert [row["ed_thickness_mm"] for row in case.segments] == pytest.approx([thickness] * 16, abs=0.5)
    assert [row["es_thickness_mm"] for row in case.segments] == pytest.approx([1.5 * thickness] * 16, abs=0.5)
    assert np.mean([row["thickening_percent"] for row in case.segments]) == pytest.approx(50, abs=2.5)
    assert case.values["max_wall_thickness_mm"] == pytest.approx(thickness, abs=0.5 if pixel < 1.5 else 0.7)
    assert case.values["lv_contour_circumferential_shortening_percent"] == pytest.approx(25, abs=0.5)
    assert (case.values["ed_frame"], case.values["es_frame"]) == (1, 2)


def create_hypertrophic_wall(segment_number):
    """A wall that is thick in one segment, by the AHA's numbering."""
    level, side = divmod(segment_number - 1, 6)
    middle = 90 + side * (60 if level < 2 else 90)
    return lambda degrees, level_index: (
        8 + 6 * (level_index == level) * (np.abs((degrees - middle + 180) % 360 - 180) < 28)
    )


def find_thickest_segment(classes, affine):
    return max(measure_case(MRI_PROTOCOL, classes, affine).segments, key=lambda row: row["ed_thickness_mm"])["segment"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(1, 16),
    st.floats(0, 360),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.booleans(),
)
def test_segments_keep_their_numbers_however_the_heart_is_rotated_and_stored(
    segment_number, rotation_degrees, axes, signs, is_oblique
):
    classes = render_ventricles(wall=create_hypertrophic_wall(segment_number), rotation_degrees=rotation_degrees)
    inverse_rotation = Rotation.from_euler("z", -rotation_degrees, degrees=True).as_matrix()
    affine, order = (
        build_affine(HEART_AXES @ inverse_rotation if is_oblique else np.eye(3)),
        np.column_stack([axes, signs]),
    )
    stored = nib.apply_orientation(classes, order)
    assert find_thickest_segment(stored, affine @ nib.orientations.inv_ornt_aff(order, classes.shape)) == segment_number


@pytest.mark.parametrize("segment_number", [1, 6, 9, 13])
@pytest.mark.parametrize("flipped", [(), (0,), (1,), (2,), (0, 1, 2)])
def test_the_rv_distinguishes_anterior_from_inferior_where_the_header_is_synthetic(segment_number, flipped):
    classes = np.flip(render_ventricles(wall=create_hypertrophic_wall(segment_number), drift=10), flipped)
    assert find_thickest_segment(classes, build_affine(np.eye(3))) == segment_number


def test_without_an_rv_there_is_a_thickness_and_no_segments():
    case = measure_case(MRI_PROTOCOL, render_ventricles() * (render_ventricles() != 1), build_affine(np.eye(3)))
    assert (case.segments, case.values["max_wall_thickness_mm"]) == ([], pytest.approx(8, abs=0.5))


def compute_filling_fraction(ms):
    """Ejection for 330 ms, a pause, filling for 250 ms, and rest. Each is half a cosine."""
    ms = np.asarray(ms) % 900
    return (np.cos(np.pi * (ms / 330).clip(0, 1)) - np.cos(np.pi * ((ms - 380) / 250).clip(0, 1))) / 2 + 1


@pytest.mark.parametrize("frames", [20, 25, 30, 50])
@pytest.mark.parametrize("start", [0, 110, 500])
def test_peak_rates_are_the_curves_steepest_slopes_wherever_it_starts(frames, start):
    curve = (60 + 90 * compute_filling_fraction(start + np.arange(frames) * 900 / frames)).tolist()
    assert compute_peak_rates(curve, 900 / frames, True) == pytest.approx(
        (45 * np.pi / 0.33, 45 * np.pi / 0.25), rel=0.05
    )
    assert estimate_frames_per_beat(curve, True) == frames


def test_part_of_a_beat_has_no_heart_rate_and_several_beats_have_one():
    curve = (60 + 90 * compute_filling_fraction(np.arange(120) * 20)).tolist()
    assert estimate_frames_per_beat(curve, False) == pytest.approx(45, abs=0.5)
    assert estimate_frames_per_beat(curve[:18], True) is None
    assert estimate_frames_per_beat(curve[:40], False) is None
    assert compute_peak_rates(curve[:18], 20, False) == (pytest.approx(45 * np.pi / 0.33, rel=0.05), None)
    assert compute_peak_rates(curve[:45:8], 160, True) == (None, None)


def test_a_cines_rates_output_and_indexed_values_follow_from_its_timing_and_the_body_size():
    cine = np.stack(
        [
            render_ventricles(26 * (0.4 + 0.6 * fraction) ** 0.5)
            for fraction in compute_filling_fraction(np.arange(30) * 30)
        ],
        -1,
    )
    edv = sum(np.pi * (26 * (1 - 0.04 * slice_index)) ** 2 * 10 for slice_index in range(9)) / 1000
    values = measure_case(MRI_PROTOCOL, cine, build_affine(HEART_AXES), frame_ms=30, height_cm=180, weight_kg=80).values
    expected = {
        "heart_rate_bpm": 60 / 0.9,
        "lv_co_l_min": 0.6 * edv / 0.9 * 0.06,
        "bsa_m2": 2,
        "lv_edvi_ml_m2": edv / 2,
        "lv_ci_l_min_m2": 0.6 * edv / 0.9 * 0.03,
        "myocardial_mass_index_g_m2": values["myocardial_mass_g"] / 2,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=0.01)
    rates = 0.3 * edv * np.pi / np.array([0.33, 0.25])
    assert [values["lv_per_ml_s"], values["lv_pfr_ml_s"]] == pytest.approx(rates, rel=0.05)


@pytest.mark.parametrize("frame_ms", [3.3, 400])
@pytest.mark.parametrize("frame_count", [20, 9])
def test_a_frame_interval_that_gives_an_impossible_heart_rate_gives_no_rates(frame_ms, frame_count):
    fractions = compute_filling_fraction(np.arange(frame_count) * 45)
    cine = np.stack([render_ventricles(26 * (0.4 + 0.6 * fraction) ** 0.5) for fraction in fractions], -1)
    case = measure_case(MRI_PROTOCOL, cine, build_affine(HEART_AXES), frame_ms=frame_ms)
    assert "implausible_frame_interval" in get_codes(case.flags)
    assert {case.values.get(name) for name in ("heart_rate_bpm", "lv_co_l_min", "lv_per_ml_s", "lv_pfr_ml_s")} == {None}
    assert {row["time_ms"] for row in case.curve_rows} == {None}
    assert case.values["lv_ef_percent"] == pytest.approx(60, abs=1)


def test_inches_and_pounds_give_no_surface_area():
    case = measure_case(MRI_PROTOCOL, render_ventricles(), build_affine(HEART_AXES), height_cm=67, weight_kg=150)
    assert "bsa_m2" not in case.values
    assert "implausible_bmi" in get_codes(case.flags)


def test_a_missing_voxel_size_withholds_every_value_that_depends_on_it():
    cine = np.stack(
        [
            render_ventricles(26 * (0.4 + 0.6 * fraction) ** 0.5)
            for fraction in compute_filling_fraction(np.arange(12) * 75)
        ],
        -1,
    )
    case = measure_case(MRI_PROTOCOL, cine, np.eye(4), frame_ms=75, bsa_m2=2)
    columns = {name for name, value in case.values.items() if value is not None and "percent" not in name}
    assert columns == {"ed_frame", "es_frame", "heart_rate_bpm", "bsa_m2"}
    assert (case.segments, list(next(case.curve_rows))[-1]) == ([], "lv_percent_of_largest")


def render_apical_mask(radii, atrium_length, degrees=0.0, pixel=0.4):
    """Half an ellipse for the LV, and below it half of one for the atrium, at an imaging depth of 150 mm."""
    x, y = np.meshgrid(np.arange(-70, 70, pixel), np.arange(-95, 55, pixel), indexing="ij")
    angle = np.radians(degrees)
    x, y = x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)
    lv, la = np.hypot(x / radii[0], y / radii[1]) < 1, np.hypot(x / 20, y / atrium_length) < 1
    return np.select([lv & (y < 0), la & (y >= 0)], [1, 3]).astype(np.uint8)


def measure_echo_case(frames, pixel=0.4):
    classes = np.stack(frames, axis=-1)
    image = np.random.default_rng(0).integers(50, 200, classes.shape).astype(np.uint8)
    return measure_case(ECHO_PROTOCOL, classes, LPS @ np.diag([pixel, pixel, 1, 1]), image)


@pytest.mark.parametrize(("degrees", "pixel"), [(0, 0.4), (15, 0.4), (-10, 0.8)])
def test_an_echos_shortening_and_atrium_are_those_of_the_shape(degrees, pixel):
    def compute_arc_length(a, b):
        return quad(lambda t: np.hypot(a * np.sin(t), b * np.cos(t)), 0, np.pi)[0]

    values = measure_echo_case(
        [render_apical_mask((26, 85), 25, degrees, pixel), render_apical_mask((19, 70), 45, degrees, pixel)], pixel
    ).values
    shortening = 100 * (1 - compute_arc_length(19, 70) / compute_arc_length(26, 85))
    assert values["lv_contour_longitudinal_shortening_percent"] == pytest.approx(shortening, rel=0.05)
    assert values["la_esv_ml"] == pytest.approx(2 / 3 * np.pi * 20**2 * 45 / 1000, rel=0.05)


def test_an_atrium_that_the_sector_truncates_gets_no_volume():
    case = measure_echo_case([render_apical_mask((26, 85), 25), render_apical_mask((19, 70), 75)])
    assert "la_esv_ml" not in case.values
    assert "atrium_outside_sector" in get_codes(case.flags)


BEAT = make_cine(phantoms.create_short_axis_phantom(100), 1 - compute_filling_fraction(np.arange(12) * 75))[0]


def test_dicom_gives_the_timing_and_the_body_size_and_the_outputs_keep_the_frame_time(mri_run, segment, tmp_path):
    frames = CineExport(BEAT, SPACING).create_frames(4, HeartRate=70, PatientSize="1.8", PatientWeight="80")
    save_frames(
        tmp_path / "in/anna",
        [image_frame | {"TriggerTime": 71.5 * image_frame["phase_index"]} for image_frame in frames],
    )
    (row,) = segment(mri_run).values()
    assert (row["case"], row["heart_rate_bpm"], row["bsa_m2"]) == ("anna_series4", "70", "2")
    assert float(row["lv_co_l_min"]) == pytest.approx(0.07 * float(row["lv_sv_ml"]), abs=0.01)
    curve = read_table(tmp_path / "out/curves.csv")
    assert [float(point["time_ms"]) for point in curve] == [71.5 * frame for frame in range(12)]
    assert curve[int(row["es_frame"]) - 1]["lv_volume_ml"] == row["lv_esv_ml"]
    assert [entry["segment"] for entry in read_table(tmp_path / "out/segments.csv")] == [str(n) for n in range(1, 17)]
    for suffix in ("seg", "image"):
        assert read_scan(tmp_path / f"out/anna/anna_series4_{suffix}.nii.gz").metadata == {"frame_ms": 71.5}


def test_an_echos_written_files_keep_the_frame_time(echo_run, segment, tmp_path):
    save_ultrasound(tmp_path / "in/a.dcm", render_clip([0, 0.5, 1, 0]), 1.2, FrameTime=110, HeartRate=62)
    assert [row["heart_rate_bpm"] for row in segment(echo_run).values()] == ["62"]
    assert read_scan(tmp_path / "out/a_seg.nii.gz").metadata == {"frame_ms": 110}


@pytest.mark.parametrize(
    ("unit", "step", "description", "metadata"),
    [
        ("msec", 40, "", {"frame_ms": 40}),
        ("sec", 0.0625, "", {"frame_ms": 62.5}),
        ("sec", 1, "", {}),
        ("unknown", 40, "", {}),
        ("sec", 0.04, "TE=1.5;Time=1", {}),
    ],
)
def test_a_niftis_frame_time_is_used_only_if_it_has_a_unit_and_is_not_a_repetition_time(
    tmp_path, unit, step, description, metadata
):
    def edit_header(image):
        image.header.set_xyzt_units("mm", unit)
        image.header["pixdim"][4], image.header["descrip"] = step, description

    assert read_scan(save_nifti(tmp_path / "a.nii", BEAT[:4, :4], AFFINE, edit_header)).metadata == metadata


def test_a_list_sets_the_phases_and_the_body_size_and_its_extra_columns_are_copied(mri_run, segment, tmp_path):
    for name in "ab":
        save_nifti(tmp_path / f"in/{name}/cine.nii.gz", BEAT, AFFINE)
    (tmp_path / "in/b/Info.cfg").write_text("Height: 144.0\nWeight: 100\n")
    lines = [
        "image;ED frame;es_frame;Height (m);weight;patient age;z score;flags;HR",
        "a/cine.nii.gz;2;4;1,80;80 kg;61;-1,5;=1+1;60",
    ]
    (tmp_path / "in/list.csv").write_text("\n".join([*lines, "b/cine.nii.gz;;;NA;999;;;;"]))
    rows = segment(mri_run)
    expected = {
        "ed_frame": "2",
        "es_frame": "4",
        "bsa_m2": "2",
        "heart_rate_bpm": "60",
        "patient age": "61",
        "z score": "-1,5",
    }
    assert {name: rows["a/cine"][name] for name in expected} == expected
    assert rows["a/cine"]["list_flags"] == "'=1+1"
    assert rows["b/cine"]["bsa_m2"] == "2"
    assert "implausible_list_value" in get_flag_codes(rows["b/cine"])
    assert rows["b/cine"]["lv_edv_ml"] != rows["a/cine"]["lv_edv_ml"]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("anna.nii.gz", "anna"),
        ("site/anna.NRRD", "site/anna"),
        ("training/patient001/patient001", "patient001"),
        ("images/dev/dev_series5", "dev_series5"),
        ("p1/sax.nii", "p1/sax"),
        ("p1/p10.nii", "p1/p10"),
    ],
)
def test_cases_are_named_by_one_rule(case, name):
    assert format_case_name(ScanRecord(Path(), "", "", case)) == name
