"""Checks of a short-axis stack's slices and masks."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from torch import Tensor

from sshnn_components.flags import Flag, FlagLocation, define_flag
from sshnn_components.io import Scan
from sshnn_components.io.stack_flags import UNGATED_CINE
from sshnn_components.protocols import flags
from sshnn_components.protocols.checks import QualityChecks
from sshnn_components.protocols.geometry import list_slice_numbers
from sshnn_components.protocols.records import FrameMeasurements
from sshnn_components.transforms import GridMapping
from sshnn_components.transforms.blank_slices import find_blank_slices

SLICES_ARE_FRAMES = define_flag("slices_are_frames", "slice axis appears to be time")
ALL_SLICES_DUPLICATED = define_flag("all_slices_duplicated", "every slice is duplicated, volumes withheld")
LARGE_SLICE_SPACING = define_flag("large_slice_spacing", "large slice spacing ({spacing_mm:.0f} mm)")
BLANK_SLICE = define_flag("blank_slice", "slice {slice_number} is blank")
DUPLICATE_SLICE = define_flag("duplicate_slice", "slice {slice_number} duplicates slice {original_slice_number}")

_MAX_SLICE_SPACING_MM = 13
_MAX_OPEN_FRACTION = 0.35  # of the LV's outline
_DUPLICATE_CORRELATION = 0.9995
_SAME_POSITION_CORRELATION = 0.85  # fine anatomical detail changes from slice to slice, and hardly in time


class ShortAxisChecks(QualityChecks):
    """The slices must be distinct, synchronised sections, and the myocardium must enclose the LV."""

    blocking_flags = (*QualityChecks.blocking_flags, SLICES_ARE_FRAMES, UNGATED_CINE)

    def check_image(self, scan: Scan, mapping: GridMapping, images: Tensor) -> tuple[list[Flag], str | None]:
        image_flags, view = super().check_image(scan, mapping, images)
        if not image_flags and images.shape[1] > 1:
            if mapping.spacing[0] > _MAX_SLICE_SPACING_MM:
                image_flags.append(LARGE_SLICE_SPACING(spacing_mm=mapping.spacing[0]))
            image_flags += _check_repeated_slices(images[0].float().numpy(), mapping)
            slice_numbers = list_slice_numbers(images.shape[1], mapping)
            image_flags += dict.fromkeys(
                BLANK_SLICE(FlagLocation(frame_index, index), slice_number=slice_numbers[index])
                for frame_index, frame in enumerate(images)
                for index in map(int, find_blank_slices(frame[:, ::2, ::2].float().numpy()))
            )
        return image_flags, view

    def check_mask(self, classes: np.ndarray) -> Iterator[tuple[Flag, int]]:
        yield from super().check_mask(classes)
        yield from flags.check_myocardial_ring(classes, self.anatomy, _MAX_OPEN_FRACTION)

    def check_measurements(
        self, measurements: FrameMeasurements, uncertainty: float | None, training_uncertainty: float | None
    ) -> list[Flag]:
        """Also flag a blank end slice that adjoins the LV. Any other blank end slice is padding."""
        return super().check_measurements(measurements, uncertainty, training_uncertainty) + [
            BLANK_SLICE(FlagLocation(0, slice_index), slice_number=slice_number)
            for slice_index, slice_number in measurements.details["blank_slices_at_lv"]
        ]


def get_slice_number(slice_index: int, mapping: GridMapping) -> int:
    """Return the position in the file, from 1, of the slice at `slice_index` in the view of `mapping`."""
    return list_slice_numbers(mapping.shape[0], mapping)[slice_index]


def _check_repeated_slices(image: np.ndarray, mapping: GridMapping) -> Iterator[Flag]:
    """Compare the band-pass filtered slices of a (Z, H, W) `image`."""
    subsampled = np.sqrt(image[:, ::2, ::2])
    details = ndimage.uniform_filter(subsampled, (1, 2, 2)) - ndimage.uniform_filter(subsampled, (1, 10, 10))
    details = details.reshape(len(image), -1)
    details /= np.linalg.norm(details, axis=1, keepdims=True).clip(1e-2)  # a constant slice correlates with nothing
    correlations, half_count = details @ details.T, len(image) // 2
    is_duplicate = correlations > _DUPLICATE_CORRELATION
    if len(image) >= 4 and np.median(correlations.diagonal(half_count)) > _SAME_POSITION_CORRELATION:
        yield SLICES_ARE_FRAMES()
    elif len(image) >= 4 and np.count_nonzero(is_duplicate.diagonal(1)) >= half_count - 1:
        yield ALL_SLICES_DUPLICATED()
    else:
        file_order = sorted(range(len(image)), key=list_slice_numbers(len(image), mapping).__getitem__)
        for position, slice_index in enumerate(file_order):
            if (originals := np.flatnonzero(is_duplicate[slice_index, file_order[:position]])).size:
                location = FlagLocation(0, slice_index)
                yield DUPLICATE_SLICE(location, slice_number=position + 1, original_slice_number=int(originals[0]) + 1)
