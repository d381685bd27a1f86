import gc
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from scripts.browser import BINARY, DRIVER, open_browser
from sshnn_components import phantoms
from tests.commands import read_table, run_bundle

torch.set_num_threads(1)  # the tests run in parallel instead
os.environ["OMP_NUM_THREADS"] = "1"
multiprocessing.set_forkserver_preload(["monai.bundle", "sshnn_components.workflows"])  # imported once for all children


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would otherwise traverse them again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def build_once(tmp_path_factory):
    """Builds a directory once for all pytest workers, and redirects SSHNN_CACHE.

    With SSHNN_TEST_FIXTURES set to a directory, later pytest runs reuse what is built there.
    """
    base = tmp_path_factory.getbasetemp()
    base = Path(os.environ.get("SSHNN_TEST_FIXTURES") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    os.environ["SSHNN_CACHE"] = str(base / "cache")

    def build_directory(name, build):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                build(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return build_directory


@pytest.fixture(scope="session")
def camus(build_once):
    return build_once("camus", lambda root: phantoms.write_camus(root, patient_count=10))


@pytest.fixture(scope="session")
def acdc(build_once):
    return build_once("acdc", lambda root: phantoms.write_acdc(root, patient_count=8))


@pytest.fixture(scope="session")
def whole_hearts(build_once):
    return build_once(
        "whole_hearts", lambda root: [phantoms.write_mmwhs(root, 4, modality) for modality in ("mr", "ct")]
    )


@pytest.fixture(scope="session")
def mri_run(build_once, acdc):
    """A small model that segments the short-axis phantoms well."""
    settings = {
        "network_def::widths": [16, 24, 32],
        "batches::crop": 64,
        "batches::labelled_batch_size": 4,
        "batches::unlabelled_batch_size": 4,
    }
    return build_once(
        "mri_run",
        lambda root: run_bundle(
            "acdc_ssl", "train", "coarse", dataset_dir=acdc, output_dir=root, max_steps=350, **settings
        ),
    )


@pytest.fixture(scope="session")
def echo_run(build_once, camus):
    settings = {"network_def::widths": [16, 24, 32, 40], "grid::size": 64, "max_steps": 300}
    return build_once(
        "echo_run",
        lambda root: run_bundle(
            "camus_retrain", "train", "mean_teacher", "unet", dataset_dir=camus, output_dir=root, **settings
        ),
    )


@pytest.fixture
def segment(tmp_path):
    """Segments tmp_path/in into tmp_path/out, and returns the measurements by case."""

    def segment_inputs(bundle, **settings):
        run_bundle(bundle, "inference", **{"dataset_dir": tmp_path / "in", "output_dir": tmp_path / "out"} | settings)
        return {row["case"]: row for row in read_table(tmp_path / "out/measurements.csv")}

    return segment_inputs


@pytest.fixture(scope="session")
def real_data():
    if "SSHNN_DATA" not in os.environ:
        pytest.skip("set SSHNN_DATA to a directory with acdc/, camus/, camus_native/, hvsmr/ and sunnybrook_dicom/")
    return Path(os.environ["SSHNN_DATA"])


@pytest.fixture
def browser(tmp_path):
    if not (DRIVER and BINARY):
        pytest.skip("needs chromium and chromedriver on the PATH")
    with open_browser(tmp_path) as chrome:
        yield chrome
