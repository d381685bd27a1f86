"""The region of interest (ROI): the rows and columns around a scan's heart, in which the network runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sshnn_components.anatomy import Anatomy
from sshnn_components.inference.components import find_spurious_components
from sshnn_components.inference.prediction import Box, Prediction
from sshnn_components.inference.tta import TTAPredictor, TTATransform, zoom_samples
from sshnn_components.masks import compute_bounding_box
from sshnn_components.transforms.grid import argmax_classes

_MARGIN = 6  # pixels
_ENLARGEMENT = 16  # pixels on each side


@dataclass(frozen=True)
class RoiLocator:
    """Finds and enlarges the ROI of one scan. Flipping the scan flips the ROI exactly.

    Args:
        predictor: runs the network.
        full_box: the rows and columns of the whole image.
        min_size: the ROI's minimum height and width in pixels.
    """

    predictor: TTAPredictor
    full_box: Box
    min_size: int

    def locate_heart(self, frame: Tensor, zoom: float, anatomy: Anatomy) -> Box:
        """Return the ROI around the structures of `anatomy` in some slices of a (Z, H, W) `frame`, seen at `zoom`."""
        predictor = self.predictor
        samples = predictor.make_samples(frame[None])
        sample_count = len(samples)
        stride = max(min(2, sample_count // 3), sample_count // 24, 1)
        indices = [
            index for index in range(sample_count) if min(index, sample_count - 1 - index) % stride == stride // 2
        ]
        samples = zoom_samples(samples[indices], zoom)
        (probabilities,) = predictor.group_by_frame(predictor.predict_probabilities(samples, TTATransform()), 1)
        classes = argmax_classes(probabilities)
        foreground = classes > 0
        if all(structure.single_component for structure in anatomy.structures):
            image = predictor.group_by_frame(samples, 1)[0, :, predictor.context_slice_count]
            foreground &= ~find_spurious_components(foreground, classes, image.cpu().numpy())
        if not (heart_box := compute_bounding_box(foreground)):
            return self.full_box
        scales = np.divide(frame.shape[1:], classes.shape[1:])
        box = tuple(
            slice(math.floor(span.start * scale + 1e-6), math.ceil(span.stop * scale - 1e-6))
            for span, scale in zip(heart_box[1:], scales, strict=True)
        )
        return self._pad_box(box, _MARGIN)

    def enlarge_if_cropping(self, roi: Box, predictions: Iterable[Prediction]) -> Box:
        """Return a larger ROI if a structure in `predictions` reaches an inner border of `roi`, or else `roi`."""
        foreground = np.any([prediction.classes for prediction in predictions], axis=(0, 1))
        for axis, (span, limit) in enumerate(zip(roi, self.full_box, strict=True)):
            borders = [index for index, is_inner in ((0, span.start > 0), (-1, span.stop < limit.stop)) if is_inner]
            if foreground.take(borders, axis).any():
                return self._pad_box(roi, _ENLARGEMENT)
        return roi

    def _pad_box(self, box: Box, margin: int) -> Box:
        """Add `margin` to `box`, round its sizes up to ones that the network takes, and shift it into the image."""
        spans, divisor = [], self.predictor.size_divisor
        for dim, span, limit in zip((-2, -1), box, self.full_box, strict=True):
            size = max(span.stop - span.start + 2 * margin, self.min_size)
            size = min(math.ceil(size / divisor) * divisor, limit.stop)
            start = (span.start + span.stop - size + (dim in self.predictor.orientation.flip_dims)) // 2
            start = min(max(start, 0), limit.stop - size)
            spans.append(slice(start, start + size))
        return tuple(spans)
