"""Scores of a predicted mask against its label."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from sshnn_components.masks import compute_bounding_box

OVERLAP_METRICS = ("dice", "iou", "sensitivity")
DISTANCE_METRICS = ("asd_mm", "hd_mm", "hd95_mm")


def compute_overlap_scores(predicted: np.ndarray, expected: np.ndarray) -> dict[str, float | None] | None:
    """Return the Dice, IoU and sensitivity of boolean `predicted` against `expected`, or None if both are empty."""
    intersection, predicted_count, expected_count = (
        int(np.count_nonzero(mask)) for mask in (predicted & expected, predicted, expected)
    )
    if not predicted_count + expected_count:
        return None
    return {
        "dice": 2 * intersection / (predicted_count + expected_count),
        "iou": intersection / (predicted_count + expected_count - intersection),
        "sensitivity": intersection / expected_count if expected_count else None,
    }


def compute_surface_distances(
    predicted: np.ndarray, expected: np.ndarray, spacing: Sequence[float]
) -> dict[str, float]:
    """Return symmetric surface distances between the masks `predicted` and `expected`, of voxel size `spacing` in mm.

    ASD is the mean over the points of both surfaces. HD and HD95 are the maximum of both directions, as in MONAI.
    If one mask is empty, all three are the image's diagonal, their upper bound. Axes of length 1 are ignored.
    """
    axis_spacing = np.array([size for size, length in zip(spacing, expected.shape, strict=True) if length > 1])
    predicted, expected = predicted.squeeze(), expected.squeeze()
    if not (predicted.any() and expected.any()):
        return dict.fromkeys(DISTANCE_METRICS, float(np.linalg.norm(axis_spacing * expected.shape)))
    box = compute_bounding_box(predicted | expected)
    first, second = (
        np.argwhere(mask[box] & ~ndimage.binary_erosion(mask[box])) * axis_spacing for mask in (predicted, expected)
    )
    directions = [KDTree(second).query(first)[0], KDTree(first).query(second)[0]]
    return {
        "asd_mm": float(np.concatenate(directions).mean()),
        "hd_mm": float(max(distances.max() for distances in directions)),
        "hd95_mm": float(max(np.percentile(distances, 95) for distances in directions)),
    }


def compute_mean_dice(predicted: np.ndarray, expected: np.ndarray, num_classes: int) -> float | None:
    """Return the mean Dice over the foreground classes below `num_classes` that `predicted` or `expected` has."""
    scores = [compute_overlap_scores(predicted == index, expected == index) for index in range(1, num_classes)]
    present = [score["dice"] or 0.0 for score in scores if score]
    return float(np.mean(present)) if present else None


def compute_confusion_matrix(annotated: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Return (num_classes, num_classes) counts of voxels with class i in `annotated` and j in `predicted`.

    Unannotated voxels are not counted.
    """
    pairs = (annotated.astype(int) * num_classes + predicted)[annotated < num_classes]
    return np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, num_classes)


def compute_agreement(predicted: Sequence[float], expected: Sequence[float]) -> dict[str, float | None]:
    """Return the error statistics and the correlation of one measurement's `predicted` and `expected` values."""
    errors = np.subtract(predicted, expected)
    has_variance = len(errors) > 2 and np.ptp(predicted) > 0 and np.ptp(expected) > 0
    return {
        "cases": len(errors),
        "mean_absolute_error": float(np.abs(errors).mean()),
        "bias": float(errors.mean()),
        "error_sd": float(errors.std(ddof=1)) if len(errors) > 1 else None,
        "correlation": float(np.corrcoef(predicted, expected)[0, 1]) if has_variance else None,
    }
