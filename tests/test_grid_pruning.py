"""Networks whose genotype removes branches and nodes of the grid."""

import json

import pytest
import torch

from sshnn_components.files import digest_values, read_json
from sshnn_components.networks import SSHNN, digest_genotype, read_genotype, sample_genotype
from sshnn_components.networks.folding import optimize_for_inference
from sshnn_components.networks.grid import BranchGate, is_node_removable
from tests.commands import BUNDLES

PARTIAL_REMOVAL = [(2, 0, 1), (3, 1, 0), (3, 1, 2)]
#: All branches of the nodes (1, 0), (2, 1) and (3, 2), and one of (3, 0).
NODE_REMOVAL = [(1, 0, 0), (2, 1, 0), (2, 1, 1), (3, 0, 0), (3, 2, 1), (3, 2, 2)]


def build_genotype(positions):
    branches = [{"layer": layer, "scale": scale, "source": source} for layer, scale, source in positions]
    return sample_genotype(0, num_blocks=2, operations="wide") | {"removed_branches": branches}


def build_network(positions, **settings):
    return SSHNN(4, build_genotype(positions), filters=4, **settings)


def get_nodes(network):
    return {(node.layer, node.scale): node for node in network.encoder.nodes}


def copy_kept_weights(full, pruned):
    """Give `pruned` the modules of `full` that it keeps, and the matching columns of each fusion convolution."""
    pruned.encoder.stem, pruned.decoder = full.encoder.stem, full.decoder
    pruned.upsample, pruned.head = full.upsample, full.head
    for (layer, scale), node in get_nodes(pruned).items():
        original = get_nodes(full)[layer, scale]
        sources = [branch.source for branch in original.branches]
        columns = original.fusion.mix[0].weight.split(full.encoder.widths[scale], dim=1)
        kept_columns = []
        for branch in node.branches:
            branch.load_state_dict(original.branches[sources.index(branch.source)].state_dict())
            kept_columns.append(columns[sources.index(branch.source)])
        for earlier_layer, column in enumerate(columns[len(sources) :], scale):
            is_removed = earlier_layer > 0 and (earlier_layer, scale) not in get_nodes(pruned)
            kept_columns.append(kept_columns.pop() + column if is_removed else column)
        node.cell, node.fusion.mix[1] = original.cell, original.fusion.mix[1]
        node.fusion.mix[0].weight.data = torch.cat(kept_columns, dim=1)
        if node.before_last:
            node.before_last.load_state_dict(original.before_last.state_dict())


def build_reference_network():
    network = build_network([]).double()
    for _ in range(3):
        network(torch.rand(2, 1, 64, 64, dtype=torch.double))  # so that the norms' statistics are not the identity
    return network


def assert_equal_outputs(pruned, full):
    images = torch.rand(2, 1, 64, 64, dtype=torch.double)
    actual, expected = (network.eval().encoder(images, network.alpha) for network in (pruned, full))
    torch.testing.assert_close(actual, expected)


def test_pruned_network_equals_the_full_one_with_zero_fusion_weights_for_those_branches():
    full, pruned = build_reference_network(), build_network(PARTIAL_REMOVAL).double()
    copy_kept_weights(full, pruned)
    for layer, scale, source in PARTIAL_REMOVAL:
        node = get_nodes(full)[layer, scale]
        index = [branch.source for branch in node.branches].index(source)
        node.fusion.mix[0].weight.data.split(full.encoder.widths[scale], dim=1)[index].zero_()
    assert_equal_outputs(pruned, full)


@pytest.mark.parametrize("positions", [PARTIAL_REMOVAL, NODE_REMOVAL])
def test_pruned_network_equals_the_gated_one_that_it_is_decoded_from(positions):
    full, pruned = build_reference_network(), build_network(positions).double()
    copy_kept_weights(full, pruned)
    for (layer, scale), node in get_nodes(full).items():
        if is_node_removable(layer, scale):
            node.gate = BranchGate(len(node.branches))
            logits = [-1.0 if (layer, scale, branch.source) in positions else 1.0 for branch in node.branches]
            node.gate.logits.data = torch.tensor(logits)
    assert_equal_outputs(pruned, full)


@pytest.mark.parametrize("fusion", ["conv", "scalar"])
def test_nodes_without_branches_are_removed_and_all_other_parameters_are_trained(fusion):
    full, pruned = build_network([], fusion=fusion), build_network(NODE_REMOVAL, fusion=fusion)
    assert get_nodes(full).keys() - get_nodes(pruned).keys() == {(1, 0), (2, 1), (3, 2)}
    batch_sizes = []
    for node in pruned.encoder.nodes:
        node.cell.register_forward_pre_hook(lambda cell, inputs: batch_sizes.append(len(inputs[0])))
    pruned(torch.rand(2, 1, 64, 64)).square().sum().backward()
    assert sum(batch_sizes) == 2 * (15 - len(NODE_REMOVAL))  # the full grid has 15 branches
    assert [name for name, parameter in pruned.named_parameters() if parameter.grad is None] == []


def test_layers_beyond_the_searched_ones_keep_their_nodes():
    full, pruned = build_network([], size="M"), build_network([*NODE_REMOVAL, (8, 0, 0)], size="M")
    assert get_nodes(full).keys() - get_nodes(pruned).keys() == {(1, 0), (2, 1), (3, 2)}
    assert pruned(torch.rand(2, 1, 64, 64)).shape == (2, 4, 64, 64)


@pytest.mark.parametrize("genotype", [build_genotype(NODE_REMOVAL), None])
def test_pruned_network_and_gated_supernet_give_the_same_output_after_folding_and_scripting(genotype):
    network = SSHNN(4, genotype, filters=4, num_blocks=1, decoder="concat", prune_grid=True).eval()
    for logits in network.get_gate_parameters():
        logits.data[0] = -1
    images = torch.rand(2, 1, 64, 64)
    for converted in (optimize_for_inference(network), torch.jit.script(network)):
        torch.testing.assert_close(converted(images), network(images), atol=1e-4, rtol=1e-4)


def test_decoding_keeps_only_branches_whose_probability_has_clearly_risen():
    network = SSHNN(4, filters=4, num_blocks=1, prune_grid=True)
    get_nodes(network)[3, 1].gate.logits.data = torch.tensor([0.4, 0.52, 0.6]).logit()
    derived = SSHNN(4, network.decode_genotype(), filters=4)
    sources = {position: [branch.source for branch in node.branches] for position, node in get_nodes(derived).items()}
    assert sources == {(1, 1): [0], (2, 2): [1], (3, 1): [2], (3, 3): [2]}


def test_format_1_genotype_has_the_full_grid_and_its_stored_digest(tmp_path):
    blocks = build_genotype([])["blocks"]
    (tmp_path / "genotype.json").write_text(json.dumps({"format": 1, "blocks": blocks, "searched_on": ["a"]}))
    genotype = read_genotype(tmp_path / "genotype.json")
    assert genotype == {"format": 2, "blocks": blocks, "removed_branches": [], "searched_on": ["a"]}
    assert len(SSHNN(4, genotype, filters=4).encoder.nodes) == 9
    assert digest_genotype(genotype) == digest_values(blocks) != digest_genotype(build_genotype(NODE_REMOVAL))


def test_the_papers_search_keeps_the_full_grid():
    settings = read_json(BUNDLES / "camus_search/configs/paper.json")
    network = SSHNN(4, filters=4, num_blocks=1, prune_grid=settings["network_def::prune_grid"])
    assert network.get_gate_parameters() == network.decode_genotype()["removed_branches"] == []
