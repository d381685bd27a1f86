"""Echo as clinics record it: beats, views, orientations, screens and video."""

import base64
import io
import tracemalloc

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageDraw
from pydicom.data import get_testdata_file

from sshnn_components import phantoms
from sshnn_components.datasets import TrainingDataset
from sshnn_components.io import Scan, nifti, read_scan
from sshnn_components.metrics.cycle import find_beats
from sshnn_components.outputs import sprite_sheets
from sshnn_components.transforms import Grid
from sshnn_components.workflows import load_bundle
from tests import saving
from tests.cines import get_flag_codes
from tests.commands import BUNDLES, expect_error, read_voxels
from tests.heart_masks import ECHO_PROTOCOL, generate_contractions, measure_member, render_clip, render_parasternal_clip
from tests.sample_scans import ECHO_AFFINE
from tests.saving import save_nifti, save_ultrasound, save_video


def compute_expected_ef(strength):
    """Return the EF of the phantom's cavity as a solid of revolution about its principal axis."""
    heart, volumes = phantoms.create_echo_phantom(1000, (480, 480), 0.3), []
    for contraction in (0, strength):
        points = np.argwhere(heart(contraction)[1] == 1)
        axial_positions = points @ np.linalg.eigh(np.cov(points.T))[1][:, 1]
        volumes.append((np.bincount(((axial_positions - axial_positions.min()) / 4).astype(int)) ** 2).sum())
    return 100 * (1 - volumes[1] / volumes[0])


BEAT = generate_contractions((1, 20))
CLIP, TWO_CHAMBERS = render_clip(BEAT), render_clip(BEAT, chambers=2)


@pytest.fixture(scope="module")
def model(echo_run):
    return load_bundle(echo_run)


@pytest.fixture(scope="module")
def baseline_row(model):
    return model.segment(CLIP, (1.2, 1.2)).measurements[0]


@pytest.mark.parametrize("seed", range(20))
def test_beats_of_any_strength_and_length_are_detected_in_a_noisy_curve(seed):
    rng = np.random.default_rng(seed)
    beats = list(zip(rng.uniform(0.45, 1, 5), rng.integers(18, 45, 5), strict=True))
    start = int(0.2 * beats[0][1]) if seed % 2 else 0  # in mid-systole, or on the R wave
    curve = 120 - 70 * generate_contractions(*beats)[start:]
    detected = find_beats(curve + rng.normal(0, 1, len(curve)))
    stroke_volumes = [70 * strength for strength, _ in beats[seed % 2 :]]
    assert [curve[ed] - curve[es] for ed, es in detected] == pytest.approx(stroke_volumes, abs=3)


def test_each_beat_is_measured_and_the_row_has_their_mean_count_and_sd(echo_run, segment, tmp_path):
    beats = [(0.6, 18), (1, 30), (0.7, 22), (0.5, 16)]
    save_nifti(tmp_path / "in/a.nii.gz", render_clip(generate_contractions(*beats)), ECHO_AFFINE)
    row, expected = segment(echo_run)["a"], [compute_expected_ef(strength) for strength, _ in beats]
    cine = read_voxels(tmp_path / "out/a_seg.nii.gz")[:, :, None]
    (acquisition,) = ECHO_PROTOCOL.measurements.measure_case(
        [measure_member(ECHO_PROTOCOL, tmp_path, "a", cine, (1.2, 1.2, 1))]
    ).acquisitions
    beat_efs = acquisition.beat_ef_percent
    assert beat_efs == pytest.approx(expected, abs=3)
    assert (float(row["lv_ef_percent"]), row["beats"]) == (pytest.approx(np.mean(beat_efs), abs=0.2), "4")
    assert float(row["lv_ef_sd_percent"]) == pytest.approx(np.std(beat_efs, ddof=1), abs=1)


@pytest.mark.parametrize("frames", [slice(4), slice(3, 8), slice(7, None)])
def test_less_than_a_systole_gets_a_flag_and_no_ef_unless_its_phases_are_given(echo_run, segment, tmp_path, frames):
    for name in ("alone", "with_info"):
        save_nifti(tmp_path / f"in/{name}/clip.nii.gz", CLIP[..., frames], ECHO_AFFINE)
    (tmp_path / "in/with_info/Info.cfg").write_text("ED: 12\nES: 1" if frames.stop is None else "ED: 1\nES: 4")
    alone, with_info = segment(echo_run).values()
    assert (alone["lv_ef_percent"], alone["flag_codes"]) == ("", "incomplete_systole")
    assert float(with_info["lv_ef_percent"]) > 10


@pytest.mark.parametrize("axes", [0, 1, (0, 1)])
def test_a_mirrored_or_upside_down_clip_gives_the_same_ef(model, baseline_row, axes):
    result = model.segment(np.flip(CLIP, axes), (1.2, 1.2))
    assert result.measurements[0]["lv_ef_percent"] == pytest.approx(baseline_row["lv_ef_percent"], abs=0.5)
    assert (np.flip(result.mask, axes) != model.segment(CLIP, (1.2, 1.2)).mask).mean() < 1e-4


@pytest.mark.parametrize("name", ["a.avi", "a.MP4", "a.mov", "a/frame{}.png", "a/{:03}.jpg"])
def test_video_and_numbered_frames_give_an_ef_and_no_millilitres(echo_run, baseline_row, segment, tmp_path, name):
    if "{" in name:
        (tmp_path / "in/a").mkdir(parents=True)
        for frame_number, frame in enumerate(CLIP.T, 1):
            Image.fromarray(frame).save(tmp_path / "in" / name.format(frame_number), quality=95)
    else:
        save_video(tmp_path / "in" / name, CLIP, "mjpeg" if "avi" in name else "mpeg4")
    (row,) = segment(echo_run).values()
    assert float(row["lv_ef_percent"]) == pytest.approx(baseline_row["lv_ef_percent"], abs=2)
    assert (row["lv_edv_ml"], row["flag_codes"]) == ("", "uncalibrated")
    assert np.abs(read_voxels(tmp_path / "out/a_image.nii.gz") - CLIP.astype(float)).mean() < 2

    (tmp_path / "out/a_seg.nii.gz").rename(tmp_path / "in/a_label.nii.gz")
    assert len(TrainingDataset(tmp_path / "in", ECHO_PROTOCOL.anatomy, Grid("echo", 32)).pool.labelled) == len(BEAT)


def test_a_video_that_is_truncated_or_is_a_playlist_is_refused(tmp_path):
    whole = save_video(tmp_path / "whole.avi", CLIP).read_bytes()
    (tmp_path / "half.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile whole.avi\n")
    for name in ("half.avi", "list.avi"):
        with expect_error("truncated"):
            read_scan(tmp_path / name)


def add_screen_annotations(clip, floor=0, noise=0):
    """Return `clip` with margins, a grey bar and a patient name, and the mask of that name."""
    inside = np.pad(clip.max(axis=2) > 0, ((40, 40), (24, 10)))[..., None]
    screen = np.pad(clip, ((40, 40), (24, 10), (0, 0)))
    screen = np.where(inside, screen, np.random.default_rng(0).normal(floor, noise, screen.shape).clip(0))
    screen[-12:-6, 30:120] = np.linspace(0, 255, 90)[:, None]
    name = Image.new("L", screen.shape[:2])
    for position in ((60, 4), (10, 42)):
        ImageDraw.Draw(name).text(position, "DOE^JANE 1954", 255, font_size=9)
    name = np.asarray(name).T
    return np.maximum(screen, name[..., None]).astype(np.uint8), name > 60


@pytest.mark.parametrize(("floor", "noise"), [(3, 0), (6, 3)])
@pytest.mark.parametrize("encoding", ["no region", "a full-frame region", "video", "one frame"])
def test_a_name_in_a_near_black_or_noisy_margin_reaches_no_output(echo_run, segment, tmp_path, floor, noise, encoding):
    screen, name = add_screen_annotations(CLIP[..., :1] if encoding == "one frame" else CLIP, floor, noise)
    if encoding == "video":
        save_video(tmp_path / "in/a.avi", screen)
    else:
        save_ultrasound(tmp_path / "in/a", screen, 1.2 if "full" in encoding else None, margin=0)
    segment(echo_run)
    image = read_voxels(tmp_path / "out/a_image.nii.gz")
    assert image[name].max() <= floor
    assert image.sum() > 0.9 * screen[40:-40, 24:-10][CLIP[..., 0] > 0].sum()
    (preview,) = (tmp_path / "out/.sshnn/previews").iterdir()
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(preview.read_text()))))[:40, :40].max() < 60


def test_a_darker_screen_with_annotations_gets_its_values(model, baseline_row):
    screen, _ = add_screen_annotations(255 * (CLIP / 255) ** 1.8)
    screen[50:170, 135] = 200  # an ECG trace
    (row,) = model.segment(screen, (1.2, 1.2)).measurements
    assert (row["lv_ef_percent"], row["flag_codes"]) == (pytest.approx(baseline_row["lv_ef_percent"], abs=3), "")
    assert row["lv_edv_ml"] == pytest.approx(baseline_row["lv_edv_ml"], rel=0.1)


def test_a_real_scanners_clip_gets_an_ef_and_no_millilitres():
    (row,) = load_bundle(BUNDLES / "camus_retrain").segment(get_testdata_file("examples_ybr_color.dcm")).measurements
    assert (row["flag_codes"], row["lv_edv_ml"]) == ("uncalibrated", None)
    assert 35 < row["lv_ef_percent"] < 75


def test_a_calibration_is_used_only_if_it_is_plausible(echo_run, baseline_row, segment, tmp_path):
    save_ultrasound(tmp_path / "in/pixel spacing", CLIP, margin=0, PixelSpacing=[1.2, 1.2])
    shrunk = pydicom.dcmread(save_ultrasound(tmp_path / "in/shrunk", CLIP, 0.6, margin=0))
    shrunk.SequenceOfUltrasoundRegions[1].RegionLocationMaxX1 *= 2
    shrunk.save_as(tmp_path / "in/shrunk")
    save_nifti(tmp_path / "in/cm.nii", CLIP, ECHO_AFFINE @ np.diag([0.1, 0.1, 1, 1]))
    rows = segment(echo_run)
    assert float(rows.pop("pixel spacing")["lv_edv_ml"]) == pytest.approx(baseline_row["lv_edv_ml"], rel=0.01)
    for row in rows.values():
        assert (row["lv_edv_ml"], row["flag_codes"]) == ("", "uncalibrated")
        assert float(row["lv_ef_percent"]) == pytest.approx(baseline_row["lv_ef_percent"], abs=0.5)


def render_colour_doppler():
    coloured = CLIP[..., None].repeat(3, axis=3)
    coloured[55:72, 50:80, 2:], coloured[72:90, 50:80, 2:] = (220, 40, 20), (20, 60, 230)
    return coloured


def test_an_examinations_clips_give_one_biplane_row_and_the_skipped_ones_are_named(echo_run, model, segment, tmp_path):
    trace = saving.create_dataset(RegionSpatialFormat=3, RegionDataType=3)
    clips = {
        "IM0001": (render_parasternal_clip(BEAT), {}),
        "IM0002": (TWO_CHAMBERS[::-1], {}),
        "IM0003": (CLIP[..., :4], {}),
        "IM0004": (CLIP, {}),
        "IM0005": (render_clip(0.4 * BEAT), {"SequenceOfUltrasoundRegions": [trace]}),
        "IM0006": (np.concatenate([CLIP, CLIP]), {}),
    }
    for name, (clip, attributes) in clips.items():
        save_ultrasound(tmp_path / "in/p" / name, clip, 1.2, margin=0, StudyInstanceUID="1.2", **attributes)
    save_ultrasound(tmp_path / "in/q/IM0001", CLIP, 1.2, margin=0, StudyInstanceUID="1.2")
    for name, clip in (("4CH", CLIP), ("2CH", TWO_CHAMBERS)):
        save_nifti(tmp_path / f"in/named_{name}.nii.gz", clip, ECHO_AFFINE)
    rows = segment(echo_run)
    assert {name: row["method"] for name, row in rows.items()} == {
        "named": "biplane",
        "p": "biplane",
        "q/IM0001": "single-plane",
    }
    assert (rows["p"]["flag_codes"], rows["p"]["beats"]) == ("", "2")
    assert float(rows["p"]["lv_ef_percent"]) == pytest.approx(float(rows["named"]["lv_ef_percent"]), abs=1)
    assert [line[:6] for line in sorted(rows["p"]["left_out"].split("; "))] == ["IM0001", "IM0003", "IM0005", "IM0006"]


def test_videos_are_grouped_only_by_export_style_names_or_by_a_list(echo_run, segment, tmp_path):
    for name in ("p/IM0001", "p/IM0002", "anna", "ben"):
        save_video(tmp_path / f"in/{name}.avi", CLIP if name in ("p/IM0001", "anna", "ben") else TWO_CHAMBERS)
    methods = {name: row["method"] for name, row in segment(echo_run).items()}
    assert methods == {"anna": "single-plane", "ben": "single-plane", "p": "biplane"}
    (tmp_path / "in/list.csv").write_text("image,patient,view\nanna.avi,C,A4C\nben.avi,C,2-chamber\n")
    assert {name: row["method"] for name, row in segment(echo_run).items()} == {"C": "biplane", "p": "biplane"}


@pytest.mark.parametrize(
    ("clip", "code"),
    [
        (render_parasternal_clip(BEAT), "not_apical"),
        (render_colour_doppler(), "colour_doppler"),
        (np.concatenate([CLIP, 0 * CLIP[:8], CLIP]), "dual_view"),
    ],
)
def test_a_clip_that_is_not_a_b_mode_apical_view_gets_its_flag_and_no_ef(model, tmp_path, clip, code):
    (row,) = model.segment(save_video(tmp_path / "a.avi", clip)).measurements
    assert code in get_flag_codes(row)
    assert row["lv_ef_percent"] is None


def test_a_tinted_grey_map_is_not_colour_doppler(model, tmp_path):
    sepia = (CLIP[..., None] * [1, 0.8, 0.55]).astype(np.uint8)
    assert model.segment(save_video(tmp_path / "a.avi", sepia)).measurements[0]["flag_codes"] == "uncalibrated"


def test_a_long_clip_needs_little_more_memory_than_its_voxels_and_its_mask(echo_run, segment, tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "_MIN_VOXELS_TO_COMPACT", 1)
    monkeypatch.setattr(sprite_sheets, "_MAX_FRAME_COUNT", 4)
    peaks = []
    for beats in (2, 12):
        clip = np.tile(CLIP, beats).repeat(2, axis=0).repeat(2, axis=1)
        save_nifti(tmp_path / f"{beats}.nii.gz", clip.astype(np.float32), ECHO_AFFINE @ np.diag([0.5, 0.5, 1, 1]))
        tracemalloc.start()
        segment(echo_run, dataset_dir=tmp_path / f"{beats}.nii.gz")
        peaks.append((clip.size, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    voxel_count, memory = np.diff(peaks, axis=0)[0]
    assert memory < 2.5 * voxel_count


def test_floats_that_uint8_cannot_represent_are_read_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "_MIN_VOXELS_TO_COMPACT", 1)
    clip = CLIP.astype(np.float32)
    clip[5, 5, -1] = 0.5
    assert np.array_equal(read_scan(save_nifti(tmp_path / "a.nii.gz", clip, ECHO_AFFINE)).array, clip)


def test_a_narrow_sector_is_not_stretched():
    narrow = np.pad(CLIP[40:-40], ((90, 90), (0, 0), (0, 0)))
    columns = ECHO_PROTOCOL.geometry.compute_mapping(Scan(narrow, ECHO_AFFINE)).crop[1]
    assert columns.stop - columns.start == pytest.approx(120, abs=4)
