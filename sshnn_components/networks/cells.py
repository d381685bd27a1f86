"""SSHNN's cell (Eq. 1): mixed operations on a subset of the channels for the search, and fixed operations after it.

Both cells take two (N, C, H, W) inputs and `mixture`, the softmax of α, and return the concatenated outputs of their
blocks: (N, num_blocks·C, H, W).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.networks.genotype import Edge, Genotype, get_edge_row
from sshnn_components.networks.operations import POOLS, build_convolution, build_operation, build_pooling


class OutgoingEdges(nn.Module):
    """The mixed operations of all edges that leave one node. They share an input, so each operation runs once.

    Args:
        channels: the channels of the input, and of each edge's output.
        rows: each edge's row of α.
        operations: the candidate operations, in the order of α's columns.
    """

    rows: Tensor

    def __init__(self, channels: int, rows: list[int], operations: Sequence[str]) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(rows), persistent=False)
        self.pools = nn.ModuleList(build_pooling(name, channels) for name in POOLS)
        self.convs = nn.ModuleList(
            build_convolution(name, channels, len(rows)) for name in operations[2 + len(POOLS) :]
        )
        self.norms: Any = nn.ModuleList(nn.BatchNorm2d(channels * len(rows), affine=False) for _ in self.convs)

    def forward(self, features: Tensor, mixture: Tensor) -> list[Tensor]:
        """Map (N, C, H, W) `features` and the (edges, operations) `mixture` to one (N, C, H, W) tensor per edge."""
        weights = mixture[self.rows]
        batch_size, channels, height, width = features.shape
        unweighted = torch.stack([features] + [layer(features) for layer in self.pools], dim=1)
        mixed = (weights[:, 1:4] @ unweighted.flatten(2)).view(batch_size, -1, height, width)
        scales = weights[:, 4:].t().repeat_interleave(channels, dim=1)
        activated = F.relu(features)
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms)):  # noqa: B905 (TorchScript has no strict)
            # The norm's scale applies the mixture's weight without another multiplication.
            mixed = mixed + F.batch_norm(
                conv(activated), norm.running_mean, norm.running_var, scales[index], training=self.training
            )
        return list(mixed.split(channels, dim=1))


class SearchCell(nn.Module):
    """The supernet's cell. Each block is the sum of one mixed edge from every earlier node.

    Args:
        channels: C.
        num_blocks: the paper's B.
        partial: the operations apply to the first C / `partial` channels. The others bypass them, as in PC-DARTS.
        operations: the candidate operations, in the order of α's columns.
    """

    def __init__(self, channels: int, num_blocks: int, partial: int, operations: Sequence[str]) -> None:
        super().__init__()
        self.partial = partial
        self.sizes = [channels // partial, channels - channels // partial]
        rows = ([get_edge_row(b, node) for b in range(max(node - 1, 0), num_blocks)] for node in range(num_blocks + 1))
        self.nodes = nn.ModuleList(OutgoingEdges(self.sizes[0], edge_rows, operations) for edge_rows in rows)

    def forward(self, first: Tensor, second: Tensor, mixture: Tensor) -> Tensor:
        """Map the (N, C, H, W) inputs `first` and `second` to (N, num_blocks·C, H, W), with `mixture` = softmax(α)."""
        states = [first, second]
        pending: list[Tensor] = []  # the sum of the edges so far, for each unfinished block
        bypass = first  # the sum of all nodes' bypassed channels
        for node, edges in enumerate(self.nodes):
            sampled, bypassed = states[node].split(self.sizes, dim=1)
            outgoing = edges(sampled.contiguous(), mixture)
            if node == 0:
                pending, bypass = outgoing, bypassed
            else:
                pending = [pending[index] + outgoing[index] for index in range(len(pending))]
                bypass = bypass + bypassed
                block = torch.cat([pending.pop(0), bypass], dim=1)
                states.append(block.unflatten(1, [self.partial, -1]).transpose(1, 2).flatten(1, 2))
        return torch.cat(states[2:], dim=1)


class _DerivedBlock(nn.Module):
    def __init__(self, channels: int, edges: list[Edge]) -> None:
        super().__init__()
        self.sources = [edge["source"] for edge in edges]
        self.left, self.right = (build_operation(edge["operation"], channels) for edge in edges)

    def forward(self, states: list[Tensor]) -> Tensor:
        total = self.left(states[self.sources[0]]) + self.right(states[self.sources[1]])
        # The multiplication makes the gradient contiguous. Batch norm's backward pass is much slower on a strided one.
        return total * 1 if self.training else total


class DerivedCell(nn.Module):
    """The cell after the search. Each block sums the two edges that `genotype` names, on all `channels`."""

    def __init__(self, channels: int, genotype: Genotype) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_DerivedBlock(channels, edges) for edges in genotype["blocks"])

    def forward(self, first: Tensor, second: Tensor, mixture: Tensor) -> Tensor:
        """Map the (N, C, H, W) inputs `first` and `second` to (N, num_blocks·C, H, W). `mixture` is unused."""
        states = [first, second]
        for block in self.blocks:
            states.append(block(states))
        return torch.cat(states[2:], dim=1)
