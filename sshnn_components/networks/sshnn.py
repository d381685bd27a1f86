"""The whole SSHNN network."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sshnn_components.errors import InputError, check_choice
from sshnn_components.networks.cells import DerivedCell, SearchCell
from sshnn_components.networks.decoder import DECODERS
from sshnn_components.networks.encoder import FUSIONS, Encoder
from sshnn_components.networks.genotype import Genotype, decode_alpha, get_edge_row, read_genotype
from sshnn_components.networks.grid import MIN_KEEP_PROBABILITY
from sshnn_components.networks.layers import SubpixelHead, build_conv_block
from sshnn_components.networks.operations import OPERATION_SETS

LAYERS = {"S": 3, "M": 5, "L": 8}


class SSHNN(nn.Module):
    """(N, in_channels, H, W) images to (N, num_classes, H, W) logits. H and W are multiples of 32.

    Args:
        num_classes: the number of classes, with the background.
        genotype: a search's result, as a file or its content. Without one this is the supernet.
        size: "S", "M" or "L", for 3, 5 or 8 layers. Layers beyond those that `genotype` was searched with have
            all their branches.
        filters: the paper's F. A block has F channels at stride 4, and twice as many at each coarser scale.
        num_blocks: the paper's B. Ignored if `genotype` is given.
        partial_channels: the paper's n. The supernet operates on 1/n of the channels.
        fusion: "conv", or "scalar" for the ablation.
        decoder: "transformer", or "concat" for the ablation.
        in_channels: the image's channels.
        operations: the supernet's candidates: "auto_deeplab", or "wide", which adds plain convolutions.
        patch: the transformer's patch size in pixels.
        stem_skip: add the stem's feature map at stride 2 to the decoder's, for finer edges.
        prune_grid: the supernet learns which branches and nodes to remove. Ignored if `genotype` is given.
    """

    alpha: Tensor

    def __init__(
        self,
        num_classes: int,
        genotype: str | Path | Mapping[str, Any] | None = None,
        size: str = "S",
        filters: int = 8,
        num_blocks: int = 5,
        partial_channels: int = 4,
        fusion: str = "conv",
        decoder: str = "transformer",
        in_channels: int = 1,
        operations: str = "auto_deeplab",
        patch: int = 32,
        stem_skip: bool = False,
        prune_grid: bool = False,
    ) -> None:
        super().__init__()
        check_choice("size", size, LAYERS)
        check_choice("fusion", fusion, FUSIONS)
        check_choice("decoder", decoder, DECODERS)
        check_choice("operations", operations, OPERATION_SETS)
        self.operations, self.stem_skip = OPERATION_SETS[operations], stem_skip
        self._genotype = None if genotype is None else read_genotype(genotype)
        if self._genotype is None:
            if filters % partial_channels:
                raise InputError(f"filters ({filters}) must be a multiple of partial_channels ({partial_channels}).")
            self.num_blocks = num_blocks
            self.alpha = nn.Parameter(1e-3 * torch.randn(get_edge_row(num_blocks, 0), len(self.operations)))
            build_cell: Any = partial(
                SearchCell, num_blocks=num_blocks, partial=partial_channels, operations=self.operations
            )
        else:
            self.num_blocks = len(self._genotype["blocks"])
            self.register_buffer("alpha", torch.zeros(1, len(self.operations)), persistent=False)
            build_cell = partial(DerivedCell, genotype=self._genotype)
        stem_width, width = (self.num_blocks * filters,) * 2 if stem_skip else (2 * filters, 3 * filters)
        self.encoder = Encoder(
            in_channels,
            LAYERS[size],
            self.num_blocks,
            filters,
            build_cell,
            fusion,
            stem_width,
            removed_branches=self._genotype["removed_branches"] if self._genotype else (),
            is_gated=prune_grid and self._genotype is None,
        )
        self.decoder = DECODERS[decoder](in_channels, self.encoder.widths, patch)
        self.upsample = nn.Sequential(
            build_conv_block(self.encoder.widths[0], width, kernel_size=1),
            nn.Upsample(scale_factor=2.0, mode="bilinear"),
        )
        self.head = SubpixelHead(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) `images` to (N, num_classes, H, W) logits."""
        stem_features, feature_maps = self.encoder(images, self.alpha.softmax(dim=1))
        features = self.upsample(self.decoder(images, feature_maps))
        return self.head(features + stem_features if self.stem_skip else features)

    def decode_genotype(self) -> Genotype:
        """Return the genotype decoded from α and the branch gates, or the one that this network was derived from."""
        if self._genotype:
            return self._genotype
        probabilities = self.encoder.list_branch_probabilities()
        removed = [branch for branch, probability in probabilities if probability < MIN_KEEP_PROBABILITY]
        return decode_alpha(self.alpha, self.num_blocks, self.operations) | {"removed_branches": removed}

    def get_gate_parameters(self) -> list[nn.Parameter]:
        """Return the logits of each `BranchGate`. Only a supernet with `prune_grid` has any."""
        return [node.gate.logits for node in self.encoder.nodes if node.gate is not None]

    def get_fusion_parameters(self) -> list[nn.Parameter]:
        """Return the paper's γ, the layer-level architecture parameters: all parameters of the fusion modules."""
        return [parameter for name, parameter in self.encoder.named_parameters() if ".fusion." in name]
