"""Reading MetaImage, through SimpleITK."""

from pathlib import Path
from typing import Any

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.io.scan import LPS_TO_RAS, Scan, check_size


def read_metaimage(path: Path) -> Scan:
    """Read the .mha or .mhd file `path` as (X, Y[, Z[, T]])."""
    import SimpleITK as sitk  # slow to import, and most data sets don't need it

    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        check_size((*reader.GetSize(), reader.GetNumberOfComponents()))
        image = reader.Execute()
    except RuntimeError as error:  # ITK's message is a C++ traceback, whose cause is often a stale errno
        raise InputError(
            "it is unreadable: its header is corrupt, or its voxel data is truncated or missing"
        ) from error
    return convert_itk_image(sitk.GetArrayFromImage(image), image)


def convert_itk_image(array: np.ndarray, image: Any) -> Scan:
    """Build a scan from a SimpleITK `image` and its ([T, ][Z, ]Y, X[, components]) `array`."""
    component_count = image.GetNumberOfComponentsPerPixel()
    if component_count == 1:
        array = array.T
    elif component_count == 3 and array.dtype == np.uint8:  # colour
        array = array.mean(axis=-1, dtype=np.float32).T
    else:  # a cine's frames, as each voxel's components
        array = np.moveaxis(array.T, 0, -1).reshape(*(*image.GetSize(), 1)[:3], component_count)
    dimension = image.GetDimension()
    spatial_dims = min(dimension, 3)
    affine = np.eye(4)
    directions = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    affine[:spatial_dims, :spatial_dims] = directions[:spatial_dims, :spatial_dims]
    affine[:spatial_dims, 3] = image.GetOrigin()[:spatial_dims]
    return Scan(array, LPS_TO_RAS @ affine)
