"""A small network that classifies an echo's view."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from sshnn_components.networks.layers import build_conv_block

VIEWS = ("4CH", "2CH", "other")
_INPUT_SIZE = 64
_WIDTHS = (16, 24, 40, 64)


class ViewClassifier(nn.Module):
    """Maps (N, 1, H, W) upright sectors to (N, 4) logits: one for each of `VIEWS`, and one for mirroring."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(
                build_conv_block(in_channels, out_channels, stride=2), build_conv_block(out_channels, out_channels)
            )
            for in_channels, out_channels in pairwise((1, *_WIDTHS))
        ]
        self.features = nn.Sequential(*stages)
        self.head = nn.Linear(_WIDTHS[-1], len(VIEWS) + 1)

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, (_INPUT_SIZE, _INPUT_SIZE), mode="bilinear", antialias=True)
        return self.head(self.features(images).mean(dim=(2, 3)))
