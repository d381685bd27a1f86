"""The measured latency of a supernet's nodes and operations, as a differentiable penalty for the search."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sshnn_components import distributed
from sshnn_components.errors import InputError
from sshnn_components.networks import SSHNN
from sshnn_components.networks.genotype import get_edge_row
from sshnn_components.networks.layout import convert_to_channels_last
from sshnn_components.networks.operations import build_operation

Inferer = Callable[[Tensor, Any], Tensor]

_REPEAT_COUNT = 4


class TimeCost:
    """A penalty on α and the branch gates: `weight` times the logarithm of the derived network's expected step time.

    Args:
        weight: the increase of the final loss if a run has e times fewer steps, as a slower network has.
        seconds: the times of a forward and backward pass. By default they are measured at set-up, so a seeded search
            is then not reproducible. "node" is the time of the grid's nodes with empty cells (default 0), "rest" that
            of all else, and each operation's name the time that it adds per edge. All except "rest" are lists with a
            value for each node, or totals, which are divided equally among the nodes.
    """

    def __init__(self, weight: float = 0.02, seconds: dict[str, Any] | None = None) -> None:
        self.weight, self.seconds = weight, seconds

    def __call__(self, network: SSHNN) -> Tensor:
        """Return the scalar penalty for `network`.

        Each block keeps two edges, and never the operation "none". A node's time is proportional to its branch count.
        """
        assert self.seconds is not None
        nodes, probabilities = network.encoder.nodes, network.alpha[:, 1:].softmax(dim=1)
        blocks = [
            probabilities[get_edge_row(block, 0) : get_edge_row(block + 1, 0)] for block in range(network.num_blocks)
        ]
        edge_counts = 2 * torch.stack([edges.mean(dim=0) for edges in blocks]).sum(dim=0)
        table = self._tabulate_seconds(network).to(probabilities.device, non_blocking=True)
        node_seconds = table[0] + edge_counts @ table[1:]
        kept_fractions = [
            probabilities.new_ones(()) if node.gate is None else node.gate.logits.sigmoid().mean() for node in nodes
        ]
        return self.weight * torch.log1p(torch.stack(kept_fractions) @ node_seconds / self.seconds["rest"])

    def _tabulate_seconds(self, network: SSHNN) -> Tensor:
        """Return (1 + operations, nodes) times: a row for "node", then one for each operation except "none"."""
        seconds: dict[str, Any] = {"node": 0.0} | (self.seconds or {})
        node_count = len(network.encoder.nodes)
        rows = []
        for name in ("node", *network.operations[1:]):
            value = seconds.get(name)
            row = [value / node_count] * node_count if isinstance(value, int | float) else value
            if not isinstance(row, list | tuple) or len(row) != node_count:
                raise InputError(
                    f"time_cost::seconds::{name} must be a number or a list of {node_count} numbers, not {value!r}."
                )
            rows.append(row)
        return torch.tensor(rows, dtype=torch.float32)

    def measure_times(self, network: SSHNN, images: Tensor, infer: Inferer) -> None:
        """Time the parts of `network` on (N, C, H, W) `images`. `infer` runs a callable as training does."""
        if self.seconds is not None:
            return
        baseline = copy.deepcopy(network)
        nodes = baseline.encoder.nodes
        for node in nodes:
            node.cell, node.gate = _EmptyCell(network.num_blocks), None
        cached_nodes = [_CachedNode(node) for node in nodes]
        baseline.encoder.nodes = nn.ModuleList(cached_nodes)
        seconds: dict[str, Any] = {"rest": _measure_seconds(baseline, images, infer), "skip": 0.0}
        seconds["node"] = [_measure_seconds(node.run_uncached, images, infer) for node in cached_nodes]
        for name in network.operations[2:]:
            seconds[name] = [_measure_operation_seconds(name, node.cell.features, infer) for node in nodes]
        self.seconds = distributed.broadcast_from_rank_zero(seconds)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]


class _EmptyCell(nn.Module):
    """A cell without operations. It stores its input, since an operation's time depends on dtype and values."""

    features: Tensor

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks

    def forward(self, first: Tensor, second: Tensor, mixture: Tensor) -> Tensor:
        self.features = first.detach().requires_grad_()
        return torch.cat([first + second] * self.blocks, dim=1)


class _CachedNode(nn.Module):
    """Runs `node` on the first call only, so that later passes take the time of the network without its nodes."""

    def __init__(self, node: nn.Module) -> None:
        super().__init__()
        self.node = node
        self.output: Tensor | None = None

    def forward(self, feature_maps: list[Tensor], mixture: Tensor) -> Tensor:
        if self.output is None:
            self.inputs = [features.detach().requires_grad_() for features in feature_maps], mixture.detach()
            self.output = self.node(*self.inputs).detach().requires_grad_()
        return self.output

    def run_uncached(self, images: Tensor) -> Tensor:
        """Run the node on the first call's inputs. `images` is unused."""
        return self.node(*self.inputs)


def _measure_operation_seconds(name: str, features: Tensor, infer: Inferer) -> float:
    operation = convert_to_channels_last(build_operation(name, features.shape[1]).to(features.device))
    return _measure_seconds(operation, features, infer)


def _measure_seconds(function: Callable[[Tensor], Tensor], inputs: Tensor, infer: Inferer) -> float:
    """Return the minimum time of a forward and backward pass, since the first repeat compiles kernels."""
    times = []
    for _ in range(_REPEAT_COUNT):
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        outputs = infer(inputs, function)
        outputs.backward(outputs.detach())
        outputs.flatten()[0].item()  # synchronises a GPU
        cpu_seconds = time.thread_time() - start_cpu_time
        times.append(time.perf_counter() - start_time)
        # Under load, wall time overstates long passes more than short ones. A coarse CPU clock reads 0 for short ones.
        if inputs.is_cpu and cpu_seconds > 0:
            times.append(cpu_seconds)
    return min(times)
