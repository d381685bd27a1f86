"""`init_from`: taking the network, grid, structures and weights of another bundle."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser
from torch import nn

from sshnn_components.anatomy import Anatomy
from sshnn_components.bundle.configs import get_anatomy_settings, open_bundle, read_metadata
from sshnn_components.discovery.dataset_json import read_dataset_json
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import digest_files
from sshnn_components.inference.segmenter import WEIGHTS_PATH, read_weights
from sshnn_components.io import read_scan
from sshnn_components.networks import SSHNN, digest_genotype
from sshnn_components.networks.layout import get_spatial_dims

#: The id under which the parser records whether the label values are named, instead of the starting model's.
LABELS_ARE_NAMED = "_meta_::labels_are_named"


def describe_starting_model(root: Path) -> dict[str, str]:
    """Return the directory name and the weights' digest of the bundle in `root`."""
    return {"name": root.resolve().name, "weights_digest": digest_files([root / WEIGHTS_PATH])}


def adopt_grid(parser: ConfigParser, root: Path) -> bool:
    """Set `grid` to that of the bundle in `root`, and return True, unless that is for another protocol."""
    grid = open_bundle(root)["grid"]
    if is_compatible := grid.get("kind") == parser.get("grid::kind"):
        parser["grid"] = grid
    return is_compatible


def adopt_network(parser: ConfigParser, root: Path, overridden_ids: Collection[str]) -> None:
    """Set `network_def` to that of the bundle in `root`, if it is a run of the same bundle.

    Nothing changes if one of `overridden_ids` is a network setting, or if the spatial dimensions differ, since the
    batches depend on them.
    """
    is_same_bundle = read_metadata(root).get("name") == parser["_meta_"].get("name")
    if not is_same_bundle or any(name.startswith(("network_def", "genotype")) for name in overridden_ids):
        return
    source = open_bundle(root)
    if len({get_spatial_dims(config.get_parsed_content("network_def")) for config in (source, parser)}) == 1:
        parser["network_def"] = source["network_def"]
        if "genotype" in parser:
            parser["genotype"] = Path(source.get_parsed_content("genotype")) if "genotype" in source else None


def adopt_structures(parser: ConfigParser, root: Path) -> None:
    """Set `structures` to those of the labels, plus those of the bundle in `root`.

    The labels' structures are the first that apply of `structures`, a dataset.json, the config's defaults if the
    labels have their values, and the bundle's.
    """
    pretrained, configured = (config.get_parsed_content("anatomy") for config in (open_bundle(root), parser))
    dataset_dir = parser.get_parsed_content("dataset_dir")
    are_named = parser["structures"] is not None or bool(dataset_dir and read_dataset_json(Path(dataset_dir)))
    if (
        not are_named
        and not parser.get("reviewed")
        and set(configured.label_values[1:]).isdisjoint(pretrained.label_values)
    ):
        # The demo's phantoms have the default values.
        are_named = not dataset_dir or _has_label_values(Path(dataset_dir), configured)
    parser[LABELS_ARE_NAMED] = are_named
    parser.update(get_anatomy_settings((configured if are_named else pretrained).merge_structures(pretrained)))


def _has_label_values(dataset_dir: Path, anatomy: Anatomy) -> bool:
    """Return whether the first non-empty label file in `dataset_dir` has a foreground value of `anatomy`."""
    for path in filter(None, (record.label_path for record in discover_labelled_scans(dataset_dir).scans)):
        with prefix_errors(path):
            voxels = read_scan(path).voxels
        if (foreground := voxels[voxels != 0]).size:
            return bool(np.isin(foreground, anatomy.label_values).any())
    return False


def list_new_structures(root: Path, anatomy: Anatomy) -> list[str]:
    """Return the names in `anatomy` that the bundle in `root` does not segment."""
    pretrained_keys = open_bundle(root).get_parsed_content("anatomy").match_keys
    return [name for name, key in zip(anatomy.names, anatomy.match_keys, strict=True) if key not in pretrained_keys]


def load_starting_weights(root: Path, network: nn.Module, anatomy: Anatomy) -> None:
    """Load the weights of the bundle in `root` into `network`, whose classes are `anatomy`.

    The head's rows are matched by structure name. Those of new structures keep their initialisation.
    """
    source, weights, initial = open_bundle(root), read_weights(root), network.state_dict()
    head_names = [name for name in initial if name.startswith("head.")]
    actual, expected = (
        {name: tuple(value.shape) for name, value in state.items() if name not in head_names}
        for state in (weights, initial)
    )
    mismatches = [
        f"parameter {name!r} has shape {actual.get(name)}, expected {expected.get(name)}"
        for name in expected | actual
        if actual.get(name) != expected.get(name)
    ]
    if isinstance(network, SSHNN) and not mismatches and not isinstance(network.alpha, nn.Parameter):
        source_genotype = source.get_parsed_content("network_def").decode_genotype()
        if digest_genotype(network.decode_genotype()) != digest_genotype(source_genotype):
            mismatches.append("the genotypes differ")
    if mismatches:
        raise InputError(
            f"init_from {root} has another network than network_def: {mismatches[0]}. "
            f"Use --config_file {root / 'configs/train.json'}."
        )
    pretrained = source.get_parsed_content("anatomy")
    pretrained_indices = {key: index for index, key in enumerate(["", *pretrained.match_keys])}
    for name in head_names:
        rows = initial[name].clone().unflatten(0, (anatomy.num_classes, -1))
        for index, key in enumerate(["", *anatomy.match_keys]):
            if key in pretrained_indices:
                rows[index] = weights[name].unflatten(0, (pretrained.num_classes, -1))[pretrained_indices[key]]
        weights[name] = rows.flatten(0, 1)
    network.load_state_dict(weights)
