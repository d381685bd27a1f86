"""SSHNN's decoders. Each maps the images and the encoder's four feature maps to (N, widths[0], H/4, W/4)."""

import torch
from torch import Tensor, nn

from sshnn_components.networks.layers import build_conv_block, resize_features
from sshnn_components.networks.transformer import PatchTransformer


class TransformerDecoder(nn.Module):
    """Starts from a transformer's features at the coarsest scale, then upsamples, concatenates and convolves per scale.

    Args:
        in_channels: the image's channels.
        widths: the channels of the encoder's feature maps, finest first.
        patch: the transformer's patch size in pixels.
    """

    def __init__(self, in_channels: int, widths: list[int], patch: int) -> None:
        super().__init__()
        self.transformer = PatchTransformer(in_channels, patch=patch)
        self.adapt = build_conv_block(self.transformer.width, widths[-1], kernel_size=1)
        # Each stage outputs the next scale's width. Reducing the channels first keeps the 3×3 convolution cheap.
        self.stages = nn.ModuleList(
            nn.Sequential(
                build_conv_block(2 * width, output_width, kernel_size=1), build_conv_block(output_width, output_width)
            )
            for width, output_width in reversed(list(zip(widths, [widths[0], *widths[:-1]], strict=True)))
        )

    def forward(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        """Map (N, C, H, W) `images` and their `feature_maps`, finest first, to (N, widths[0], H/4, W/4)."""
        features = self.adapt(self.transformer(images))
        for index, stage in enumerate(self.stages):
            skip = feature_maps[-1 - index]
            features = stage(torch.cat([resize_features(features, skip), skip], dim=1))
        return features


class ConcatDecoder(nn.Module):
    """Ablation: upsamples all scales of `widths` to the finest, concatenates and convolves.

    `in_channels` and `patch` are unused, and only match the signature of `TransformerDecoder`.
    """

    def __init__(self, in_channels: int, widths: list[int], patch: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            build_conv_block(sum(widths), widths[0], kernel_size=1), build_conv_block(widths[0], widths[0])
        )

    def forward(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        """Map `feature_maps`, finest first, to (N, widths[0], H/4, W/4). `images` is unused."""
        return self.mix(torch.cat([resize_features(features, feature_maps[0]) for features in feature_maps], dim=1))


DECODERS = {"transformer": TransformerDecoder, "concat": ConcatDecoder}
