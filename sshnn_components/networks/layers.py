"""Layers that the networks share."""

from torch import Tensor, nn
from torch.nn import functional as F

CONVOLUTIONS = {2: nn.Conv2d, 3: nn.Conv3d}
NORMS = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, spatial_dims: int = 2
) -> nn.Sequential:
    """Return a convolution from `in_channels` to `out_channels`, a batch norm and a ReLU.

    It has `spatial_dims` axes and the side `kernel_size`, and is padded so that sizes are divided by `stride`.
    """
    return nn.Sequential(
        CONVOLUTIONS[spatial_dims](in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False),
        NORMS[spatial_dims](out_channels),
        nn.ReLU(inplace=True),
    )


def resize_features(features: Tensor, target: Tensor) -> Tensor:
    """Resize (N, C, H, W) `features` bilinearly to the height and width of `target`."""
    return F.interpolate(features, size=target.shape[2:], mode="bilinear", align_corners=False)


class SubpixelHead(nn.Module):
    """Sub-pixel convolution from (N, in_channels, H, W) features to (N, num_classes, 2H, 2W) logits.

    Only the logits, and no feature map, have the image's full resolution.
    """

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.classify = nn.Conv2d(in_channels, num_classes * 4, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        # A pixel shuffle with a contiguous channels-first result, on which a softmax over few classes is faster.
        batch_size, _, height, width = features.shape
        logits = self.classify(features).view(batch_size, -1, 2, 2, height, width)
        return logits.permute(0, 1, 4, 2, 5, 3).reshape(batch_size, -1, 2 * height, 2 * width)


class TrilinearHead(nn.Module):
    """Maps (N, in_channels, Z, H, W) features to (N, num_classes, 2Z, 2H, 2W) logits by trilinear interpolation.

    A sub-voxel convolution would need eight output channels per class.
    """

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.classify = nn.Conv3d(in_channels, num_classes, 1)

    def forward(self, features: Tensor) -> Tensor:
        return F.interpolate(self.classify(features).float().contiguous(), scale_factor=2.0, mode="trilinear")
