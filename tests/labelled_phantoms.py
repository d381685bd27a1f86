"""Small labelled data sets of short-axis phantoms."""

import numpy as np
from scipy import ndimage

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from tests.sample_scans import AFFINE
from tests.saving import save_nifti

MRI = Anatomy.from_setting({"RV": 1, "myocardium": 2, "LV": 3})


def write_labelled_phantoms(directory, transform_labels, count=3, first=60):
    """Write the patients p`first`, ... into images/ and labels/."""
    for seed in range(first, first + count):
        image, labels = phantoms.create_short_axis_phantom(seed)(0)
        save_nifti(directory / f"images/p{seed}.nii.gz", image, AFFINE)
        save_nifti(directory / f"labels/p{seed}.nii.gz", np.uint8(transform_labels(labels)), AFFINE)
    return directory


def dilate_lv(labels):
    """A contouring convention: only the cavity, two pixels wider than the model's."""
    return 3 * ndimage.binary_dilation(labels == 3, ndimage.generate_binary_structure(2, 1)[..., None], 2)
