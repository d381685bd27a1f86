"""A scan protocol: all that depends on the type of scan, composed from replaceable parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sshnn_components.anatomy import Anatomy
from sshnn_components.io import Stack
from sshnn_components.protocols.checks import QualityChecks
from sshnn_components.protocols.geometry import Geometry
from sshnn_components.protocols.measurements import Measurements
from sshnn_components.transforms import Grid


@dataclass(frozen=True)
class SeriesSelection:
    """Which series of an examination a protocol uses.

    Args:
        get_rejection_reasons: maps one examination's stacks to the reason to skip each, or None to use it.
        accepts_clips: whether ultrasound DICOM, video files and numbered frames are scans.
    """

    get_rejection_reasons: Callable[[Sequence[Stack]], Sequence[str | None]]
    accepts_clips: bool = False


@dataclass(frozen=True)
class DisplayOptions:
    """How previews and the review page show a scan.

    Args:
        crop_to_heart: show a region around the mask instead of the whole image.
        orthogonal_planes: show axial, coronal and sagittal planes instead of the acquired slices.
    """

    crop_to_heart: bool = True
    orthogonal_planes: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanProtocol:
    """A type of scan. A subclass takes `(grid, anatomy)`, and passes its parts to this constructor.

    The parts must be picklable for data loader workers, so use module-level functions and not lambdas.

    Args:
        grid: the model's working grid.
        anatomy: the model's structures.
        title: the name in messages, as in "no short-axis cine was found".
        series_selection: selects the series of a DICOM examination.
        geometry: maps a scan's voxels to the working grid.
        checks: raises flags on images and masks.
        measurements: turns masks into rows of measurements.csv.
        write_phantoms: writes the demo's data set, given an output directory and a modality.
        display: options for previews and the review page.
        required_roles: the roles of the structures that every scan shows, so that a label without one is partial.
    """

    grid: Grid
    anatomy: Anatomy
    title: str
    series_selection: SeriesSelection
    geometry: Geometry
    checks: QualityChecks
    measurements: Measurements
    write_phantoms: Callable[[Path, str], None]
    display: DisplayOptions = DisplayOptions()
    required_roles: tuple[str, ...] = ()
