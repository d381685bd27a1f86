"""The student's per-class confidence, tracked on labelled images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sshnn_components import distributed
from sshnn_components.errors import check_choice
from sshnn_components.losses.fuzzy import FuzzyFusion

INDICATORS = ("entropy", "variance", "confidence")


def compute_class_indicators(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's entropy, variance and confidence, averaged over its pixels and then over its images.

    For a pixel of class c these are −Σ p·ln p, max(p) − p_c and p_c. The mean covers the images of all ranks.

    Args:
        logits: (N, C, *spatial).
        labels: (N, [1,] *spatial) class indices.

    Returns:
        The (C, 3) indicators, and a (C,) mask of the classes that are present.
    """
    log_probabilities = logits.flatten(2).log_softmax(dim=1)
    probabilities, labels = log_probabilities.exp(), labels.flatten(1).long().unsqueeze(1)
    true_probability = probabilities.gather(1, labels).squeeze(1)
    per_pixel = torch.stack(
        [
            -(probabilities * log_probabilities).sum(dim=1),
            probabilities.amax(dim=1) - true_probability,
            true_probability,
            torch.ones_like(true_probability),
        ],
        dim=1,
    )
    sums = (
        per_pixel.new_zeros(len(probabilities), 4, probabilities.shape[1])
        .scatter_add_(2, labels.expand_as(per_pixel), per_pixel)
        .mT
    )
    pixel_counts = sums[..., 3:]
    totals = (sums / pixel_counts.clamp_min(1)).sum(dim=0)  # the last column counts the images that have each class
    distributed.average_across_ranks([totals])
    return totals[:, :3] / totals[:, 3:].clamp_min(1e-6), totals[:, 3] > 0


def compute_indicator_scores(indicators: Tensor) -> Tensor:
    """Convert (C, 3) `indicators` to scores in [0, 1]: 1 − entropy / ln C, 1 − variance, and confidence."""
    entropy, variance, confidence = indicators.unbind(dim=1)
    return torch.stack([1 - entropy / math.log(len(indicators)), 1 - variance, confidence], dim=1).clamp(0, 1)


class ClassConfidence(nn.Module):
    """The exponential moving average of each class's fused confidence (CC), initialised by its first observation.

    Args:
        num_classes: C.
        fusion: combines a class's scores. Default: Gompertz fuzzy fusion.
        indicators: a subset of `INDICATORS`.
        momentum: the weight of the previous average.
        stride: measure only one pixel in `stride` along each spatial axis, which saves time if no class is thinner.
    """

    running: Tensor
    seen: Tensor

    def __init__(
        self,
        num_classes: int,
        fusion: FuzzyFusion | None = None,
        indicators: Sequence[str] = INDICATORS,
        momentum: float = 0.999,
        stride: int = 1,
    ) -> None:
        super().__init__()
        for name in indicators:
            check_choice("indicators", name, INDICATORS)
        self.columns = [INDICATORS.index(name) for name in indicators]
        self.fusion = fusion or FuzzyFusion()
        self.momentum, self.stride = momentum, stride
        self.register_buffer("running", torch.zeros(num_classes))
        self.register_buffer("seen", torch.zeros(num_classes, dtype=torch.bool))

    @torch.no_grad()
    def update(self, logits: Tensor, labels: Tensor, momentum: float | None = None) -> None:
        """Add (N, C, *spatial) `logits` and (N, [1,] *spatial) `labels` to the average of the classes that are present.

        `momentum` overrides the constructor's value for this update.
        """
        subgrid: tuple[Any, ...] = (..., *[slice(None, None, self.stride)] * (logits.ndim - 2))
        indicators, is_present = compute_class_indicators(logits[subgrid].float(), labels[subgrid])
        # An absent class scores 0, so that it cannot outrank the others.
        scores = compute_indicator_scores(indicators) * is_present.unsqueeze(1)
        observed = self.fusion(torch.stack([scores[:, column] for column in self.columns], dim=1))
        averaged = observed.lerp(self.running, self.momentum if momentum is None else momentum)
        self.running.copy_(torch.where(is_present, torch.where(self.seen, averaged, observed), self.running))
        self.seen |= is_present
