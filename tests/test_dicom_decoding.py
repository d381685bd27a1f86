"""Decoding DICOM headers and pixel data in every supported encoding."""

import subprocess

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from sshnn_components.io import Scan, dicom, read_scan
from sshnn_components.io.dicom_headers import HeaderReader
from sshnn_components.outputs.scan_files import digest_voxels
from tests.exports import FIRST_CINE, NOISE_EXPORT, CineExport, find_scans, require_program, save_frames
from tests.saving import create_dataset, save_dicom, save_enhanced_dicom


def read_only_scan(directory):
    (record,) = find_scans(directory)
    return read_scan(record.source).array


def compress_file(path, transfer_syntax, encode_frame):
    header = pydicom.dcmread(path)
    frames = header.pixel_array if "NumberOfFrames" in header else [header.pixel_array]
    header.PixelData = encapsulate([bytes(encode_frame(frame)) for frame in frames])
    header["PixelData"].VR, header.file_meta.TransferSyntaxUID = "OB", transfer_syntax
    header.save_as(path)


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    "encoding",
    ["plain", "no preamble", *(pytest.param(name, marks=require_program(name)) for name in ("dcmcjpeg", "dcmcjpls"))],
)
def test_every_encoding_gives_the_same_pixels(tmp_path, encoding, photometric):
    expected = FIRST_CINE[:, :, :2, :2] - 300
    stored = 32767 - (expected + 300) if photometric == "MONOCHROME1" else expected
    attributes = {"ImageType": ["ORIGINAL", "PRIMARY", "M", *["RETRO_NORM_DIS2D"] * 9], "RescaleSlope": 2}
    for path in save_frames(
        tmp_path, NOISE_EXPORT.create_frames(1, cine=stored, photometric=photometric, RescaleIntercept=10, **attributes)
    ):
        if encoding == "no preamble":
            header = pydicom.dcmread(path)
            header.preamble, header.file_meta = None, FileMetaDataset()
            header.save_as(path, implicit_vr=True, little_endian=True)
        elif encoding != "plain":
            subprocess.run([encoding, path, path], check=True)
            assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    voxels = read_only_scan(tmp_path)
    assert np.array_equal(voxels - voxels.min(), 2 * (expected - expected.min()))


@require_program("dcmcjpeg")
def test_jpeg_lossless_enhanced_files_with_one_slice_each_are_decoded(tmp_path):
    for slice_index in range(6):
        save_enhanced_dicom(path := tmp_path / f"{slice_index}.dcm", FIRST_CINE, NOISE_EXPORT.spacing, [slice_index])
        subprocess.run(["dcmcjpeg", "+e1", path, path], check=True)
    assert np.array_equal(read_only_scan(tmp_path), FIRST_CINE)


@pytest.mark.parametrize(
    ("transfer_syntax", "encode_frame", "tolerance"),
    [
        (uid.JPEGExtended12Bit, lambda frame: imagecodecs.jpeg8_encode(frame, level=100, bitspersample=12), 2),
        (uid.JPEG2000Lossless, lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True), 0),
    ],
    ids=["12-bit JPEG", "JPEG 2000"],
)
def test_12_bit_images_are_decoded(tmp_path, transfer_syntax, encode_frame, tolerance):
    for path in save_frames(tmp_path, NOISE_EXPORT.create_frames(1, range(2))):
        header = pydicom.dcmread(path)
        header.BitsStored, header.HighBit, header.PixelRepresentation = 12, 11, 0
        header.save_as(path)
        compress_file(path, transfer_syntax, encode_frame)
    np.testing.assert_allclose(read_only_scan(tmp_path), FIRST_CINE[:, :, :2], atol=tolerance)


def test_jpeg_2000_whose_sign_contradicts_the_header_is_decoded_as_signed(tmp_path):
    for path in save_frames(tmp_path, NOISE_EXPORT.create_frames(1, range(2), FIRST_CINE - 400)):
        compress_file(
            path,
            uid.JPEG2000Lossless,
            lambda frame: imagecodecs.jpeg2k_encode(
                frame.view("u2") & 0x1FFF, codecformat="j2k", reversible=True, bitspersample=13
            ),
        )
    assert np.array_equal(read_only_scan(tmp_path), FIRST_CINE[:, :, :2] - 400)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=require_program(command[0]))
        for command in (
            ["dcmcjpeg", "+e1"],
            ["dcmcjpeg", "+ee"],
            ["dcmcjpeg", "+eb"],
            ["dcmcjpls", "+in"],
            ["dcmcjpls", "+il"],
        )
    ],
    ids=" ".join,
)
def test_compressed_colour_frames_keep_their_colours(tmp_path, command):
    expected = np.full((2, 16, 24, 3), (200, 90, 30), np.uint8)
    path = save_dicom(tmp_path / "clip.dcm", expected, "RGB", SOPClassUID=uid.UltrasoundMultiFrameImageStorage)
    subprocess.run([*command, path, path], check=True)
    np.testing.assert_allclose(np.array(list(dicom.read_frames(path)), int), expected, atol=3)


@pytest.mark.parametrize(("bit_count", "dtype", "scale"), [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 257)])
def test_palette_entries_of_any_width_give_8_bit_colours(tmp_path, bit_count, dtype, scale):
    indices = np.arange(256, dtype=np.uint8).reshape(16, 16)
    path = save_dicom(tmp_path / "clip.dcm", indices, "PALETTE COLOR", SOPClassUID=uid.UltrasoundImageStorage)
    header = pydicom.dcmread(path)
    for channel in ("Red", "Green", "Blue"):
        header.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [256, 0, bit_count])
        header.add_new(
            f"{channel}PaletteColorLookupTableData", "OW", (np.arange(256)[::-1] * scale).astype(dtype).tobytes()
        )
    header.save_as(path)
    (frame,) = dicom.read_frames(path)
    assert np.array_equal(frame, np.dstack([255 - indices] * 3))


@pytest.mark.parametrize(
    "transfer_syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian]
)
@pytest.mark.parametrize("is_signed", [False, True])
def test_pixels_equal_pydicoms_and_headers_are_parsed_once(tmp_path, monkeypatch, transfer_syntax, is_signed):
    """Twelve bits are stored, and the bits above them are not zero."""
    export = CineExport(np.random.default_rng(0).integers(-30000, 30000, (7, 5, 1, 4)), (1.5, 1.5, 8))
    paths = save_frames(tmp_path, export.create_frames(3))
    for path in paths:
        header = pydicom.dcmread(path)
        header.BitsStored, header.HighBit, header.PixelRepresentation = 12, 11, int(is_signed)
        header.file_meta.TransferSyntaxUID = transfer_syntax
        header.save_as(path, implicit_vr=transfer_syntax.is_implicit_VR)
    expected = np.stack([pydicom.dcmread(path).pixel_array.T for path in paths], axis=-1)
    (record,), parsed_paths, read_header = find_scans(tmp_path), [], dicom.read_header

    def record_parse(path, **options):
        parsed_paths.append(path)
        return read_header(path, **options)

    monkeypatch.setattr(dicom, "read_header", record_parse)
    np.testing.assert_array_equal(read_scan(record.source).voxels[:, :, 0], expected)
    assert len(parsed_paths) == (4 if transfer_syntax.is_deflated else 0)


def assert_equals_pydicoms(header):
    expected = pydicom.dcmread(header.path, stop_before_pixels=True)
    for keyword in [*expected.dir(), "InversionTime"]:
        assert header.get_value(keyword) == (expected.get(keyword) if expected.get(keyword) != "" else None)


@pytest.mark.parametrize("character_set", ["ISO_IR 100", "ISO_IR 192"])
def test_cached_attributes_equal_pydicoms(tmp_path, character_set):
    attributes = {"SpecificCharacterSet": character_set, "SeriesDescription": "ciné", "PatientName": "Zoë"}
    reader = HeaderReader()
    for path in save_frames(tmp_path, CineExport(np.ones((4, 4, 1, 2)), (1.5, 1.5, 8)).create_frames(3, **attributes)):
        assert_equals_pydicoms(reader.read_header(path))


@pytest.mark.parametrize("transfer_syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_a_layout_is_reused_only_if_all_but_the_values_are_equal(tmp_path, transfer_syntax):
    (path,) = save_frames(tmp_path, CineExport(np.ones((4, 4, 1, 1)), (1.5, 1.5, 8)).create_frames(3))
    reader = HeaderReader()

    def read_variant(creator="GEMS_PARM_01", component=0, **attributes):
        dataset = pydicom.dcmread(path)
        defaults = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Zoëy", "PatientID": "ab", "StudyID": "cdef"}
        dataset.update(defaults | attributes)
        dataset.private_block(0x0043, creator, create=True).add_new(0x2F, "SS", component)
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
        dataset.save_as(tmp_path / "variant.dcm", implicit_vr=transfer_syntax.is_implicit_VR)
        assert_equals_pydicoms(header := reader.read_header(tmp_path / "variant.dcm"))
        expected_component = component if creator == "GEMS_PARM_01" else None
        assert header.get_private_value(0x0043, 0x2F, "GEMS_PARM_01") == expected_component
        return header.layout

    layout = read_variant()
    assert read_variant(PatientName="Noël", PatientID="xy", component=1) is layout
    assert read_variant(PatientID="abcd", StudyID="ef") is not layout  # of the same total length
    assert read_variant(SpecificCharacterSet="ISO_IR 144", PatientName="Иван") is not layout
    assert read_variant(creator="SOME_PARM_01") is not layout
    assert read_variant() is layout


@pytest.mark.parametrize(("maximum", "expected_dtype"), [(32767, np.int16), (32768, np.float32)])
def test_a_stacks_type_holds_its_values_and_does_not_change_its_digest(tmp_path, maximum, expected_dtype):
    voxels = np.arange(48, dtype=np.uint16).reshape(4, 4, 1, 3)
    voxels[0, 0, 0, 2] = maximum
    paths = save_frames(tmp_path, CineExport(voxels, (1.5, 1.5, 8)).create_frames(3))
    for frame_index, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.set_pixel_data(voxels[:, :, 0, frame_index].T.copy(), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.save_as(path)
    (record,) = find_scans(tmp_path)
    scan = read_scan(record.source)
    assert scan.array.dtype == expected_dtype
    np.testing.assert_array_equal(scan.array, voxels)
    assert digest_voxels(scan) == digest_voxels(Scan(voxels.astype(np.float32), scan.affine))


@pytest.mark.parametrize(("sop_class", "expected"), [(uid.EnhancedUSVolumeStorage, True), (uid.RawDataStorage, False)])
def test_the_sop_class_decides_what_is_an_image(tmp_path, sop_class, expected):
    create_dataset(SOPClassUID=sop_class, Rows=4, Columns=4).save_as(tmp_path / "1.dcm", implicit_vr=True)
    assert dicom.is_image(HeaderReader().read_header(tmp_path / "1.dcm")) is expected
