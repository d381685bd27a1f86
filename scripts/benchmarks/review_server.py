"""What a reviewer waits for, in Chromium, in an output directory of 1,000 cines."""

import shutil
import statistics
import time
from pathlib import Path

from selenium import webdriver

from scripts.benchmarks import inputs
from scripts.benchmarks.runner import BenchmarkRunner, Cost, print_row
from scripts.browser import open_browser
from scripts.review_command import run_review_command
from sshnn_components.outputs import open_output_directory
from sshnn_components.outputs.case_records import update_case
from sshnn_components.workflows import load_bundle

_CASE_COUNT, _CINE_COUNT, _EDIT_COUNT = 1000, 5, 7
_VIEWING_SECONDS = 2
_IS_DISPLAYED = "document.body.ariaBusy === 'false' && !document.querySelector('#panes .loading')"
#: Runs ACTION, and returns the milliseconds from START until the first paint at which CONDITION holds.
_TIMING_SCRIPT = """
const summary = document.getElementById("summary").textContent, start = {start};
const pressKey = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", {{ key, bubbles: true }}));
{action};
do await new Promise(requestAnimationFrame); while (!({condition}));
await new Promise(requestAnimationFrame);
return performance.now() - start;
"""


def benchmark_review_server(runner: BenchmarkRunner) -> None:
    """Time opening the worklist, an edit, and opening a case. Five cines are segmented, and the rest are copies."""
    scratch = runner.scratch_directory
    scans = inputs.copy_cines(runner.data_directory, scratch / "scans", _CINE_COUNT)
    load_bundle("acdc_ssl").segment(scans).save(scratch / "masks")
    _copy_first_case(scratch / "masks", scratch / "copy.nii.gz", _CASE_COUNT - _CINE_COUNT)
    with open_browser(scratch) as browser, run_review_command(scratch, scans, scratch / "masks") as (_, url):
        browser.set_script_timeout(120)
        _print_times("Opening 1,000 cases with the first image, as the server starts", [_time_page_load(browser, url)])
        _time_action(browser, "", "document.getElementById('segmentation').hidden")
        _print_times("The same later", [_time_page_load(browser, url) for _ in range(3)])
        edit_times = []
        for index in range(_EDIT_COUNT):
            time.sleep(index / 2)  # the longer pauses start the export of the tables
            has_changed = "document.getElementById('summary').textContent !== summary"
            edit_times.append(_time_action(browser, "pressKey('x')", has_changed))
        _print_times("From an edit to its numbers", edit_times)
        next_times = []
        for _ in range(_CINE_COUNT - 3):
            time.sleep(_VIEWING_SECONDS)
            next_times.append(_time_action(browser, "pressKey('n')", _IS_DISPLAYED))
        _print_times(f"The next case, after {_VIEWING_SECONDS} s on this one", next_times)
        time.sleep(_VIEWING_SECONDS)
        skip_time = _time_action(browser, "pressKey('n'); pressKey('n')", _IS_DISPLAYED)
        _print_times("A case that was not prefetched", [skip_time])


def _copy_first_case(root: Path, input_path: Path, count: int) -> None:
    """Add `count` cases with the masks and results of the first in `root`, which sort last and have `input_path`."""
    directory = open_output_directory(root)
    original = directory.scans.read_all_records()[0]
    shutil.copy(next(directory.get_input_paths(original)), input_path)
    for name in (f"copy{index}" for index in range(count)):
        entry = original.model_copy(deep=True)
        entry.name = entry.case_name = entry.description.case = entry.description.patient = name
        entry.origin = entry.input_digest = entry.voxel_digest = name
        entry.mask_names, entry.input_paths = [name], [str(input_path)]
        entry.findings.uncertainty, entry.findings.slice_uncertainties = 0.0, []
        directory.get_mask_path(name).hardlink_to(directory.get_model_mask_path(original.mask_names[0]))
        entry.mask_files_digest = directory.digest_mask_files(entry)
        directory.scans.write_record(entry, is_durable=False)
        update_case(directory, name, [name])


def _time_action(browser: webdriver.Chrome, action: str, condition: str, start: str = "performance.now()") -> float:
    return browser.execute_script(_TIMING_SCRIPT.format(action=action, condition=condition, start=start)) / 1000


def _time_page_load(browser: webdriver.Chrome, url: str) -> float:
    browser.get("about:blank")
    browser.get(url)
    is_listed = f"document.getElementById('cases').children.length === {_CASE_COUNT}"
    return _time_action(browser, "", f"{is_listed} && {_IS_DISPLAYED}", start="0")


def _print_times(job: str, seconds: list[float]) -> None:
    if len(seconds) > 1:
        job += f" (median of {len(seconds)}; at most {Cost(max(seconds)).format_cells()[0]})"
    print_row(job, Cost(statistics.median(seconds)))
