"""Take the README's screenshot: the review command's page on phantoms. It needs Chromium and its driver on the PATH.

python -m scripts.review_picture docs/review.png
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from scripts.browser import open_browser
from scripts.commands import build_bundle_command, get_config_paths
from scripts.review_command import run_review_command
from sshnn_components import phantoms

_SHAPE, _SPACING, _FRAME_COUNT, _CASE_COUNT = (160, 160, 8), (1.2, 1.2, 10.0), 12, 6


def _write_cines(directory: Path) -> None:
    contractions = np.sin(np.arange(_FRAME_COUNT) * np.pi / _FRAME_COUNT) ** 2
    for index in range(_CASE_COUNT):
        render_heart = phantoms.create_short_axis_phantom(30 + index, _SHAPE, _SPACING)
        cine = np.stack([render_heart(contraction)[0] for contraction in contractions], axis=-1)
        phantoms.save_array(directory / f"phantom{index + 1}.nii.gz", cine, _SPACING)


def _train_model(directory: Path) -> Path:
    phantoms.write_acdc(directory / "data", patient_count=8)
    settings = {"dataset_dir": directory / "data", "output_dir": directory / "run", "max_steps": 200}
    subprocess.run(build_bundle_command(get_config_paths("acdc_ssl", "supervised"), **settings), check=True)
    return directory / "run"


def _review_cases(browser: webdriver.Chrome, url: str) -> None:
    """Accept two cases, and remove a structure from a slice of the third."""

    def wait_for_element(selector: str) -> None:
        WebDriverWait(browser, 300).until(lambda _: browser.find_elements("css selector", selector))

    browser.get(url)
    wait_for_element(f"#cases li:nth-child({_CASE_COUNT})")
    browser.get(url)  # so that it opens the first of all cases
    for key in ["a", "n", "a", "n", *[webdriver.Keys.UP] * 4, "1", *[webdriver.Keys.DOWN] * 2, "d"]:
        wait_for_element("body[aria-busy=false] #save-state.saved")
        webdriver.ActionChains(browser).send_keys(key).perform()
    wait_for_element("body:has(#fine-tune:enabled) #cases li.accepted + li.accepted")
    wait_for_element("#notice[hidden]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--bundle", type=Path, help="a model of the phantoms. Default: train one")
    options = parser.parse_args()
    output_path = options.output_path.absolute()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_cines(directory / "scans")
        bundle = options.bundle.absolute() if options.bundle else _train_model(directory)
        arguments = directory / "scans", directory / "masks", "--bundle", bundle
        with run_review_command(directory, *arguments) as (_, url), open_browser(directory) as browser:
            _review_cases(browser, url)
            browser.save_screenshot(output_path)
    Image.open(output_path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(output_path, optimize=True)
