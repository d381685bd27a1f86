"""Reading NIfTI, as one file or as an .hdr and .img pair, and writing it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip  # three times as fast as gzip, on which reading a scan spends most of its time
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1PairHeader
from nibabel.nifti2 import Nifti2PairHeader

from sshnn_components.errors import InputError
from sshnn_components.files import write_atomically
from sshnn_components.io.acquisition_metadata import filter_valid_metadata
from sshnn_components.io.scan import Scan, check_size

PAIR_SUFFIXES = (".hdr", ".hdr.gz")
NIFTI_SUFFIXES = (".nii.gz", ".nii", *PAIR_SUFFIXES)
_MILLIMETRES_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_MILLISECONDS_PER_UNIT = {"sec": 1000.0, "msec": 1.0, "usec": 0.001}
_MIN_VOXELS_TO_COMPACT = 2**25
_FREE_TEXT_FIELDS = ("descrip", "aux_file", "db_name", "intent_name")  # converters put patients' names in these


def is_nifti(path: Path) -> bool:
    """Return whether `path` has the suffix of a NIfTI file or of a pair's header."""
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def find_voxel_file(path: Path) -> Path:
    """Return the .img file of the header `path`, or `path` itself if it is not a pair's header."""
    if not path.name.lower().endswith(PAIR_SUFFIXES):
        return path
    stem = path.name[: path.name.lower().rindex(".hdr")]
    candidates = [path.with_name(stem + suffix) for suffix in (".img", ".IMG", ".img.gz", ".IMG.GZ")]
    return next(filter(lambda candidate: candidate.is_file(), candidates), candidates[0])


def read_nifti(path: Path) -> Scan:
    """Read `path` as (X, Y[, Z[, T]]). Raises if it is compressed and its checksum is wrong."""
    header = _read_header(path)
    with _open_stream(find_voxel_file(path)) as stream:
        array = _read_voxels(ArrayProxy(stream, header, mmap=False))
        while stream.read(2**20):  # gzip verifies its CRC-32 only at the end of the stream
            pass
    return convert_nifti_image(array, _convert_header(header))


def convert_nifti_image(array: np.ndarray, header: nib.Nifti1Header) -> Scan:
    """Build a scan from a NIfTI image's `array` and `header`. RGB voxels are averaged."""
    if array.dtype.names:
        array = np.array([array[channel] for channel in "RGB"], np.float32).mean(axis=0)
    # dcm2niix, whose description starts with the echo time, puts the repetition time in pixdim[4].
    has_repetition_time = header["descrip"].item().startswith(b"TE=")
    scale = 0 if has_repetition_time else _MILLISECONDS_PER_UNIT.get(header.get_xyzt_units()[1], 0)
    return Scan(
        array, _compute_affine(header), header, metadata=filter_valid_metadata(frame_ms=header["pixdim"][4] * scale)
    )


def read_grid(path: Path) -> Scan:
    """Read only the shape and geometry of `path`. The array is a broadcast zero, which takes no memory."""
    header = _convert_header(_read_header(path))
    return Scan(np.broadcast_to(np.uint8(0), header.get_data_shape()), _compute_affine(header), header)


@contextmanager
def _open_stream(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield igzip.IGzipFile(fileobj=file, mode="rb") if path.suffix.lower() == ".gz" else file


def _read_header(path: Path) -> Any:
    """Return a NIfTI-1, NIfTI-2 or Analyze header whose shape is within the limits."""
    header_types: list[Any] = [nib.Nifti1Header, nib.Nifti2Header]
    if path.name.lower().endswith(PAIR_SUFFIXES):
        header_types = [Nifti1PairHeader, Nifti2PairHeader, nib.Spm2AnalyzeHeader]
    with _open_stream(path) as stream:
        prefix = stream.read(nib.Nifti2Header.sizeof_hdr)
    header_type = next((candidate for candidate in header_types if candidate.may_contain_header(prefix)), None)
    if header_type is None:
        raise InputError("it is unreadable: it has no NIfTI header, and may be truncated")
    with _open_stream(path) as stream:
        header = header_type.from_fileobj(stream)
    check_size(header.get_data_shape())
    return header


def _convert_header(header: Any) -> nib.Nifti1Header:
    """Return `header` as that of a single NIfTI file, for voxels that are already scaled."""
    converted: Any = (nib.Nifti2Header if isinstance(header, nib.Nifti2Header) else nib.Nifti1Header).from_header(
        header, check=False
    )
    converted["magic"] = converted.single_magic
    converted.set_data_offset(0)
    converted.set_slope_inter(None, None)
    return converted


def _read_voxels(proxy: Any) -> np.ndarray:
    """Read `proxy`, as uint8 if it is large and that is lossless. Long echo clips are often bytes saved as floats."""
    if math.prod(proxy.shape) < _MIN_VOXELS_TO_COMPACT or proxy.dtype.kind != "f":
        return np.asanyarray(proxy)
    array = np.empty(proxy.shape, np.uint8, order="F")
    for frame_index in range(proxy.shape[-1]):
        frame = proxy[..., frame_index]
        with np.errstate(invalid="ignore"):
            array[..., frame_index] = frame
        if not np.array_equal(array[..., frame_index], frame):
            return np.asanyarray(proxy)
    return array


def _compute_affine(header: nib.Nifti1Header) -> np.ndarray:
    """Return the affine in mm, with its direction from the sform or qform and its voxel size from pixdim."""
    affine = header.get_best_affine()
    spatial_dims = min(len(header.get_data_shape()), 3)
    if spatial_dims == 2 and not affine[:3, 2].any():
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    lengths = np.linalg.norm(affine[:3, :3], axis=0)[:spatial_dims]
    pixdim = np.abs(header["pixdim"][1 : spatial_dims + 1]).astype(float)
    if np.allclose(lengths, 1, atol=1e-4):
        affine[:3, :spatial_dims] *= pixdim / lengths
    else:
        # On sheared axes, some writers put the distance between planes in pixdim.
        plane_distances = 1 / np.linalg.norm(np.linalg.pinv(affine[:3, :3]), axis=1).clip(1e-12)[:spatial_dims]
        matches = [np.isclose(spacing, pixdim, rtol=0.01, atol=0) for spacing in (lengths, plane_distances)]
        if not (matches[0] | matches[1]).all():
            raise InputError(
                f"pixdim gives a voxel size of {pixdim.round(4).tolist()} and the affine gives "
                f"{lengths.round(4).tolist()}. Correct the one that is wrong"
            )
    affine[:3] *= _MILLIMETRES_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return affine


def write_nifti(path: Path, array: np.ndarray, reference: Scan) -> None:
    """Write `array` to the .nii.gz file `path`, with the shape and geometry of `reference`, but not its free text."""
    if reference.header is None:
        image = nib.Nifti1Image(array, reference.affine, dtype=array.dtype)
        image.set_qform(reference.affine, code="scanner")
        image.header.set_xyzt_units("mm", "msec" if "frame_ms" in reference.metadata else None)
        image.header["pixdim"][4] = reference.metadata.get("frame_ms", 1)
    else:
        # With no affine given, nibabel leaves the sform, qform and pixdim exactly as they are.
        image_type = nib.Nifti2Image if isinstance(reference.header, nib.Nifti2Header) else nib.Nifti1Image
        image = image_type(array, None, reference.header, dtype=array.dtype)
        image.header.extensions.clear()
        image.header["cal_min"] = image.header["cal_max"] = 0
        for field in set(_FREE_TEXT_FIELDS) & set(image.header.keys()):
            image.header[field] = b""
    with (
        write_atomically(path, is_durable=True) as temporary_path,
        temporary_path.open("wb") as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream,
    ):
        image.to_stream(stream)
