"""Parallel frames from any number of files, as one 3D or 4D image."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from sshnn_components.errors import InputError
from sshnn_components.flags import Flag
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata, filter_valid_metadata, read_dicom_metadata
from sshnn_components.io.dicom import read_frames
from sshnn_components.io.dicom_headers import read_header
from sshnn_components.io.image_frame import ImageFrame, PixelDataLocation, Plane, Series
from sshnn_components.io.nifti import is_nifti, read_nifti
from sshnn_components.io.scan import LPS_TO_RAS, Scan, check_size
from sshnn_components.io.time_series import SliceTimeSeries, Timing, align_phases

_MAX_SPACING_DEVIATION = 0.35  # relative to the median slice spacing. A missing slice doubles a spacing.


def read_file_frames(path: Path, location: PixelDataLocation | None = None) -> list[np.ndarray]:
    """Return the (columns, rows) frames of the DICOM or NIfTI file `path`. See `read_frames` for `location`."""
    if is_nifti(path):
        voxels = read_nifti(path).voxels
        return list(np.moveaxis(voxels.reshape(*voxels.shape[:2], -1, order="F"), 2, 0))
    try:
        return [(frame.mean(axis=2) if frame.ndim == 3 else frame).T for frame in read_frames(path, location)]
    except MemoryError:
        raise
    except Exception as error:  # the decoders have no common exception type
        raise InputError(f"the pixels of {path.name} are unreadable ({' '.join(str(error).split())})") from error


@dataclass(frozen=True, eq=False)
class Stack:
    """The headers of a 3D or 4D image. Pixels are decoded only by `read_scan`.

    Args:
        slices: one time series per slice, in order along the normal.
        flags: raised while the stack was assembled.
    """

    slices: tuple[SliceTimeSeries, ...]
    flags: tuple[Flag, ...] = ()

    def __str__(self) -> str:
        path = self.slices[0].frames[0].path
        return (
            f"{path} and the rest of its stack"
            if self.is_converted
            else f"DICOM series {self.series_number} in {path.parent}"
        )

    @property
    def frames(self) -> Iterator[ImageFrame]:
        return (frame for time_series in self.slices for frame in time_series.frames)

    @cached_property
    def files(self) -> list[Path]:
        return sorted({frame.path for frame in self.frames})

    @property
    def is_converted(self) -> bool:
        """Whether its files are NIfTI."""
        return is_nifti(self.slices[0].frames[0].path)

    @property
    def series(self) -> Series:
        """The series with the lowest number."""
        return min((time_series.series for time_series in self.slices), key=lambda series: series.number)

    @property
    def series_number(self) -> int:
        return self.series.number

    @property
    def source_description(self) -> str:
        """Its series numbers or files, for display."""
        if self.is_converted:
            return f"{len(self.files)} files, from {self.files[0].name} on"
        return "series " + ", ".join(map(str, sorted({frame.series.number for frame in self.frames})))

    @property
    def timing(self) -> Timing:
        return self.slices[0].timing

    @cached_property
    def plane(self) -> Plane:
        """A plane with the most common pixel grid. The other slices are resampled to that grid."""
        planes = [time_series.plane for time_series in self.slices]
        grids = [(plane.orientation, plane.spacing, plane.size) for plane in planes]
        return dict(zip(grids, planes, strict=True))[Counter(grids).most_common(1)[0][0]]

    @cached_property
    def slice_spacings_mm(self) -> np.ndarray:
        """The signed distance from each slice to the next."""
        return np.diff([time_series.plane.centre @ self.plane.normal for time_series in self.slices])

    @cached_property
    def frame_indices(self) -> np.ndarray:
        """(slices, phases): the index into each slice's frames."""
        return align_phases(self.slices)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Columns, rows, slices and phases."""
        return *self.plane.size, len(self.slices), self.frame_indices.shape[1]

    @cached_property
    def affine(self) -> np.ndarray:
        """Voxel to LPS. Medians keep one shifted slice from shearing or moving the whole stack."""
        plane, spacings = self.plane, np.abs(self.slice_spacings_mm)
        median_spacing = np.median(spacings) if len(spacings) else 0
        if (np.abs(spacings - median_spacing) > _MAX_SPACING_DEVIATION * median_spacing).any():
            raise InputError(
                f"its slices are unevenly spaced, {spacings.round(1).tolist()} mm apart: some may be missing"
            )
        origins = np.array([time_series.plane.centre for time_series in self.slices]) - (plane.centre - plane.position)
        slice_step = plane.normal * plane.thickness
        if len(spacings):
            slice_step = np.median(np.diff(origins, axis=0), axis=0) if len(spacings) > 3 else np.zeros(3)
            slice_step += plane.normal * (self.slice_spacings_mm.mean() - slice_step @ plane.normal)
        affine = np.eye(4)
        affine[:3, :2], affine[:3, 2] = plane.pixel_to_world, slice_step
        affine[:3, 3] = np.median(origins - np.arange(len(origins))[:, None] * slice_step, axis=0)
        return affine

    def get_frame(self, slice_index: int, phase_index: int) -> ImageFrame:
        """Return the source frame at `slice_index` and `phase_index`."""
        return self.slices[slice_index].frames[self.frame_indices[slice_index, phase_index]]

    def read_scan(self) -> Scan:
        """Decode the voxels as (columns, rows, slices[, phases]), in int16 if they are its integers, or in float32."""
        check_size(self.shape)
        voxels: np.ndarray = np.zeros(self.shape, np.int16, order="F")
        frames_by_path = defaultdict(list)
        for slice_index, phase_index in np.ndindex(self.shape[2:]):
            frame = self.get_frame(slice_index, phase_index)
            frames_by_path[frame.path].append((frame, slice_index, phase_index))
        get_resampler = cache(self._get_slice_resampler)  # the frames of a slice share their plane
        for path, entries in frames_by_path.items():
            file_frames = read_file_frames(path, entries[0][0].pixel_location)
            for frame, slice_index, phase_index in entries:
                pixels = get_resampler(frame.plane, slice_index)(file_frames[frame.index], order=1)
                if frame.rescale != (1, 0):
                    pixels = pixels * frame.rescale[0] + frame.rescale[1]
                if voxels.dtype == np.int16 and not _fits_int16(pixels):
                    voxels = voxels.astype(np.float32)
                voxels[:, :, slice_index, phase_index] = pixels
        return Scan(
            voxels if self.shape[3] > 1 else voxels[..., 0],
            LPS_TO_RAS @ self.affine,
            modality=self.series.modality,
            metadata=self._read_metadata(),
            digest_dtype=np.float32,
        )

    def _read_metadata(self) -> AcquisitionMetadata:
        """Return medians over the slices, since each slice is acquired in different heartbeats."""
        records = []
        first_paths = (
            [] if self.is_converted else dict.fromkeys(time_series.frames[0].path for time_series in self.slices)
        )
        header_metadata = {path: read_dicom_metadata(read_header(path)) for path in first_paths}
        for time_series, indices in zip(self.slices, self.frame_indices, strict=True):
            record = filter_valid_metadata(heart_rate_bpm=60_000 / (time_series.gating.rr_interval_ms or np.nan))
            record |= header_metadata.get(time_series.frames[0].path, {})
            if time_series.has_trigger_times and len(indices) > 1:
                record |= filter_valid_metadata(frame_ms=np.median(np.diff(time_series.trigger_times_ms[indices])))
            records.append(record)
        names = sorted({name for record in records for name in record})
        return {name: float(np.median([record[name] for record in records if name in record])) for name in names}

    def locate_frames(self, path: Path) -> Iterator[tuple[ImageFrame, int, int]]:
        """Yield each frame of the file at `path`, with its slice index and the index of the nearest phase."""
        for slice_index, time_series in enumerate(self.slices):
            for frame_index, frame in enumerate(time_series.frames):
                if frame.path == path:
                    yield frame, slice_index, int(np.abs(self.frame_indices[slice_index] - frame_index).argmin())

    def resample_to_slice(self, classes: np.ndarray, frame: ImageFrame, slice_index: int) -> np.ndarray:
        """Resample the (columns, rows) `classes` of `frame` to slice `slice_index`."""
        return self._get_slice_resampler(frame.plane, slice_index)(classes, order=0)

    def resample_to_frame(self, classes: np.ndarray, frame: ImageFrame, slice_index: int) -> np.ndarray:
        """Resample the (columns, rows) `classes` of slice `slice_index` to the grid of its source `frame`."""
        frame_to_slice = np.linalg.inv(self._get_slice_to_frame(frame.plane, slice_index))
        return _Resampler(frame_to_slice, frame.plane.size)(classes, order=0)

    def _get_slice_resampler(self, plane: Plane, slice_index: int) -> "_Resampler":
        return _Resampler(self._get_slice_to_frame(plane, slice_index), self.plane.size)

    def _get_slice_to_frame(self, plane: Plane, slice_index: int) -> np.ndarray:
        """Return the (3, 3) homogeneous transform from a slice's (column, row) to that of `plane`."""
        offset = self.affine[:3, 3] + slice_index * self.affine[:3, 2] - plane.position
        return np.vstack([plane.world_to_pixel @ np.column_stack([self.plane.pixel_to_world, offset]), (0, 0, 1)])


class _Resampler:
    """Resamples (columns, rows) pixels to `size`. `to_source` is the (3, 3) transform from target to source indices."""

    def __init__(self, to_source: np.ndarray, size: tuple[int, int]) -> None:
        self._to_source, self._size = to_source, size
        self._is_identity = np.abs((to_source - np.eye(3)) * (*size, 1)).max() < 0.05

    def __call__(self, pixels: np.ndarray, order: int) -> np.ndarray:
        if self._is_identity and pixels.shape == self._size:
            return pixels
        dtype = np.float32 if order else None
        return ndimage.affine_transform(pixels, self._to_source, 0, self._size, dtype, order, "grid-constant")


def _fits_int16(pixels: np.ndarray) -> bool:
    return np.can_cast(pixels.dtype, np.int16) or (pixels.dtype.kind == "u" and pixels.max() <= np.iinfo(np.int16).max)
