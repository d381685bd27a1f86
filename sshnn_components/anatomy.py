"""The structures that a model segments: names, label values and colours."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.structure_names import get_canonical_name, get_role

#: The class index of a voxel that is not annotated.
IGNORE_INDEX = 255

#: By canonical name. The palette suits colour-blind readers.
_COLOURS: dict[str, tuple[int, ...]] = {
    "rv": (230, 159, 0),
    "myocardium": (86, 180, 233),
    "lv": (0, 190, 130),
    "la": (240, 228, 66),
    "ra": (204, 121, 167),
    "aorta": (213, 94, 0),
    "pulmonaryartery": (110, 110, 255),
}


@dataclass(frozen=True)
class Structure:
    """A foreground class: its `name`, its `value` in label files, and whether it is one connected component."""

    name: str
    value: int
    single_component: bool = False

    @classmethod
    def from_setting(cls, entry: Mapping[str, Any]) -> "Structure":
        """Parse `entry`, one item of the `structures` setting. Raises KeyError for a missing or unknown key."""
        if unknown_keys := entry.keys() - {"name", "value", "one_piece"}:
            raise KeyError(unknown_keys)
        return cls(str(entry["name"]), entry["value"], entry.get("one_piece", False))

    def to_setting(self) -> dict[str, Any]:
        """Return the entry that `from_setting` reads."""
        return {"name": self.name, "value": self.value, "one_piece": self.single_component}

    @property
    def role(self) -> str | None:
        """The role in measurements and flags, such as "lv". See `structure_names.get_role`."""
        return get_role(self.name)

    @property
    def canonical_name(self) -> str:
        """The canonical name, which synonyms such as "LV" and "left ventricle" have in common."""
        return get_canonical_name(self.name)


@dataclass(frozen=True)
class Anatomy:
    """Structures in class order. Class 0 is the background, and class i is `structures[i - 1]`.

    Args:
        structures: the foreground classes.
        aliases: maps erroneous label values to the intended ones.
        ignore_value: the label value of unannotated voxels, which nnU-Net names `ignore`.
    """

    structures: tuple[Structure, ...]
    aliases: Mapping[int, int] = field(default_factory=dict)
    ignore_value: int | None = None

    @classmethod
    def from_setting(cls, structures: Any, aliases: Iterable[Iterable[int]] = ()) -> "Anatomy":
        """Parse `structures` as `{name: value}`, or as a list of `{"name", "value", "one_piece"}`.

        `aliases` are (erroneous, intended) pairs of label values.
        """
        ignore_value = None
        try:
            if isinstance(structures, Mapping):
                ignore_value = next(
                    (value for name, value in structures.items() if str(name).lower() == "ignore"), None
                )
                structures = [
                    {"name": name, "value": value} for name, value in structures.items() if value != ignore_value
                ]
            parsed = [Structure.from_setting(entry) for entry in structures]
        except (TypeError, KeyError, AttributeError):
            raise InputError(f"structures must look like {{'LV': 1, 'scar': 2}}, not {structures!r}.") from None
        for structure in parsed:
            if type(structure.value) is not int or not 0 <= structure.value < 2**16:
                raise InputError(
                    f"structures: {structure.name!r} must have an integer value in 0..65535, got {structure.value!r}."
                )
        parsed = sorted((structure for structure in parsed if structure.value), key=lambda structure: structure.value)
        if not 0 < len(parsed) < 255:
            raise InputError(f"structures must name 1 to 254 structures besides the background, not {len(parsed)}.")
        if len({s.value for s in parsed}) < len(parsed) or len({s.name.lower() for s in parsed}) < len(parsed):
            raise InputError(f"structures: a name or a value is used twice in {[(s.name, s.value) for s in parsed]}.")
        return cls(tuple(parsed), dict(map(tuple, aliases)), ignore_value)  # type: ignore[arg-type]

    def to_dict(self) -> dict[str, Any]:
        """Return plain data with fixed keys, for digests."""
        return {
            "structures": [structure.to_setting() for structure in self.structures],
            "aliases": [list(alias) for alias in self.aliases.items()],
            "ignored": self.ignore_value,
        }

    @property
    def num_classes(self) -> int:
        return len(self.structures) + 1

    @property
    def names(self) -> list[str]:
        return [structure.name for structure in self.structures]

    @property
    def label_values(self) -> list[int]:
        """The label value of each class, background included."""
        return [0, *(structure.value for structure in self.structures)]

    @property
    def match_keys(self) -> list[str]:
        """A distinct key per structure: its canonical name, or its literal name if another structure is a synonym."""
        counts = Counter(structure.canonical_name for structure in self.structures)
        return [s.canonical_name if counts[s.canonical_name] == 1 else s.name.lower() for s in self.structures]

    @property
    def colours(self) -> list[tuple[int, ...]]:
        """An RGB colour per structure. A cardiac structure has the same colour in every model."""
        others = (tuple(map(int, colorsys.hsv_to_rgb((0.99 + index * 0.79) % 1, 0.6, 255))) for index in count())
        return [_COLOURS.get(key) or next(others) for key in self.match_keys]

    def get_class_index(self, role: str) -> int | None:
        """Return the class index of the first structure with `role`."""
        return next((index for index, s in enumerate(self.structures, 1) if s.role == role), None)

    def find_class_by_name(self, name: str) -> int | None:
        """Return the class index of the structure called `name`, or else of the only one that is its synonym."""
        indices = {key: index for index, key in enumerate(self.match_keys, 1)}
        return indices.get(name.lower()) or indices.get(get_canonical_name(name))

    def merge_structures(self, other: "Anatomy") -> "Anatomy":
        """Add the structures of `other` that are missing here. Each keeps its label value if that is unused."""
        missing = dict(zip(other.match_keys, other.structures, strict=True))
        merged = [
            replace(
                structure, single_component=missing.pop(key, structure).single_component or structure.single_component
            )
            for key, structure in zip(self.match_keys, self.structures, strict=True)
        ]
        for structure in missing.values():
            if structure.name.lower() not in {entry.name.lower() for entry in merged}:
                used_values = {self.ignore_value, *self.aliases, *(entry.value for entry in merged)}
                value = next(value for value in (structure.value, *range(1, 2**16)) if value not in used_values)
                merged.append(replace(structure, value=value))
        return replace(self, structures=tuple(sorted(merged, key=lambda structure: structure.value)))

    def remap_label_values(self, labels: "Anatomy") -> "Anatomy":
        """Return these classes with the label values of `labels`, whose other structures become background."""
        values = {key: s.value for key, s in zip(labels.match_keys, labels.structures, strict=True)}
        remapped = tuple(
            replace(structure, value=values.pop(key, -index))
            for index, (key, structure) in enumerate(zip(self.match_keys, self.structures, strict=True), 1)
        )
        return Anatomy(remapped, dict.fromkeys(values.values(), 0) | dict(labels.aliases), labels.ignore_value)

    def to_classes(self, labels: np.ndarray) -> np.ndarray:
        """Convert `labels` to uint8 class indices of the same shape. Raises on a value that no structure has."""
        if np.isfortran(labels):  # boolean indexing is several times faster in memory order
            return self.to_classes(labels.T).T
        classes = {0: 0} | {structure.value: index for index, structure in enumerate(self.structures, 1)}
        classes |= {alias: classes[value] for alias, value in self.aliases.items() if value in classes} | classes
        classes |= {} if self.ignore_value is None else {self.ignore_value: IGNORE_INDEX}
        result = np.zeros_like(labels, dtype=np.uint8)
        foreground = labels != 0
        present_values, inverse = np.unique(labels[foreground], return_inverse=True)
        # Float labels and scaled integers have rounding errors.
        rounded = np.where(
            np.abs(present_values - np.rint(present_values)) < 0.01, np.rint(present_values), present_values
        ).tolist()
        if unknown_values := [f"{value:g}" for value in rounded if value not in classes]:
            expected = ", ".join(f"{s.value} ({s.name})" for s in self.structures if s.value > 0)
            actual = ", ".join(unknown_values[:8]) + (", …" if len(unknown_values) > 8 else "")
            raise InputError(
                f"unknown label value {actual}. The structures are {expected}; set `structures` for others"
            )
        result[foreground] = np.array([classes[value] for value in rounded], np.uint8)[inverse]
        return result

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        """Convert the class indices `classes` to label values, in the smallest integer type that holds them."""
        values = self.label_values
        if values == list(range(len(values))):
            return classes.astype(np.uint8, copy=False)
        return np.array(values, np.min_scalar_type(max(values)))[classes]
