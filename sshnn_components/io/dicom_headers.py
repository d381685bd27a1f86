"""Reading a few attributes from each of thousands of DICOM headers.

pydicom needs 0.5 ms to parse a header, and a cine has hundreds. Nearly all have their elements at the same offsets as
an earlier one, so pydicom parses each layout once, and the other files' values are read at its offsets.
"""

import io
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.tag import BaseTag, Tag
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

type Elements = dict[int, Any]  # raw or decoded data elements, by tag
type _Encoding = str | tuple[str, ...]

#: By (is implicit VR, is little-endian), for files without a TransferSyntaxUID.
_TRANSFER_SYNTAXES = {
    (True, True): ImplicitVRLittleEndian,
    (False, True): ExplicitVRLittleEndian,
    (False, False): ExplicitVRBigEndian,
}
_MAX_IN_MEMORY_BYTES = 2**20
_MAX_LAYOUT_COUNT = 32  # a series has one for each combination of the lengths of its numbers and UIDs
_PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"  # little-endian
_UNDEFINED_LENGTH = 0xFFFFFFFF


@cache
def get_tag(keyword: str) -> int:
    """Return the tag of `keyword` as a plain integer, which compares faster than pydicom's tags."""
    return int(Tag(keyword))


def read_header(path: Path, with_pixels: bool = False) -> pydicom.Dataset:
    """Parse the file at `path`, including its pixel data if `with_pixels` is true."""
    return _parse_file(path, _read_small_file(path), with_pixels)


def _read_small_file(path: Path) -> bytes | None:
    """pydicom calls tell() at each element, which is a system call on a file, so small files are parsed in memory."""
    return path.read_bytes() if path.stat().st_size < _MAX_IN_MEMORY_BYTES else None


def _parse_file(path: Path, content: bytes | None, with_pixels: bool = False) -> pydicom.Dataset:
    if content is not None:
        return _parse_stream(io.BytesIO(content), with_pixels)
    with path.open("rb") as stream:
        return _parse_stream(stream, with_pixels)


def _parse_stream(stream: BinaryIO, with_pixels: bool) -> pydicom.Dataset:
    dataset = pydicom.dcmread(stream, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[dataset.original_encoding]  # type: ignore[index]
    return dataset


def index_elements(dataset: pydicom.Dataset) -> Elements:
    """Return the non-empty elements of `dataset`, without decoding them."""
    return {
        int(tag): element
        for tag, element in dataset.items()
        if (element.length if isinstance(element, RawDataElement) else not element.is_empty)
    }


class HeaderLayout:
    """The offsets and encodings of the elements in a header.

    Args:
        dataset: a parsed file.
        content: that file's bytes, or None if it was too large to read whole. Then no other file matches the layout.
    """

    def __init__(self, dataset: pydicom.Dataset, content: bytes | None) -> None:
        self.dataset, self.content, self.elements = dataset, content, index_elements(dataset)
        self.transfer_syntax = dataset.file_meta.TransferSyntaxUID
        encoding = dataset.original_character_set
        self.encoding: _Encoding = encoding if isinstance(encoding, str) else tuple(encoding)
        #: The offset of the Pixel Data element in the file. None if the layout is of this file alone.
        self.pixel_offset: int | None = None
        #: The byte range of each value that may differ between the files with this layout.
        self.value_spans: dict[int, slice] = {}
        self._last_values: dict[str, tuple[slice | None, bytes | None, Any]] = {}
        syntax = self.transfer_syntax
        if content and syntax and syntax.is_transfer_syntax and syntax.is_little_endian and not syntax.is_deflated:
            offset = dataset.buffer.tell()
            if content.startswith(_PIXEL_DATA_TAG, offset):
                self._locate_values(content, offset)

    def _locate_values(self, content: bytes, pixel_offset: int) -> None:
        instance_uid = self.dataset.file_meta.get_item("MediaStorageSOPInstanceUID")
        self.pixel_offset = pixel_offset
        self.value_spans = {
            tag: slice(element.value_tell, element.value_tell + element.length)
            for tag, element in (self.elements | {get_tag("MediaStorageSOPInstanceUID"): instance_uid}).items()
            if isinstance(element, RawDataElement) and element.length != _UNDEFINED_LENGTH and not _affects_parsing(tag)
        }
        self._length = pixel_offset + len(_PIXEL_DATA_TAG)
        is_fixed = np.ones(self._length, bool)
        for span in self.value_spans.values():
            is_fixed[span] = False
        self._fixed_offsets = np.flatnonzero(is_fixed)
        self._fixed_bytes = self._select_fixed_bytes(content)

    def _select_fixed_bytes(self, content: bytes) -> bytes:
        return np.frombuffer(content, np.uint8)[self._fixed_offsets].tobytes()

    def matches(self, content: bytes) -> bool:
        """Return whether the file `content` differs from the parsed one only in `value_spans` and its pixel data."""
        return content.startswith(_PIXEL_DATA_TAG, self.pixel_offset) and (
            self._select_fixed_bytes(content) == self._fixed_bytes
        )

    def read_value(self, keyword: str, content: bytes | None) -> Any:
        """Return the value of `keyword` in the file `content`, which has this layout. Most equal the last file's."""
        if last := self._last_values.get(keyword):
            span, last_bytes, value = last
            if not (span and content) or content[span] == last_bytes:
                return value
        tag = get_tag(keyword)
        span, element = self.value_spans.get(tag), self.elements.get(tag)
        value_bytes = content[span] if span and content else None
        value = None if element is None else decode_value(element, self.encoding, value_bytes)
        self._last_values[keyword] = span, value_bytes, value
        return value


def _affects_parsing(tag: int) -> bool:
    """The character set and the private creators determine how other elements are decoded."""
    return tag == get_tag("SpecificCharacterSet") or (tag & 0x1FF00) == 0x10000


@dataclass
class Header:
    """The header of the file at `path`. `content` is its bytes, or None if it was too large to read whole."""

    path: Path
    content: bytes | None
    layout: HeaderLayout

    @cached_property
    def dataset(self) -> pydicom.Dataset:
        """The whole header, parsed by pydicom."""
        return self.layout.dataset if self.content is self.layout.content else _parse_file(self.path, self.content)

    def get_value(self, keyword: str) -> Any:
        """Return the value of the top-level attribute `keyword`, or None if it is absent or empty."""
        return self.layout.read_value(keyword, self.content)

    def get_items(self, keyword: str) -> Sequence[pydicom.Dataset]:
        """Return the items of the top-level sequence `keyword`."""
        return self._convert_element(get_tag(keyword)) or ()

    def get_private_value(self, group: int, offset: int, creator: str) -> Any:
        """Return the value at `offset` in the block of `creator` in the private `group`, or None if it is absent."""
        try:
            block = self.layout.dataset.private_block(group, creator)
        except KeyError:
            return None
        return self._convert_element(int(block.get_tag(offset)))

    def _convert_element(self, tag: int) -> Any:
        """Decode the element at `tag` in the context of its data set, which gives a private element's implicit VR."""
        if (element := self.layout.elements.get(tag)) is None:
            return None
        span = self.layout.value_spans.get(tag)
        is_unchanged = not (span and self.content) or self.content[span] == element.value
        return (self.layout.dataset if is_unchanged else self.dataset)[tag].value


class HeaderReader:
    """Reads headers, and keeps the most recently used layouts."""

    def __init__(self) -> None:
        self._layouts = deque[HeaderLayout](maxlen=_MAX_LAYOUT_COUNT)

    def read_header(self, path: Path) -> Header:
        """Return the header of the file at `path`."""
        content = _read_small_file(path)
        if content and (layout := next((layout for layout in self._layouts if layout.matches(content)), None)):
            self._layouts.remove(layout)
            header = Header(path, content, layout)
        else:
            header = Header(path, content, HeaderLayout(_parse_file(path, content), content))
        if header.layout.pixel_offset is not None:
            self._layouts.appendleft(header.layout)
        return header


def decode_value(element: Any, encoding: _Encoding, value: bytes | None = None) -> Any:
    """Return the value of `element`, or None if it is blank. `value` replaces the bytes of a raw element."""
    if not isinstance(element, RawDataElement):
        return element.value
    tag, vr, _, own_value, _, is_implicit_vr, is_little_endian, *_ = element
    return _decode_bytes(int(tag), vr, value or own_value, is_implicit_vr, is_little_endian, encoding)


@lru_cache(maxsize=1024)  # the files of a series repeat most values
def _decode_bytes(
    tag: int, vr: str | None, value: bytes, is_implicit_vr: bool, is_little_endian: bool, encoding: _Encoding
) -> Any:
    element = RawDataElement(BaseTag(tag), vr, len(value), value, 0, is_implicit_vr, is_little_endian)
    decoded = convert_raw_data_element(element, encoding=encoding if isinstance(encoding, str) else list(encoding))
    return None if decoded.value == "" else decoded.value
