"""Optimisations of a trained network that change its output only by rounding."""

import copy
from itertools import pairwise

import torch
from torch import nn

from sshnn_components.networks.layers import CONVOLUTIONS, NORMS
from sshnn_components.networks.layout import convert_to_channels_last
from sshnn_components.networks.operations import SeparableConv


def optimize_for_inference(network: nn.Module) -> nn.Module:
    """Return a frozen copy of `network` in evaluation mode, with folded batch norms and channels-last weights."""
    return convert_to_channels_last(fold_norms(network))


@torch.no_grad()
def fold_norms(network: nn.Module) -> nn.Module:
    """Return a frozen copy of `network` in which each batch norm that follows a convolution is fused into it."""
    network = copy.deepcopy(network)
    for sequence in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        if type(sequence).forward is not nn.Sequential.forward:
            continue  # a subclass may not run its layers in order
        for index, (conv, norm) in enumerate(pairwise(list(sequence))):
            *preceding, last = conv.convert_to_layers() if isinstance(conv, SeparableConv) else [conv]
            if type(last) in CONVOLUTIONS.values() and type(norm) in NORMS.values() and norm.track_running_stats:
                sequence[index] = nn.Sequential(*preceding)
                sequence[index + 1] = nn.utils.fuse_conv_bn_eval(last.eval(), norm.eval())  # type: ignore[arg-type,type-var]
    for parameter in network.parameters():
        parameter.requires_grad = False
    return network.eval()
