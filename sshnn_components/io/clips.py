"""Ultrasound clips: multi-frame DICOM, video, and sequences of numbered image files."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.pixels.utils import get_expected_length
from pydicom.uid import EnhancedUSVolumeStorage, MPEGTransferSyntaxes
from scipy import ndimage

from sshnn_components.errors import InputError
from sshnn_components.io.acquisition_metadata import AcquisitionMetadata, read_dicom_metadata
from sshnn_components.io.dicom import read_frames
from sshnn_components.io.dicom_headers import read_header
from sshnn_components.io.scan import LPS_TO_RAS, Scan, check_size
from sshnn_components.io.video import check_frame_count, decode_image, decode_video

VIDEO_SUFFIXES = (".avi", ".mp4", ".mov", ".m4v", ".mkv")
FRAME_SUFFIXES = (".png", ".jpg", ".jpeg")
# DICOM PS3.3, C.8.5.5
_FORMAT_2D, _TRACE_FORMATS = 1, (2, 3)  # RegionSpatialFormat: 2D; M-mode and spectral
_TISSUE, _COLOUR_FLOW = 1, 2  # RegionDataType
_CENTIMETRES = 3
_VOLUME_SOP_CLASSES = (EnhancedUSVolumeStorage, "1.2.840.113543.6.6.1.3.10002")  # the second is Philips's Cartesian
_MAX_INSET_AREA_FRACTION = 0.25  # of the largest tissue region
_MAX_TINT = 90  # the largest difference between two channels of a tinted grey map
_COLOUR_SAMPLE_INDICES = range(0, 48, 4)  # the frames that are searched for colour


@dataclass(frozen=True)
class FrameSequence:
    """A clip stored as one image file per frame. `files` is in temporal order."""

    files: list[Path]

    def __str__(self) -> str:
        return f"the frames from {self.files[0]} on"


def get_declared_content(header: pydicom.Dataset) -> str | None:
    """Describe the content that the ultrasound `header` declares. None for a single 2D greyscale image."""
    regions = header.get("SequenceOfUltrasoundRegions", [])
    if header.get("SOPClassUID") in _VOLUME_SOP_CLASSES:
        return "a 3D ultrasound volume"
    if any(region.get("RegionSpatialFormat") in _TRACE_FORMATS for region in regions):
        return "a Doppler or M-mode trace"
    if any(region.get("RegionDataType") == _COLOUR_FLOW for region in regions):
        return "colour Doppler"
    spans = sorted((region.RegionLocationMinX0, region.RegionLocationMaxX1) for region in _get_tissue_regions(header))
    return "dual-pane display" if spans and spans[-1][0] > np.mean(spans[0]) else None


def _get_tissue_regions(header: pydicom.Dataset) -> list[pydicom.Dataset]:
    """Return the 2D tissue regions other than insets, largest first."""
    regions = [
        region
        for region in header.get("SequenceOfUltrasoundRegions", [])
        if region.get("RegionSpatialFormat") == _FORMAT_2D and region.get("RegionDataType") in (_TISSUE, None)
    ]
    regions.sort(key=_compute_area, reverse=True)
    return [
        region for region in regions if _compute_area(region) >= _MAX_INSET_AREA_FRACTION * _compute_area(regions[0])
    ]


def _compute_area(region: pydicom.Dataset) -> int:
    width = region.RegionLocationMaxX1 - region.RegionLocationMinX0
    return int(width * (region.RegionLocationMaxY1 - region.RegionLocationMinY0))


def read_ultrasound(path: Path) -> Scan:
    """Read the DICOM clip `path` as greyscale (columns, rows[, frames]), with zeros outside its tissue region."""
    header = read_header(path)
    check_size((header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1)))
    region = next(iter(_get_tissue_regions(header)), None)
    spacing = [float(size) for size in header.get("PixelSpacing") or (1, 1)][::-1]
    region_mask = np.ones((header.Rows, header.Columns), bool)
    if region and (region.RegionLocationMaxX1 > header.Columns or region.RegionLocationMaxY1 > header.Rows):
        spacing = [1, 1]  # the image was resized or cropped after calibration
    elif region:
        rows = slice(region.RegionLocationMinY0, region.RegionLocationMaxY1 + 1)
        region_mask[:] = False
        region_mask[rows, region.RegionLocationMinX0 : region.RegionLocationMaxX1 + 1] = True
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES:
            spacing = [10 * abs(region.PhysicalDeltaX), 10 * abs(region.PhysicalDeltaY)]
    _check_pixel_data_length(path, header)
    frames = _decode_mpeg(path) if header.file_meta.TransferSyntaxUID in MPEGTransferSyntaxes else read_frames(path)
    masked = (frame * (region_mask if frame.ndim == 2 else region_mask[..., None]) for frame in frames)
    return _build_clip(masked, spacing if min(spacing) > 0 else [1, 1], read_dicom_metadata(header))


def _check_pixel_data_length(path: Path, header: pydicom.Dataset) -> None:
    """Raise if each frame has pixel data for several images. Vendors store a 3D echo's slice count privately."""
    syntax = header.file_meta.TransferSyntaxUID
    if not syntax.is_transfer_syntax or syntax.is_encapsulated:
        return
    with path.open("rb") as stream:
        dataset = pydicom.dcmread(stream, defer_size=0, force=True, specific_tags=["PixelData"])
    byte_count = getattr(dataset.get_item("PixelData", keep_deferred=True), "length", 0)
    if (slice_count := byte_count // get_expected_length(header)) > 1 and byte_count < 0xFFFFFFFF:
        raise InputError(f"it has {slice_count} times the pixel data that NumberOfFrames states, as a 3D volume does")


def _decode_mpeg(path: Path) -> Iterator[np.ndarray]:
    """Yield the frames of an MPEG transfer syntax, whose fragments form one video stream (PS3.5, 8.2.5 to 8.2.11)."""
    dataset = read_header(path, with_pixels=True)
    parse_basic_offsets(pixel_data := io.BytesIO(dataset.PixelData))
    frame_count = 0
    for frame in decode_video(io.BytesIO(b"".join(generate_fragments(pixel_data)))):
        frame_count += 1
        yield frame[: dataset.Rows, : dataset.Columns]
    check_frame_count(frame_count, int(dataset.get("NumberOfFrames") or 1))


def read_video(path: Path) -> Scan:
    """Read `path` as (columns, rows[, frames]). The frame rate is dropped, since it is often the playback rate."""
    with path.open("rb") as stream:
        return _build_clip(decode_video(stream))


def read_frame_sequence(sequence: FrameSequence) -> Scan:
    """Read the files of `sequence` as (columns, rows, frames)."""
    return _build_clip(frame for path in sequence.files for frame in decode_image(io.BytesIO(path.read_bytes())))


def _build_clip(
    frames: Iterable[np.ndarray], spacing: Iterable[float] = (1, 1), metadata: AcquisitionMetadata | None = None
) -> Scan:
    """Stack (rows, columns[, 3]) `frames` as greyscale. They keep their dtype, since a long clip is large."""
    buffer, first_frame, colour_mask, frame_count = bytearray(), None, None, 0
    for frame_count, frame in enumerate(frames, 1):
        first_frame = frame if first_frame is None else first_frame
        if frame.shape[:2] != first_frame.shape[:2]:
            raise InputError(f"frame {frame_count} has shape {frame.shape[:2]}, expected {first_frame.shape[:2]}")
        check_size((*frame.shape[:2], frame_count))
        if frame.ndim == 3:
            if frame_count - 1 in _COLOUR_SAMPLE_INDICES:
                colour_mask = _detect_colour_pixels(frame) | (False if colour_mask is None else colour_mask)
            frame = (frame[..., 0].astype(np.uint32) + frame[..., 1] + frame[..., 2]) // 3
        buffer += frame.astype(first_frame.dtype).tobytes()
    if first_frame is None:
        raise InputError("it has no frames")
    array = np.frombuffer(buffer, first_frame.dtype).reshape(frame_count, *first_frame.shape[:2]).T
    return Scan(
        array if frame_count > 1 else array[..., 0],
        LPS_TO_RAS @ np.diag([*spacing, 1, 1]),
        modality="US",
        metadata=metadata or {},
        colour_mask=None if colour_mask is None else colour_mask.T,
    )


def _detect_colour_pixels(frame: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels of a (rows, columns, 3) `frame` whose hue is an outlier for their brightness.

    Many scanners tint their grey maps, so colour alone does not indicate Doppler.
    """
    red, green, blue = np.moveaxis(frame[..., :3].astype(np.int32), 2, 0)
    levels, outliers = (red + green + blue) // 48, np.zeros(red.shape, bool)
    for hue in (red - blue, green - blue):
        median_hues = ndimage.median(hue[::4, ::4], levels[::4, ::4], np.arange(levels.max() + 1))
        outliers |= np.abs(hue - np.take(median_hues, levels).clip(-_MAX_TINT, _MAX_TINT)) > _MAX_TINT / 2 + 10
    return outliers
