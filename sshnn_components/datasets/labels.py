"""Reading a label file as the classes of its image's voxels."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from sshnn_components.anatomy import IGNORE_INDEX, Anatomy
from sshnn_components.datasets.partial_labels import PartialLabelPolicy
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.io import Scan, read_scan
from sshnn_components.io.nrrd import encode_segment_name
from sshnn_components.transforms import GridMapping


def read_classes(label: Path, image: Scan, anatomy: Anatomy) -> np.ndarray:
    """Read the file `label` as (X, Y, Z, T) class indices of `anatomy`, in the voxel order of `image`."""
    scan = read_scan(label)
    if scan.segments:
        return replace(scan, array=_merge_segments(scan, anatomy)).align_voxels(image, cropped=True)
    return anatomy.to_classes(scan.align_voxels(image))


def read_labels(
    label: Path, image: Scan, grid_mapping: GridMapping, anatomy: Anatomy, policy: PartialLabelPolicy | None = None
) -> dict[int, np.ndarray]:
    """Return the (Z, H, W) classes of each labelled frame, by frame index. A cine's empty frames are unlabelled."""
    with prefix_errors(label):
        frames = grid_mapping.reorient_voxels(read_classes(label, image, anatomy))
    labelled = {index: frame for index, frame in enumerate(frames) if len(frames) == 1 or frame.any()}
    return {index: policy.mark_slices(frame) if policy else frame for index, frame in labelled.items()}


def _merge_segments(scan: Scan, anatomy: Anatomy) -> np.ndarray:
    """Return the (X, Y, Z) classes of a 3D Slicer segmentation. Where layers overlap, the last one takes precedence."""
    classes, segment_names = np.zeros(scan.voxels.shape[:3], np.uint8), dict[int, str]()
    for name, value, layer in sorted(scan.segments, key=lambda segment: segment.layer):
        class_index = _find_segment_class(name, value, layer, anatomy)
        if 0 < class_index < IGNORE_INDEX and (first_name := segment_names.setdefault(class_index, name)) != name:
            raise InputError(
                f"its segments {first_name!r} and {name!r} would both be {anatomy.names[class_index - 1]}. "
                "Merge them, or rename or remove one"
            )
        classes[scan.voxels[..., layer] == value] = class_index
    return classes


def _find_segment_class(name: str, value: int, layer: int, anatomy: Anatomy) -> int:
    """Match by `name`, as Slicer assigns values arbitrarily. A default name such as Segment_3 matches by `value`."""
    exported = {encode_segment_name(text).lower(): index for index, text in enumerate(anatomy.names, 1)}
    if class_index := anatomy.find_class_by_name(name) or exported.get(name.lower()):
        return class_index
    if not layer and re.fullmatch(r"((segment|label)[ _]?\d*)?", name.lower()):
        return int(anatomy.to_classes(np.array([value]))[0])
    raise InputError(f"its segment {name!r} is none of {', '.join(anatomy.names)}. Rename or remove it")
