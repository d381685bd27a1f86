"""Reading a bundle's configs, and writing those of a trained model."""

import copy
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from sshnn_components import __version__
from sshnn_components.anatomy import Anatomy
from sshnn_components.engines import Trainer
from sshnn_components.errors import InputError
from sshnn_components.files import write_bytes, write_json, write_text
from sshnn_components.inference import HeartInferer
from sshnn_components.migrations.run import FORMAT, upgrade_config
from sshnn_components.networks.layout import count_context_slices, get_spatial_dims
from sshnn_components.transforms import RandomWarp

GENOTYPE = "models/genotype.json"
#: The key of a run's train.json and metadata.json that names the model that it started from.
STARTING_MODEL = "starting_model"
_INFERENCE_CONFIGS = ("inference.json", "evaluate.json")
_TENSORS = (("inputs", "image"), ("outputs", "pred"))
_MACHINE_SETTINGS = ("bundle_root", "dataset_dir", "output_dir", "device", "init_from", "reviewed")
#: MONAI's upload to Hugging Face takes a LICENSE with Apache's full title to cover the weights too.
_RUN_LICENCE = """\
The weights in models/ carry the terms of the data that they were trained on, and of any model that they started from.
docs/data_license.txt is the place for those terms.

The other files are under Apache-2.0.
https://www.apache.org/licenses/LICENSE-2.0
"""


def check_format(metadata: Mapping[str, Any]) -> None:
    """Raise if `metadata` is that of a bundle with a newer format than the package's."""
    if metadata.get("sshnn_format", FORMAT) > FORMAT:
        required = metadata.get("required_packages_version", {}).get("sshnn-components", "a newer version")
        raise InputError(
            f"This bundle was made by sshnn-components {required}, and {__version__} can't read it. Upgrade."
        )


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Read a JSON or YAML file as MONAI does. A syntax error names the file and the line."""
    try:
        return ConfigParser.load_config_file(path)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise InputError(f"{path} has a syntax error: {error}") from None


def read_metadata(root: Path) -> dict[str, Any]:
    """Return the metadata.json of the bundle in `root`. Raises if it is no bundle, or has a newer format."""
    for name in ("metadata.json", *_INFERENCE_CONFIGS):
        if not (root / "configs" / name).is_file():
            raise InputError(f"{root} is not a bundle: it has no configs/{name}. A finished run's output_dir is one.")
    check_format(metadata := read_config_file(root / "configs/metadata.json"))
    return metadata


def read_config(root: Path, name: str) -> dict[str, Any]:
    """Return the config file `name` of the bundle in `root`, in the current format."""
    metadata = read_metadata(root)
    return upgrade_config(read_config_file(root / "configs" / name), metadata)


def read_current_configs(root: Path) -> dict[str, dict[str, Any]]:
    """Return all JSON files in the bundle's configs/ by name, in the current format. metadata.json is last."""
    metadata = read_metadata(root)
    names = sorted({path.name for path in root.glob("configs/*.json")} - {"metadata.json"})
    configs = {
        name: upgrade_config(
            read_config_file(root / "configs" / name),
            metadata if name in ("train.json", *_INFERENCE_CONFIGS) else {"sshnn_format": FORMAT},  # or an overlay
        )
        for name in names
    }
    return configs | {"metadata.json": _stamp_metadata(metadata)}


def upgrade_bundle(root: Path) -> list[Path]:
    """Rewrite the configs of the bundle in `root` in the current format, and return the files that changed.

    Only MONAI's commands that skip `initialize`, such as `ckpt_export`, need this.
    """
    configs = {root / "configs" / name: config for name, config in read_current_configs(root).items()}
    changed = [path for path, config in configs.items() if config != read_config_file(path)]
    for path in changed:
        write_json(path, configs[path])
    return changed


def _stamp_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    packages = metadata.get("required_packages_version", {}) | {"sshnn-components": __version__}
    return metadata | {"sshnn_format": FORMAT, "required_packages_version": packages}


def open_bundle(root: Path, **overrides: Any) -> ConfigParser:
    """Return a parser of the inference config of the bundle in `root`, with `overrides`. Nothing is instantiated."""
    parser = ConfigParser(read_config(root, "inference.json"))
    parser.update({"bundle_root": root, **overrides})
    return parser


def is_demo(root: Path) -> bool:
    """Return whether the bundle in `root` was trained on phantoms."""
    return read_config_file(root / "configs/metadata.json").get("demo", False)


def escape_config_text(text: str) -> str:
    """Return a config value that MONAI resolves to `text`, in which it would take $, @, % and # for syntax."""
    if not re.search(r"[$@%#]", text):
        return text
    return "$'" + re.sub(r"[^\w ]", lambda match: f"\\U{ord(match[0]):08x}", text) + "'"


def get_anatomy_settings(anatomy: Anatomy) -> dict[str, Any]:
    """Return the overrides that give `anatomy`, whatever the data set declares."""
    structures = [entry.to_setting() | {"name": escape_config_text(entry.name)} for entry in anatomy.structures]
    return {"structures": structures} | (
        {} if anatomy.ignore_value is None else {"anatomy::ignored": anatomy.ignore_value}
    )


def build_portable_config(config: Mapping[str, Any], source: Path, anatomy: Anatomy) -> dict[str, Any]:
    """Return the training `config` with explicit structures, and with the paths of the bundle `source`'s defaults."""
    defaults = read_config(source, "train.json")
    portable = ConfigParser(copy.deepcopy({name: config[name] for name in config if name != STARTING_MODEL}))
    portable.update({name: defaults[name] for name in _MACHINE_SETTINGS} | get_anatomy_settings(anatomy))
    if config.get("genotype") is not None:
        portable["genotype"] = f"$str(@bundle_root) + '/{GENOTYPE}'"
    return portable.get()


def limit_test_time_augmentation(inferer: dict[str, Any], warp: RandomWarp) -> dict[str, Any]:
    """Return the config `inferer` with only the flips, rotations and `fast_zoom` that `warp` sampled in training."""
    if not inferer["_target_"].endswith(HeartInferer.__name__):
        return inferer
    is_mirrored = warp.flip_probability == 0.5
    is_rotated = is_mirrored and warp.degrees >= 90
    pass_count = inferer.get("views", 1)
    if not is_rotated and not (is_mirrored and inferer.get("mirror_tta")):
        pass_count = min(pass_count, 2 if is_mirrored else 1)
    if fast_zoom := inferer.get("fast_zoom"):
        inferer = inferer | {"fast_zoom": max(fast_zoom, round(math.exp(-warp.zoom - warp.stretch), 2))}
    return inferer | {"views": pass_count, "mirror_tta": is_mirrored and not is_rotated}


def write_configs(
    root: Path,
    source: Path,
    config: dict[str, Any],
    trainer: Trainer,
    demo: bool,
    starting_model: dict[str, str] | None,
) -> None:
    """Write the configs and licences of a finished run.

    Args:
        root: the run directory.
        source: the bundle that was trained, whose inference configs are the templates.
        config: the result of `build_portable_config`. It gives the anatomy, the grid and the network.
        trainer: the trainer that has finished.
        demo: whether it was trained on phantoms.
        starting_model: the name and the weights' digest of `init_from`.
    """
    anatomy, network = trainer.dataset.anatomy, trainer.method.teacher
    model = {name: config[name] for name in ("grid", "network_def")}
    model["anatomy"] = config["anatomy"] | {"dataset_dir": None, "structures": config["structures"]}
    pending = list(model.values())
    while pending:
        for name in set(re.findall(r"@(\w+)", json.dumps(pending.pop()))) & set(config) - set(model):
            pending.append(model.setdefault(name, config[name]))
    origin = {STARTING_MODEL: {k: escape_config_text(v) for k, v in starting_model.items()}} if starting_model else {}
    write_json(root / "configs/train.json", config | origin)
    for name in _INFERENCE_CONFIGS:
        step = read_config(source, name) | model
        step["inferer"] = limit_test_time_augmentation(step["inferer"], trainer.batches.warp)
        if "genotype" not in model:
            step.pop("genotype", None)
        write_json(root / "configs" / name, step)

    metadata = _stamp_metadata(read_metadata(source))
    metadata.pop(STARTING_MODEL, None)
    names = ["background", *map(escape_config_text, anatomy.names)]
    inputs, outputs = (metadata["network_data_format"][group][name] for group, name in _TENSORS)
    inputs["spatial_shape"] = outputs["spatial_shape"] = ["32*n"] * get_spatial_dims(network)
    inputs["num_channels"] = 2 * count_context_slices(network) + 1
    outputs |= {"num_channels": len(names), "channel_def": {str(index): name for index, name in enumerate(names)}}
    write_json(root / "configs/metadata.json", metadata | origin | {"demo": demo})
    write_text(root / "LICENSE", _RUN_LICENCE)
    for name in ("configs/logging.conf", "docs/data_license.txt"):
        if (source / name).is_file():
            write_bytes(root / name, (source / name).read_bytes())
