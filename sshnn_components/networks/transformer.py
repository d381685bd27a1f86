"""Global context from patches of the image itself (SSHNN's Eq. 3 and 4)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.networks.layers import resize_features


class _TransformerLayer(nn.Module):
    """Pre-norm attention and MLP on (N, tokens, width).

    Torch's own layer takes a fused path in evaluation that can't be exported, and MONAI's needs einops.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens).reshape(tokens.shape[0], tokens.shape[1], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class PatchTransformer(nn.Module):
    """A vision transformer from (N, in_channels, H, W) images to (N, width, H/patch, W/patch) features.

    Its position embeddings are resized to the image.

    Args:
        in_channels: the image's channels.
        width: the embedding dimension.
        patch: the patch size in pixels.
        layers: the number of transformer layers.
        heads: the number of attention heads.
    """

    def __init__(self, in_channels: int, width: int = 64, patch: int = 32, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.width = width
        self.embed = nn.Conv2d(in_channels, width, patch, patch)
        self.positions = nn.Parameter(0.02 * torch.randn(width, 8, 8))
        self.layers = nn.Sequential(*(_TransformerLayer(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images)
        patches = patches + resize_features(self.positions.unsqueeze(0), patches)
        tokens = self.layers(patches.flatten(2).transpose(1, 2))
        return tokens.transpose(1, 2).reshape(patches.shape)
