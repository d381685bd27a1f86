"""Networks, search cells and genotypes, against reference implementations."""

import json

import pytest
import torch

from scripts.baselines.edge_by_edge import compute_reference_forward
from sshnn_components.networks import SSHNN, UNet, read_genotype, sample_genotype
from sshnn_components.networks.cells import SearchCell
from sshnn_components.networks.folding import fold_norms
from sshnn_components.networks.genotype import decode_alpha, get_edge_row
from sshnn_components.networks.operations import (
    AUTO_DEEPLAB,
    OPERATION_SETS,
    SEPARABLE,
    FoldedConv,
    SeparableConv,
    build_pooling,
)
from tests.commands import expect_error


@pytest.mark.parametrize("operations", OPERATION_SETS.values())
@pytest.mark.parametrize(("channels", "blocks", "partial"), [(8, 5, 4), (16, 3, 2), (4, 2, 1)])
def test_search_cell_equals_the_edge_by_edge_reference(channels, blocks, partial, operations):
    torch.manual_seed(channels)
    cell = SearchCell(channels, blocks, partial, operations).double()
    first, second = (torch.randn(3, channels, 9, 11, dtype=torch.double, requires_grad=True) for _ in range(2))
    alpha = torch.randn(get_edge_row(blocks, 0), len(operations), dtype=torch.double, requires_grad=True)
    actual, expected = (
        cell(first, second, alpha.softmax(1)),
        compute_reference_forward(cell, first, second, alpha.softmax(1)),
    )
    torch.testing.assert_close(actual, expected)
    upstream, inputs = torch.randn_like(actual), [first, second, alpha, *cell.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (actual, expected)))


@pytest.mark.parametrize("shape", SEPARABLE.values())
@pytest.mark.parametrize("spatial_size", [(12, 8), (7, 10), (2, 2)])
def test_separable_convolution_equals_the_folded_convolution(shape, spatial_size):
    conv = SeparableConv(6, *shape).double()
    features = (
        torch.randn(3, 6, *spatial_size, dtype=torch.double).to(memory_format=torch.channels_last).requires_grad_()
    )
    actual, expected = conv(features), FoldedConv.forward(conv, features)
    torch.testing.assert_close(actual, expected)
    upstream, inputs = torch.randn_like(actual), [features, *conv.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (actual, expected)))


@pytest.mark.parametrize("build_network", [lambda: UNet(4), lambda: SSHNN(4, sample_genotype(2)), lambda: SSHNN(4)])
def test_norm_folding_preserves_the_output(build_network):
    network, images = build_network(), torch.rand(2, 1, 64, 64)
    network(images)  # so that the norms' statistics are not the identity
    folded = fold_norms(network)
    assert network.training
    assert repr(folded).count("BatchNorm") < repr(network).count("BatchNorm")
    torch.testing.assert_close(folded(images), network.eval()(images), atol=1e-4, rtol=1e-4)


def test_default_shapes_match_the_paper():
    network = SSHNN(4)
    assert network.alpha.shape == (20, 8)
    _, feature_maps = network.encoder(torch.rand(1, 1, 256, 256), network.alpha.softmax(1))
    assert [tuple(features.shape[1:]) for features in feature_maps] == [
        (40, 64, 64),
        (80, 32, 32),
        (160, 16, 16),
        (320, 8, 8),
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"fusion": "scalar"}, {"decoder": "concat"}, {"genotype": sample_genotype(1), "size": "M", "filters": 4}],
)
def test_every_parameter_of_every_variant_gets_a_gradient(settings):
    network = SSHNN(3, **settings)
    logits = network(torch.rand(2, 1, 64, 96))
    assert logits.shape == (2, 3, 64, 96)
    logits.square().sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("build_network", [lambda: UNet(4), lambda: SSHNN(4, sample_genotype(2), filters=4)])
def test_output_is_independent_of_the_batch(build_network):
    network, images = build_network().eval(), torch.rand(3, 1, 64, 64)
    torch.testing.assert_close(network(images)[1:2], network(images[1:2]), atol=1e-4, rtol=1e-4)


def test_decoding_keeps_the_two_strongest_edges_and_never_none():
    alpha = torch.zeros(5, 8)
    alpha[0, AUTO_DEEPLAB.index("none")], alpha[0, AUTO_DEEPLAB.index("skip")] = 9, 1
    alpha[1, AUTO_DEEPLAB.index("max_pool_3x3")] = 1
    alpha[2, AUTO_DEEPLAB.index("dil_conv_5x5")] = 2
    alpha[3, AUTO_DEEPLAB.index("none")], alpha[3, AUTO_DEEPLAB.index("skip")] = 9, 3
    alpha[4, AUTO_DEEPLAB.index("sep_conv_3x3")] = 1
    assert [[tuple(edge.values()) for edge in block] for block in decode_alpha(alpha, 2, AUTO_DEEPLAB)["blocks"]] == [
        [(0, "skip"), (1, "max_pool_3x3")],
        [(0, "dil_conv_5x5"), (2, "sep_conv_3x3")],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "camus_search writes one"),
        ("{", "not a genotype"),
        (json.dumps(sample_genotype(0) | {"format": 3}), "Upgrade"),
        (json.dumps(sample_genotype(0) | {"removed_branches": [{"layer": 2, "scale": 2, "source": 1}]}), "'layer': 2"),
        (json.dumps(sample_genotype(0) | {"removed_branches": [{"layer": 3, "scale": 0, "source": 2}]}), "'source': 2"),
        (json.dumps(sample_genotype(0) | {"removed_branches": [[3, 0, 1]]}), "not a genotype"),
        (json.dumps({"format": 1, "blocks": [[{"source": 2, "operation": "skip"}] * 2]}), "sources below"),
    ],
)
def test_invalid_genotype_error_names_the_file_and_cause(tmp_path, text, cause):
    path = tmp_path / "custom.json"
    if text:
        path.write_text(text)
    with expect_error("custom.json", cause):
        read_genotype(path)


def test_average_pool_matches_torch_without_implicit_padding(monkeypatch):
    features = torch.rand(2, 4, 7, 9).to(memory_format=torch.channels_last).requires_grad_()
    expected, weights = torch.nn.AvgPool2d(3, 1, 1, count_include_pad=False)(features), torch.rand(2, 4, 7, 9)
    kernel = torch.nn.functional.avg_pool2d
    monkeypatch.setattr(torch.nn.functional, "avg_pool2d", lambda values, size, stride: kernel(values, size, stride))
    actual = build_pooling("avg_pool_3x3", 4)[0](features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, features, weights) for result in (actual, expected)))
