"""Reading a DICOM file's frame geometry and pixels."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.filereader import data_element_generator
from pydicom.pixels import apply_color_lut, as_pixel_options, get_decoder
from pydicom.uid import UID

from sshnn_components.errors import InputError
from sshnn_components.io.decoder_plugin import get_plugin_name
from sshnn_components.io.dicom_headers import Header, decode_value, get_tag, index_elements, read_header
from sshnn_components.io.image_frame import (
    AttributeGetter,
    Gating,
    ImageFrame,
    PixelDataLocation,
    Plane,
    SequenceNumbers,
    Series,
)

SUFFIXES = (".dcm", ".ima")
_SIGNATURE_BYTES = 2048  # the first UID follows ImageType and other attributes of any length
_DECODER_OPTION_KEYWORDS = {
    "samples_per_pixel": "SamplesPerPixel",
    "photometric_interpretation": "PhotometricInterpretation",
    "rows": "Rows",
    "columns": "Columns",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}
_IMAGE_CLASS_NAME = re.compile("Image Storage|US Volume Storage")
_GE_PRIVATE_CREATOR_TAG = 0x00430010
_GE_IMAGE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}  # (0043,102F); 0 is magnitude
_get_decoder = cache(get_decoder)  # it validates the UID at each call


def is_dicom(path: Path) -> bool:
    """Return whether `path` is DICOM. A file without a preamble starts with an early attribute of group 2 or 8."""
    if path.suffix.lower() in SUFFIXES:
        return True
    with path.open("rb") as stream:
        prefix = stream.read(_SIGNATURE_BYTES)
    if len(prefix) < 132:
        return False
    group, element = struct.unpack_from("<HH", prefix)
    return prefix[128:132] == b"DICM" or (group in (2, 8) and element <= 0x18 and b"1.2." in prefix)


def is_image(header: Header) -> bool:
    """Return whether `header` is of an image, and not raw data or a report. Raises if an image lacks its size."""
    file_meta = header.layout.dataset.file_meta
    sop_class = header.get_value("SOPClassUID") or file_meta.get("MediaStorageSOPClassUID")
    if sop_class and not _is_image_class(sop_class, get_tag("Rows") in header.layout.elements):
        return False
    if missing_keywords := [keyword for keyword in ("Rows", "Columns") if not header.get_value(keyword)]:
        raise InputError(f"its header has no {' or '.join(missing_keywords)}, and may be truncated")
    return True


@lru_cache(maxsize=1024)
def _is_image_class(sop_class: str, has_rows: bool) -> bool:
    return has_rows if UID(sop_class).is_private else bool(_IMAGE_CLASS_NAME.search(UID(sop_class).name))


def read_frame_headers(header: Header) -> Iterator[ImageFrame]:
    """Yield the frames of `header` that have a position."""
    get_file_value = _overlay_groups(header, header.get_value, header.get_items("SharedFunctionalGroupsSequence"))
    pixel_location = _intern_value(_locate_pixel_data(header))
    size = get_file_value("Columns"), get_file_value("Rows")
    series_uid = str(get_file_value("SeriesInstanceUID") or get_file_value("SeriesNumber"))
    frame_of_reference_uid = _intern_value(str(get_file_value("FrameOfReferenceUID") or ""))
    if component := _get_ge_image_component(header):
        get_file_value = _override_value(get_file_value, "ComplexImageComponent", component)
    for index, items in enumerate([[item] for item in header.get_items("PerFrameFunctionalGroupsSequence")] or [[]]):
        get_value = _overlay_groups(header, get_file_value, items)
        if (plane := _read_plane(get_value, size)) is None:
            continue
        trigger_ms = get_value("TriggerTime")
        trigger_ms = get_value("NominalCardiacTriggerDelayTime") if trigger_ms is None else trigger_ms
        temporal_position = get_value("TemporalPositionIdentifier") or get_value("TemporalPositionIndex")
        rr_interval_ms = get_value("NominalInterval") or get_value("RRIntervalTimeNominal")
        yield ImageFrame(
            header.path,
            index,
            _intern_value(plane),
            _intern_value(Series.from_attributes(series_uid, get_value)),
            None if trigger_ms is None else float(trigger_ms),
            int(get_value("AcquisitionNumber") or 0),
            SequenceNumbers(float(temporal_position or 0), float(get_value("InstanceNumber") or 0), index),
            (float(get_value("RescaleSlope") or 1), float(get_value("RescaleIntercept") or 0)),
            pixel_location,
            _intern_value(Gating(int(get_value("CardiacNumberOfImages") or 0), float(rr_interval_ms or 0))),
            frame_of_reference_uid,
        )


def _overlay_groups(header: Header, get_value: AttributeGetter, items: Iterable[pydicom.Dataset]) -> AttributeGetter:
    """Return a getter that looks in the functional groups of `items`, first to last, and then calls `get_value`."""
    groups = [group.value[0] for item in items for group in item if group.VR == "SQ" and group.value]
    elements = {tag: element for group in reversed(groups) for tag, element in index_elements(group).items()}

    def get_group_value(keyword: str) -> Any:
        element = elements.get(get_tag(keyword))
        return get_value(keyword) if element is None else decode_value(element, header.layout.encoding)

    return get_group_value if elements else get_value


def _override_value(get_value: AttributeGetter, keyword: str, value: Any) -> AttributeGetter:
    return lambda name: value if name == keyword else get_value(name)


def _read_plane(get_value: AttributeGetter, size: tuple[int, int]) -> Plane | None:
    geometry = [get_value(keyword) for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
    if any(values is None for values in geometry):
        return None
    position, orientation, spacing = (tuple(map(float, values)) for values in geometry)
    if (
        (len(position), len(orientation), len(spacing)) != (3, 6, 2)
        or not all(map(math.isfinite, (*position, *orientation, *spacing)))
        or min(spacing) <= 0
        or not _spans_plane(orientation)
    ):
        raise InputError("its PixelSpacing, ImagePositionPatient or ImageOrientationPatient is invalid")
    thickness = abs(float(get_value("SpacingBetweenSlices") or get_value("SliceThickness") or 1))
    return Plane(position, orientation, spacing[::-1], size, thickness)


@lru_cache(maxsize=1024)
def _spans_plane(orientation: tuple[float, ...]) -> bool:
    return bool(np.cross(orientation[:3], orientation[3:]).any())


def _get_ge_image_component(header: Header) -> str | None:
    """Return the ComplexImageComponent equivalent of GE's private (0043,102F)."""
    if _GE_PRIVATE_CREATOR_TAG not in header.layout.elements:
        return None
    value = header.get_private_value(0x0043, 0x2F, "GEMS_PARM_01")
    return _GE_IMAGE_COMPONENTS.get(value) if isinstance(value, int) else None


@lru_cache(maxsize=1024)
def _intern_value(value: Any) -> Any:
    """Return one object for equal values, since a cohort has millions of frames."""
    return value


def _locate_pixel_data(header: Header) -> PixelDataLocation | None:
    """Locate the pixel data of a single-frame greyscale file whose layout has their offset, or return None."""
    layout = header.layout
    options = {name: header.get_value(keyword) for name, keyword in _DECODER_OPTION_KEYWORDS.items()}
    is_greyscale = options["samples_per_pixel"] == 1 and options["photometric_interpretation"] == "MONOCHROME2"
    if layout.pixel_offset is None or not is_greyscale or header.get_value("NumberOfFrames"):
        return None
    is_implicit_vr = layout.elements[get_tag("Rows")].is_implicit_VR  # some files misstate their transfer syntax
    options |= {"number_of_frames": 1, "pixel_keyword": "PixelData"}
    return PixelDataLocation(layout.pixel_offset, is_implicit_vr, layout.transfer_syntax, tuple(options.items()))


def _read_pixel_data(path: Path, location: PixelDataLocation) -> bytes | None:
    """Return the value of the element at `location`, or None if it is not Pixel Data."""
    with path.open("rb") as stream:
        stream.seek(location.offset)
        element = next(data_element_generator(stream, location.is_implicit_vr, True), None)
    return element.value if element is not None and element.tag == get_tag("PixelData") else None


def read_frames(path: Path, location: PixelDataLocation | None = None) -> Iterator[np.ndarray]:
    """Yield each frame of the file at `path` as (rows, columns[, 3]), high values bright, before rescaling.

    Args:
        path: a DICOM file.
        location: from `read_frame_headers`, to skip parsing the header.
    """
    source: Any = location and _read_pixel_data(path, location)
    if location and source:
        transfer_syntax, options = location.transfer_syntax, dict(location.decoder_options)
    else:
        source = read_header(path, with_pixels=True)
        transfer_syntax, options = source.file_meta.TransferSyntaxUID, as_pixel_options(source)
    photometric_interpretation = options["photometric_interpretation"]
    palette = _read_palette(source) if photometric_interpretation == "PALETTE COLOR" else None
    for frame, _ in _get_decoder(transfer_syntax).iter_array(
        source, decoding_plugin=get_plugin_name(transfer_syntax), **options
    ):
        if palette is not None:
            frame = palette[frame]
        elif photometric_interpretation == "MONOCHROME1":
            frame = 2 ** (options["bits_stored"] - options["pixel_representation"]) - 1 - frame.astype(np.int32)
        yield frame


def _read_palette(header: pydicom.Dataset) -> np.ndarray:
    """Return the uint8 colour of each stored value. 8-bit entries may be padded to 16 bits (PS3.3 C.7.6.3.1.5)."""
    palette = apply_color_lut(np.arange(2 ** min(header.BitsAllocated, 16)), header)
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
