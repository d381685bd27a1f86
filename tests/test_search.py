"""Weighing the accuracy of a cell and a grid against their time."""

import math

import pytest
import torch

from sshnn_components.files import read_json
from sshnn_components.networks import SSHNN
from sshnn_components.training import TimeCost
from tests.commands import expect_error, run_bundle
from tests.search_settings import TINY_SEARCH, WIDE_OPERATIONS


def build_supernet(**settings):
    return SSHNN(4, filters=4, num_blocks=2, partial_channels=2, operations="wide", **settings)


def test_the_cost_of_a_converged_cell_is_the_logarithm_of_its_steps_time():
    network, seconds = (
        build_supernet(),
        dict.fromkeys(WIDE_OPERATIONS, 9.0) | {"rest": 2.0, "skip": 0.0, "conv_3x3": 0.5},
    )
    with torch.no_grad():
        network.alpha[:2, WIDE_OPERATIONS.index("skip")] = network.alpha[2:, WIDE_OPERATIONS.index("conv_3x3")] = 40
        network.alpha[:, WIDE_OPERATIONS.index("none")] = 60
    assert TimeCost(0.1, seconds)(network).item() == pytest.approx(0.1 * math.log(3 / 2))


def test_the_cost_includes_only_the_kept_branches_of_each_node():
    network = build_supernet(prune_grid=True)
    seconds = dict.fromkeys(WIDE_OPERATIONS, 0.0) | {"rest": 2.0, "node": [1, 2, 4, 0, 0, 0, 0, 0, 0]}
    seconds["conv_3x3"] = [0.1, 0.2, 0.4, 0, 0, 0, 0, 0, 0]
    with torch.no_grad():
        network.alpha[:, WIDE_OPERATIONS.index("conv_3x3")] = 40
        network.encoder.nodes[0].gate.logits[:] = -40
        network.encoder.nodes[2].gate.logits[:] = torch.tensor([40, -40])
    expected_seconds = 2 + (2 + 4 * 0.2) + (4 + 4 * 0.4) / 2  # the cell has 4 edges
    assert TimeCost(0.1, seconds)(network).item() == pytest.approx(0.1 * math.log(expected_seconds / 2))


def test_a_list_of_times_needs_a_value_for_each_node():
    with expect_error("seconds::node", "9 numbers"):
        TimeCost(0.1, dict.fromkeys(["rest", *WIDE_OPERATIONS], 1.0) | {"node": [1, 2]})(build_supernet())


def test_measuring_times_every_node_and_operation_and_leaves_the_network_unchanged():
    network, cost = build_supernet(prune_grid=True), TimeCost()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    cost.measure_times(network, torch.rand(2, 1, 64, 64), lambda images, module: module(images))
    assert cost.seconds["rest"] > 0
    for name in ("node", *WIDE_OPERATIONS[2:]):
        assert [seconds > 0 for seconds in cost.seconds[name]] == [True] * 9
    torch.testing.assert_close(network.state_dict(), before)
    assert all(parameter.grad is None for parameter in network.parameters())


@pytest.mark.parametrize("fastest_operation", ["conv_5x5", "max_pool_3x3"])
def test_a_search_that_weighs_time_heavily_selects_the_fastest_operation(camus, tmp_path, fastest_operation):
    seconds = dict.fromkeys(WIDE_OPERATIONS[1:], 1.0) | {"rest": 1.0, fastest_operation: 0.0}
    cost = {"train::trainer::time_cost::weight": 100, "train::trainer::time_cost::seconds": seconds}
    run_bundle("camus_search", dataset_dir=camus, output_dir=tmp_path, max_steps=6, **TINY_SEARCH, **cost)
    genotype = read_json(tmp_path / "models/genotype.json")
    assert {edge["operation"] for edges in genotype["blocks"] for edge in edges} == {fastest_operation}
    assert [(node.layer, node.scale) for node in SSHNN(4, genotype).encoder.nodes] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize(("weight", "removed_sources"), [(0.02, [1]), (1000, [0, 1])])
def test_a_useless_branch_is_removed_for_its_time_and_a_useful_one_only_at_a_high_weight(weight, removed_sources):
    torch.manual_seed(0)
    network = build_supernet(prune_grid=True).eval()
    node = network.encoder.nodes[2]  # layer 2, scale 0
    feature_maps = [torch.rand(8, 8, 4, 4), torch.rand(8, 8, 4, 4), torch.rand(8, 16, 2, 2)]
    mixture = network.alpha.softmax(dim=1).detach()
    with torch.no_grad():
        # The node adds the branch from scale 0 to the previous layer's output, and ignores the branch from scale 1.
        node.fusion.mix[0].weight[..., 0, 0] = torch.cat([torch.eye(8) * factor for factor in (1, 0, 0, 1)], dim=1)
        target = node(feature_maps, mixture)
    node.gate.train()
    cost = TimeCost(weight, dict.fromkeys(["rest", "node", *WIDE_OPERATIONS], 1.0))
    optimizer = torch.optim.Adam([node.gate.logits], lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        ((node(feature_maps, mixture) - target).square().mean() / target.var() + cost(network)).backward()
        optimizer.step()
    removed = [entry for entry in network.decode_genotype()["removed_branches"] if entry["layer"] == 2]
    assert [entry["source"] for entry in removed if entry["scale"] == 0] == removed_sources
    assert (node.gate.logits < -0.2).nonzero().flatten().tolist() == removed_sources
