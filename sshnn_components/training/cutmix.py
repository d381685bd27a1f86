"""CutMix between the samples of a batch (Yun et al., 2019; for pseudo-labels, French et al., 2020).

MONAI's `CutMix` samples its boxes with NumPy on the host, and blends the labels of whole images.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sshnn_components.errors import InputError


@dataclass(frozen=True)
class RandomCutMix:
    """Replaces a random box of each sample by the same box of the previous sample in the batch.

    Apply one mask to the student's images and to the teacher's predictions for the unmixed images::

        mask = cutmix.sample_mask(images)
        loss = loss_fn(student(cutmix.apply_mask(images, mask)), cutmix.apply_mask(teacher_probabilities, mask))

    Args:
        probability: the probability that a sample gets a box.
        side_range: the range of each side of the box, as a fraction of the image's.
    """

    probability: float = 0.7
    side_range: tuple[float, float] = (0.2, 0.7)

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise InputError(f"cutmix::probability must be from 0 to 1, got {self.probability}.")
        if len(self.side_range) != 2 or not 0 <= self.side_range[0] <= self.side_range[1] <= 1:
            raise InputError(f"cutmix::side_range must be two ascending values from 0 to 1, got {self.side_range}.")

    def sample_mask(self, images: Tensor) -> Tensor:
        """Return the (N, 1, *spatial) boolean mask of the boxes for (N, C, *spatial) `images`."""
        shape, device = (len(images), *[1] * (images.ndim - 1)), images.device
        mask = torch.rand(shape, device=device) < self.probability
        for axis, size in enumerate(images.shape[2:], 2):
            side = torch.empty(shape, device=device).uniform_(*self.side_range)
            start = torch.rand(shape, device=device) * (1 - side)
            centres = ((torch.arange(size, device=device) + 0.5) / size).view(-1, *[1] * (images.ndim - 1 - axis))
            mask = mask & (centres >= start) & (centres < start + side)
        return mask

    @staticmethod
    def apply_mask(maps: Tensor, mask: Tensor) -> Tensor:
        """Return (N, C, *spatial) `maps` with the previous sample's values where `mask` is true."""
        return maps.roll(1, 0).where(mask, maps)
