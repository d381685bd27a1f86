"""The part of a protocol that raises flags on images and masks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from sshnn_components.anatomy import Anatomy
from sshnn_components.flags import Flag, FlagDefinition, FlagLocation
from sshnn_components.io import Scan
from sshnn_components.protocols import flags
from sshnn_components.protocols.records import FrameMeasurements
from sshnn_components.transforms import GridMapping


@dataclass(frozen=True)
class QualityChecks:
    """The checks that apply to any scan of a model with this `anatomy`. Subclasses extend them."""

    anatomy: Anatomy

    #: The flags under which a scan gets no measurements.
    blocking_flags: ClassVar[tuple[FlagDefinition, ...]] = (flags.BLANK_IMAGE, flags.NO_HEART)
    #: Whether an image whose statistics are far from the training images' gets a flag.
    check_distribution_shift: ClassVar[bool] = True

    def check_image(self, scan: Scan, mapping: GridMapping, images: Tensor) -> tuple[list[Flag], str | None]:
        """Return the flags that need no mask, and the view if it can be classified.

        Args:
            scan: the scan as it was read.
            mapping: its mapping to the working grid.
            images: (T, Z, H, W) on the working grid.
        """
        return [] if any(frame.any() for frame in images) else [flags.BLANK_IMAGE()], None

    def check_mask(self, classes: np.ndarray) -> Iterator[tuple[Flag, int]]:
        """Yield each flag of one non-empty (Z, H, W) frame of `classes` on the working grid, with its slice index."""
        return flags.check_image_edges(classes, self.anatomy, (1, 2), ["vessel"])

    def check_measurements(
        self, measurements: FrameMeasurements, uncertainty: float | None, training_uncertainty: float | None
    ) -> list[Flag]:
        """Return the flags of a whole scan's mask.

        Args:
            measurements: the result of `Measurements.measure_scan`.
            uncertainty: the model's on this scan, or None for a corrected mask.
            training_uncertainty: the model's median on its training images, or None if it is unknown.
        """
        frame_index = flags.find_outlier_frame(measurements.curve)
        return [] if frame_index is None else [flags.VOLUME_CURVE_JUMP(FlagLocation(frame_index))]
