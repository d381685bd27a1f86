"""The mask files of a scan. It has one, unless it was joined from NIfTI files, which each get a mask."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.io import Scan, Stack, get_image_suffix
from sshnn_components.io.nifti import read_grid

#: They follow a mask's name. The first is the one that is written, and viewers save under the others.
MASK_SUFFIXES = (
    *(f"_seg.{suffix}" for suffix in ("nii.gz", "nii", "nrrd", "mha", "seg.nrrd", "nii.seg.nrrd", "nii.gz.seg.nrrd")),
    ".seg.nrrd",
)
IMAGE_SUFFIX = "_image.nii.gz"


@dataclass(frozen=True)
class MaskFile:
    """The file `name` (a path without a suffix) for a whole scan, with the shape and header of `reference`."""

    name: str
    reference: Scan

    def extract_classes(self, scan_classes: np.ndarray) -> np.ndarray:
        """Return this file's (X, Y, Z, T) part of the scan's (X, Y, Z, T) `scan_classes`."""
        return scan_classes

    def insert_classes(self, file_classes: np.ndarray, scan_classes: np.ndarray) -> None:
        """Write `file_classes` into `scan_classes` in place: the inverse of `extract_classes`."""
        scan_classes[:] = file_classes


@dataclass(frozen=True)
class _PartialMaskFile(MaskFile):
    stack: Stack
    path: Path

    def extract_classes(self, scan_classes: np.ndarray) -> np.ndarray:
        file_classes: np.ndarray = np.zeros(self.reference.voxels.shape, np.uint8, order="F")
        for image_frame, slice_index, phase_index in self.stack.locate_frames(self.path):
            frame_index, plane_index = divmod(image_frame.index, file_classes.shape[2])
            plane = scan_classes[:, :, slice_index, phase_index]
            file_classes[:, :, plane_index, frame_index] = self.stack.resample_to_frame(plane, image_frame, slice_index)
        return file_classes

    def insert_classes(self, file_classes: np.ndarray, scan_classes: np.ndarray) -> None:
        for image_frame, slice_index, phase_index in self.stack.locate_frames(self.path):
            frame_index, plane_index = divmod(image_frame.index, file_classes.shape[2])
            plane = file_classes[:, :, plane_index, frame_index]
            scan_classes[:, :, slice_index, phase_index] = self.stack.resample_to_slice(plane, image_frame, slice_index)


def get_mask_names(record: ScanRecord) -> list[str]:
    """Return the names of the mask files of `record`."""
    if not record.joined_files:
        return [record.name]
    directory = PurePosixPath(record.name).parent
    return [(directory / path.name[: -len(get_image_suffix(path))]).as_posix() for path in record.joined_files]


def get_mask_files(record: ScanRecord, scan: Scan) -> list[MaskFile]:
    """Return the mask files of `record`, whose voxels are `scan`."""
    if not (isinstance(record.source, Stack) and record.joined_files):
        return [MaskFile(record.name, scan)]
    parts = zip(get_mask_names(record), record.source.files, strict=True)
    return [_PartialMaskFile(name, read_grid(path), record.source, path) for name, path in parts]
