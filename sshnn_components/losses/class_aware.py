"""The class-aware unsupervised loss of Basak, Ghosal and Sarkar."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.losses.confidence import ClassConfidence
from sshnn_components.losses.supervised import compute_dice_loss
from sshnn_components.schedules import scale_momentum

_EPSILON = 1e-12
_REFERENCE_STEPS = 30_000  # the run length for which the paper's momentum is specified


class ClassAwareLoss(nn.Module):
    """Cross-entropy against the teacher's labels, on pixels sampled at a higher rate for low-confidence classes.

    L = Σ w·CE / Σ w, where a pixel with pseudo-label c and teacher probability p has w = p^β · Bernoulli(S_c).

    In a custom training loop, call both in each step::

        loss_fn.confidence.update(labelled_logits, labels)
        loss = loss_fn(unlabelled_logits, teacher_logits.softmax(dim=1))

    The defaults are stable. The paper's literal form, which can collapse, is
    `min_sampling_rate=0, prior_correction=False, per_image=True, dice_weight=0`.

    Args:
        confidence: the running confidence of each class.
        sampling_power: the paper's λ. 0 samples every pixel.
        stability_power: the paper's β. 0 weights all sampled pixels equally.
        min_sampling_rate: the lowest sampling rate.
        prior_correction: add ln S to the student's logits, which corrects the shift of the class prior by sampling.
        per_image: normalise the weights in each image, not over the batch.
        dice_weight: the weight of an added Dice loss against the teacher's labels.
    """

    def __init__(
        self,
        confidence: ClassConfidence,
        sampling_power: float = 2.5,
        stability_power: float = 1.5,
        min_sampling_rate: float = 0.1,
        prior_correction: bool = True,
        per_image: bool = False,
        dice_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.confidence = confidence
        self.sampling_power = sampling_power
        self.stability_power = stability_power
        self.min_sampling_rate = min_sampling_rate
        self.prior_correction, self.per_image, self.dice_weight = prior_correction, per_image, dice_weight

    def compute_sampling_rates(self) -> Tensor:
        """Return the (C,) rates S = ((1 − CC) / max(1 − CC))^λ. A class that was never observed has rate 1."""
        is_observed = self.confidence.seen
        error = ((1 - self.confidence.running) * is_observed).clamp_min(_EPSILON)
        return torch.where(is_observed, (error / error.max()) ** self.sampling_power, 1.0).clamp_min(
            self.min_sampling_rate
        )

    def observe(self, logits: Tensor, labels: Tensor, step: int, progress: float) -> None:
        """Update the confidence from labelled (N, C, *spatial) `logits` and their (N, [1,] *spatial) `labels`.

        The momentum is rescaled to the run's length, which is estimated from `step` and `progress` in [0, 1].
        """
        self.confidence.update(
            logits, labels, scale_momentum(self.confidence.momentum, _REFERENCE_STEPS, step, progress)
        )

    def class_statistics(self) -> dict[str, Tensor]:
        """Return named (C,) tensors for the run's history."""
        return {"confidence": self.confidence.running, "sampling_rate": self.compute_sampling_rates()}

    def forward(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """Return the loss of the student's `logits` against the `teacher`'s probabilities, both (N, C, *spatial)."""
        teacher_confidence, labels = teacher.detach().max(dim=1)
        rates = self.compute_sampling_rates()
        weights = (torch.rand_like(teacher_confidence) < rates[labels]) * teacher_confidence**self.stability_power
        adjusted_logits = (
            logits + rates.clamp_min(_EPSILON).log().view(-1, *[1] * (logits.ndim - 2))
            if self.prior_correction
            else logits
        )
        weighted_losses = (weights * F.cross_entropy(adjusted_logits, labels, reduction="none")).flatten(1).sum(1)
        weight_sums = weights.flatten(1).sum(1)
        if self.per_image:
            loss = (weighted_losses / weight_sums.clamp_min(_EPSILON)).sum() / (weight_sums > 0).sum().clamp_min(1)
        else:
            loss = weighted_losses.sum() / weight_sums.sum().clamp_min(_EPSILON)
        return loss + self.dice_weight * compute_dice_loss(logits.softmax(dim=1), labels) if self.dice_weight else loss
