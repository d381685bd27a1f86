"""A cine's ED and ES as files for 3D Slicer, which opens no 4D NIfTI."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import prefix_errors
from sshnn_components.io import Scan, read_scan, write_nifti
from sshnn_components.io.nrrd import write_segmentation

SLICER_DIRECTORY = "for_slicer"


@dataclass(frozen=True)
class SlicerFiles:
    """The files of the scan `scan_name` under `root`. `images/` and `labels/` are laid out as a data set is."""

    root: Path
    scan_name: str

    def get_image_path(self, phase: str) -> Path:
        """Return the path of the image of `phase`, which is "ED" or "ES"."""
        return self.root / SLICER_DIRECTORY / f"images/{self.scan_name}_{phase}.nii.gz"

    def get_label_path(self, phase: str) -> Path:
        """Return the path of the segmentation of `phase`, which is "ED" or "ES"."""
        return self.root / SLICER_DIRECTORY / f"labels/{self.scan_name}_{phase}.seg.nrrd"

    def write_phase(self, phase: str, frame: Scan, classes: np.ndarray, anatomy: Anatomy) -> None:
        """Write `frame` and its (X, Y, Z) `classes` as the files of `phase`, with the segments of `anatomy`."""
        write_nifti(self.get_image_path(phase), frame.array, frame)
        segments = [
            (structure.name, structure.value, colour)
            for structure, colour in zip(anatomy.structures, anatomy.colours, strict=True)
        ]
        write_segmentation(self.get_label_path(phase), anatomy.to_values(classes), frame.affine, segments)

    def find_matching_frames(self, phase: str, scan: Scan) -> list[int] | None:
        """Return the indices of the frames of `scan` that equal the image of `phase`, or None if there is no image."""
        path = self.get_image_path(phase)
        if not path.is_file():
            return None
        with prefix_errors(path):
            image = read_scan(path).voxels[..., 0]
        frames = np.moveaxis(scan.voxels, 3, 0)
        return [index for index, frame in enumerate(frames) if np.array_equal(frame, image, equal_nan=True)]


def extract_frame(scan: Scan, frame_index: int) -> Scan:
    """Return frame `frame_index` of `scan` without its header, whose unit-sized sform 3D Slicer would trust."""
    return replace(scan, array=scan.voxels[..., frame_index], header=None, metadata={})
