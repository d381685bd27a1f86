"""Detecting labels that do not belong to their images."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import ndimage

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.datasets.cache import CachedVolume, PreparedScan
from sshnn_components.grouping import group_by
from sshnn_components.masks import compute_bounding_box

#: `python -m scripts.label_checks` counts the correct and the corrupted labels that these limits refuse.
_MIN_STACK_CORRELATION, _MIN_SLICE_CORRELATION = -0.25, -0.45  # one slice, as in echo, is noisier
_MIN_EXCHANGE_GAIN = 0.02
_MAX_MISPLACED_DICE, _MAX_MISPLACED_FOREGROUND_DICE = 0.75, 0.6
_MIN_MIRROR_GAIN = 0.15
_MIRROR_AXES = (0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2))
_MIN_CONTRAST_RATIO = 0.5
_MIN_MODEL_CONTRAST = 0.5
_MIN_CHANGED_VOXELS = 50
_MARGIN = 6  # pixels of background around the structures


def _get_region(foreground: np.ndarray) -> tuple[slice, ...]:
    slices, *in_plane = compute_bounding_box(foreground)
    return slices, *(slice(max(span.start - _MARGIN, 0), span.stop + _MARGIN) for span in in_plane)


def compute_change_correlation(first: CachedVolume, second: CachedVolume) -> float:
    """Correlate the change of intensity between two frames of one heart with the change that their labels predict.

    Each class predicts its mean intensity where both labels agree. The result is positive if the labels fit, whatever
    the contrast and the contouring convention, and changes sign if they are exchanged. It is 0 without evidence.
    """
    common_classes = sorted(set(first.classes) & set(second.classes))
    if not common_classes:
        return 0.0
    class_map = np.zeros(IGNORE_INDEX + 1, np.uint8)
    class_map[[*common_classes, IGNORE_INDEX]] = [*common_classes, IGNORE_INDEX]
    labels = class_map[np.stack([first.labels, second.labels])]
    foreground = (labels > 0) & (labels < IGNORE_INDEX)
    region = _get_region(foreground.any(axis=0))
    labels, foreground = labels[:, *region], foreground[:, *region]
    images = np.stack([first.images[region], second.images[region]]).astype(np.float32)
    is_valid = (labels < IGNORE_INDEX).all(axis=0) & foreground.any(axis=(2, 3), keepdims=True).all(axis=0)
    is_stable = is_valid & (labels[0] == labels[1])
    is_near = ndimage.maximum_filter(foreground.any(axis=0), (1, 5, 5))
    means = np.full(IGNORE_INDEX + 1, np.nan)
    for class_index in (0, *common_classes):
        if (mask := is_stable & is_near & (labels[0] == class_index)).any():
            means[class_index] = images[:, mask].mean()
    expected, actual = means[labels[0]] - means[labels[1]], images[0] - images[1]
    is_changed = is_valid & ~is_stable & np.isfinite(expected)
    expected, actual = expected[is_changed], (actual - np.median(actual))[is_changed]
    norm = np.linalg.norm(expected) * np.linalg.norm(actual)
    return float(expected @ actual / norm) if norm and len(actual) >= _MIN_CHANGED_VOXELS else 0.0


def pair_labelled_frames(scans: Sequence[PreparedScan]) -> Iterator[tuple[tuple[PreparedScan, CachedVolume], ...]]:
    """Yield, for each patient, view and shape, the two labelled frames whose common structures differ most in size."""
    frames = [(scan, volume) for scan in scans for volume in scan.volumes if volume.classes]
    for group in group_by(frames, lambda frame: (frame[1].patient, frame[0].record.view, frame[1].images.shape)):
        if len(group) > 1:
            common_classes = list(set.intersection(*(set(volume.classes) for _, volume in group)))
            if len(group) > 2:
                group.sort(key=lambda frame: np.isin(frame[1].labels, common_classes).sum())
            yield group[0], group[-1]


def are_exchanged(
    first: CachedVolume, second: CachedVolume, predictions: Mapping[CachedVolume, np.ndarray] | None = None
) -> bool:
    """Return whether the labels of two frames fit each other's images.

    Weak evidence from the intensities suffices if both labels also match the other frame's (Z, H, W) `predictions`
    well, and better than their own.
    """
    correlation = compute_change_correlation(first, second)
    if correlation < (_MIN_STACK_CORRELATION if first.slice_count > 1 else _MIN_SLICE_CORRELATION):
        return True
    if correlation >= 0 or not predictions or first not in predictions or second not in predictions:
        return False
    for volume, other in ((first, second), (second, first)):
        labels = np.where(volume.labels == IGNORE_INDEX, 0, volume.labels)
        masks = (predictions[frame] * np.isin(predictions[frame], volume.classes) for frame in (volume, other))
        dice, exchanged_dice = (_compute_dice(labels, mask) for mask in masks)
        if exchanged_dice < max(_MAX_MISPLACED_DICE, dice + _MIN_EXCHANGE_GAIN):
            return False
    return True


def find_exchanged_labels(
    scans: Sequence[PreparedScan], predictions: Mapping[CachedVolume, np.ndarray] | None = None
) -> Iterator[str]:
    """Yield an error message for each pair of frames in `scans` for which `are_exchanged` holds."""
    for pair in pair_labelled_frames(scans):
        if are_exchanged(pair[0][1], pair[1][1], predictions):
            first, second = (describe_frame(*frame) for frame in pair)
            yield f"the labels of {first} and {second} each fit the other's image: are ED and ES exchanged?"


def describe_frame(scan: PreparedScan, volume: CachedVolume) -> str:
    """Return the scan's name, with the frame number if it is a cine."""
    return scan.record.name + (f" frame {volume.frame_index + 1}" if len(scan.volumes) > 1 else "")


def compute_contrast(image: np.ndarray, mask: np.ndarray) -> float:
    """Return the fraction of the intensity variance around the (Z, H, W) `mask` that its classes explain."""
    region = ndimage.maximum_filter(mask > 0, (1, 7, 7))
    classes, values = mask[region], image[region].astype(np.float64)
    if not (len(values) and values.var()):
        return 0.0
    means = np.bincount(classes, values) / np.bincount(classes).clip(1)
    return float(means[classes].var() / values.var())


def _compute_dice(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the Dice over all classes together, in the slices in which `labels` has foreground."""
    slices = labels.any(axis=(1, 2))
    labels, predicted = labels[slices], predicted[slices]
    total = int(np.count_nonzero(labels) + np.count_nonzero(predicted))
    return float(2 * np.count_nonzero(labels[labels == predicted]) / max(1, total))


def is_misplaced(volume: CachedVolume, predicted: np.ndarray) -> bool:
    """Return whether the (Z, H, W) `predicted` classes show that the label of `volume` does not belong to its image.

    A low Dice alone could be a weak model's. So either a mirrored copy of the label must match the prediction, or the
    image's intensities must support the prediction and not the label.
    """
    labels = np.where(volume.labels == IGNORE_INDEX, 0, volume.labels)
    predicted = np.where(np.isin(predicted, volume.classes), predicted, 0)
    comparable = np.where(volume.labels == IGNORE_INDEX, 0, predicted)
    if not volume.classes or (dice := _compute_dice(labels, comparable)) >= _MAX_MISPLACED_DICE:
        return False
    mirrored_dice = max(_compute_dice(np.flip(labels, axes), predicted) for axes in _MIRROR_AXES)
    if mirrored_dice > max(_MAX_MISPLACED_DICE, dice + _MIN_MIRROR_GAIN):
        return True
    comparable = comparable * labels.any(axis=(1, 2), keepdims=True)
    label_contrast, predicted_contrast = (compute_contrast(volume.images, mask) for mask in (labels, comparable))
    is_supported = (
        predicted_contrast > _MIN_MODEL_CONTRAST and label_contrast < _MIN_CONTRAST_RATIO * predicted_contrast
    )
    return is_supported and _compute_dice(labels > 0, comparable > 0) < _MAX_MISPLACED_FOREGROUND_DICE
