"""The protocol of an apical two- or four-chamber echo."""

from collections.abc import Sequence
from pathlib import Path

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.io import Stack
from sshnn_components.protocols.echo.checks import EchoChecks
from sshnn_components.protocols.echo.geometry import SectorGeometry
from sshnn_components.protocols.echo.measurements import EchoMeasurements
from sshnn_components.protocols.protocol import DisplayOptions, ScanProtocol, SeriesSelection
from sshnn_components.transforms import Grid

__all__ = ["ApicalEcho", "EchoChecks", "EchoMeasurements", "SectorGeometry"]


def _reject_stacks(stacks: Sequence[Stack]) -> list[str | None]:
    return ["MR or CT, and not an echo"] * len(stacks)


def _write_phantoms(directory: Path, modality: str) -> None:
    phantoms.write_camus(directory)


class ApicalEcho(ScanProtocol):
    """The protocol of apical echo views for a model with `grid` and `anatomy`. Its `grid::kind` is "echo"."""

    def __init__(self, grid: Grid, anatomy: Anatomy) -> None:
        super().__init__(
            grid=grid,
            anatomy=anatomy,
            title="apical echo",
            series_selection=SeriesSelection(_reject_stacks, accepts_clips=True),
            geometry=SectorGeometry(grid),
            checks=EchoChecks(anatomy),
            measurements=EchoMeasurements(anatomy, EchoChecks.blocking_flags),
            write_phantoms=_write_phantoms,
            display=DisplayOptions(crop_to_heart=False),
            required_roles=("lv", "myocardium", "atrium"),
        )
