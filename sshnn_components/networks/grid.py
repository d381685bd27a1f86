"""The encoder's grid of nodes: its branches, and the learned gates with which a search removes them."""

from typing import TypedDict

import torch
from torch import Tensor, nn

NUM_SCALES = 4
#: A genotype keeps a branch from this probability on. Gates start at 0.5, and gradient noise alone moves them by a few
#: hundredths, so at a threshold of 0.5 a short search would keep a random half of the branches.
MIN_KEEP_PROBABILITY = 0.55


class Branch(TypedDict):
    """One input of the node at `layer` and `scale`: the previous layer's feature map at scale index `source`."""

    layer: int  # the stem is layer 0
    scale: int  # scale index s has stride 4·2^s
    source: int


def list_sources(layer: int, scale: int) -> list[int]:
    """Return the source scale of each branch of the node at `layer` and `scale`, in the full grid."""
    return [source for source in (scale - 1, scale, scale + 1) if 0 <= source < min(layer, NUM_SCALES)]


def is_node_removable(layer: int, scale: int) -> bool:
    """Return whether the grid has a node at `layer` and `scale` that is not its scale's first, in layer `scale`."""
    return scale in range(min(layer, NUM_SCALES))


class BranchGate(nn.Module):
    """The scalar fusion weights, 0 or 1, of a supernet node's `branch_count` branches.

    In training, each image's weight is a Bernoulli sample with probability sigmoid(`logits`), and has that
    probability's gradient (the straight-through estimator). A continuous weight would not measure a branch's use,
    since the fusion's convolution can invert any scaling. In evaluation, it is 1 if that probability is at least 0.5.
    """

    def __init__(self, branch_count: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(branch_count))

    def forward(self, batch_size: int) -> Tensor:
        """Return the (branch_count, batch_size, 1, 1, 1) weights."""
        probabilities = self.logits.sigmoid().view(-1, 1, 1, 1, 1).expand(-1, batch_size, -1, -1, -1)
        if not self.training:
            return (probabilities >= 0.5).to(probabilities.dtype)
        return torch.bernoulli(probabilities.detach()) + (probabilities - probabilities.detach())
