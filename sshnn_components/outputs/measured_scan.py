"""A scan in memory, with the model's mask and with its current one."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import Flag
from sshnn_components.inference.segmenter import Segmentation, Segmenter
from sshnn_components.outputs.corrections import get_beats
from sshnn_components.outputs.scan_files import Corrections, ScanFiles, digest_array
from sshnn_components.outputs.schema import (
    Beats,
    ScanEntry,
)
from sshnn_components.protocols import ScanResult
from sshnn_components.protocols.phases import PHASES


@dataclass
class Prediction:
    """The model's `segmentation` of the scan in `files`."""

    files: ScanFiles
    segmentation: Segmentation
    segmenter: Segmenter
    flag_cache: dict[str, list[Flag]] = field(default_factory=dict)  # for `measure_correction`

    @cached_property
    def automatic_result(self) -> ScanResult:
        """The result of the model's mask without any given ED or ES."""
        return self.segmenter.measure_scan(self.segmentation, self.files.scan, self._automatic_record)

    @cached_property
    def automatic_beats(self) -> Beats:
        return get_beats(self.segmenter.protocol, self._automatic_record, self.automatic_result)

    @cached_property
    def _mask_digest(self) -> str:
        return digest_array(self.segmentation.classes)

    def digest_classes(self, classes: np.ndarray) -> str:
        """Return `digest_array(classes)`. That of the model's own array is computed only once."""
        return self._mask_digest if classes is self.segmentation.classes else digest_array(classes)

    def digest_mask_files(self) -> list[str]:
        """Return the voxel digest of each mask file's part of the model's mask."""
        return [self.digest_classes(file.extract_classes(self.segmentation.classes)) for file in self.files.mask_files]

    def find_beats(self, classes: np.ndarray) -> Beats:
        """Return the beats of other (X, Y, Z, T) `classes` of the scan, without any given ED or ES."""
        return replace(self, segmentation=replace(self.segmentation, classes=classes)).automatic_beats

    @property
    def _automatic_record(self) -> ScanRecord:
        return replace(self.files.record, phase_frames={}, pinned_beats=())

    def get_phase_frames(self) -> dict[str, int]:
        """Return the frame indices of ED and ES before any correction."""
        if self.files.record.phase_frames:
            return self.files.record.phase_frames
        return dict(zip(PHASES, next(iter(self.automatic_beats), ()), strict=False))


@dataclass(frozen=True)
class MeasuredScan:
    """A scan in memory as `entry` describes it. `classes` is its current (X, Y, Z, T) mask."""

    entry: ScanEntry
    prediction: Prediction
    corrections: Corrections
    classes: np.ndarray
