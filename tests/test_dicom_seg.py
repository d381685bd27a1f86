"""DICOM Segmentation objects, read back without highdicom, and which outputs contain the patient's identity."""

import gzip
import sys
from importlib.util import find_spec

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import generate_uid

from tests.commands import expect_error, read_voxels
from tests.exports import CineExport, save_frames
from tests.sample_scans import CINE, CLIP, SPACING
from tests.saving import BIRTH_DATE, PATIENT_NAME, save_enhanced_dicom, save_ultrasound

needs_highdicom = pytest.mark.skipif(
    not find_spec("highdicom"), reason="needs highdicom, whose installation needs a C++ compiler"
)
IDENTITY = {"PatientID": "HOSP0042", "FrameOfReferenceUID": "1.2.3.4", "StudyDate": "00000000"}


def read_seg_frames(path):
    """Return the data set, and each frame's pixels with its functional groups."""
    header = pydicom.dcmread(path)
    pixels = header.pixel_array.reshape(-1, header.Rows, header.Columns)
    return header, zip(pixels > 0, header.PerFrameFunctionalGroupsSequence, strict=True)


def get_source_reference(groups):
    (reference,) = groups.DerivationImageSequence[0].SourceImageSequence
    return reference


def check_segs_match_mask(output_directory, stem, phase_index):
    """Each SEG pixel, located by the SEG's geometry, has its segment's value in the NIfTI mask. Returns the SEGs."""
    mask = sitk.ReadImage(str(output_directory / f"{stem}_seg.nii.gz"))[:, :, :, phase_index]
    voxel_count, headers = 0, []
    for header, frames in map(read_seg_frames, output_directory.glob(f"dicom_seg/{stem}_frame0{phase_index + 1}*.dcm")):
        (shared,) = header.SharedFunctionalGroupsSequence
        steps = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))[::-1]
        steps = steps * np.reshape(shared.PixelMeasuresSequence[0].PixelSpacing, (2, 1))
        for pixels, groups in frames:
            points = np.argwhere(pixels) @ steps + groups.PlanePositionSequence[0].ImagePositionPatient
            values = {mask[mask.TransformPhysicalPointToIndex(point.tolist())] for point in points}
            assert values == {groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber}
            voxel_count += len(points)
        assert [segment.SegmentLabel for segment in header.SegmentSequence] == ["RV", "myocardium", "LV"]
        headers.append(header)
    assert voxel_count == np.count_nonzero(sitk.GetArrayViewFromImage(mask)) > 0
    return headers


@needs_highdicom
@pytest.mark.parametrize("layout", ["one series", "series per slice", "anonymised"])
def test_ed_and_es_reference_their_classic_source_images(mri_run, segment, tmp_path, layout):
    export = CineExport(CINE[:, :-1], SPACING)  # its pixels don't fill whole bytes
    series = [export.create_frames(3, **IDENTITY)]
    if layout == "series per slice":
        series = [export.create_frames(3 + index, [index], **IDENTITY) for index in range(6)]
    for attributes in series[0] if layout == "anonymised" else ():
        attributes |= {"FrameOfReferenceUID": generate_uid(), "PerFrameFunctionalGroupsSequence": [pydicom.Dataset()]}
    sources = {
        source.SOPInstanceUID: source for source in map(pydicom.dcmread, save_frames(tmp_path / "in/a", *series))
    }
    segment(mri_run)
    assert not (tmp_path / "out/dicom_seg").exists()
    segment(mri_run, dicom_seg=True)
    for phase_index in (0, 2):
        for header in check_segs_match_mask(tmp_path / "out", "a/a_series3", phase_index):
            assert (header.PatientID, header.PatientName) == ("HOSP0042", PATIENT_NAME)
            assert header.FrameOfReferenceUID in {source.FrameOfReferenceUID for source in sources.values()}
            for groups in header.PerFrameFunctionalGroupsSequence:
                source = sources[get_source_reference(groups).ReferencedSOPInstanceUID]
                assert source.ImagePositionPatient == groups.PlanePositionSequence[0].ImagePositionPatient
                assert (source.InstanceNumber - 1) % 4 == phase_index


@needs_highdicom
@pytest.mark.parametrize("slices_per_file", [6, 1])
def test_each_frame_references_its_enhanced_source_frame(mri_run, segment, tmp_path, slices_per_file):
    sources = {}
    for start in range(0, 6, slices_per_file):
        save_enhanced_dicom(
            path := tmp_path / f"in/a/{start}.dcm", CINE, SPACING, range(start, start + slices_per_file)
        )
        source = pydicom.dcmread(path)
        source.FrameOfReferenceUID, source.SeriesInstanceUID = "1.2.3.4", "1.2.3.5"
        source.save_as(path)
        sources[source.SOPInstanceUID] = source
    segment(mri_run, dicom_seg=True)
    (header,) = check_segs_match_mask(tmp_path / "out", "a/a_series5", 2)
    for groups in header.PerFrameFunctionalGroupsSequence:
        reference = get_source_reference(groups)
        source = sources[reference.ReferencedSOPInstanceUID]
        source_groups = source.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
        assert reference.ReferencedSOPClassUID == source.SOPClassUID
        assert source_groups.PlanePositionSequence == groups.PlanePositionSequence
        assert source_groups.CardiacSynchronizationSequence[0].NominalCardiacTriggerDelayTime == 70
    instances = header.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert sorted(instance.ReferencedSOPInstanceUID for instance in instances) == sorted(sources)
    path = tmp_path / "out/dicom_seg/a/a_series5_frame03.dcm"
    gdcm_pixels = sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
    assert np.array_equal(gdcm_pixels > 0, header.pixel_array > 0)


@needs_highdicom
def test_echo_seg_references_its_source_frame(echo_run, segment, tmp_path):
    source = pydicom.dcmread(save_ultrasound(tmp_path / "in/a.dcm", CLIP, 1.2, SeriesInstanceUID=generate_uid()))
    segment(echo_run, dicom_seg=True)
    mask, frame_numbers = read_voxels(tmp_path / "out/a_seg.nii.gz").T, set()
    for path in tmp_path.glob("out/dicom_seg/a_*"):
        for pixels, groups in read_seg_frames(path)[1]:
            reference = get_source_reference(groups)
            assert reference.ReferencedSOPInstanceUID == source.SOPInstanceUID
            frame_numbers.add(reference.ReferencedFrameNumber)
            segment_number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
            assert np.array_equal(pixels, mask[reference.ReferencedFrameNumber - 1] == segment_number)
    assert frame_numbers == {1, 3}


@needs_highdicom
def test_headers_that_allow_no_seg_still_get_their_mask_and_row(mri_run, segment, tmp_path):
    save_frames(tmp_path / "in/a", CineExport(CINE, SPACING).create_frames(3))
    with expect_error("don't allow a DICOM SEG"):
        segment(mri_run, dicom_seg=True)
    assert (tmp_path / "out/a/a_series3_seg.nii.gz").exists()
    assert "earlier run" not in (tmp_path / "out/measurements.csv").read_text()


def test_without_highdicom_only_dicom_seg_is_refused(mri_run, segment, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    save_frames(tmp_path / "in/a", CineExport(CINE, SPACING).create_frames(3, **IDENTITY))
    with expect_error("pip install highdicom"):
        segment(mri_run, dicom_seg=True)
    assert not list(tmp_path.glob("out/**/*_seg.nii.gz"))
    segment(mri_run)
    assert len(list(tmp_path.glob("out/**/*_seg.nii.gz"))) == 1


@needs_highdicom
def test_no_other_output_contains_the_patients_identity(mri_run, segment, tmp_path):
    save_frames(
        tmp_path / "in/a", CineExport(CINE, SPACING).create_frames(3, **IDENTITY, SeriesDescription="cine HOSP0042")
    )
    segment(mri_run, dicom_seg=True)
    identifying_entries = set()
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if any(text.encode() in content for text in (PATIENT_NAME.split("^")[0], BIRTH_DATE, "HOSP0042", "1.2.3.4")):
            identifying_entries.add(path.relative_to(tmp_path / "out").parts[0])
    assert identifying_entries == {"dicom_seg"}
