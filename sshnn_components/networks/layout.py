"""A network's input layout, as inferred from its first convolution."""

from typing import Any

import torch
from torch import nn


def _find_first_convolution(network: Any) -> nn.Conv2d | nn.Conv3d | None:
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return next((module for module in modules if isinstance(module, nn.Conv2d | nn.Conv3d)), None)


def get_spatial_dims(network: Any) -> int:
    """Return 2 if `network` takes slices, and 3 if it takes volumes."""
    return 3 if isinstance(_find_first_convolution(network), nn.Conv3d) else 2


def count_context_slices(network: Any) -> int:
    """Return how many adjacent slices on each side a 2D `network` takes as additional input channels."""
    convolution = _find_first_convolution(network)
    return convolution.in_channels // 2 if isinstance(convolution, nn.Conv2d) else 0


def convert_to_channels_last[Module: nn.Module](network: Module) -> Module:
    """Convert `network` in place to the channels-last memory format, in which convolutions are fastest."""
    memory_format = torch.channels_last_3d if get_spatial_dims(network) == 3 else torch.channels_last
    return network.to(memory_format=memory_format)  # type: ignore[call-overload]
