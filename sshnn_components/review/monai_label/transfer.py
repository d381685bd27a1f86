"""Images and labels as the files that a MONAI Label client sends and receives.

Labels hold class indices, and not a model's label values: Slicer gives the n-th label name to the value n.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import nrrd
import numpy as np
from fastapi import UploadFile
from pydantic import BaseModel, Field

from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.io import Scan, get_image_suffix, write_nifti
from sshnn_components.io.nrrd import write_segmentation
from sshnn_components.transforms import GridMapping

NIFTI_SUFFIX = ".nii.gz"
_UPLOAD_SUFFIXES = (NIFTI_SUFFIX, ".nii", ".nrrd")


class LabelName(BaseModel):
    """An entry of the `label_info` that Slicer sends with a label map: the segment `name` has the value `idx`."""

    name: str
    idx: int = Field(gt=0)


@contextmanager
def receive_upload(upload: UploadFile) -> Iterator[Path]:
    """Yield `upload` as a temporary file. Only the suffix of its name is used, and errors in the block name it."""
    name = Path((upload.filename or "").replace("\\", "/")).name
    with TemporaryDirectory() as directory, prefix_errors(f"the upload {name!r}"):
        if (suffix := get_image_suffix(Path(name))) not in _UPLOAD_SUFFIXES:
            raise InputError(f"its name must end in one of {', '.join(_UPLOAD_SUFFIXES)}")
        with (path := Path(directory, f"upload{suffix}")).open("wb") as stream:
            shutil.copyfileobj(upload.file, stream)
        if suffix == ".nrrd":
            _refuse_detached_data(path)
        yield path


def _refuse_detached_data(path: Path) -> None:
    """A detached NRRD header could name any file on the server."""
    try:
        header = nrrd.read_header(str(path))
    except (nrrd.NRRDError, ValueError, StopIteration) as error:
        raise InputError(f"its NRRD header is unreadable ({error})") from error
    if header.keys() & {"data file", "datafile"}:
        raise InputError("its header names a data file. It must contain its voxels")


def select_frame(voxels: np.ndarray, frame_index: int, grid_mapping: GridMapping) -> np.ndarray:
    """Return a frame of (X, Y, Z, T) `voxels` as a 4D view. An echo's time axis may be the third."""
    return voxels[*[slice(None)] * grid_mapping.axes[0], frame_index : frame_index + 1]


def extract_volume(scan: Scan, frame_index: int, grid_mapping: GridMapping) -> Scan:
    """Return a frame of `scan` as an (X, Y, Z) scan. An echo is blanked outside its sector, where names are burned in.

    It has no header, since Slicer would trust a unit-sized sform over the true voxel size.
    """
    voxels = select_frame(scan.voxels, frame_index, grid_mapping).copy("F")
    frame = grid_mapping.reorient_voxels(voxels)[0]
    frame[:] = grid_mapping.mask_outside_sector(frame)
    return Scan(voxels[..., 0], scan.affine)


def resolve_label_anatomy(anatomy: Anatomy, label_names: Sequence[LabelName]) -> Anatomy:
    """Return the classes of `anatomy` with the values of `label_names`, or with their indices if that is empty."""
    values = {} if label_names else {index: index for index in range(1, anatomy.num_classes)}
    for label in label_names:
        if not (class_index := anatomy.find_class_by_name(label.name)):
            raise InputError(f"the segment {label.name!r} is none of {', '.join(anatomy.names)}. Rename or remove it.")
        if class_index in values or label.idx in values.values():
            raise InputError(f"the segment {label.name!r} repeats the structure or the value of another.")
        values[class_index] = label.idx
    structures = enumerate(anatomy.structures, 1)
    return Anatomy(tuple(replace(structure, value=values.get(index, -index)) for index, structure in structures))


def encode_nifti(array: np.ndarray, reference: Scan) -> bytes:
    """Return `array`, on the grid of `reference`, as a .nii.gz file."""
    with TemporaryDirectory() as directory:
        write_nifti(path := Path(directory, f"volume{NIFTI_SUFFIX}"), array.reshape(reference.array.shape), reference)
        return path.read_bytes()


def encode_nrrd(classes: np.ndarray, reference: Scan, anatomy: Anatomy) -> bytes:
    """Return (X, Y, Z, 1) `classes` on the grid of `reference` as a NRRD file that names its segments."""
    if classes.shape[3] > 1:
        raise InputError(f"result_extension must be {NIFTI_SUFFIX} for a 4D image.")
    segments = list(zip(anatomy.names, range(1, anatomy.num_classes), anatomy.colours, strict=True))
    with TemporaryDirectory() as directory:
        write_segmentation(path := Path(directory, "label.nrrd"), classes[..., 0], reference.affine, segments)
        return path.read_bytes()
