"""Checks that a clip is a single B-mode apical view, and that its mask is plausible."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from sshnn_components.flags import Flag, FlagLocation, define_flag
from sshnn_components.io import Scan
from sshnn_components.protocols import flags
from sshnn_components.protocols.checks import QualityChecks
from sshnn_components.protocols.echo.views import classify_view
from sshnn_components.protocols.records import FrameMeasurements
from sshnn_components.transforms import GridMapping

NO_SECTOR = define_flag("no_sector", "no ultrasound sector detected")
NOT_A_CLIP = define_flag("not_a_clip", "4D image, not a 2D echo clip")
NOT_APICAL = define_flag("not_apical", "not an apical view")
COLOUR_DOPPLER = define_flag("colour_doppler", "colour Doppler")
DUAL_VIEW = define_flag("dual_view", "dual-pane display")
LV_WIDER_THAN_LONG = define_flag("lv_wider_than_long", "LV width exceeds its length")

_MAX_OPEN_FRACTION = 0.3  # of the LV's outline, which is open at the mitral valve
_MAX_COLOUR_FRACTION = 0.025  # of the sector. An ECG trace across it covers less.
_MIN_LV_ASPECT_RATIO = 1.15  # length over width
#: A model is uncertain of the view above this multiple of its training images' median, and never below the minimum.
_UNCERTAINTY_FACTOR, _MIN_UNCERTAINTY = 2, 0.1


class EchoChecks(QualityChecks):
    """Checks of an apical echo. The view classifier or the segmenter's result can reject a clip as not apical."""

    blocking_flags = (*QualityChecks.blocking_flags, NO_SECTOR, NOT_A_CLIP, COLOUR_DOPPLER, DUAL_VIEW)
    check_distribution_shift = False  # image statistics differ too much between scanners

    def check_image(self, scan: Scan, mapping: GridMapping, images: Tensor) -> tuple[list[Flag], str | None]:
        assert mapping.sector_mask is not None
        if blank_flags := super().check_image(scan, mapping, images)[0]:
            has_content = not mapping.sector_mask.any() and scan.voxels.min() < scan.voxels.max()
            return blank_flags + [NO_SECTOR()] * bool(has_content), None
        if images.shape[1] > 1:
            return [NOT_A_CLIP()], None
        if mapping.has_second_sector:
            return [DUAL_VIEW()], None
        if scan.colour_mask is not None:
            colour = mapping.reorient_voxels(scan.colour_mask[..., None, None])[0, 0]
            if colour[mapping.sector_mask].mean() > _MAX_COLOUR_FRACTION:
                return [COLOUR_DOPPLER()], None
        if not self.anatomy.get_class_index("lv"):  # a model of other structures may be for another view
            return [], None
        view = classify_view(images[:, 0])
        return [] if view else [NOT_APICAL()], view

    def check_mask(self, classes: np.ndarray) -> Iterator[tuple[Flag, int]]:
        # An apical view seldom contains the whole atrium, or the apex of the wall.
        exempt_roles = ["vessel", "atrium", "right_atrium", "myocardium"]
        yield from flags.check_image_edges(classes, self.anatomy, (1, 2), exempt_roles)
        yield from flags.check_myocardial_ring(classes, self.anatomy, _MAX_OPEN_FRACTION)
        cavity = classes[0] == (self.anatomy.get_class_index("lv") or -1)
        if cavity.any(axis=0).sum() > cavity.any(axis=1).sum():
            yield LV_WIDER_THAN_LONG(), 0

    def check_measurements(
        self, measurements: FrameMeasurements, uncertainty: float | None, training_uncertainty: float | None
    ) -> list[Flag]:
        """Add `NOT_APICAL` if `uncertainty` is high and the atrium is implausible in half of the sampled frames."""
        scan_flags = super().check_measurements(measurements, uncertainty, training_uncertainty)
        if uncertainty is not None and training_uncertainty is not None:
            is_uncertain = uncertainty > max(_UNCERTAINTY_FACTOR * training_uncertainty, _MIN_UNCERTAINTY)
            if is_uncertain and measurements.details.get("implausible_atrium_fraction", 0) >= 0.5:
                scan_flags.append(NOT_APICAL(FlagLocation(0)))
        return scan_flags


def is_lv_round(measurements: FrameMeasurements) -> bool:
    """Return whether the LV is round in every frame of `measurements`, as it is in a cross-section."""
    all_discs = filter(None, measurements.details["discs"].values())
    aspect_ratios = [discs["length"] / max(discs["diameters"]) for discs in all_discs]
    return bool(aspect_ratios) and max(aspect_ratios) < _MIN_LV_ASPECT_RATIO
