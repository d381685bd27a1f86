"""A headless Chromium with a laptop's viewport, for the tests and for screenshots."""

import os
import shutil
from pathlib import Path

from selenium import webdriver

DRIVER, BINARY = shutil.which("chromedriver"), shutil.which("chromium") or shutil.which("google-chrome")
VIEWPORT_WIDTH, VIEWPORT_HEIGHT = 1366, 650
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def open_browser(directory: Path) -> webdriver.Chrome:
    """Start Chromium with its profile in `directory`."""
    options = webdriver.ChromeOptions()
    options.binary_location = BINARY or ""
    profile_argument = f"--user-data-dir={directory / 'profile'}"
    for argument in ["--headless", "--disable-gpu", "--no-first-run", profile_argument, *_NO_NETWORK]:
        options.add_argument(argument)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    browser = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
    border_width, border_height = browser.execute_script("return [outerWidth - innerWidth, outerHeight - innerHeight]")
    browser.set_window_size(VIEWPORT_WIDTH + border_width, VIEWPORT_HEIGHT + border_height)
    return browser
