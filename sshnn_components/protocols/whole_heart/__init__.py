"""The protocol of a whole-heart MR or CT volume."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.flags import Flag
from sshnn_components.protocols import flags
from sshnn_components.protocols.checks import QualityChecks
from sshnn_components.protocols.geometry import SlicedGeometry
from sshnn_components.protocols.measurements import VolumeMeasurements
from sshnn_components.protocols.protocol import DisplayOptions, ScanProtocol, SeriesSelection
from sshnn_components.protocols.series_selection import select_volume_series
from sshnn_components.transforms import Grid


class AxialGeometry(SlicedGeometry):
    """Resamples a volume isotropically, into axial slices."""

    def select_slice_axis(self, axes: list[int], spacing: np.ndarray, shape: tuple[int, ...]) -> int:
        return axes[0]

    def count_working_slices(self, slice_count: int, extent_mm: float) -> int:
        return 1 if slice_count == 1 else max(1, round(extent_mm / self.grid.spacing))


class WholeHeartChecks(QualityChecks):
    """A volume must contain the heart along all three axes."""

    def check_mask(self, classes: np.ndarray) -> Iterator[tuple[Flag, int]]:
        return flags.check_image_edges(classes, self.anatomy, (0, 1, 2) if len(classes) > 1 else (1, 2), ["vessel"])


def _write_phantoms(directory: Path, modality: str) -> None:
    phantoms.write_mmwhs(directory, modality=modality)


class WholeHeartVolume(ScanProtocol):
    """The protocol of 3D MR or CT volumes for a model with `grid` and `anatomy`. Its `grid::kind` is "axial"."""

    def __init__(self, grid: Grid, anatomy: Anatomy) -> None:
        super().__init__(
            grid=grid,
            anatomy=anatomy,
            title="3D volume",
            series_selection=SeriesSelection(select_volume_series),
            geometry=AxialGeometry(grid),
            checks=WholeHeartChecks(anatomy),
            measurements=VolumeMeasurements(anatomy, WholeHeartChecks.blocking_flags),
            write_phantoms=_write_phantoms,
            display=DisplayOptions(orthogonal_planes=True),
        )
