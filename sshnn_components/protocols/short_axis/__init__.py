"""The protocol of a short-axis cine MRI stack."""

from pathlib import Path

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.protocols.protocol import ScanProtocol, SeriesSelection
from sshnn_components.protocols.series_selection import select_short_axis_series
from sshnn_components.protocols.short_axis.checks import ShortAxisChecks
from sshnn_components.protocols.short_axis.geometry import StackGeometry
from sshnn_components.protocols.short_axis.measurements import ShortAxisMeasurements
from sshnn_components.transforms import Grid

__all__ = ["ShortAxisChecks", "ShortAxisCine", "ShortAxisMeasurements", "StackGeometry"]


def _write_phantoms(directory: Path, modality: str) -> None:
    phantoms.write_acdc(directory)


class ShortAxisCine(ScanProtocol):
    """The protocol of short-axis cine MRI for a model with `grid` and `anatomy`. Its `grid::kind` is "short_axis"."""

    def __init__(self, grid: Grid, anatomy: Anatomy) -> None:
        super().__init__(
            grid=grid,
            anatomy=anatomy,
            title="short-axis cine",
            series_selection=SeriesSelection(select_short_axis_series),
            geometry=StackGeometry(grid),
            checks=ShortAxisChecks(anatomy),
            measurements=ShortAxisMeasurements(anatomy, ShortAxisChecks.blocking_flags),
            write_phantoms=_write_phantoms,
            required_roles=("lv", "myocardium", "rv"),
        )
