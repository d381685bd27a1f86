"""The offline review page in a real browser, and the voxels that the page exchanges."""

import numpy as np
import pytest
from selenium.webdriver import Keys

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import InputError
from sshnn_components.io import Scan
from sshnn_components.protocols import create_protocol
from sshnn_components.review.frames import ScanImages, decode_runs
from sshnn_components.transforms import Grid
from sshnn_components.workflows import load_bundle
from tests.commands import run_bundle
from tests.exports import CineExport, save_frames
from tests.review_page import ReviewPage
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, SPACING, make_cine
from tests.saving import save_nifti, save_ultrasound

ANATOMY = Anatomy.from_setting({"RV": 1, "myocardium": 2, "LV": 3})
RV_COLOR, _, LV_COLOR = ANATOMY.colours
MARKUP_NAME = '=a,"<img src=x onerror=alert(1)>'


@pytest.fixture
def page(browser):
    review_page = ReviewPage(browser)
    yield review_page
    assert review_page.get_errors() == []


def open_review(page, tmp_path):
    return page.open_url((tmp_path / "out/review.html").as_uri()).wait_for_case()


def test_keys_move_through_slices_frames_and_layouts(mri_run, segment, page, tmp_path):
    save_nifti(tmp_path / "in/site_with_a_long_name/anna_at_rest.nii.gz", CINE, AFFINE)
    row = segment(mri_run)["site_with_a_long_name/anna_at_rest"]
    page.open_url((tmp_path / "out/report.html").as_uri()).find_all("td.name a")[0].click()
    assert page.wait_for_case().fits_viewport()
    assert page.find_all("#panes canvas")[0].size["height"] > 500
    assert not any(element.is_displayed() for element in page.find_all(".editing"))
    assert len(page.find_all("#thumbnails canvas")) == 12
    assert len(page.find_all(".bulls-eye:first-child path")) == 16
    assert float(page.get_measurements()["LV EF (%)"]) == pytest.approx(float(row["lv_ef_percent"]), abs=0.06)

    assert page.get_captions() == ["ED · frame 1 · slice 3"]
    lv_at_ed, rv_at_ed = page.measure_color(LV_COLOR), page.measure_color(RV_COLOR)
    rv_column, lv_column = (np.argwhere(value == CINE_LABELS)[:, 0].mean() for value in (1, 3))
    assert (rv_at_ed["x"] < lv_at_ed["x"]) == (rv_column < lv_column)
    assert page.press_keys(Keys.RIGHT, Keys.RIGHT).get_captions() == ["ES · frame 3 · slice 3"]
    assert 0.5 * lv_at_ed["width"] < page.measure_color(LV_COLOR)["width"] < 0.9 * lv_at_ed["width"]
    assert f"LV {float(row['lv_esv_ml']):.0f} ml" in page.get_text(".curve")
    assert page.press_keys(Keys.DOWN, "t").get_captions() == ["ED · frame 1 · slice 4", "ES · frame 3 · slice 4"]
    basal_captions = [f"{frame} · slice {number}" for frame in ("ED · frame 1", "ES · frame 3") for number in (1, 2, 3)]
    assert page.press_keys("b").get_captions() == basal_captions

    roles = sorted(("lv", "rv"), key=lambda role: -float(row[f"{role}_ef_uncertainty_points"]))
    frames = {"ED": "ED · frame 1", "ES": "ES · frame 3"}
    uncertain = {
        role: f"{frames[row[f'{role}_ef_uncertain_phase']]} · slice {row[f'{role}_ef_uncertain_slice']}"
        for role in roles
    }
    page.find_all("#thumbnails button")[-1].click()
    page.press_keys(Keys.LEFT)
    assert [page.press_keys("u").get_captions() for _ in roles] == [[uncertain[role]] for role in roles]
    page.press_keys(Keys.LEFT).find_all("button.ef-uncertainty")[0].click()
    assert page.get_captions() == [uncertain["lv"]]

    page.find_all("#thumbnails button")[-1].click()
    assert page.get_captions() == ["ES · frame 3 · slice 6"]
    page.press_keys(" ").wait_until(lambda: page.get_captions() == ["frame 2 · slice 6"])


def test_zoom_pan_window_and_outlines_change_the_image(mri_run, page, tmp_path):
    (tmp_path / "notebook.html").write_text(load_bundle(mri_run).segment(CINE, SPACING)._repr_html_(), "utf-8")
    page.open_url((tmp_path / "notebook.html").as_uri()).browser.switch_to.frame(0)  # it needs no other file
    initial = page.wait_for_case().measure_color(LV_COLOR)
    assert page.drag_pointer((0, 0), (80, 0)).measure_color(LV_COLOR)["x"] > initial["x"] + 0.05
    zoomed = page.press_keys("0", "+").measure_color(LV_COLOR)
    assert zoomed["width"] == pytest.approx(1.25 * initial["width"], rel=0.05)
    black_count = page.press_keys("0", "w").measure_color((0, 0, 0))["count"]
    assert page.drag_pointer((0, 0), (0, 200)).measure_color((0, 0, 0))["count"] > 1.1 * black_count
    assert page.press_keys("o").measure_color(LV_COLOR)["count"] == 0


def test_used_and_skipped_series_are_listed(mri_run, segment, page, tmp_path):
    export = CineExport(CINE, SPACING)
    halves = export.create_frames(3, range(3)), export.create_frames(4, range(3, 6))
    save_frames(tmp_path / "in/a", *halves, export.create_frames(9, [2], SeriesDescription="perfusion"))
    (row,) = segment(mri_run).values()
    used, skipped = open_review(page, tmp_path).get_texts("#details li")
    assert used == "a/a_series3 (series 3, 4)"
    assert skipped == row["left_out"] and "series 9" in skipped


def test_flag_leads_to_its_slice_and_frame(mri_run, segment, page, tmp_path):
    flipped_affine = AFFINE @ np.diag([1, 1, -1, 1])
    save_nifti(tmp_path / "in/a.nii.gz", CINE, flipped_affine)
    segment(mri_run)
    labels = CINE_LABELS.astype(np.uint8)
    labels[:, :, 1, 2] *= labels[:, :, 1, 2] != 2
    save_nifti(tmp_path / "out/a_seg.nii.gz", labels, flipped_affine)
    segment(mri_run)
    (button,) = open_review(page, tmp_path).find_all("button[data-code=broken_myocardial_ring]")
    assert button.text.endswith("ES · frame 3 · slice 2")
    button.click()
    assert page.get_captions() == ["ES · frame 3 · slice 2"]


def test_next_case_follows_the_filter_and_sort_order_and_names_stay_text(mri_run, segment, page, tmp_path):
    for seed, name in enumerate(("case10", "case9", MARKUP_NAME)):
        save_nifti(tmp_path / f"in/{name}.nii.gz", phantoms.create_short_axis_phantom(seed)(0)[0], AFFINE)
    segment(mri_run)
    (tmp_path / "out/verdicts.csv").write_text("case,verdict,note\ncase9,rejected,</script><b>base")
    uncertainties = {name.removeprefix("'"): float(row["uncertainty"]) for name, row in segment(mri_run).items()}
    names = open_review(page, tmp_path).get_texts("#cases bdi")
    assert [uncertainties[name] for name in names] == sorted(uncertainties.values(), reverse=True)
    assert page.get_text("#review-count") == "1 of 3 reviewed"

    page.find_all("option[value=name]")[0].click()
    page.find_all("#cases li")[0].click()
    assert page.wait_for_case().get_text("h1") == MARKUP_NAME
    assert page.press_keys("n").get_text("h1") == "case9"
    assert page.get_text("#verdict-text") == "rejected: </script><b>base"
    page.press_keys("p").find_all("option[value=unreviewed]")[0].click()
    assert page.press_keys("n").get_text("h1") == "case10"
    page.find_all("#search")[0].send_keys("onerror")  # contains the shortcuts N and O
    assert (page.get_texts("#cases bdi"), page.get_text("h1")) == ([MARKUP_NAME], "case10")


def test_echo_shows_each_beat_with_its_ef_and_a_long_clip_is_subsampled(echo_run, segment, page, tmp_path):
    contractions = np.sin(np.linspace(0, np.pi, 50, endpoint=False)) ** 2
    beat, _ = make_cine(phantoms.create_echo_phantom(1000, chambers=4), contractions)
    save_ultrasound(tmp_path / "in/a.dcm", np.tile(beat, 6), 1.2, FrameTime=20)
    (tmp_path / "in/list.csv").write_text("image,view\na.dcm,4CH")
    (row,) = segment(echo_run).values()
    assert open_review(page, tmp_path).fits_viewport()
    beat_efs = [float(text.split("EF ")[1].removesuffix("%")) for text in page.get_texts("#thumbnails figcaption")]
    assert len(beat_efs) == int(row["beats"]) >= 5
    assert np.mean(beat_efs) == pytest.approx(float(row["lv_ef_percent"]), abs=0.51)
    page.find_all("#thumbnails button")[1].click()
    assert page.get_captions() == [f"4CH · ES · frame {row['es_frame']}"]
    assert int(page.find_all("#frame-slider")[0].get_attribute("max")) < 200
    assert "Time (ms)" in page.get_text(".curve")


def test_whole_heart_has_three_planes_that_a_click_moves(whole_hearts, page, tmp_path):
    settings = {"network_def::widths": [8, 16], "batches::crop": 32, "grid::spacing": 3, "max_steps": 2}
    run_bundle("mmwhs_ssl", dataset_dir=whole_hearts, output_dir=tmp_path / "run", **settings)
    image, labels = phantoms.create_whole_heart_phantom(0)
    phantoms.save_array(tmp_path / "in/a.nii.gz", image, (2.2, 2.2, 2.8))
    phantoms.save_array(tmp_path / "out/a_seg.nii.gz", labels, (2.2, 2.2, 2.8))
    run_bundle(tmp_path / "run", "inference", dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    before = open_review(page, tmp_path).get_captions()
    assert [caption.split()[0] for caption in before] == ["Axial", "Coronal", "Sagittal"]
    after = page.drag_pointer((25, 45), pane_index=1).get_captions()
    assert [first != second for first, second in zip(before, after, strict=True)] == [True, False, True]
    # Low in the coronal plane are the ventricles, and the patient's left is on the right.
    assert page.measure_color(LV_COLOR)["x"] > 0.5 > page.measure_color(RV_COLOR)["x"]


def test_drawing_tools_produce_the_expected_classes(mri_run, segment, page, tmp_path):
    save_nifti(tmp_path / "in/a.nii.gz", CINE[..., 0], AFFINE)
    segment(mri_run)
    open_review(page, tmp_path)
    script = """
    const [values, name, parameters, callback] = arguments;
    import("mask_operations.js").then((operations) => {
      const classes = Uint8Array.from(values);
      operations[name](classes, { height: 20, width: 30, spacing: [2, 1] }, ...parameters);
      callback(operations.encodeRuns(classes));
    });
    """

    def apply_operation(classes, name, *parameters):
        runs = page.browser.execute_async_script(script, classes.ravel().tolist(), name, parameters)
        return decode_runs(runs, classes.shape, 4)

    def outline_rectangle(classes, class_index, top, bottom, left, right):
        points = [{"x": x, "y": y} for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))]
        return apply_operation(classes, "replaceOutline", points, class_index, {"lv": 3, "myocardium": 2})

    heart = np.zeros((20, 30), np.uint8)
    heart[2:18, 2:18], heart[5:15, 5:15], heart[0, 28:] = 2, 3, 3

    expected = heart.copy()
    expected[5:15, 5:15], expected[7:13, 8:16] = 2, 3  # the wall follows the cavity, and the other component stays
    np.testing.assert_array_equal(outline_rectangle(heart, 3, 7, 13, 8, 16), expected)

    expected = np.zeros_like(heart)
    expected[4:, 3:17], expected[heart == 3] = 2, 3  # the epicardium keeps the cavity, and is clipped to the image
    np.testing.assert_array_equal(outline_rectangle(heart, 2, 4, 25, 3, 17), expected)

    rows, columns = np.indices(heart.shape)
    is_painted = np.hypot(2 * (rows - 10), columns - columns.clip(12, 28)) <= 4.5  # round in mm, not in pixels
    painted = apply_operation(heart, "paintSegment", {"x": 12.5, "y": 10.5}, {"x": 28.5, "y": 10.5}, 4.5, 1)
    np.testing.assert_array_equal(painted, np.where(is_painted, 1, heart))


@pytest.mark.parametrize("runs", [[], [0, 5], [0, 7, 1, -1], [0, 6, 1], [4, 6], [-1, 6], [0, 10**12]])
def test_invalid_runs_are_refused(runs):
    with pytest.raises(InputError, match="runs must"):
        decode_runs(runs, (2, 3), 4)


def test_served_frames_keep_the_resolution_and_the_intensities_above_the_initial_window():
    cine = CINE.astype(np.float32)
    cine[0, 0, 0, 0], cine[48, 48, 0, 0] = np.nan, 3 * CINE.max()
    protocol, scan = create_protocol(Grid("short_axis"), ANATOMY), Scan(cine, AFFINE)
    grid_mapping = protocol.geometry.compute_mapping(scan)
    images = grid_mapping.reorient_voxels(scan.voxels)
    scan_images = ScanImages(images, grid_mapping.reorient_voxels(CINE_LABELS), grid_mapping, protocol)
    assert scan_images.geometry["spacing"] == pytest.approx((10, 1.8, 1.8))
    assert 120 < scan_images.geometry["window"][1] < 135
    frame = np.frombuffer(scan_images.encode_frame(2), np.uint8).reshape(scan_images.geometry["shape"])
    is_heart = grid_mapping.reorient_voxels(CINE_LABELS)[2] > 0
    assert np.corrcoef(frame[is_heart], images[2][is_heart])[0, 1] > 0.999
