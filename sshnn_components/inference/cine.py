"""Two-pass segmentation of a cine: a fast pass over every frame, and an accurate one over the measured frames."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sshnn_components.anatomy import Anatomy
from sshnn_components.inference.prediction import NOISE_FLOOR, Box, Prediction, clean_prediction
from sshnn_components.inference.roi import RoiLocator
from sshnn_components.inference.tta import TTAPredictor, TTATransform, resize_samples
from sshnn_components.masks import compute_bounding_box
from sshnn_components.transforms.grid import argmax_classes

_PROBE_STRIDE = 4  # a slice without foreground in every fourth frame is skipped in the others
_MAX_ROUND_COUNT = 4
#: Of the largest volume. The table selects ED and ES on the file's grid, where nearly equal frames can change order.
_TIE_FRACTION = 0.005
_PROBABILITY_OFFSET = 0.02  # added before a logarithm, so that two confident passes have no residual


@dataclass(frozen=True)
class CineRefiner:
    """Segments a cine with one low-resolution pass, and replaces the measured frames by accurate predictions.

    The measured frames are the key frames, and those of the largest and the smallest LV. The residual between the two
    passes there is added to the other frames' log-probabilities, interpolated by LV volume. Volume curves therefore
    pass through the measured volumes without a step. Frames that are then extreme, or nearly, are measured too.

    Args:
        predictor: runs a 2D network.
        locator: enlarges the ROI.
        anatomy: the network's structures. Without an LV, the total foreground selects the frames.
        zoom: the scale of the fast pass.
        predict_accurately: maps (T, Z, h, w) frames to (T, Z, C, h, w) probabilities.
    """

    predictor: TTAPredictor
    locator: RoiLocator
    anatomy: Anatomy
    zoom: float
    predict_accurately: Callable[[Tensor], Tensor]

    def predict_frames(self, frames: Tensor, roi: Box, key_frames: Collection[int]) -> Iterator[Prediction]:
        """Yield a `Prediction` for each of (T, Z, H, W) `frames`, within `roi` or an enlargement of it."""
        cropped = frames[:, :, *roi]
        fast = self._predict_fast(cropped)
        fast_volumes = volumes = self._measure_volumes(fast)
        measured: dict[int, Prediction] = {}
        for _ in range(_MAX_ROUND_COUNT):
            # The fast pass alone is too noisy to show ties.
            extreme_indices = _find_extreme_frames(volumes, _TIE_FRACTION if measured else 0)
            if not (indices := sorted({*extreme_indices, *key_frames} - measured.keys())):
                break
            for index, probabilities in zip(indices, self.predict_accurately(cropped[indices]), strict=True):
                measured[index] = clean_prediction(probabilities, cropped[index], roi, self.anatomy)
            if (enlarged_roi := self.locator.enlarge_if_cropping(roi, measured.values())) != roi:
                yield from self.predict_frames(frames, enlarged_roi, key_frames)
                return
            corrected, box = _add_residuals(fast, fast_volumes, measured)
            volumes = self._measure_volumes(corrected)
        box_roi = tuple(
            slice(outer.start + span.start, outer.start + span.stop) for outer, span in zip(roi, box, strict=True)
        )
        for index, (probabilities, frame) in enumerate(zip(corrected, cropped, strict=True)):
            yield measured.get(index) or clean_prediction(probabilities, frame[:, *box], box_roi, self.anatomy)

    def _predict_fast(self, frames: Tensor) -> Tensor:
        """Return the (T, Z, C, h', w') probabilities of (T, Z, h, w) `frames` at about `zoom` times their size."""
        divisor = self.predictor.size_divisor
        size = [max(round(self.zoom * length / divisor), 1) * divisor for length in frames.shape[2:]]
        samples = self.predictor.make_samples(resize_samples(frames, size)).unflatten(0, frames.shape[:2])
        probabilities = samples.new_zeros(*frames.shape[:2], self.anatomy.num_classes, *size)
        probabilities[:, :, 0] = 1
        is_probe = (torch.arange(len(frames), device=frames.device) % _PROBE_STRIDE == 0)[:, None]
        selected = is_probe.expand(frames.shape[:2])
        probabilities[selected] = self.predictor.predict_probabilities(samples[selected], TTATransform())
        has_foreground = probabilities[::_PROBE_STRIDE, :, 0].amin(dim=(0, 2, 3)) < 1 - NOISE_FLOOR
        if (selected := ~is_probe & has_foreground).any():
            probabilities[selected] = self.predictor.predict_probabilities(samples[selected], TTATransform())
        return probabilities

    def _measure_volumes(self, probabilities: Tensor) -> np.ndarray:
        """Return the (T,) pixel counts of the LV, or of all structures, in (T, Z, C, h, w) `probabilities`."""
        lv_index = self.anatomy.get_class_index("lv")
        frames = (argmax_classes(frame) for frame in probabilities)
        return np.array([np.count_nonzero(classes == lv_index if lv_index else classes) for classes in frames])


def _find_extreme_frames(volumes: np.ndarray, tie_fraction: float) -> list[int]:
    """Return the indices of the largest and the smallest nonzero `volumes`, and of those within `tie_fraction`."""
    nonzero_volumes, margin = np.where(volumes > 0, volumes, np.inf), tie_fraction * volumes.max()
    is_tied = (volumes > volumes.max() - margin) | (nonzero_volumes < nonzero_volumes.min() + margin)
    return [int(volumes.argmax()), int(nonzero_volumes.argmin()), *np.flatnonzero(is_tied).tolist()]


def _add_residuals(fast: Tensor, volumes: np.ndarray, measured: dict[int, Prediction]) -> tuple[Tensor, Box]:
    """Return every frame's corrected (T, Z, C, h, w) probabilities around the foreground, and their box in the ROI.

    Args:
        fast: the (T, Z, C, h', w') probabilities of the fast pass.
        volumes: the (T,) LV volumes in `fast`.
        measured: the accurate predictions, by frame index.
    """
    accurate = torch.stack([prediction.probabilities for prediction in measured.values()])
    size = accurate.shape[3:]
    background = torch.minimum(resize_samples(fast[:, :, :1].amin(dim=0), size), accurate[:, :, :1].amin(dim=0))
    box = compute_bounding_box((background[:, 0] < 0.5).cpu().numpy(), margin=3)[1:] or (slice(0, 1),) * 2
    logits = torch.stack([resize_samples((frame + _PROBABILITY_OFFSET).log_(), size)[..., *box] for frame in fast])
    residuals = (accurate[..., *box] + _PROBABILITY_OFFSET).log_().sub_(logits[list(measured)])
    weights = residuals.new_tensor(_compute_interpolation_weights(volumes, list(measured)))
    for frame, frame_weights in zip(logits, weights, strict=True):
        frame.add_(torch.tensordot(frame_weights, residuals, 1)).exp_().sub_(_PROBABILITY_OFFSET).clamp_min_(1e-6)
        frame.div_(frame.sum(dim=1, keepdim=True))
    return logits, box


def _compute_interpolation_weights(volumes: np.ndarray, measured_indices: list[int]) -> np.ndarray:
    """Return the (T, M) weights that interpolate linearly, by `volumes`, between the M `measured_indices`."""
    positions = volumes + np.arange(len(volumes)) / len(volumes)  # distinct, so that each measured frame is a knot
    order = positions[measured_indices].argsort()
    knots = positions[measured_indices][order]
    return np.column_stack([np.interp(positions, knots, order == column) for column in range(len(knots))])
