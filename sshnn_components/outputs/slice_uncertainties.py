"""The part of the model's slice uncertainties that still applies after a correction."""

from collections.abc import Collection

import numpy as np
from scipy import ndimage

from sshnn_components.anatomy import Anatomy
from sshnn_components.inference.segmenter import Segmentation
from sshnn_components.protocols.records import SliceUncertainties


def clear_corrected_slices(
    model: Segmentation, classes: np.ndarray, edited_frames: Collection[int], anatomy: Anatomy
) -> list[SliceUncertainties]:
    """Return the slice uncertainties of `model`, with 0 for a structure in each slice where it was corrected.

    A correction of an end slice also decides where the structure ends, so an adjacent slice without it gets 0 too.

    Args:
        model: the model's segmentation. It is not modified.
        classes: the corrected (X, Y, Z, T) class indices.
        edited_frames: the indices of the frames in which `classes` differ from the model's.
        anatomy: the model's structures.
    """
    frames, model_frames = map(model.grid_mapping.reorient_voxels, (classes, model.classes))
    remaining = [dict(frame_uncertainties) for frame_uncertainties in model.slice_uncertainties]
    for frame_index in edited_frames if remaining else ():
        for role, uncertainties in remaining[frame_index].items():
            mask, model_mask = (masks[frame_index] == anatomy.get_class_index(role) for masks in (frames, model_frames))
            is_corrected = (mask != model_mask).any(axis=(1, 2))
            is_corrected |= ndimage.binary_dilation(is_corrected) & ~mask.any(axis=(1, 2))
            remaining[frame_index][role] = np.where(is_corrected, 0.0, uncertainties).tolist()
    return remaining
