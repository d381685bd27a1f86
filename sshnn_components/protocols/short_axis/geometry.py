"""Mapping a stack of thick slices to the working grid."""

import numpy as np

from sshnn_components.protocols.geometry import SlicedGeometry


class StackGeometry(SlicedGeometry):
    """Keeps the acquired slices. They lie along the axis of largest spacing, or the shortest if nearly isotropic."""

    def select_slice_axis(self, axes: list[int], spacing: np.ndarray, shape: tuple[int, ...]) -> int:
        is_isotropic = spacing.max() < 1.25 * np.median(spacing)
        return min(axes, key=shape.__getitem__) if is_isotropic else int(spacing.argmax())

    def count_working_slices(self, slice_count: int, extent_mm: float) -> int:
        return slice_count
