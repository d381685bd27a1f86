"""Fuzzy fusion of a class's scores into one cumulative confidence."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sshnn_components.errors import check_choice

WORST_RANK = 1 - math.exp(-1)
BEST_RANK = 1 - math.exp(-math.exp(-2))

#: Growth curves of a score in [0, 1]. `compute_fuzzy_rank` scales each to the Gompertz curve's end points.
CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "gompertz": lambda x: torch.exp(-torch.exp(-2 * x)),
    "mitscherlich": lambda x: 1 - torch.exp(-2 * x),
    "blumberg": lambda x: x**2 / (0.25 + x**2),
    "weibull": lambda x: 1 - torch.exp(-((2 * x) ** 2)),
}


def compute_fuzzy_rank(scores: Tensor, curve: str = "gompertz") -> Tensor:
    """Map `scores` in [0, 1] to ranks from 0.632 down to 0.127. For the Gompertz `curve`, r = 1 − exp(−exp(−2x))."""
    low, high = CURVES[curve](torch.tensor([0.0, 1.0])).tolist()
    return WORST_RANK + (BEST_RANK - WORST_RANK) * (CURVES[curve](scores) - low) / (high - low)


class FuzzyFusion(nn.Module):
    """(C, K) scores in [0, 1], higher for better, to (C,) confidence: CC = 1 − CCF·FR / (K·(1 − 1/e)).

    Args:
        curve: one of `CURVES`, or "average" for the plain mean of the scores.
        top_m: an indicator on which a class is not among the m best gives the paper's penalties instead.
    """

    def __init__(self, curve: str = "gompertz", top_m: int | None = None) -> None:
        super().__init__()
        check_choice("curve", curve, [*CURVES, "average"])
        self.curve, self.top_m = curve, top_m

    def compute_factors(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (C,) confidence factor complement (CCF) and fuzzy rank sum (FR) of (C, K) `scores`."""
        ranks = compute_fuzzy_rank(scores, self.curve)
        if self.top_m is not None:
            penalised = (scores.unsqueeze(0) > scores.unsqueeze(1)).sum(dim=1) >= self.top_m
            scores, ranks = scores.masked_fill(penalised, 0.0), ranks.masked_fill(penalised, WORST_RANK)
        return 1 - scores.mean(dim=1), ranks.sum(dim=1)

    def forward(self, scores: Tensor) -> Tensor:
        if self.curve == "average":
            return scores.mean(dim=1)
        complement, rank_sum = self.compute_factors(scores)
        return 1 - complement * rank_sum / (scores.shape[1] * WORST_RANK)
