"""The discrete architecture of the cell and the grid: decoded from a supernet, sampled, or read from a file."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from torch import Tensor

from sshnn_components.errors import InputError
from sshnn_components.files import digest_values, read_json
from sshnn_components.migrations.genotype import FORMAT, upgrade_genotype
from sshnn_components.networks.grid import Branch, is_node_removable, list_sources
from sshnn_components.networks.operations import OPERATION_SETS

_DERIVED_OPERATIONS = OPERATION_SETS["wide"][1:]  # all except "none"


class Edge(TypedDict):
    """One input of a block."""

    source: int  # 0 and 1 are the cell's inputs, and 2 + i is block i
    operation: str


class Genotype(TypedDict):
    """The content of `genotype.json`: two edges for each block of the cell, and the branches that the grid lacks."""

    format: int
    blocks: list[list[Edge]]
    removed_branches: list[Branch]
    searched_on: NotRequired[list[str]]  # the search's training patients


def get_edge_row(block: int, source: int) -> int:
    """Return the row of α for the edge from node `source` to `block`. Block i has i + 2 consecutive rows."""
    return block * (block + 3) // 2 + source


def decode_alpha(alpha: Tensor, num_blocks: int, operations: Sequence[str]) -> Genotype:
    """Discretise the (edges, operations) `alpha` of a cell with `num_blocks` blocks.

    Each block keeps its two edges of highest weight, each with its best of `operations` other than "none". The
    genotype has the full grid.
    """
    edge_weights, operation_indices = alpha.detach().softmax(dim=1)[:, 1:].max(dim=1)
    blocks = []
    for block in range(num_blocks):
        first_row = get_edge_row(block, 0)
        sources = sorted(edge_weights[first_row : first_row + block + 2].topk(2).indices.tolist())
        blocks.append(
            [
                Edge(source=source, operation=operations[1 + int(operation_indices[first_row + source])])
                for source in sources
            ]
        )
    return Genotype(format=FORMAT, blocks=blocks, removed_branches=[])


def sample_genotype(seed: int, num_blocks: int = 5, operations: str = "auto_deeplab") -> Genotype:
    """Sample `num_blocks` blocks uniformly from the set named `operations` with `seed`, as the search's baseline."""
    rng, choices = random.Random(seed), OPERATION_SETS[operations][1:]
    blocks = [
        [Edge(source=source, operation=rng.choice(choices)) for source in sorted(rng.sample(range(block + 2), 2))]
        for block in range(num_blocks)
    ]
    return Genotype(format=FORMAT, blocks=blocks, removed_branches=[])


def digest_genotype(genotype: Genotype) -> str:
    """Return a digest of the architecture that `genotype` describes. `run.json` stores it."""
    return digest_values(genotype["blocks"], *genotype["removed_branches"])


def read_genotype(source: str | Path | Mapping[str, Any]) -> Genotype:
    """Read and validate `source`, a genotype's path or content. Raises `InputError` if it is invalid."""
    name = "genotype" if isinstance(source, Mapping) else f"genotype {source}"
    try:
        content = upgrade_genotype(source if isinstance(source, Mapping) else read_json(Path(source)))
        version, blocks = content["format"], content["blocks"]
        positions = sorted({(entry["layer"], entry["scale"], entry["source"]) for entry in content["removed_branches"]})
        removed_branches = [Branch(layer=layer, scale=scale, source=source) for layer, scale, source in positions]
        invalid_branches = [branch for branch in removed_branches if not _is_branch_removable(**branch)]
        is_valid = len(blocks) > 0 and all(
            len(edges) == 2
            and all(edge["source"] in range(block + 2) and edge["operation"] in _DERIVED_OPERATIONS for edge in edges)
            for block, edges in enumerate(blocks)
        )
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. camus_search writes one to models/genotype.json.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{name} is not a genotype that camus_search wrote: {error!r}.") from None
    if version != FORMAT:
        raise InputError(f"{name} has format {version!r}, and this version reads {FORMAT}. Upgrade sshnn-components.")
    if not is_valid:
        raise InputError(
            f"{name}: each block i needs two edges, with sources below i + 2, out of {_DERIVED_OPERATIONS}."
        )
    if invalid_branches:
        raise InputError(
            f"{name}: removed_branches has {invalid_branches[0]}. Each entry needs a scale and a source from 0 to 3 "
            "that differ by at most 1, and a layer greater than both."
        )
    searched_on = list(content.get("searched_on", []))
    return Genotype(format=FORMAT, blocks=blocks, removed_branches=removed_branches, searched_on=searched_on)


def _is_branch_removable(layer: int, scale: int, source: int) -> bool:
    return is_node_removable(layer, scale) and source in list_sources(layer, scale)
