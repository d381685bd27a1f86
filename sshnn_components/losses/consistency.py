"""Class-agnostic unsupervised losses of (N, C, *spatial) student logits and teacher probabilities."""

from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.losses.supervised import compute_dice_loss


class ConsistencyLoss(nn.Module):
    """Mean Teacher's loss, mean((softmax(logits) − teacher)²). It is one term of SSHNN's Eq. 6."""

    def forward(self, logits: Tensor, teacher: Tensor) -> Tensor:
        return F.mse_loss(logits.softmax(dim=1), teacher.detach())


class ThresholdLoss(nn.Module):
    """Cross-entropy against the teacher's argmax, on the pixels where the teacher is confident.

    Args:
        threshold: a pixel counts if the teacher's maximum probability exceeds this.
        dice_weight: the weight of an added Dice loss on the same pixels.
    """

    def __init__(self, threshold: float = 0.9, dice_weight: float = 0.0) -> None:
        super().__init__()
        self.threshold, self.dice_weight = threshold, dice_weight

    def forward(self, logits: Tensor, teacher: Tensor) -> Tensor:
        confidence, labels = teacher.detach().max(dim=1)
        is_confident = confidence > self.threshold
        loss = (F.cross_entropy(logits, labels, reduction="none") * is_confident).mean()
        return (
            loss + self.dice_weight * compute_dice_loss(logits.softmax(dim=1), labels, is_confident)
            if self.dice_weight
            else loss
        )
