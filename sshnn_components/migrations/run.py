"""Upgrades a stored run's configs, run.json, split.json and checkpoint to the current format.

Format 1 is that of releases 0.1.0 and 0.2.0. Every function leaves content of the current format unchanged.
"""

import copy
from collections.abc import Mapping
from typing import Any

from sshnn_components.files import digest_values
from sshnn_components.migrations.config_names import rename_components
from sshnn_components.migrations.inference_config import add_processing_sections

#: The current format of a run directory as a whole.
FORMAT = 2
_HANDLER_KEYS = {"Survey": "pseudo_labels", "Validation": "validation", "History": "history"}


def is_outdated(metadata: Mapping[str, Any]) -> bool:
    """Return whether the bundle with this metadata.json has configs of an earlier format."""
    return metadata.get("sshnn_format", 1) < FORMAT


def upgrade_config(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current form of a train.json, evaluate.json or inference.json, given its bundle's `metadata`."""
    config = copy.deepcopy(config)
    if is_outdated(metadata):
        if "train" in config:
            config.setdefault("fine_tuning", {"_target_": "sshnn_components.workflows.FineTuning"})
            _add_undrawn_setting(config)
        if "split" in config:
            _add_label_settings(config)
        if "segmenter" in config:
            config = add_processing_sections(config)
        if "output_dir" in config.get("evaluator", {}):
            config.setdefault("dicom_seg", False)
            config["evaluator"].setdefault("dicom_seg", "@dicom_seg")
    if "train" in config:
        config.setdefault("reviewed", None)
    return rename_components(config)


def _add_undrawn_setting(config: dict[str, Any]) -> None:
    config.setdefault("undrawn", None)
    config["train"]["dataset"].setdefault("undrawn", "@undrawn")


def _add_label_settings(config: dict[str, Any]) -> None:
    """In an evaluate.json, `structures` held the model's structures. It now names the values of the labels."""
    if config["anatomy"].get("structures") == "@structures":
        config["anatomy"]["structures"] = config["structures"]
    config |= {"structures": None, "undrawn": None}
    config["dataset"] |= {name: f"@{name}" for name in ("structures", "undrawn", "grid", "anatomy", "bundle_root")}


def upgrade_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the current form of a run.json. Its data digest needs `upgrade_data_digest`."""
    record = copy.deepcopy(record)
    if record.get("format", 1) == 1:
        record = {"version": "0.1.0"} | record | {"format": 2}
        record["settings"].setdefault("fine_tuning", None)  # 0.1.0 trained with the bundle's recipe after init_from
        _add_undrawn_setting(record["settings"])
    return rename_components(record)


def upgrade_data_digest(digest: str, description: Mapping[str, Any]) -> str:
    """Return the digest of `description` if `digest` is format 1's digest of the same data, and else `digest`.

    Format 1 hashed the `repr` of two dataclasses, which is rebuilt here from the plain `description`.
    """
    structures = [
        "Structure(name={name!r}, value={value!r}, one_piece={one_piece!r})".format_map(structure)
        for structure in description["anatomy"]["structures"]
    ]
    anatomy = "Anatomy(structures=({}{}), aliases={!r})".format(
        ", ".join(structures), "," * (len(structures) == 1), dict(description["anatomy"]["aliases"])
    )
    grid = "Grid(kind={protocol!r}, size={size!r}, spacing={spacing!r}, window={window!r})".format_map(
        description["grid"]
    )
    keys = [
        (scan["patient"], digest_values(1, [scan["image"], *([scan["label"], anatomy] if scan["label"] else [])], grid))
        for scan in description["scans"]
    ]
    return digest_values(description) if digest == digest_values(keys) else digest


def upgrade_split(split: dict[str, Any]) -> dict[str, Any]:
    """Return the current form of a split.json."""
    if "format" in split:
        return split
    patients = split.get("patients", {})
    validated_on = split.get("validated_on") or patients.get("validation", [])
    matched_by_name = {*split.get("trained_on", []), *validated_on}
    if "scans" in split:  # the digests cover the run's patients, but not always those of a starting model or search
        matched_by_name -= {*patients.get("train", []), "(ACDC: train)", "(ACDC: validation)"}
        matched_by_name -= set(patients.get("validation", [])) - set(split.get("trained_on", []))
    kept = {key: value for key, value in split.items() if key != "chose_validation"}
    return kept | {"format": 2, "validated_on": validated_on, "matched_by_name": sorted(matched_by_name)}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the current form of a checkpoint.pt. Format 1 keyed the handlers' states by their class names."""
    if "format" in checkpoint:
        return checkpoint
    upgraded = {_HANDLER_KEYS.get(key, key): state for key, state in checkpoint.items()}
    return upgraded | {"format": 2, "clock": {"cpu_seconds": 0.0} | checkpoint["clock"]}
