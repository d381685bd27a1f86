"""Cross-entropy and Dice."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.losses.labels import convert_to_class_indices


def compute_dice_loss(probabilities: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return 1 − mean over foreground classes of (2·Σ p·y + 1) / (Σ p + Σ y + 1).

    The sums cover the whole batch, since many slices lack a class.

    Args:
        probabilities: (N, C, *spatial).
        labels: (N, *spatial) class indices.
        mask: (N, *spatial), the pixels to include. Default: all.
    """
    probabilities, labels = probabilities.flatten(2), labels.flatten(1)
    weights = torch.ones_like(probabilities[:, 0]) if mask is None else mask.flatten(1).to(probabilities.dtype)
    predicted_sum = (probabilities if mask is None else probabilities * weights.unsqueeze(1)).sum((0, 2))
    # Scatter-add avoids one-hot labels, which for a volume would take as long as the rest of the loss.
    true_probabilities = probabilities.gather(1, labels.unsqueeze(1))[:, 0] * weights
    zeros = torch.zeros_like(probabilities[..., 0])
    intersection, target_sum = (zeros.scatter_add(1, labels, values).sum(0) for values in (true_probabilities, weights))
    return 1 - ((2 * intersection + 1) / (predicted_sum + target_sum + 1))[1:].mean()


class SupervisedLoss(nn.Module):
    """Cross-entropy plus Dice loss of (N, C, *spatial) logits against (N, [1,] *spatial) class indices.

    It equals MONAI's `DiceCELoss(batch=True, include_background=False)`, with one softmax for both terms.

    Args:
        dice_weight: the weight of the Dice loss.
    """

    def __init__(self, dice_weight: float = 1.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        labels, log_probabilities = convert_to_class_indices(labels, logits), logits.log_softmax(dim=1)
        loss = F.nll_loss(log_probabilities, labels)
        return (
            loss + self.dice_weight * compute_dice_loss(log_probabilities.exp(), labels) if self.dice_weight else loss
        )
