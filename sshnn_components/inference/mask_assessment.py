"""The flags and the uncertainty of a scan's mask, which are collected frame by frame."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from sshnn_components.flags import Flag, FlagLocation
from sshnn_components.inference.prediction import Prediction
from sshnn_components.protocols import ScanProtocol, flags
from sshnn_components.protocols.records import SliceUncertainties
from sshnn_components.transforms import GridMapping

_MIN_FLAGGED_FRAME_FRACTION = 0.2  # a cine gets a flag that at least this fraction of its frames has
_MAX_RAW_UNCERTAINTY = 0.5  # above this, the model estimates that most of its mask is wrong


@dataclass
class MaskAssessment:
    """Is given each frame of one scan in order.

    Args:
        protocol: has the checks.
        mapping: the scan's mapping to the working grid.
        slice_count: the number of slices in the scan's file.
    """

    protocol: ScanProtocol
    mapping: GridMapping
    slice_count: int
    slice_uncertainties: list[SliceUncertainties] = field(default_factory=list, init=False)
    _uncertainties: list[tuple[float, FlagLocation]] = field(default_factory=list, init=False)
    #: Each frame's flags, with their slice index in the file if they have one.
    _frame_flags: list[dict[Flag, int | None]] = field(default_factory=list, init=False)

    @property
    def uncertainty(self) -> float:
        """The mean of the frames' `Prediction.uncertainty`."""
        return float(np.mean([uncertainty for uncertainty, _ in self._uncertainties]))

    @property
    def most_uncertain_location(self) -> FlagLocation:
        return max(self._uncertainties, key=lambda entry: entry[0])[1]

    def add_classes(self, classes: np.ndarray) -> None:
        """Check the next frame's (Z, H, W) `classes` on the working grid."""
        if flags.is_empty(classes):
            self._frame_flags.append({flags.NO_HEART(): None})
        else:
            located_flags = self.protocol.checks.check_mask(classes)
            self._frame_flags.append({flag: self._map_slice_index(index) for flag, index in located_flags})

    def add_prediction(self, prediction: Prediction) -> None:
        """Check the next frame's `prediction`, and record its uncertainty."""
        location = FlagLocation(len(self._frame_flags), self._map_slice_index(prediction.most_uncertain_slice_index))
        self._uncertainties.append((prediction.uncertainty, location))
        self.slice_uncertainties.append(
            self.protocol.measurements.estimate_slice_uncertainties(prediction.probabilities, self.mapping)
        )
        self.add_classes(prediction.pad_to_grid(prediction.classes, self.mapping.shape))
        if prediction.raw_uncertainty > _MAX_RAW_UNCERTAINTY:
            self._frame_flags[-1][flags.NO_HEART()] = None

    def list_flags(self) -> list[Flag]:
        """Return the flags that enough frames have, each located at the median of its frames."""
        locations = defaultdict[Flag, list[FlagLocation]](list)
        for frame_index, slice_indices in enumerate(self._frame_flags):
            for flag in sorted(slice_indices, key=lambda flag: flag.message):
                locations[flag].append(FlagLocation(frame_index, slice_indices[flag]))
        return [
            flag.replace_location(group[(len(group) - 1) // 2])
            for flag, group in locations.items()
            if len(group) >= _MIN_FLAGGED_FRAME_FRACTION * len(self._frame_flags)
        ]

    def _map_slice_index(self, working_index: int) -> int:
        return int((working_index + 0.5) * self.slice_count / self.mapping.shape[0])
