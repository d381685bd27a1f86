"""The candidate operations on a cell's edge: Auto-DeepLab's eight, and plain convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: Kernel size and dilation of each convolution.
SEPARABLE = {"sep_conv_3x3": (3, 1), "sep_conv_5x5": (5, 1), "dil_conv_3x3": (3, 2), "dil_conv_5x5": (5, 2)}
PLAIN = {"conv_3x3": (3, 1), "conv_5x5": (5, 1), "wide_conv_3x3": (3, 2)}
POOLS = ("max_pool_3x3", "avg_pool_3x3")
AUTO_DEEPLAB = ("none", "skip", *POOLS, *SEPARABLE)
#: Each set in the order of α's columns.
OPERATION_SETS = {"auto_deeplab": AUTO_DEEPLAB, "wide": (*AUTO_DEEPLAB, *PLAIN)}


class FoldedConv(nn.Module):
    """Depthwise-separable convolutions of several edges that share their input: (N, C, H, W) to (N, edges·C, H, W).

    With the search's few channels, kernel launches take longer than arithmetic. So the depthwise and pointwise
    weights of all edges are multiplied into one dense convolution.

    Args:
        channels: C.
        kernel_size: the side of the kernel.
        dilation: the kernel's dilation.
        edges: the number of edges.
    """

    def __init__(self, channels: int, kernel_size: int, dilation: int, edges: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.padding = dilation * (kernel_size // 2)
        self.depthwise = nn.Parameter(torch.randn(edges, channels, kernel_size * kernel_size) / kernel_size)
        self.pointwise = nn.Parameter(torch.randn(edges * channels, channels, 1, 1) / channels**0.5)
        self.shape = [edges, channels, channels, kernel_size]

    def forward(self, features: Tensor) -> Tensor:
        edges, out_channels, in_channels, kernel_size = self.shape
        weight = self.pointwise.view(edges, out_channels, in_channels, 1) * self.depthwise.unsqueeze(1)
        weight = weight.reshape(edges * out_channels, in_channels, kernel_size, kernel_size)
        return F.conv2d(features, weight, padding=self.padding, dilation=self.dilation)


class SeparableConv(FoldedConv):
    """One edge's `FoldedConv`, computed as two convolutions, which is faster with a derived cell's many channels."""

    def forward(self, features: Tensor) -> Tensor:
        _, _, channels, kernel_size = self.shape
        batch_size, _, height, width = features.shape
        weight, dilation = self.depthwise.view(channels, 1, kernel_size, kernel_size), self.dilation
        if self.training and dilation > 1 and height % dilation + width % dilation == 0 and height > kernel_size:
            # A dilated convolution is a plain one on each interleaved sub-grid, whose CPU backward pass is faster.
            rows, columns = height // dilation, width // dilation
            subgrids = features.reshape(batch_size, channels, rows, dilation, columns, dilation).permute(
                0, 3, 5, 2, 4, 1
            )
            subgrids = subgrids.reshape(-1, rows, columns, channels).permute(0, 3, 1, 2)
            subgrids = F.conv2d(subgrids, weight, padding=kernel_size // 2, groups=channels)
            depthwise = subgrids.view(batch_size, dilation, dilation, channels, rows, columns).permute(0, 4, 1, 5, 2, 3)
            depthwise = depthwise.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
        else:
            depthwise = F.conv2d(features, weight, padding=self.padding, dilation=dilation, groups=channels)
        return F.conv2d(depthwise, self.pointwise)

    def convert_to_layers(self) -> list[nn.Conv2d]:
        """Return the depthwise and the pointwise convolution as `nn.Conv2d` layers that share this module's weights."""
        _, _, channels, kernel_size = self.shape
        depthwise = nn.Conv2d(channels, channels, kernel_size, 1, self.padding, self.dilation, channels, bias=False)
        pointwise = nn.Conv2d(channels, channels, 1, bias=False)
        depthwise.weight.data, pointwise.weight.data = self.depthwise.view_as(depthwise.weight), self.pointwise
        return [depthwise, pointwise]


class _AveragePool(nn.Module):
    """3×3 average pooling that excludes padding from the mean.

    It pads explicitly. On CUDA, many versions of torch give wrong gradients for a padded average pool on
    channels-last input (pytorch/pytorch issue 188344).
    """

    def forward(self, features: Tensor) -> Tensor:
        valid_fraction = F.avg_pool2d(F.pad(torch.ones_like(features[:1, :1]), (1, 1, 1, 1)), 3, 1)
        return F.avg_pool2d(F.pad(features, (1, 1, 1, 1)), 3, 1) / valid_fraction


def build_pooling(name: str, channels: int) -> nn.Sequential:
    """Return the pooling `name` of `channels` channels, with a batch norm to match the convolutions' scale."""
    pooling = nn.MaxPool2d(3, 1, 1) if name == "max_pool_3x3" else _AveragePool()
    return nn.Sequential(pooling, nn.BatchNorm2d(channels, affine=False))


def build_convolution(name: str, channels: int, edges: int) -> nn.Module:
    """Return the convolution `name` of `edges` edges: (N, channels, H, W) to (N, edges·channels, H, W)."""
    if name in SEPARABLE:
        return FoldedConv(channels, *SEPARABLE[name], edges)
    kernel_size, dilation = PLAIN[name]
    return nn.Conv2d(channels, edges * channels, kernel_size, 1, dilation * (kernel_size // 2), dilation, bias=False)


def build_operation(name: str, channels: int) -> nn.Module:
    """Return the operation `name` for one edge of a derived cell: (N, channels, H, W) to the same shape."""
    if name in SEPARABLE | PLAIN:
        conv = SeparableConv(channels, *SEPARABLE[name]) if name in SEPARABLE else build_convolution(name, channels, 1)
        return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(channels))
    return build_pooling(name, channels) if name in POOLS else nn.Identity()
