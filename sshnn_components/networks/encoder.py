"""SSHNN's encoder (Eq. 2): layers of cells at strides 4, 8, 16 and 32, fused across scales."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from sshnn_components.networks.grid import NUM_SCALES, Branch, BranchGate, is_node_removable, list_sources
from sshnn_components.networks.layers import build_conv_block


class ConvFusion(nn.Module):
    """A 1×1 convolution from `input_count` (N, width, H, W) feature maps to one. Its weight is the paper's γ."""

    def __init__(self, width: int, input_count: int) -> None:
        super().__init__()
        self.mix = build_conv_block(width * input_count, width, kernel_size=1)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return self.mix(torch.cat(feature_maps, dim=1))


class ScalarFusion(nn.Module):
    """Ablation: the sum of `input_count` (N, width, H, W) feature maps, weighted by softmax(β)."""

    def __init__(self, width: int, input_count: int) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(input_count))
        self.finish = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        weights = self.beta.softmax(dim=0)
        total = feature_maps[0] * weights[0]
        for index in range(1, len(feature_maps)):
            total = total + feature_maps[index] * weights[index]
        return self.finish(total)


FUSIONS = {"conv": ConvFusion, "scalar": ScalarFusion}


class _ScaleAdapter(nn.Sequential):
    """Resamples a feature map of `width` channels from scale index `source` to `scale`, with `channels` channels.

    `input_index` is that feature map's index in the encoder's list.
    """

    def __init__(self, width: int, channels: int, source: int, scale: int, input_index: int) -> None:
        kernel_size = 2 if source < scale else 1
        super().__init__(nn.Conv2d(width, channels, kernel_size, kernel_size, bias=False), nn.BatchNorm2d(channels))
        if source > scale:
            self.append(nn.Upsample(scale_factor=2.0, mode="bilinear"))
        self.source, self.input_index = source, input_index


class _Node(nn.Module):
    """One layer's output at one scale. Scale s has its first output in layer s, and the stem is layer 0.

    Args:
        layer, scale: the node's position in the grid.
        sources: the scale index that each branch reads.
        indices: for each earlier (layer, scale), the index of its feature map in the encoder's list.
        widths: the channels of each scale's feature maps.
        channels: the channels of `cell`'s inputs.
        cell: the cell that the branches share.
        fusion: a key of `FUSIONS`.
        is_gated: whether the branches have a `BranchGate`.
    """

    earlier_indices: list[int]

    def __init__(
        self,
        layer: int,
        scale: int,
        sources: list[int],
        indices: dict[tuple[int, int], int],
        widths: list[int],
        channels: int,
        cell: nn.Module,
        fusion: str,
        is_gated: bool,
    ) -> None:
        super().__init__()
        self.layer, self.scale = layer, scale
        self.earlier_indices = sorted({indices[earlier, scale] for earlier in range(scale, layer)})
        self.branches: Any = nn.ModuleList(
            _ScaleAdapter(widths[source], channels, source, scale, indices[layer - 1, source]) for source in sources
        )
        self.before_last = (
            _ScaleAdapter(widths[scale], channels, scale, scale, indices[layer - 2, scale])
            if layer - scale >= 2
            else None
        )
        self.cell = cell
        self.fusion = FUSIONS[fusion](widths[scale], len(sources) + len(self.earlier_indices))
        self.gate = BranchGate(len(sources)) if is_gated else None

    def forward(self, feature_maps: list[Tensor], mixture: Tensor) -> Tensor:
        """Return this node's feature map. `feature_maps` has that of the stem and of each earlier node."""
        inputs = [branch(feature_maps[branch.input_index]) for branch in self.branches]
        # The branches share the cell's weights, so they go through it as one batch.
        previous = torch.cat(inputs)
        before_last = previous
        if self.before_last is not None:
            before_last = torch.cat([self.before_last(feature_maps[self.before_last.input_index])] * len(inputs))
        cell_outputs = list(self.cell(previous, before_last, mixture).chunk(len(inputs)))
        earlier_outputs = [feature_maps[index] for index in self.earlier_indices]
        if self.gate is not None:
            weights = self.gate(inputs[0].shape[0]).to(previous.dtype)
            bypass = torch.ones_like(weights[0])  # 1 for an image whose weights are all 0, as if the node were removed
            for index in range(len(cell_outputs)):
                cell_outputs[index] = cell_outputs[index] * weights[index]
                bypass = bypass * (1 - weights[index])
            return self.fusion(cell_outputs + earlier_outputs) * (1 - bypass) + earlier_outputs[-1] * bypass
        return self.fusion(cell_outputs + earlier_outputs)


class Encoder(nn.Module):
    """Maps (N, in_channels, H, W) images to the stem's features at stride 2, and the last layer's at strides 4 to 32.

    Args:
        in_channels: the image's channels.
        layers: the number of layers of cells.
        num_blocks: the paper's B. Scale index s has B·F·2^s channels.
        filters: the paper's F.
        build_cell: builds a cell from its channel count.
        fusion: a key of `FUSIONS`.
        stem_width: the channels of the stem's features.
        removed_branches: the branches to omit. A node without branches is omitted too, and its consumers read the
            latest feature map of its scale.
        is_gated: whether each removable node has a `BranchGate`.
    """

    def __init__(
        self,
        in_channels: int,
        layers: int,
        num_blocks: int,
        filters: int,
        build_cell: Callable[[int], nn.Module],
        fusion: str,
        stem_width: int,
        removed_branches: Collection[Branch] = (),
        is_gated: bool = False,
    ) -> None:
        super().__init__()
        self.widths = [num_blocks * filters * 2**scale for scale in range(NUM_SCALES)]
        self.stem = nn.Sequential(
            build_conv_block(in_channels, stem_width, kernel_size=4, stride=2),
            build_conv_block(stem_width, self.widths[0], stride=2),
        )
        self.nodes: Any = nn.ModuleList()
        indices = {(0, 0): 0}
        for layer in range(1, layers + 1):
            for scale in range(min(layer + 1, NUM_SCALES)):
                sources = [
                    source
                    for source in list_sources(layer, scale)
                    if Branch(layer=layer, scale=scale, source=source) not in removed_branches
                ]
                if sources:
                    channels, has_gate = filters * 2**scale, is_gated and is_node_removable(layer, scale)
                    cell = build_cell(channels)
                    self.nodes.append(
                        _Node(layer, scale, sources, indices, self.widths, channels, cell, fusion, has_gate)
                    )
                indices[layer, scale] = len(self.nodes) if sources else indices[layer - 1, scale]
        self.output_indices = [indices[layers, scale] for scale in range(NUM_SCALES)]

    def forward(self, images: Tensor, mixture: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the stem's features and one feature map per scale for `images`, with `mixture` = softmax(α)."""
        stem_features = self.stem[0](images)
        feature_maps = [self.stem[1](stem_features)]
        for node in self.nodes:
            feature_maps.append(node(feature_maps, mixture))
        return stem_features, [feature_maps[index] for index in self.output_indices]

    def list_branch_probabilities(self) -> list[tuple[Branch, float]]:
        """Return each gated branch with the probability that its fusion weight is 1 in training."""
        return [
            (Branch(layer=node.layer, scale=node.scale, source=branch.source), probability)
            for node in self.nodes
            if node.gate is not None
            for branch, probability in zip(node.branches, node.gate.logits.sigmoid().tolist(), strict=True)
        ]
