"""How much the shipped MRI model's results depend on things that should not matter.

    python -m scripts.stability orientation DATA
    python -m scripts.stability fast_pass DIRECTORY

orientation: the change in each EF when the stacks of ACDC's validation and test patients, in DATA/acdc, are flipped,
rotated or given noise.
fast_pass: the masks and peak rates of the cines in DIRECTORY, against those with the accurate pass in every frame.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.comparison import list_labelled_scans
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.grouping import group_by
from sshnn_components.inference import Segmenter
from sshnn_components.io import Scan, read_scan
from sshnn_components.metrics.overlap import compute_mean_dice
from sshnn_components.protocols.derived import TIMING_COLUMNS
from sshnn_components.workflows import load_bundle

_EF_COLUMNS = ("lv_ef_percent", "rv_ef_percent")
_NOISE_FRACTION = 0.01  # of the 99.5th percentile


def add_noise(array: np.ndarray) -> np.ndarray:
    """Return `array` with seeded Gaussian noise."""
    return array + np.random.default_rng(0).normal(0, _NOISE_FRACTION * np.percentile(array, 99.5), array.shape)


#: ACDC's pixels are square, so a quarter turn needs no other affine.
PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "in-plane flip": partial(np.flip, axis=0),
    "reversed slice order": partial(np.flip, axis=2),
    "quarter turn": np.rot90,
    "half turn": partial(np.rot90, k=2),
    "1 % noise": add_noise,
}


def measure_case(segmenter: Segmenter, scans: Sequence[tuple[ScanRecord, Scan]]) -> tuple[dict[str, Any], np.ndarray]:
    """Return the measurements of one case's `scans`, and the (X, Y, Z, T) classes of the first."""
    segmentations = [segmenter(scan) for _, scan in scans]
    members = [
        (record, segmenter.measure_scan(segmentation, scan, record))
        for segmentation, (record, scan) in zip(segmentations, scans, strict=True)
    ]
    return segmenter.protocol.measurements.measure_case(members).values, segmentations[0].classes


def report_orientation(segmenter: Segmenter, data_directory: Path) -> None:
    """Print the mean and the largest change in each EF under each of `PERTURBATIONS`."""
    records = [record for record in list_labelled_scans(data_directory / "acdc", "validation", "test") if record.phase]
    cases = [
        [(record, read_scan(record.source)) for record in group]
        for group in group_by(records, lambda record: record.patient)
    ]

    def measure_efs(perturb: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        perturbed = ([(record, replace(scan, array=perturb(scan.array))) for record, scan in case] for case in cases)
        rows = (measure_case(segmenter, scans)[0] for scans in perturbed)
        return np.array([[row[column] for column in _EF_COLUMNS] for row in rows])

    expected = measure_efs(np.asarray)
    for title, perturb in PERTURBATIONS.items():
        changes = np.abs(measure_efs(perturb) - expected)
        for column, values in zip(_EF_COLUMNS, changes.T, strict=True):
            print(f"{title}, {column}: mean {values.mean():.2f}, largest {values.max():.2f}", flush=True)


def report_fast_pass(segmenter: Segmenter, directory: Path, stride: int) -> None:
    """Print the mean Dice and the mean changes in the measurements, for every `stride`th cine in `directory`."""
    reference = replace(segmenter, inferer=replace(segmenter.inferer, fast_zoom=None))
    dice, rows = [], []
    for path in sorted(directory.glob("*.nii*"))[::stride]:
        scans = [(ScanRecord(path, path.name, path.name, path.name), read_scan(path))]
        (values, classes), (expected_values, expected_classes) = (
            measure_case(model, scans) for model in (segmenter, reference)
        )
        dice.append(compute_mean_dice(classes, expected_classes, segmenter.anatomy.num_classes))
        rows.append((values, expected_values))
    print(f"Dice over all frames of {len(rows)} cines: {np.mean(np.array(dice)):.3f}")
    for column in (*_EF_COLUMNS, *TIMING_COLUMNS):
        pairs = [
            (values[column], expected[column])
            for values, expected in rows
            if values.get(column) and expected.get(column)
        ]
        if pairs:
            changes, expected = np.abs(np.subtract(*np.transpose(pairs))), np.transpose(pairs)[1]
            print(f"{column}: mean change {changes.mean():.2f}, or {100 * np.abs(changes / expected).mean():.1f} %")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["orientation", "fast_pass"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--stride", type=int, default=1, help="use only every so many cines")
    options = parser.parse_args()
    shipped = load_bundle("acdc_ssl").segmenter
    if options.command == "orientation":
        report_orientation(shipped, options.directory)
    else:
        report_fast_pass(shipped, options.directory, options.stride)
