"""A Decathlon or nnU-Net dataset.json, and the resolution of the structures."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import normalize_text
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import read_text


@dataclass(frozen=True)
class DatasetJson:
    """The content of a dataset.json."""

    anatomy: Anatomy
    pairs: dict[Path, Path]  # the label path by image path, as the file lists them


def read_dataset_json(dataset_dir: Path) -> DatasetJson | None:
    """Read the dataset.json in `dataset_dir`, or beside it if that is a file. None if there is none."""
    directory = dataset_dir.parent if dataset_dir.is_file() else dataset_dir
    path = next(directory.glob("[dD][aA][tT][aA][sS][eE][tT].[jJ][sS][oO][nN]"), None)
    if path is None:
        return None
    with prefix_errors(path):
        try:
            content = _lower_keys(json.loads(read_text(path)))
            if len(content.get("channel_names") or content.get("modality") or "0") > 1:
                raise InputError("it lists several image channels, and only single-channel images are supported")
            entries = [_lower_keys(entry) for entry in content.get("training", []) if isinstance(entry, dict)]
            pairs = {
                resolve_listed_path(directory, entry["image"]): resolve_listed_path(directory, entry["label"])
                for entry in entries
                if entry.get("label")
            }
            return DatasetJson(_parse_anatomy(content["labels"]), pairs)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON ({error})") from None
        except (KeyError, AttributeError, TypeError) as error:
            raise InputError(f'it needs "labels" such as {{"1": "LV"}} or {{"LV": 1}} ({error!r})') from None


def resolve_listed_path(directory: Path, text: str) -> Path:
    """Resolve the path `text` of a list against `directory`. It may have Windows' separators."""
    text = text.strip().replace("\\", "/")
    spellings = [directory / form for form in (text, normalize("NFC", text), normalize("NFD", text))]  # macOS uses NFD
    return next((path for path in spellings if path.exists()), spellings[0])


def _lower_keys(content: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in content.items()}


def _parse_anatomy(labels: dict[str, Any]) -> Anatomy:
    entries = list(map(_parse_structure, labels.items()))
    ignore_value = next((entry["value"] for entry in entries if entry["name"].lower() == "ignore"), None)
    return replace(
        Anatomy.from_setting([entry for entry in entries if entry["value"] != ignore_value]), ignore_value=ignore_value
    )


def _parse_structure(entry: tuple[str, Any]) -> dict[str, Any]:
    """Decathlon maps values to names, and nnU-Net names to values."""
    for value, name in (entry[::-1], entry):
        digits = str(value).strip().removesuffix(".0")
        if digits.isdecimal() and isinstance(name, str) and name.strip():
            return {"name": normalize_text(name), "value": int(digits)}
    raise InputError(f"label {entry[0]!r} must have one name and one integer value, got {entry[1]!r}")


def choose_anatomy(
    structures: Any = None,
    dataset_dir: str | Path | None = None,
    built_in: Mapping[str, int] | None = None,
    aliases: Iterable[Iterable[int]] = (),
    ignored: int | None = None,
) -> Anatomy:
    """Return the anatomy from the first of `structures`, a dataset.json and `built_in` that is given.

    Args:
        structures: the `structures` setting. See `Anatomy.from_setting`.
        dataset_dir: the directory that may have a dataset.json.
        built_in: the default label values by name. Each of these structures is one connected component.
        aliases: (erroneous, intended) pairs of label values.
        ignored: the label value of unannotated voxels, if `structures` has none.
    """
    if structures is None:
        if dataset_dir is not None and (declared := read_dataset_json(Path(dataset_dir))):
            return declared.anatomy
        structures = [{"name": name, "value": value, "one_piece": True} for name, value in (built_in or {}).items()]
    anatomy = Anatomy.from_setting(structures, aliases)
    return replace(anatomy, ignore_value=anatomy.ignore_value or ignored)
