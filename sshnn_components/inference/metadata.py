"""Conversion between a scan's arrays and channel-first `MetaTensor`s, and the metadata that those carry."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys
from torch import Tensor

from sshnn_components.errors import InputError
from sshnn_components.transforms import GridMapping

_RECORD_KEY = "sshnn_record"


@dataclass(frozen=True)
class FileGeometry:
    """What is needed to resample a prediction to its file's grid.

    Args:
        mapping: between the file's grid and the working grid.
        shape: the file's (X, Y, Z, T).
        ndim: the number of axes that the file stores.
    """

    mapping: GridMapping
    shape: tuple[int, ...]
    ndim: int


def make_operation(transform: object, record: object) -> dict[str, Any]:
    """Return the entry of `MetaTensor.applied_operations` for `transform`, which carries `record`.

    Unlike `MetaTensor.meta`, that list may hold any object through MONAI's collation and decollation.
    """
    return {TraceKeys.CLASS_NAME: type(transform).__name__, TraceKeys.EXTRA_INFO: {_RECORD_KEY: record}}


def get_record[Record](image: Any, record_type: type[Record], transform_name: str) -> Record:
    """Return the record of `record_type` that the transform `transform_name` left on the tensor `image`."""
    for operation in getattr(image, "applied_operations", ()):
        if isinstance(record := operation.get(TraceKeys.EXTRA_INFO, {}).get(_RECORD_KEY), record_type):
            return record
    raise InputError(f"the image lacks the metadata of {transform_name}, which must come earlier in preprocessing")


def strip_metadata(tensor: Tensor) -> Tensor:
    """Return `tensor` as a plain tensor, whose operations have less overhead. The data is shared."""
    return tensor.as_tensor() if isinstance(tensor, MetaTensor) else torch.as_tensor(tensor)


def attach_metadata(tensor: Tensor, source: MetaTensor, updates: dict[str, Any]) -> MetaTensor:
    """Return `tensor` with a shallow copy of the metadata of `source`, plus `updates`. The data is shared."""
    result = tensor.as_subclass(MetaTensor)
    result.copy_meta_from(source, copy_attr=False)
    result.meta, result.applied_operations = source.meta | updates, list(source.applied_operations)
    return result


def to_channel_first(voxels: np.ndarray, ndim: int) -> Tensor:
    """Convert (X, Y, Z, T) `voxels` to a (T, X, Y, Z) tensor, or to (1, X, Y) if the file's `ndim` is 2.

    The data is shared unless it is read-only, byte-swapped or has a negative stride, which torch doesn't support.
    """
    voxels = np.require(voxels, voxels.dtype.newbyteorder("="), ["WRITEABLE", "ENSUREARRAY"])
    tensor = torch.from_numpy(voxels.copy("K") if min(voxels.strides) < 0 else voxels).movedim(3, 0)
    return tensor[..., 0] if ndim == 2 else tensor


def to_channel_last(tensor: Tensor) -> np.ndarray:
    """Invert `to_channel_first`: return the (X, Y, Z, T) array of a (T, X, Y[, Z]) `tensor`."""
    array = strip_metadata(tensor).cpu().numpy()
    return np.moveaxis(array[..., None] if array.ndim == 3 else array, 0, 3)
