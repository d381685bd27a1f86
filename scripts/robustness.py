"""The shipped weights' test Dice on perturbed images, and their agreement between two sizes of CAMUS.

    python -m scripts.robustness DATA

DATA holds acdc/, camus/ and camus_native/.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from scripts.commands import BUNDLES
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.inference import Segmenter
from sshnn_components.io import Scan, read_scan
from sshnn_components.metrics.overlap import compute_mean_dice
from sshnn_components.workflows import load_bundle

Pair = tuple[Scan, np.ndarray]  # an image, and its classes
_CLASS_COUNT = 4


def _apply_spatial_transform(
    pair: Pair, transform: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    fractions = [transform((pair[1] == index).astype(np.float32)) for index in range(_CLASS_COUNT)]
    return transform(pair[0].array.astype(np.float32)), np.argmax(fractions, axis=0)


def rotate_pair(pair: Pair, degrees: float) -> Pair:
    """Return `pair` rotated in plane by `degrees`."""
    image, labels = _apply_spatial_transform(pair, partial(ndimage.rotate, angle=degrees, order=1))
    return Scan(image, pair[0].affine), labels


def resample_pair(pair: Pair, zoom: float) -> Pair:
    """Return `pair` with its in-plane size multiplied by `zoom`, over the same field of view."""
    zooms = (zoom, zoom, 1)[: pair[1].ndim]
    image, labels = _apply_spatial_transform(
        pair, partial(ndimage.zoom, zoom=zooms, order=1, grid_mode=True, mode="nearest")
    )
    return Scan(image, pair[0].affine * [*np.divide(pair[1].shape, image.shape)[:2], 1, 1]), labels


def adjust_gamma(pair: Pair, gamma: float) -> Pair:
    """Return `pair` with its intensities raised to the power `gamma`."""
    return Scan(pair[0].array.clip(0).astype(np.float32) ** gamma, pair[0].affine), pair[1]


def mirror_pair(pair: Pair) -> Pair:
    """Return `pair` flipped along its first axis."""
    return Scan(pair[0].array[::-1], pair[0].affine), pair[1][::-1]


def add_bias_field(pair: Pair) -> Pair:
    """Return `pair` with a gain that rises from 1 in one corner to 3 in the opposite one."""
    ramp = np.add.outer(*(np.linspace(0, 0.5, size) for size in pair[1].shape[:2]))
    return Scan((pair[0].array.T * 3**ramp.T).T, pair[0].affine), pair[1]


def read_labelled_pairs(data_directory: Path, split: str | None = None) -> Iterator[tuple[str, Pair]]:
    """Yield the name and the pair of each labelled ED and ES file of `split`, or of all splits."""
    catalogue, splits = split_data_set(data_directory)
    for record in catalogue.scans:
        if record.label_path and record.phase and (split is None or record.patient in splits.patients[split]):
            yield record.name, (read_scan(record.source), read_scan(record.label_path).array.astype(np.uint8))


def predict_mask(segmenter: Segmenter, scan: Scan) -> np.ndarray:
    """Return the class indices that `segmenter` predicts for `scan`, in the shape of its array."""
    return segmenter(scan).classes.reshape(scan.array.shape)


def score_pairs(segmenter: Segmenter, pairs: Iterator[Pair]) -> float:
    """Return the mean Dice of `segmenter` over `pairs`."""
    return float(
        np.mean([compute_mean_dice(predict_mask(segmenter, scan), labels, _CLASS_COUNT) for scan, labels in pairs])
    )


def main(data_directory: Path) -> None:
    for bundle, name, degrees in (("acdc_ssl", "acdc", 35), ("camus_retrain", "camus", 10)):
        segmenter = load_bundle(BUNDLES / bundle).segmenter
        pairs = dict(read_labelled_pairs(data_directory / name, "test")).values()
        perturbations = {
            "unchanged": lambda pair: pair,
            f"rotated by {degrees}°": partial(rotate_pair, degrees=degrees),
            "resampled to 0.7 of the size": partial(resample_pair, zoom=0.7),
            "gamma 0.7": partial(adjust_gamma, gamma=0.7),
            "gamma 1.5": partial(adjust_gamma, gamma=1.5),
            "gamma 2.5": partial(adjust_gamma, gamma=2.5),
            "bias field": add_bias_field,
            "mirrored": mirror_pair,
        }
        for title, perturb in perturbations.items():
            print(f"{bundle}, {title}: {score_pairs(segmenter, map(perturb, pairs)):.4f}", flush=True)

    agreement = []
    for name, (scan, _) in read_labelled_pairs(data_directory / "camus_native"):
        small = predict_mask(segmenter, read_scan(data_directory / "camus" / f"{name}.nii.gz"))
        large = predict_mask(segmenter, scan)
        downsampled = ndimage.zoom(large, np.divide(small.shape, large.shape), order=0, grid_mode=True, mode="nearest")
        agreement.append(compute_mean_dice(small, downsampled, _CLASS_COUNT))
    print(f"Dice between the masks of {len(agreement)} images at both sizes: {np.mean(agreement):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
