"""MONAI dictionary transforms from class probabilities on the working grid to a mask on the file's grid."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform
from monai.utils import MetaKeys
from torch import Tensor

from sshnn_components.anatomy import IGNORE_INDEX, Anatomy
from sshnn_components.errors import InputError
from sshnn_components.inference.metadata import (
    FileGeometry,
    attach_metadata,
    get_record,
    strip_metadata,
    to_channel_first,
)
from sshnn_components.inference.prediction import Prediction

#: If an item has this key and it is true, `ToFileGridd` adds "<key>_probabilities" to the item.
RETURN_PROBABILITIES = "return_probabilities"


class ToFileGridd(MapTransform):
    """Interpolates class probabilities linearly to the file's grid, and takes their argmax there.

    It equals `Invertd` followed by `AsDiscreted(argmax=True)`, but interpolates only around the foreground and one
    slab at a time. (T·C, Z, H, W) probabilities give uint8 class indices in the shape of `LoadScand`'s output.
    If the item's "return_probabilities" is true, "<key>_probabilities" gets the float32 probabilities on the file's
    grid, with C channels for each channel of the mask.

    Args:
        keys: the probabilities to transform. Each may also be one frame's `Prediction`, which has no margins to read.
        image_key: the output of `ToWorkingGridd` for the same frames, whose metadata has the file's geometry.
    """

    def __init__(self, keys: KeysCollection, image_key: str = "image") -> None:
        super().__init__(keys)
        self.image_key = image_key

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {"step": "to_file_grid", "keys": self.keys, "image_key": self.image_key}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result, image = dict(data), data[self.image_key]
        geometry, frame_count = get_record(image, FileGeometry, "ToWorkingGridd"), len(image)
        mapping, shape = geometry.mapping, list(geometry.shape)
        shape[mapping.axes[0]] = frame_count
        for key in self.key_iterator(data):
            prediction = data[key]
            is_box = isinstance(prediction, Prediction)
            size = (prediction.probabilities.shape[1], *image.shape[1:]) if is_box else tuple(prediction.shape)
            if size[1:] != mapping.shape or size[0] % frame_count:
                raise InputError(
                    f"ToFileGridd needs {key!r} of shape ({frame_count} frames × classes, *{mapping.shape}), got "
                    f"{size}. Invert added spatial transforms before it, with Invertd"
                )
            if is_box:
                frames, origin = prediction.probabilities[None], prediction.origin
            else:
                frames, origin = strip_metadata(prediction).unflatten(0, (frame_count, -1)).transpose(1, 2), (0, 0)
            classes = np.zeros(shape, np.uint8, order="F")
            for frame, output in zip(frames, mapping.reorient_voxels(classes), strict=True):
                mapping.write_native_classes(frame, origin, output)
            result[key] = _attach_file_metadata(to_channel_first(classes, geometry.ndim), image)
            if data.get(RETURN_PROBABILITIES):
                if is_box:
                    frames = prediction.pad_probabilities(mapping.shape).transpose(0, 1)[None]
                channels = [
                    to_channel_first(voxels, geometry.ndim) for voxels in mapping.resample_probabilities(frames, shape)
                ]
                result[f"{key}_probabilities"] = _attach_file_metadata(torch.stack(channels, 1).flatten(0, 1), image)
        return result


class ToLabelValuesd(MapTransform):
    """Replaces class indices by the label values of the training data. The shape is unchanged.

    Args:
        keys: the masks to transform.
        anatomy: the model's structures, with their label values.
    """

    def __init__(self, keys: KeysCollection, anatomy: Anatomy) -> None:
        super().__init__(keys)
        self.label_values = anatomy.label_values

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {"step": "to_label_values", "keys": self.keys, "label_values": self.label_values}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        if self.label_values != list(range(len(self.label_values))):
            lookup_table = np.array(self.label_values, np.int16 if max(self.label_values) < 2**15 else np.int32)
            for key in self.key_iterator(data):
                values = torch.from_numpy(_map_foreground(strip_metadata(data[key]).cpu().numpy(), lookup_table))
                result[key] = attach_metadata(values, data[key], {}) if isinstance(data[key], MetaTensor) else values
        return result


def accepts_prediction(postprocessing: object, key: Hashable) -> bool:
    """Return whether `postprocessing` starts with `ToFileGridd` on `key`, and so takes a `Prediction` there."""
    transforms = postprocessing.transforms if type(postprocessing) is Compose else [postprocessing]
    return any(type(first) is ToFileGridd and key in first.keys for first in transforms[:1])


def convert_to_classes(mask: np.ndarray, anatomy: Anatomy) -> np.ndarray:
    """Invert `ToLabelValuesd`: return the uint8 class indices of `mask`. Raises on a value that `anatomy` lacks."""
    label_values, max_value = anatomy.label_values, mask.max()
    if mask.dtype == np.uint8 and max_value < len(label_values) and label_values == list(range(len(label_values))):
        return mask
    lookup_table = np.full(max(label_values) + 1, IGNORE_INDEX, np.uint8)
    lookup_table[label_values] = range(len(label_values))
    is_integral = mask.dtype.kind != "f" or not (mask % 1).any()
    if is_integral and mask.min() >= 0 and max_value < len(lookup_table):
        classes = _map_foreground(mask, lookup_table)
        if classes.max() != IGNORE_INDEX:
            return classes
    raise InputError(f"postprocessing must give the label values {label_values}, got {np.unique(mask)[:12].tolist()}")


def _map_foreground(mask: np.ndarray, lookup_table: np.ndarray) -> np.ndarray:
    """Return `lookup_table[mask]` for a table that maps 0 to 0. It reads only nonzero voxels, in memory order."""
    result, values = np.zeros_like(mask, lookup_table.dtype), mask.ravel("K")
    foreground = values != 0
    result.ravel("K")[foreground] = lookup_table[values[foreground].astype(np.int32)]
    return result


def _attach_file_metadata(tensor: Tensor, image: MetaTensor) -> MetaTensor:
    result = attach_metadata(tensor, image, {MetaKeys.AFFINE: image.meta[MetaKeys.ORIGINAL_AFFINE]})
    result.applied_operations, result.spatial_ndim = [], tensor.ndim - 1
    return result
