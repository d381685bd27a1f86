"""Finding the sector on an ultrasound screen, and which way it points."""

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import ConvexHull

_COARSE_SIZE = 128  # the sector is found at this many pixels along the longer side
_THRESHOLD_FRACTIONS = (0.002, 0.01, 0.02, 0.04, 0.08, 0.15)  # of the intensity range
_MIN_BRIDGE_WIDTH = 5  # coarse pixels. A banner that touches the sector over less is not part of it.
_MIN_CONTRAST = 0.05  # of the frame's intensity range, which must remain once text is removed
_MAX_FLAT_FRACTION = 0.4  # of a sector's bright pixels. Speckle is not flat, and a dialog box is.


def find_sector(frames: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (H, W) mask of the sector in (T, H, W) `frames`, and the relative area of a second one, if any.

    The mask excludes text and banners, and is empty for a screen without a sector. A margin that is not quite black
    forms a rectangle, so the threshold rises until the largest component has the shape of a fan.
    """
    mean = _average_moving_pixels(frames)
    opened = ndimage.grey_opening(mean, size=2 * (max(mean.shape) // 130) + 3)
    scale = min(1, _COARSE_SIZE / max(mean.shape))
    tissue = _resize_image(opened, tuple(max(1, round(size * scale)) for size in mean.shape))
    low, high = np.percentile(tissue, [0.5, 99.5])
    candidates = []
    for threshold_fraction in _THRESHOLD_FRACTIONS:
        foreground = tissue > low + threshold_fraction * (high - low)
        component, others = _find_components(foreground)
        if component.sum() < 0.02 * component.size:
            break
        hull = _fill_convex_hull(component)
        is_fan = hull.sum() < 0.88 * hull.any(axis=0).sum() * hull.any(axis=1).sum()
        is_clean = (
            foreground[~hull].sum() < 0.01 * foreground.size
            or ndimage.binary_fill_holes(component).sum() > 0.85 * hull.sum()
        )
        candidates.append((is_fan and is_clean, hull, component, others))
        if is_fan and is_clean:
            break
    no_sector = np.zeros(mean.shape, bool), 0.0
    if not candidates or high - low < _MIN_CONTRAST * np.percentile(mean, 99.9):
        return no_sector
    _, hull, component, others = max(candidates, key=lambda candidate: candidate[0])
    bright = tissue > low + _THRESHOLD_FRACTIONS[-2] * (high - low)
    if _measure_flat_fraction(mean, component & bright, high - low) > _MAX_FLAT_FRACTION:
        return no_sector
    adjacent = [other for other in others if (other & hull).sum() < other.sum() / 2]
    dilated = ndimage.binary_dilation(hull, np.ones((3, 3)), iterations=2)
    for other in adjacent:
        dilated &= ~ndimage.binary_dilation(other, np.ones((3, 3)))
    text = _find_text(frames[0], dilated & bright)
    second_fraction = max(
        (other.sum() / component.sum() for other in adjacent if min(map(np.ptp, other.nonzero())) > 24), default=0
    )
    return (_resize_image(dilated, mean.shape) > 0.4) & ~text, float(second_fraction)


def _measure_flat_fraction(image: np.ndarray, coarse_region: np.ndarray, intensity_range: float) -> float:
    """Return the fraction of `coarse_region` in which `image` has no texture, as in a panel of a user interface.

    It is the larger of two: the pixels that are locally constant, and, for a noisy capture, those near the median.
    """
    stride = max(1, max(image.shape) // (2 * _COARSE_SIZE))
    image = image[::stride, ::stride]
    region = _resize_image(coarse_region, image.shape) > 0.5
    if not region.any():
        return 0.0
    is_constant = ndimage.morphological_gradient(image, 3)[region] < 0.01 * intensity_range
    is_near_median = np.abs(image[region] - np.median(image[region])) < 0.04 * intensity_range
    return float(max(is_constant.mean(), is_near_median.mean()))


def _average_moving_pixels(frames: np.ndarray) -> np.ndarray:
    """Return the mean of (T, H, W) `frames`, with static pixels set to 0 if any pixel changes."""
    sample = _replace_non_finite(frames[:: max(1, len(frames) // 12)])
    mean, motion = sample.mean(axis=0), np.ptp(sample, axis=0)
    mean -= np.percentile(mean[::2], 0.5)
    return mean * (motion > 0.02 * mean) if motion.any() else mean


def _find_text(frame: np.ndarray, bright: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask of text in `frame` outside the coarse mask `bright`, where a dark sector's edge is."""
    frame, component = _replace_non_finite(frame), _find_components(bright)[0]
    if not component.any():
        return np.zeros(frame.shape, bool)
    kernel_size = 2 * (max(frame.shape) // 130) + 3
    strokes = ndimage.white_tophat(frame, kernel_size) > 0.3 * np.ptp(frame)
    strokes &= ndimage.minimum_filter(frame, 2 * kernel_size + 1) < frame.min() + 0.06 * np.ptp(frame)
    strokes &= _resize_image(ndimage.binary_dilation(_fill_convex_hull(component), iterations=2), frame.shape) < 0.5
    return ndimage.maximum_filter(strokes, kernel_size)


def _replace_non_finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)


def _resize_image(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(Image.fromarray(image.astype(np.float32)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _find_components(foreground: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the largest component of `foreground` after opening, with its corners restored, and the next five."""
    labels, component_count = ndimage.label(
        ndimage.binary_opening(foreground, np.ones((_MIN_BRIDGE_WIDTH, _MIN_BRIDGE_WIDTH)))
    )
    if not component_count:
        return np.zeros_like(foreground), []
    largest, *others = (labels == 1 + index for index in np.argsort(-np.bincount(labels.ravel())[1:])[:6])
    removed = foreground & (labels == 0)
    return ndimage.binary_dilation(largest, np.ones((3, 3)), _MIN_BRIDGE_WIDTH // 2 + 1, mask=removed), others


def _fill_convex_hull(component: np.ndarray) -> np.ndarray:
    """Return the filled convex hull of the (H, W) mask `component`, which includes dark chambers and shadows."""
    half_planes = ConvexHull(np.argwhere(component & ~ndimage.binary_erosion(component))).equations
    rows, columns = np.arange(component.shape[0])[:, None], np.arange(component.shape[1])
    return np.all([row * rows + column * columns + offset < 1e-6 for row, column, offset in half_planes], axis=0)


def measure_taper(mask: np.ndarray) -> float:
    """Return the fill fraction of an (H, W) `mask`'s last third of rows minus its first. Upright is over 0.5."""
    widths = mask.mean(axis=1)
    third = max(1, len(widths) // 3)
    return float(widths[-third:].mean() - widths[:third].mean())


def find_upright_transform(sector: np.ndarray) -> tuple[bool, bool]:
    """Return whether to transpose a cropped (H, W) `sector` mask, and then rotate it by 180°, to put its apex on top.

    Echo files seldom have a meaningful orientation in their header. Without clear evidence nothing is rotated.
    """
    vertical, horizontal = measure_taper(sector), measure_taper(sector.T)
    transpose = abs(horizontal) > max(0.2, 2 * abs(vertical))
    return transpose, (horizontal if transpose else vertical) < -0.15
