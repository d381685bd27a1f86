"""Distinguishing unannotated structures and slices from absent ones.

1. A structure that a labelled frame lacks is unannotated if no label has it, or if every scan of the protocol shows it.
2. A ventricle has no gaps. If empty slices lie between annotated ones, or few are annotated, all empty slices are
   unannotated.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from sshnn_components.anatomy import IGNORE_INDEX, Anatomy
from sshnn_components.errors import InputError

_MAX_SPARSE_SLICE_COUNT = 2


@dataclass(frozen=True)
class PartialLabelPolicy:
    """The policy for partial labels.

    Args:
        anatomy: the classes.
        required_roles: the roles of the structures that every scan of the protocol shows.
        setting: None for the rules above, or the names of the only structures that may be unannotated. An empty list
            declares the labels complete, slices included.
    """

    anatomy: Anatomy
    required_roles: Collection[str]
    setting: Any = None

    def __post_init__(self) -> None:
        if self.setting is not None and not (isinstance(self.setting, list | tuple) and all(self._listed_classes)):
            raise InputError(f"undrawn must be a list of some of {self.anatomy.names}, not {self.setting!r}.")

    @property
    def _listed_classes(self) -> list[int]:
        return [self.anatomy.find_class_by_name(str(name)) or 0 for name in self.setting]

    @property
    def infers_unannotated_slices(self) -> bool:
        """Whether empty slices may be unannotated."""
        return self.setting is None or bool(self.setting)

    def get_unannotated_classes(
        self, frame_classes: Collection[int], dataset_classes: Collection[int]
    ) -> tuple[int, ...]:
        """Return a frame's unannotated classes, given the classes in its label and those in any label."""
        if self.setting is not None:
            candidates = self._listed_classes
        else:
            candidates = [
                index
                for index, structure in enumerate(self.anatomy.structures, 1)
                if structure.role in self.required_roles or index not in dataset_classes
            ]
        return tuple(sorted(set(candidates) - set(frame_classes)))

    def mark_slices(self, frame: np.ndarray) -> np.ndarray:
        """Return the (Z, H, W) classes of `frame`, with `IGNORE_INDEX` in its unannotated slices."""
        ventricle = [index for role in ("lv", "myocardium") if (index := self.anatomy.get_class_index(role))]
        if not (
            self.infers_unannotated_slices and len(frame) > 1 and any((frame == index).any() for index in ventricle)
        ):
            return frame
        is_empty = ~frame.any(axis=(1, 2))
        annotated = np.flatnonzero(~is_empty)
        if np.ptp(annotated) >= len(annotated) or len(annotated) <= min(_MAX_SPARSE_SLICE_COUNT, len(frame) // 3):
            frame = frame.copy()
            frame[is_empty] = IGNORE_INDEX
        return frame


def list_classes(frame: np.ndarray) -> list[int]:
    """Return the foreground class indices that occur in `frame`."""
    return (1 + np.flatnonzero(np.bincount(frame.ravel())[1:IGNORE_INDEX])).tolist()
