"""One frame's class probabilities on the working grid, with clean-up and an uncertainty estimate."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sshnn_components.anatomy import Anatomy
from sshnn_components.inference.components import find_spurious_components
from sshnn_components.transforms.grid import argmax_classes

Box = tuple[slice, ...]

NOISE_FLOOR = 0.02  # foreground probabilities below this are ignored


@dataclass(frozen=True)
class Prediction:
    """One frame's result in a region of interest (ROI) of the working grid. Everything outside it is background.

    Args:
        probabilities: (Z, C, h, w).
        classes: (Z, h, w) argmax of `probabilities`.
        roi: the ROI's rows and columns.
        uncertainty: 1 − the Dice of `classes` that `probabilities` imply, averaged over structures.
        raw_uncertainty: the same, with the removed components counted as false negatives.
    """

    probabilities: Tensor
    classes: np.ndarray
    roi: Box
    uncertainty: float
    raw_uncertainty: float

    @property
    def most_uncertain_slice_index(self) -> int:
        return int((1 - self.probabilities.amax(dim=1)).sum(dim=(1, 2)).argmax())

    def pad_to_grid(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Zero-pad the ROI's (Z, h, w) `values` to the working grid's (Z, H, W) `shape`."""
        padded = np.zeros(shape, values.dtype)
        padded[:, *self.roi] = values
        return padded

    @property
    def origin(self) -> tuple[int, int]:
        """The ROI's first row and column."""
        return self.roi[0].start, self.roi[1].start

    def write_probabilities(self, output: Tensor) -> None:
        """Fill the (C, Z, H, W) tensor `output` with the probabilities on the whole working grid."""
        output[0], output[1:] = 1, 0
        output[:, :, *self.roi] = self.probabilities.transpose(0, 1)

    def pad_probabilities(self, shape: tuple[int, ...]) -> Tensor:
        """Return the (C, Z, H, W) probabilities on the whole working grid, which has the (Z, H, W) `shape`."""
        self.write_probabilities(output := self.probabilities.new_empty(self.probabilities.shape[1], *shape))
        return output


def clean_prediction(probabilities: Tensor, image: Tensor, roi: Box, anatomy: Anatomy) -> Prediction:
    """Move spurious components to the background, and estimate the uncertainty.

    Args:
        probabilities: (Z, C, h, w), modified in place.
        image: (Z, h, w) intensities.
        roi: the rows and columns of the working grid that both tensors cover.
        anatomy: only its single-component structures lose components.
    """
    classes, intensities = argmax_classes(probabilities), image.cpu().numpy()
    dice_estimates = []
    for class_index, structure in enumerate(anatomy.structures, 1):
        mask, probability = classes == class_index, probabilities[:, class_index]
        spurious = (
            find_spurious_components(mask, classes, intensities) if structure.single_component else np.zeros_like(mask)
        )
        dice = raw_dice = _estimate_dice(probability, mask & ~spurious)
        if spurious.any():
            classes[spurious] = 0
            region = torch.from_numpy(spurious).to(probability.device)
            probabilities[:, 0][region] += probability[region]
            probability[region] = 0
            dice = _estimate_dice(probability, mask & ~spurious)
        if structure.single_component or mask.any():
            dice_estimates.append((dice, raw_dice))
    return Prediction(probabilities, classes, roi, *(1 - np.mean(dice_estimates or [(0, 0)], axis=0)).tolist())


def _estimate_dice(probability: Tensor, mask: np.ndarray) -> float:
    """Return 2·Σ p·m / (Σ m + Σ p) for (Z, H, W) inputs. The sums omit p below `NOISE_FLOOR`."""
    values = F.threshold(probability, NOISE_FLOOR, 0).cpu().numpy()
    return float(2 * values[mask].sum() / max(np.count_nonzero(mask) + values.sum(), 1))
