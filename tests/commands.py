"""Running bundles through `monai.bundle run`, and reading their outputs."""

import csv
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from pydoc import locate

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

from sshnn_components.errors import InputError
from sshnn_components.files import read_json

BUNDLES = Path(__file__).resolve().parents[1] / "bundles"
#: Settings that make a training step fast.
TINY_SETTINGS = {
    "network_def::widths": [8, 24],
    "batches::crop": 32,
    "batches::labelled_batch_size": 2,
    "batches::unlabelled_batch_size": 2,
}


def get_config_paths(bundle, *names):
    return [str(BUNDLES / bundle / "configs" / f"{name}.json") for name in names or ["train"]]


def get_handler_id(bundle, handler_class):
    """Return the config id of `bundle`'s training handler of `handler_class`."""
    handlers = read_json(BUNDLES / bundle / "configs/train.json")["train"]["handlers"]
    (index,) = (index for index, handler in enumerate(handlers) if locate(handler["_target_"]) is handler_class)
    return f"train::handlers::{index}"


def run_bundle(bundle, *names, **settings):
    """Run the configs `names` in this process, as `python -m monai.bundle run` does. `bundle` is a name or a path."""
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    monai.bundle.run(config_file=get_config_paths(bundle, *names), **settings)


def build_command_line(bundle, name, *arguments):
    return [
        sys.executable,
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        *get_config_paths(bundle, name),
        *map(str, arguments),
    ]


def run_subprocess(bundle, name, *arguments, cwd=None):
    return subprocess.run(build_command_line(bundle, name, *arguments), capture_output=True, text=True, cwd=cwd)


@contextmanager
def expect_error(*fragments, error_type=InputError):
    """Expect an `error_type`, also as the cause of MONAI's RuntimeError, whose message has all `fragments`."""
    with pytest.raises((error_type, RuntimeError)) as caught:
        yield
    error = caught.value
    while not isinstance(error, error_type):
        assert error.__cause__ is not None, f"not a {error_type.__name__}: {error!r}"
        error = error.__cause__
    for fragment in fragments:
        assert fragment in str(error)


def read_table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def read_voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def compute_dice(first, second):
    assert first.shape == second.shape
    values = np.setdiff1d(np.union1d(first, second), [0])
    assert len(values), "both masks are empty"
    return np.mean(
        [2 * ((first == v) & (second == v)).sum() / ((first == v).sum() + (second == v).sum()) for v in values]
    )


def read_weights(run_directory):
    return torch.load(run_directory / "models/model.pt", weights_only=True)


def have_same_weights(first, second):
    first, second = read_weights(first), read_weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
