"""Reading NIfTI, NRRD, video and ultrasound DICOM files, as other tools encode them."""

import copy
import gzip

import av
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from pydicom.uid import MPEG4HP41

from sshnn_components.discovery.scans import discover_scans
from sshnn_components.io import digest_source, read_scan, write_nifti
from sshnn_components.io.clips import get_declared_content
from tests.commands import expect_error
from tests.saving import LPS, save_nifti, save_ultrasound, save_video

CINE = np.random.default_rng(0).integers(0, 200, (12, 10, 3, 4)).astype(np.int16)
AFFINE = LPS @ np.diag([1.5, 2, 8, 1])
#: A (columns, rows, frames) clip in which each frame's brightness is 5 times its index.
CLIP = np.broadcast_to(5 * np.arange(40, dtype=np.uint8), (48, 32, 40))


def compute_spacing(scan):
    return np.linalg.norm(scan.affine[:3, :3], axis=0)


def read_frame_indices(path):
    return np.rint(read_scan(path).array.mean(axis=(0, 1)) / 5).astype(int).tolist()


def test_gzip_checksum_is_verified(tmp_path):
    content = bytearray(gzip.compress(save_nifti(tmp_path / "a.nii", CINE, AFFINE).read_bytes(), compresslevel=0))
    (path := tmp_path / "a.nii.gz").write_bytes(content)
    assert np.array_equal(read_scan(path).array, CINE)
    content[-100] ^= 64
    path.write_bytes(content)
    with expect_error("CRC"):
        read_scan(path)


@pytest.mark.parametrize(
    ("image_type", "name"),
    [(nib.Nifti1Pair, "a.img"), (nib.Nifti1Pair, "a.img.gz"), (nib.Nifti2Pair, "a.img"), (nib.AnalyzeImage, "a.img")],
)
def test_header_and_image_pair_is_one_scan(tmp_path, image_type, name):
    nib.save(image_type(CINE, AFFINE), tmp_path / name)
    catalogue = discover_scans(tmp_path)
    (record,) = catalogue.scans
    assert (record.name, catalogue.notes) == ("a", [])
    assert discover_scans(tmp_path / name).scans == [record]
    scan, digest = read_scan(record.source), digest_source(record.source)
    assert np.array_equal(scan.array, CINE)
    write_nifti(tmp_path / "mask.nii.gz", (CINE > 99).astype(np.uint8), scan)
    mask = nib.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(mask.dataobj, CINE > 99)
    assert np.allclose(mask.affine, nib.load(tmp_path / name).affine)
    assert compute_spacing(scan) == pytest.approx([1.5, 2, 8])
    nib.save(image_type(CINE + 1, AFFINE), tmp_path / name)
    assert digest_source(record.source) != digest


@pytest.mark.parametrize(
    "header",
    [
        {"spacings": [0.15, 0.2, 0.8, 40], "units": ["cm", "cm", "cm", "ms"], "kinds": ["space"] * 3 + ["time"]},
        {"spacings": [1500, 0.002, 8, 0.04], "units": ["microns", "m", "mm", "s"]},
    ],
)
def test_nrrd_axis_units_scale_spacing_and_frame_time(tmp_path, header):
    nrrd.write(str(tmp_path / "a.nrrd"), CINE, header)
    scan = read_scan(tmp_path / "a.nrrd")
    assert np.array_equal(scan.array, CINE)
    assert compute_spacing(scan) == pytest.approx([1.5, 2, 8])
    assert scan.metadata == pytest.approx({"frame_ms": 40})


def test_unknown_nrrd_unit_is_refused(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), CINE[..., 0], {"spacings": [1, 1, 1], "units": ["inch"] * 3})
    with expect_error("'inch'"):
        read_scan(tmp_path / "a.nrrd")


@pytest.mark.parametrize("frame_count", [3, 40])
def test_slicer_rgb_sequence_keeps_its_frames(tmp_path, frame_count):
    clip = CLIP[:, :, None, :frame_count]
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([[np.nan] * 3, np.diag([0.3, 0.3, 1]), [np.nan] * 3]),
        "kinds": ["RGB-color", "domain", "domain", "domain", "list"],
    }
    nrrd.write(str(tmp_path / "a.seq.nrrd"), np.stack([clip, clip + 3, clip + 6]), header)
    assert np.array_equal(read_scan(tmp_path / "a.seq.nrrd").array, clip + 3)


@pytest.mark.parametrize("hidden_count", [0, 7, 20])
def test_mp4_edit_list_hides_leading_frames(tmp_path, hidden_count):
    path = save_video(tmp_path / "a.mp4", CLIP, "mpeg4", first_timestamp=-hidden_count)
    assert read_frame_indices(path) == list(range(hidden_count, 40))


def test_empty_avi_chunks_repeat_the_previous_frame(tmp_path):
    path = save_video(tmp_path / "a.avi", CLIP, frame_indices=[index for index in range(40) if index % 5 != 3])
    assert read_frame_indices(path) == [index - (index % 5 == 3) for index in range(40)]


@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", {}), ("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
def test_truncated_video_is_refused(tmp_path, name, options):
    path = save_video(tmp_path / name, CLIP, **options)
    assert read_frame_indices(path) == list(range(40))
    with av.open(path) as container:
        offset = list(container.demux())[30].pos
    path.write_bytes(path.read_bytes()[:offset])
    with expect_error("truncated"):
        read_scan(path)


@pytest.mark.parametrize(("name", "fragment_count"), [("a.mp4", 1), ("a.ts", 2)])
def test_mpeg_dicom_is_decoded_and_calibrated(tmp_path, name, fragment_count):
    dataset = pydicom.dcmread(path := save_ultrasound(tmp_path / "a.dcm", CLIP, 0.4, margin=0, FrameTime=20))
    video = save_video(tmp_path / name, CLIP, "mpeg4").read_bytes()
    dataset.PixelData = encapsulate([video], fragment_count, has_bot=False)
    dataset.file_meta.TransferSyntaxUID = MPEG4HP41
    dataset.save_as(path)
    assert read_frame_indices(path) == list(range(40))
    assert compute_spacing(read_scan(path))[:2] == pytest.approx([0.4, 0.4])
    dataset.NumberOfFrames = 80
    dataset.save_as(path)
    with expect_error("40 of its 80 frames"):
        read_scan(path)


@pytest.mark.parametrize("inset_column", [0, 38])
def test_inset_region_does_not_calibrate_the_clip(tmp_path, inset_column):
    dataset = pydicom.dcmread(path := save_ultrasound(tmp_path / "a.dcm", CLIP, 0.4, margin=0))
    inset = copy.deepcopy(dataset.SequenceOfUltrasoundRegions[-1])
    inset.update({"RegionLocationMinX0": inset_column, "RegionLocationMaxX1": inset_column + 9})
    inset.update({"RegionLocationMaxY1": 7, "PhysicalDeltaX": 0.2, "PhysicalDeltaY": 0.2})
    dataset.SequenceOfUltrasoundRegions.insert(0, inset)
    dataset.save_as(path)
    scan = read_scan(path)
    assert get_declared_content(dataset) is None
    assert np.array_equal(scan.array, CLIP)
    assert compute_spacing(scan)[:2] == pytest.approx([0.4, 0.4])


def test_3d_echo_is_not_read_as_a_clip(tmp_path):
    dataset = pydicom.dcmread(path := save_ultrasound(tmp_path / "a.dcm", CLIP, margin=0))
    dataset.NumberOfFrames = 5
    dataset.save_as(path)
    with expect_error("8 times the pixel data", "3D"):
        read_scan(path)
    dataset.SOPClassUID, dataset.NumberOfFrames = "1.2.840.113543.6.6.1.3.10002", 40  # Philips's Cartesian volume
    dataset.save_as(path)
    catalogue = discover_scans(tmp_path)
    assert catalogue.scans == []
    assert "3D" in catalogue.notes[0]
