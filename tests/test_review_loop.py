"""The served review page in a real browser."""

import pytest
from selenium.webdriver import Keys

from scripts.review_command import run_review_command
from sshnn_components.bundle.progress import read_progress
from sshnn_components.outputs.review_files import get_review_id
from tests.cines import approximate_volume
from tests.commands import have_same_weights, read_table, read_voxels
from tests.review_page import ReviewPage
from tests.review_server import ReviewClient, save_cines, serve_in_thread, wait_until

MARKUP = "=<img src=x onerror=alert(1)>"
#: Repeats the last status, as in a tab that has not polled since another one made a change.
FREEZE_STATUS = """
const [done, originalFetch] = [arguments[0], fetch];
const status = await (await fetch("api/status")).text();
window.fetch = async (url, options) =>
  url === "api/status" ? done() || new Response(status) : originalFetch(url, options);
"""


def open_case(page, url, name):
    page.open_url(f"{url}/#{get_review_id(name)}").wait_until(lambda: page.get_text("#name") == name)
    return page.wait_for_case()


def get_edited_slices(client, name):
    return client.get_case(name)["scans"][get_review_id(name)]["editedSlices"]


def test_one_command_leads_to_a_fine_tuned_cohort_although_the_server_is_killed(mri_run, browser, tmp_path):
    save_cines(tmp_path / "in", *"abc")
    root, page = tmp_path / "out", ReviewPage(browser)
    arguments = tmp_path / "state", tmp_path / "in", root, "--max_steps", 6
    with run_review_command(*arguments, "--bundle", mri_run) as (process, url):
        ReviewClient(url).wait_until_idle()
        model_masks = {name: read_voxels(root / f"{name}_seg.nii.gz") for name in "abc"}
        open_case(page, url, "a").press_keys("1").wait_until_saved()
        page.wait_until(lambda: page.find_all("#fine-tune:enabled"))[0].click()
        page.wait_until(lambda: page.find_all("#unaccepted[open]"))
        assert page.get_texts("#unaccepted li") == ["a"]
        page.find_all("#accept-corrected")[0].click()
        page.wait_until(lambda: page.find_all("#fine-tuning[data-state=training]"))
        open_case(page, url, "b")
        process.kill()
        page.press_keys("x").wait_until(lambda: page.find_all("#save-state.unsaved"))
    corrected_mask = read_voxels(root / "a_seg.nii.gz")
    with run_review_command(*arguments) as (_, new_url):
        assert new_url == url
        page.wait_until_saved()
        wait_until(lambda: page.find_all("#fine-tuning:is([data-state=finished], [data-state=failed])"))
        assert read_progress(root / "fine_tuned/1").keeps_new_weights, page.get_text("#fine-tuning-message")
        assert str(root / "fine_tuned/1") in page.get_text("#fine-tuning-message")
        assert not have_same_weights(root / "fine_tuned/1", mri_run)
        masks = {name: read_voxels(root / f"{name}_seg.nii.gz") for name in "abc"}
        assert (masks["a"] == corrected_mask).all()
        assert (masks["b"] != model_masks["b"]).any(axis=(0, 1)).sum() == 1
        assert (masks["c"] != model_masks["c"]).any()
        row = read_table(root / "measurements.csv")[2]
        assert float(row["lv_edv_ml"]) == approximate_volume(masks["c"][..., int(row["ed_frame"]) - 1] == 3)
        page.find_all("#undo-fine-tuning")[0].click()
        page.wait_until(lambda: page.find_all("#fine-tuning[data-state=idle]"))
        assert (read_voxels(root / "c_seg.nii.gz") == model_masks["c"]).all()


@pytest.fixture
def client(mri_run, tmp_path):
    save_cines(tmp_path / "in", "a", MARKUP)
    with serve_in_thread(tmp_path / "in", tmp_path / "out", mri_run) as review_client:
        review_client.wait_until_idle()
        yield review_client


def test_a_stale_tab_merges_its_edit_and_cannot_accept_a_mask_that_it_has_not_seen(client, browser):
    page, stale_tab = open_case(ReviewPage(browser), client.url, "a"), browser.current_window_handle
    browser.execute_async_script(FREEZE_STATUS)
    browser.switch_to.new_window("window")
    current_tab = browser.current_window_handle
    open_case(page, client.url, "a").press_keys("x").wait_until_saved()
    browser.switch_to.window(stale_tab)
    page.press_keys(Keys.DOWN, "x").wait_until_saved()
    assert len(get_edited_slices(client, "a")) == 2
    browser.switch_to.window(current_tab)
    page.press_keys(Keys.UP, "x").wait_until_saved()
    browser.switch_to.window(stale_tab)
    page.press_keys("a").wait_until_saved()
    assert page.find_all("#error")[0].is_displayed()
    assert (client.get_case("a")["verdict"], len(get_edited_slices(client, "a"))) == (None, 3)
    page.press_keys("a").wait_until_saved()
    assert client.get_case("a")["verdict"] == "accepted"
    browser.switch_to.window(current_tab)
    client.change_case("a", manualBeats={get_review_id("a"): [[2, 1]]}).raise_for_status()
    page.wait_until(lambda: page.get_captions()[0].startswith("ED · frame 3"))


def test_verdicts_and_edits_are_taken_back_and_names_and_notes_stay_text(client, browser, tmp_path):
    page = open_case(ReviewPage(browser), client.url, MARKUP)
    model_measurements, note = page.get_measurements(), f"a bad base {MARKUP}"
    page.press_keys("d").drag_pointer((0, 0), (150, 80)).wait_until_saved()
    assert page.get_measurements() != model_measurements
    assert page.press_keys("z").wait_until_saved().get_measurements() == model_measurements
    assert get_edited_slices(client, MARKUP) == []
    page.press_keys("r", note, Keys.ENTER).wait_until_saved()
    assert [client.get_case(MARKUP)[field] for field in ("verdict", "note")] == ["rejected", note]
    page.press_keys("r").wait_until_saved()
    browser.refresh()
    assert page.wait_for_case().fits_viewport()
    assert page.get_text("#name") == MARKUP
    assert note in page.get_text("#cases [aria-current=true]")
    assert not page.find_all("img, #cases .rejected")
    assert page.get_errors() == []
    row = wait_until(
        lambda: [
            r for r in read_table(tmp_path / "out/measurements.csv") if r["verdict_note"] == note and not r["verdict"]
        ]
    )
    assert row[0]["case"] == f"'{MARKUP}"
