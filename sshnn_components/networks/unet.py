"""A small U-Net, in 2D or 3D: the class-aware paper's network, and the baseline for SSHNN."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.errors import check_choice
from sshnn_components.networks.layers import CONVOLUTIONS, SubpixelHead, TrilinearHead, build_conv_block


class _DownBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, spatial_dims: int) -> None:
        super().__init__()
        # The attribute names in this module are keys of stored state dicts.
        self.shrink = build_conv_block(in_channels, out_channels, kernel_size, stride=2, spatial_dims=spatial_dims)
        self.refine = build_conv_block(out_channels, out_channels, spatial_dims=spatial_dims)

    def forward(self, features: Tensor) -> Tensor:
        features = self.shrink(features)
        return features + self.refine(features)


class _UpBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, spatial_dims: int) -> None:
        super().__init__()
        self.narrow = CONVOLUTIONS[spatial_dims](in_channels, out_channels, 1, bias=False)
        self.refine = build_conv_block(out_channels, out_channels, spatial_dims=spatial_dims)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        features = F.interpolate(self.narrow(features), size=skip.shape[2:]).add_(skip)
        return features + self.refine(features)


class UNet(nn.Module):
    """Maps (N, in_channels, *spatial) images to (N, num_classes, *spatial) logits.

    For speed, the finest level has stride 2, and skip connections are added instead of concatenated.

    Args:
        num_classes: the number of classes, with the background.
        widths: the channels of each level, finest first. Spatial sizes must be even.
        in_channels: the image's channels.
        spatial_dims: 2 or 3.
    """

    def __init__(
        self,
        num_classes: int,
        widths: Sequence[int] = (24, 48, 72, 96, 120),
        in_channels: int = 1,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        check_choice("spatial_dims", spatial_dims, CONVOLUTIONS)
        self.size_divisor = 16  # of the input's sides, to which the inferer pads
        width_pairs = list(pairwise(widths))
        self.stem = _DownBlock(in_channels, widths[0], kernel_size=4, spatial_dims=spatial_dims)
        self.down = nn.ModuleList(
            _DownBlock(fine, coarse, kernel_size=3, spatial_dims=spatial_dims) for fine, coarse in width_pairs
        )
        self.up = nn.ModuleList(_UpBlock(coarse, fine, spatial_dims) for fine, coarse in reversed(width_pairs))
        self.head = (SubpixelHead if spatial_dims == 2 else TrilinearHead)(widths[0], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, in_channels, *spatial) `images` to (N, num_classes, *spatial) logits."""
        features = self.stem(images)
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            features = up(features, skips.pop())
        return self.head(features)
