"""MONAI dictionary transforms from a file to the working grid."""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ImageMetaKey, MetaKeys

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scans import discover_scans
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.inference.metadata import (
    FileGeometry,
    attach_metadata,
    get_record,
    make_operation,
    to_channel_first,
    to_channel_last,
)
from sshnn_components.io import Scan, Source, get_source_files, read_scan
from sshnn_components.protocols import create_protocol
from sshnn_components.transforms import Grid


class LoadScand(MapTransform):
    """Reads a scan into a channel-first `MetaTensor` on its file's grid, with the stored intensities.

    It replaces MONAI's `LoadImaged`, which misreads multi-frame ultrasound and cine DICOM. An (X, Y[, Z]) file
    gives (1, X, Y[, Z]), and an (X, Y, Z, T) file gives (T, X, Y, Z).

    Args:
        keys: each holds a file's path, a directory with one scan, a data set's source, or a `Scan`.
        grid: with `anatomy`, determines the protocol that selects the series in a DICOM directory.
        anatomy: the model's structures.
    """

    def __init__(self, keys: KeysCollection, grid: Grid, anatomy: Anatomy) -> None:
        super().__init__(keys)
        self.protocol = create_protocol(grid, anatomy)

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {"step": "load_scan", "keys": self.keys}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self._load_image(data[key]) for key in self.key_iterator(data)}}

    def _load_image(self, source: str | Source | Scan) -> MetaTensor:
        metadata: dict[str, Any] = {}
        if isinstance(source, Scan):
            scan = source
        else:
            source = self._find_source(Path(source)) if isinstance(source, str | os.PathLike) else source
            with prefix_errors(source):
                scan = read_scan(source)
            metadata[ImageMetaKey.FILENAME_OR_OBJ] = str(get_source_files(source)[0])
        tensor = to_channel_first(scan.voxels, scan.array.ndim)
        metadata |= {
            MetaKeys.ORIGINAL_AFFINE: torch.tensor(scan.affine, dtype=torch.float64),
            MetaKeys.SPATIAL_SHAPE: np.array(tensor.shape[1:]),
        }
        affine = torch.tensor(scan.affine, dtype=torch.float64)
        return MetaTensor(tensor, affine, metadata, [make_operation(self, scan)])

    def _find_source(self, path: Path) -> Source:
        if path.is_file():
            return path
        scans = discover_scans(path, self.protocol.series_selection).scans
        if len(scans) != 1:
            raise InputError(f"{path} must hold exactly one scan that this model accepts, and holds {len(scans)}.")
        return scans[0].source


class ToWorkingGridd(MapTransform):
    """Reorients, resamples and normalises `LoadScand`'s output exactly as training does.

    The result is a float32 (T, Z, H, W) `MetaTensor` with one channel per frame, and values from 0 to about 1.
    An echo has Z = 1.

    Args:
        keys: the images to transform.
        grid: the working grid.
        anatomy: the model's structures.
    """

    def __init__(self, keys: KeysCollection, grid: Grid, anatomy: Anatomy) -> None:
        super().__init__(keys)
        self.grid, self.protocol = grid, create_protocol(grid, anatomy)

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {"step": "to_working_grid", "keys": self.keys, "grid": self.grid}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self._resample_image(data[key]) for key in self.key_iterator(data)}}

    def _resample_image(self, image: MetaTensor) -> MetaTensor:
        scan, voxels = get_record(image, Scan, "LoadScand"), to_channel_last(image)
        if voxels.shape != scan.voxels.shape or not np.allclose(image.affine, scan.affine, atol=1e-4):
            raise InputError("preprocessing changed the file's grid. Spatial transforms must follow ToWorkingGridd")
        mapping = self.protocol.geometry.compute_mapping(scan)
        frames = mapping.reorient_voxels(voxels)
        resampled = torch.empty(len(frames), *mapping.shape)
        for frame_index, frame in enumerate(frames):
            resampled[frame_index] = mapping.resample_image(frame)
        affine = torch.from_numpy(scan.affine @ mapping.compute_index_transform(voxels.shape))
        result = attach_metadata(resampled, image, {MetaKeys.AFFINE: affine})
        result.spatial_ndim = 3
        # Replacing the record of LoadScand releases the file's voxels.
        result.applied_operations = [make_operation(self, FileGeometry(mapping, voxels.shape, scan.array.ndim))]
        return result
