"""Ultrasound files that must give no measurements: screens without a sector, and parasternal views."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from sshnn_components import phantoms
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.io import Scan
from sshnn_components.outputs.cases import gather_cases
from sshnn_components.outputs.preview import render_preview
from sshnn_components.protocols import ScanResult
from sshnn_components.transforms.sector import find_sector
from sshnn_components.workflows import load_bundle
from tests.cines import get_flag_codes
from tests.commands import BUNDLES, read_voxels
from tests.heart_masks import ECHO_PROTOCOL, get_codes, measure_mask, render_parasternal_clip
from tests.sample_scans import ECHO_AFFINE, make_cine
from tests.saving import save_ultrasound


def render_data_screen(panel=0, text=255, noise=0, line_count=3):
    """Return an (H, W) screen with lines of `text` on a `panel` of constant intensity."""
    screen = Image.new("L", (640, 480))
    ImageDraw.Draw(screen).rectangle((40, 40, 600, 440), panel)
    ImageDraw.Draw(screen).text((60, 60), "DOE, JANE   ID 12345678   1961-03-14\n" * line_count, text, font_size=22)
    return (np.asarray(screen) + np.abs(np.random.default_rng(0).normal(0, noise, (480, 640)))).clip(0, 255)


@pytest.mark.parametrize("line_count", [3, 14])
@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize(("panel", "text"), [(0, 255), (60, 255), (200, 0)])
def test_a_data_screen_has_no_sector(panel, text, noise, line_count):
    assert not find_sector(render_data_screen(panel, text, noise, line_count)[None])[0].any()


def test_no_pixel_of_a_data_screen_is_written(echo_run, segment, tmp_path):
    screen = render_data_screen(panel=60).T[..., None].astype(np.uint8)
    save_ultrasound(tmp_path / "in/a", screen, margin=0)
    (row,) = segment(echo_run).values()
    assert ("no_sector" in get_flag_codes(row), row["lv_area_cm2"]) == (True, "")
    assert {path.name: read_voxels(path).any() for path in (tmp_path / "out").glob("*.nii.gz")} == {
        "a_image.nii.gz": False,
        "a_seg.nii.gz": False,
    }
    scan = Scan(screen, ECHO_AFFINE)
    mapping = ECHO_PROTOCOL.geometry.compute_mapping(scan)
    image = mapping.reorient_voxels(scan.voxels)[0]
    preview = render_preview([(image, np.zeros_like(image))], mapping, ECHO_PROTOCOL)
    assert np.ptp(np.asarray(Image.open(io.BytesIO(base64.b64decode(preview))))) == 0


def measure_clip(name, atrium, uncertainty, training_uncertainty=0.05, view="4CH"):
    """Return the record and the result of ED and ES of a phantom whose `atrium` is changed."""
    image, classes = make_cine(phantoms.create_echo_phantom(7), (0, 1))
    is_atrium = classes == 3
    if atrium == "bright":
        image[is_atrium] = 160
    elif atrium == "thin":
        classes[is_atrium & np.roll(is_atrium, 4, axis=0)] = 0
    elif atrium in ("missing", "below the sector"):
        classes[is_atrium] = 0
    if atrium == "below the sector":
        image, classes = image[:, :86], classes[:, :86]
    scan, record = Scan(image, ECHO_AFFINE), ScanRecord(Path(name), name, "p", "p")
    measurements = measure_mask(ECHO_PROTOCOL, scan, record, classes)
    flags = ECHO_PROTOCOL.checks.check_measurements(measurements, uncertainty, training_uncertainty)
    return record, ScanResult(measurements, uncertainty, flags, view)


@pytest.mark.parametrize("atrium", ["missing", "thin", "bright"])
def test_an_uncertain_mask_with_an_implausible_atrium_gets_no_values_and_names_its_clip(atrium):
    (case,) = gather_cases([measure_clip("IM0007", atrium, 0.15)], ECHO_PROTOCOL)
    assert (case.values, get_codes(case.flags)) == ({}, ["not_apical", "non_apical_clip"])
    assert case.flags[1].parameters == {"clip": "IM0007"}


@pytest.mark.parametrize(
    ("atrium", "uncertainty", "training_uncertainty"),
    [
        ("unchanged", 0.4, 0.05),  # uncertainty alone
        ("thin", 0.06, 0.05),  # the atrium alone
        ("thin", 0.2, 0.15),  # a model that is uncertain of every image
        ("below the sector", 0.4, 0.05),  # a view that is zoomed on the LV
        ("missing", None, 0.05),  # a corrected mask
    ],
)
def test_an_apical_clip_keeps_its_ef(atrium, uncertainty, training_uncertainty):
    (case,) = gather_cases([measure_clip("a", atrium, uncertainty, training_uncertainty)], ECHO_PROTOCOL)
    assert "not_apical" not in get_codes(case.flags)
    assert 35 < case.values["lv_ef_percent"] < 65


def test_a_rejected_clip_does_not_enter_its_examinations_row():
    apical = measure_clip("IM1", "unchanged", 0.05)
    (case,) = gather_cases([apical, measure_clip("IM2", "missing", 0.4, view="2CH")], ECHO_PROTOCOL)
    assert case.values == gather_cases([apical], ECHO_PROTOCOL)[0].values
    assert [line[:3] for line in case.skipped_series] == ["IM2"]


def test_the_shipped_segmenter_rejects_a_cross_section_that_the_view_classifier_accepts(monkeypatch):
    monkeypatch.setattr("sshnn_components.protocols.echo.checks.classify_view", lambda frames: "2CH")
    monkeypatch.setattr("sshnn_components.protocols.echo.measurements.is_lv_round", lambda measurements: False)
    result = load_bundle(BUNDLES / "camus_retrain").segment(render_parasternal_clip([0, 1]), (1.2, 1.2))
    (row,) = result.measurements
    assert ("not_apical" in get_flag_codes(row), row["lv_ef_percent"]) == (True, None)
