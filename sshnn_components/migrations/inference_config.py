"""Migration of the `inference.json` and `evaluate.json` of a run of format 1."""

from typing import Any

_PACKAGE = "sshnn_components.inference"


def add_processing_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with `preprocessing` and `postprocessing`, which its `segmenter` then runs.

    Its data set gets `preprocessing` as its transform, and an `inference.json` gets the `series` setting.
    Whatever `config` already has is kept, so the function is idempotent. `config` is not modified.
    """
    image_arguments = {"keys": "image", "grid": "@grid", "anatomy": "@anatomy"}
    transforms = {
        "preprocessing": [
            {"_target_": f"{_PACKAGE}.LoadScand", **image_arguments},
            {"_target_": f"{_PACKAGE}.ToWorkingGridd", **image_arguments},
        ],
        "postprocessing": [
            {"_target_": f"{_PACKAGE}.ToFileGridd", "keys": "pred", "image_key": "image"},
            {"_target_": f"{_PACKAGE}.ToLabelValuesd", "keys": "pred", "anatomy": "@anatomy"},
        ],
    }
    sections = {name: {"_target_": "Compose", "transforms": steps} for name, steps in transforms.items()}
    segmenter = {name: f"@{name}" for name in sections} | config["segmenter"]
    config = config | {name: config.get(name, section) for name, section in sections.items()} | {"segmenter": segmenter}
    dataset = {"grid": "@grid", "anatomy": "@anatomy", "transform": "@preprocessing"}
    if "split" not in config:
        config["series"], dataset["series"] = config.get("series"), "@series"
    return config | {"dataset": dataset | config["dataset"]}
