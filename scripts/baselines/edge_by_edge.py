"""SSHNN's search cell (Eq. 1), computed edge by edge. It is the reference and the baseline for `SearchCell`.

    python -m scripts.baselines.edge_by_edge run --config_file …

runs `python -m monai.bundle` with this implementation of `SearchCell.forward`.
"""

import runpy

import torch
from torch import Tensor
from torch.nn import functional as F

from sshnn_components.networks.cells import OutgoingEdges, SearchCell
from sshnn_components.networks.operations import PLAIN, SEPARABLE


def normalize_features(features: Tensor) -> Tensor:
    """Apply batch normalisation without parameters to (N, C, H, W) `features`."""
    return F.batch_norm(features, None, None, training=True)


def apply_mixed_operation(features: Tensor, weights: Tensor, node: OutgoingEdges, edge: int) -> Tensor:
    """Return the sum of the operations of `node`'s edge `edge` on (N, C, H, W) `features`, weighted by `weights`."""
    channels = features.shape[1]
    results = [
        features,
        normalize_features(F.max_pool2d(features, 3, 1, 1)),
        normalize_features(F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)),
    ]
    edge_channels = slice(edge * channels, (edge + 1) * channels)
    for conv, (name, (kernel, dilation)) in zip(node.convs, (SEPARABLE | PLAIN).items(), strict=False):
        conv_options = {"padding": dilation * (kernel // 2), "dilation": dilation}
        if name in PLAIN:
            result = F.conv2d(F.relu(features), conv.weight[edge_channels], **conv_options)
        else:
            depthwise = conv.depthwise[edge].view(channels, 1, kernel, kernel)
            result = F.conv2d(
                F.conv2d(F.relu(features), depthwise, groups=channels, **conv_options), conv.pointwise[edge_channels]
            )
        results.append(normalize_features(result))
    return sum(weight * result for weight, result in zip(weights[1:], results, strict=True))  # "none" adds nothing


def compute_reference_forward(cell: SearchCell, first: Tensor, second: Tensor, mixture: Tensor) -> Tensor:
    """Return `cell(first, second, mixture)` in training mode, computed edge by edge from the same parameters."""
    states, rows = [first, second], iter(mixture)
    sampled_channel_count = first.shape[1] // cell.partial
    for block in range(len(cell.nodes) - 1):
        edges = []
        for source, state in enumerate(states):
            mixed = apply_mixed_operation(
                state[:, :sampled_channel_count], next(rows), cell.nodes[source], block - max(source - 1, 0)
            )
            edges.append(F.channel_shuffle(torch.cat([mixed, state[:, sampled_channel_count:]], dim=1), cell.partial))
        states.append(sum(edges))
    return torch.cat(states[2:], dim=1)


if __name__ == "__main__":
    SearchCell.forward = compute_reference_forward
    runpy.run_module("monai.bundle", run_name="__main__")
