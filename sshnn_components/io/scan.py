"""An image in memory, whatever format it came from."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
from nibabel import Nifti1Header
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from sshnn_components.errors import InputError
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata

MAX_VOXELS = 2**31
#: DICOM and ITK use LPS coordinates, and NIfTI uses RAS.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def check_size(shape: Sequence[int]) -> None:
    """Raise unless `shape` is 2D to 4D and within `MAX_VOXELS`. Readers call this before they allocate memory."""
    shape_text = " × ".join(map(str, shape))
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise InputError(f"its header claims {shape_text} voxels, over the limit of {MAX_VOXELS:,}")
    if len(shape) < 2 or min(shape) < 1 or sum(size > 1 for size in shape[3:]) > 1:
        raise InputError(f"its shape is {shape_text}, and only 2D to 4D images can be read")


def get_4d_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` as (X, Y, Z, T). ITK puts a cine's frames on the fifth axis, after one of length 1."""
    return *(*shape, 1)[:3], math.prod(shape[3:])


class Segment(NamedTuple):
    """One named structure of a 3D Slicer segmentation."""

    name: str
    value: int
    layer: int  # its index on the array's last axis


@dataclass(frozen=True)
class Scan:
    """The voxels of one image or label file, with their geometry and metadata."""

    array: np.ndarray  # as the file orders it: (X, Y[, Z[, T]])
    affine: np.ndarray  # voxel to RAS, with the true voxel size in mm
    header: Nifti1Header | None = None  # of a NIfTI file; its mask inherits it
    modality: str | None = None  # DICOM's code, such as "MR" or "US". None if viewers can overlay a NIfTI mask.
    metadata: AcquisitionMetadata = field(default_factory=dict)  # the metadata that the file states reliably
    colour_mask: np.ndarray | None = None  # (X, Y): a clip's coloured pixels before conversion to greyscale
    segments: tuple[Segment, ...] = ()
    #: The type in which its voxels are hashed, if that of `array` is the reader's choice and not the file's.
    digest_dtype: type[np.generic] | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise InputError("its header has no usable voxel size or orientation")

    @property
    def voxels(self) -> np.ndarray:
        """The array as an (X, Y, Z, T) view."""
        return self.array.reshape(get_4d_shape(self.array.shape))

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel in ml."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def digest(self) -> str:
        """A hash of the voxel values that is independent of their dtype, their order and the file format."""
        total = np.zeros(3, np.uint64)
        for frame in self.array.T if self.array.ndim > 2 else [self.array]:
            bits = (frame.astype(np.float32) + 0).view(np.uint32).astype(np.uint64).ravel()
            mixed = (bits * np.uint64(0x9E3779B97F4A7C15)) ^ (bits >> np.uint64(13))
            total += np.array([bits.size, mixed.sum(), (mixed * (mixed >> np.uint64(32))).sum()], np.uint64)
        return hashlib.sha256(total.tobytes()).hexdigest()[:16]

    def align_voxels(self, image: "Scan", cropped: bool = False) -> np.ndarray:
        """Return this label's (X, Y, Z, T) voxels in the axis order of `image`. Raises if their grids differ.

        A `cropped` label may cover only a box of the image, and is padded with background.
        """
        pairs = [(self.affine, image.affine)]
        if self.header is not None and image.header is not None:
            pairs.append((self.header.get_best_affine(), image.header.get_best_affine()))  # unit-sized, as in ACDC
        if image.header is not None:  # ITK, which saved the label, may have used the qform, the sform, or neither
            forms = (form(coded=True)[0] for form in (image.header.get_qform, image.header.get_sform))
            coded_forms = [form for form in forms if form is not None]
            default_affine = LPS_TO_RAS @ np.diag([*np.linalg.norm(image.affine[:3, :3], axis=0), 1])
            candidates = coded_forms or [default_affine]
            pairs += [(self.affine, form) for form in candidates if np.linalg.matrix_rank(form) == 4]
        corners = np.array([(*corner, 1) for corner in product(*((0, size - 1) for size in image.voxels.shape[:3]))]).T
        for label_affine, image_affine in pairs:
            to_image = np.linalg.solve(image_affine, label_affine)
            order = io_orientation(to_image)
            voxels = apply_orientation(self.voxels, order)
            offsets = (to_image @ inv_ornt_aff(order, self.voxels.shape) @ corners - corners)[:3]
            padding_before = np.rint([*offsets[:, 0], 0]).astype(int)
            padding_after = np.subtract(image.voxels.shape, voxels.shape) - padding_before
            padding = np.column_stack([padding_before, padding_after])
            if np.abs(offsets - padding_before[:3, None]).max() < 0.1:
                if not padding.any():
                    return voxels
                if cropped and padding.min() == 0 and not padding_after[3]:
                    return np.pad(voxels, padding)
        raise InputError(
            f"the label is on another grid: it has {self._describe_grid()}, and its image {image._describe_grid()}"
        )

    def _describe_grid(self) -> str:
        voxel_size = np.linalg.norm(self.affine[:3, :3], axis=0)
        origin = self.affine[:3, 3].round(1).tolist()
        return f"shape {self.array.shape}, voxels of {voxel_size.round(3).tolist()} mm and origin {origin}"
