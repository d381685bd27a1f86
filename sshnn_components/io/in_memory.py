"""Converting images that other libraries have already read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from monai.data import MetaTensor

from sshnn_components.errors import InputError
from sshnn_components.io.metaimage import convert_itk_image
from sshnn_components.io.nifti import convert_nifti_image
from sshnn_components.io.scan import LPS_TO_RAS, Scan, check_size


class ConvertedImage(NamedTuple):
    """A converted image, with the function that gives a mask of `scan` the original image's order of axes."""

    scan: Scan
    restore_layout: Callable[[np.ndarray], np.ndarray] = np.asarray


def convert_to_scan(image: Any, spacing: Sequence[float] | None, has_slices: bool) -> ConvertedImage:
    """Convert a nibabel or SimpleITK `image`, a MetaTensor, or an (X, Y[, Z[, T]]) array.

    Args:
        spacing: an array's voxel size in mm. It must be None for the other types.
        has_slices: whether an array's third axis is spatial, and not time.
    """
    is_itk = type(image).__module__.startswith("SimpleITK")
    if spacing is not None and (is_itk or isinstance(image, nib.spatialimages.SpatialImage | MetaTensor)):
        raise InputError(f"spacing must be None for a {type(image).__name__}, which has its own, got {spacing!r}")
    if is_itk:
        import SimpleITK as sitk

        converted = ConvertedImage(convert_itk_image(sitk.GetArrayFromImage(image), image), np.transpose)
    elif isinstance(image, nib.spatialimages.SpatialImage):
        nifti = image if isinstance(image, nib.Nifti1Image) else nib.Nifti1Image.from_image(image)
        converted = ConvertedImage(convert_nifti_image(np.asanyarray(nifti.dataobj), nifti.header))
    elif isinstance(image, MetaTensor):
        converted = _convert_tensor(image)
    else:
        converted = ConvertedImage(_convert_array(np.asarray(image), spacing, has_slices))
    check_size(converted.scan.array.shape)
    return converted


def _convert_tensor(tensor: MetaTensor) -> ConvertedImage:
    """Convert `tensor`, which is as `LoadImage` returns it, or channel-first. A cine's channels are its frames."""
    array, loaded_shape = tensor.detach().cpu().numpy(), tuple(map(int, tensor.meta.get("spatial_shape", ())))
    tensor_affine, affine = tensor.affine.cpu().numpy(), np.eye(4)
    spatial = slice(min(len(tensor_affine) - 1, 3))
    affine[spatial, spatial], affine[spatial, 3] = tensor_affine[spatial, spatial], tensor_affine[spatial, -1]
    affine = LPS_TO_RAS @ affine if tensor.meta.get("space") == "LPS" else affine
    if array.shape[: len(loaded_shape)] == loaded_shape if loaded_shape else array.ndim <= 3 and len(array) > 1:
        return ConvertedImage(Scan(array, affine))
    if len(array) == 1:
        return ConvertedImage(Scan(array[0], affine), lambda mask: mask[None])
    if array.ndim == 4:
        return ConvertedImage(Scan(np.moveaxis(array, 0, -1), affine), lambda mask: np.moveaxis(mask, -1, 0))
    return ConvertedImage(Scan(array, affine))


def _convert_array(array: np.ndarray, spacing: Sequence[float] | None, has_slices: bool) -> Scan:
    if array.dtype.kind not in "biuf":
        raise InputError(f"it must be a path, an image or a numeric array, got dtype {array.dtype}")
    check_size(array.shape)
    spatial_dims = min(array.ndim, 3) if has_slices else 2
    voxel_size = list(spacing) if spacing is not None else [] if has_slices else [1.0, 1.0]
    if len(voxel_size) < spatial_dims or not min(voxel_size) > 0:
        raise InputError(
            f"it needs a spacing in mm, above 0, for each of its first {spatial_dims} axes, got {spacing!r}"
        )
    return Scan(array, LPS_TO_RAS @ np.diag([*voxel_size[:spatial_dims], 1.0, 1.0][:4]))
