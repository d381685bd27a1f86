"""Discovering scans in directories, zip archives and CSV lists."""

import os
import pickle
import shutil
import struct
import sys
import tempfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from monai.data import DataLoader

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets import InferenceDataset
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.discovery.scans import discover_scans, discover_scans_in_paths
from sshnn_components.io import archive, create_source_path, digest_source, get_source_files, read_scan
from sshnn_components.transforms import Grid
from tests.commands import expect_error
from tests.sample_scans import AFFINE, CINE, SPACING
from tests.saving import save_cine_dicom, save_enhanced_dicom, save_itk, save_nifti, save_ultrasound

VOLUME, CLIP = CINE[..., 0], CINE[:, :, 2].clip(0, 255)


def create_inference_dataset(path, protocol="short_axis", **settings):
    return InferenceDataset(path, Grid(protocol), Anatomy.from_setting({"LV": 1}), **settings)


def get_names(catalogue):
    return [scan.name for scan in catalogue.scans]


def compress_directory(directory, path):
    shutil.make_archive(str(path.with_suffix("")), "zip", directory)
    return path


@pytest.mark.parametrize("input_name", ["in", "in/export.zip"])
def test_archive_reads_as_its_extracted_directory(tmp_path, monkeypatch, input_name):
    directory = tmp_path / "extracted/export"
    save_cine_dicom(directory / "anna", CINE, SPACING)
    save_nifti(directory / "ben/ben_4d.nii.gz", CINE, AFFINE)
    (directory / "ben/Info.cfg").write_text("ED: 1\nES: 3\n")
    save_itk(directory / "carl.mhd", VOLUME, SPACING)
    save_itk(directory / "dora.nrrd", VOLUME, SPACING)
    save_ultrasound(directory / "echo/IM1", CLIP, 0.5)
    compress_directory(directory, tmp_path / "in/export.zip")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    expected, actual = (
        discover_scans(directory.parent),
        pickle.loads(pickle.dumps(discover_scans(tmp_path / input_name))),
    )
    assert (len(actual.scans), actual.errors, actual.notes) == (5, [], [])
    for expected_scan, scan in zip(expected.scans, actual.scans, strict=True):
        assert replace(scan, source=None) == replace(expected_scan, source=None)
        assert np.array_equal(read_scan(scan.source).array, read_scan(expected_scan.source).array)
        assert digest_source(scan.source) == digest_source(expected_scan.source)
        stored_paths = [create_source_path(str(path)) for path in get_source_files(scan.source)]
        (reopened,) = discover_scans_in_paths(stored_paths, None)[0].scans
        assert digest_source(reopened.source) == digest_source(scan.source)
    assert list((tmp_path / "temporary").iterdir()) == []
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["export.zip"]


def test_rerun_on_an_archive_keeps_its_mask_and_row(mri_run, segment, tmp_path):
    save_cine_dicom(tmp_path / "export", CINE, SPACING)
    compress_directory(tmp_path / "export", tmp_path / "in/anna.zip")
    rows = segment(mri_run)
    mask_path = tmp_path / "out/anna/anna_series5_seg.nii.gz"
    modification_time = mask_path.stat().st_mtime_ns
    assert segment(mri_run) == rows
    assert mask_path.stat().st_mtime_ns == modification_time


def test_member_names_cannot_leave_the_archive(tmp_path):
    content = save_nifti(tmp_path / "scan.nii", VOLUME, AFFINE).read_bytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        for name in ("../../b.nii", "/c.nii", "d\\..\\e.nii", "__MACOSX/._b.nii"):
            file.writestr(name, content)
    assert get_names(discover_scans(tmp_path / "a.zip")) == ["a/b", "a/c", "a/d/e"]


def test_oversized_member_and_truncated_archive_are_named(tmp_path, monkeypatch):
    save_nifti(tmp_path / "export/a.nii", VOLUME, AFFINE)
    path = compress_directory(tmp_path / "export", tmp_path / "in/large.zip")
    (tmp_path / "in/truncated.zip").write_bytes(path.read_bytes()[:999])
    monkeypatch.setattr(archive, "MAX_MEMBER_BYTES", 1000)
    catalogue = discover_scans(tmp_path / "in")
    assert "truncated.zip: it is unreadable" in catalogue.errors[0]
    assert [failure.name for failure in catalogue.failures] == ["truncated"]
    with expect_error("over the limit of 1,000"):
        read_scan(catalogue.scans[0].source)


def test_a_member_has_the_voxel_limit_of_a_file(tmp_path):
    content = save_nifti(tmp_path / "scan.nii", VOLUME, AFFINE).read_bytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("huge.nii", content[:42] + struct.pack("<3h", 30000, 30000, 30000) + content[48:])
    (scan,) = discover_scans(tmp_path / "a.zip").scans
    with expect_error("voxels", "over the limit"):
        read_scan(scan.source)


def test_extracted_members_are_not_read_twice(tmp_path):
    for name in "ab":
        save_nifti(tmp_path / f"in/data/{name}.nii", VOLUME, AFFINE)
    compress_directory(tmp_path / "in/data", tmp_path / "in/download.zip")
    save_nifti(tmp_path / "in/data/b.nii", VOLUME + 1, AFFINE)
    assert get_names(discover_scans(tmp_path / "in")) == ["data/a", "data/b", "download/b"]


@pytest.mark.parametrize("has_records", [True, False])
def test_output_directory_is_neither_scans_nor_labels(mri_run, segment, tmp_path, has_records):
    save_cine_dicom(tmp_path / "in/anna", CINE, SPACING)
    segment(mri_run)
    shutil.copytree(tmp_path / "out", tmp_path / "in/earlier")
    if not has_records:
        shutil.rmtree(tmp_path / "in/earlier/.sshnn")
    shutil.copytree(mri_run, tmp_path / "in/run")
    save_nifti(tmp_path / "in/run/example.nii.gz", VOLUME, AFFINE)
    catalogue = discover_labelled_scans(tmp_path / "in")
    assert [(scan.name, scan.label_path) for scan in catalogue.scans] == [("anna/anna_series5", None)]
    assert [note.partition(":")[0] for note in catalogue.notes] == ["Skipped earlier", "Skipped run"]


def test_directory_with_a_report_of_another_tool_is_read(tmp_path):
    save_nifti(tmp_path / "anna/a.nii.gz", VOLUME, AFFINE)
    for name in ("measurements.csv", "report.html"):
        (tmp_path / "anna" / name).touch()
    assert get_names(discover_scans(tmp_path)) == ["anna/a"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject such names")
def test_undecodable_file_names_become_valid_unicode(tmp_path):
    stem = os.fsdecode(b"M\xfcller")
    for name in (f"{stem}.nii.gz", f"{stem}_gt.nii.gz"):
        save_nifti(tmp_path / name, VOLUME, AFFINE)
    save_cine_dicom(tmp_path / stem, CINE, SPACING)
    (tmp_path / f"{stem}.par").write_text("another format")
    catalogue = discover_labelled_scans(tmp_path)
    assert get_names(catalogue) == ["Müller", "Müller/Müller_series5"]
    assert {scan.patient for scan in catalogue.scans} == {"Müller"}
    assert np.array_equal(read_scan(catalogue.scans[0].label_path).array, VOLUME)
    assert "Müller.par" in catalogue.notes[0]


def test_long_axis_file_is_excluded_from_the_stacks_case(tmp_path):
    for name in ("anna_ED", "anna_ES", "anna_4ch", "anna_2CH_cine", "ben_4ch"):
        save_nifti(tmp_path / f"{name}.nii.gz", VOLUME, AFFINE)
    scans = create_inference_dataset(tmp_path).scans
    assert [(scan.name, scan.case) for scan in scans] == [("anna_ED", "anna"), ("anna_ES", "anna"), ("ben_4ch", "ben")]
    assert "anna_2CH_cine.nii.gz, anna_4ch.nii.gz" in scans[0].skipped_series[0]


def save_two_clips(directory):
    for name in ("IM1.dcm", "IM2.dcm"):
        save_ultrasound(directory / name, CLIP, 0.5, StudyInstanceUID="1.2.3")
    return "echo", ["IM1.dcm", "IM2.dcm"]


def save_enhanced_file(directory):
    save_enhanced_dicom(directory / "anna.dcm", CINE, SPACING)
    return "short_axis", ["anna.dcm"]


def save_series_directory(directory):
    save_cine_dicom(directory / "anna", CINE, SPACING)
    return "short_axis", ["anna"]


def save_series_files(directory):
    save_cine_dicom(directory, CINE, SPACING)
    return "short_axis", [path.name for path in directory.iterdir()]


def save_archive(directory):
    save_cine_dicom(directory.with_name("export"), CINE, SPACING)
    compress_directory(directory.with_name("export"), directory / "anna.zip")
    return "short_axis", ["anna.zip"]


def save_slice_files(directory):
    for index in range(CINE.shape[2]):
        affine = AFFINE + np.outer([0, 0, 10 * index, 0], [0, 0, 0, 1])
        save_nifti(directory / f"SA_{index}.nii.gz", CINE[:, :, index : index + 1], affine)
    return "short_axis", [path.name for path in directory.iterdir()]


@pytest.mark.parametrize("input_name", ["in", "in/list.csv"])
@pytest.mark.parametrize(
    "save_scans",
    [save_two_clips, save_enhanced_file, save_series_directory, save_series_files, save_archive, save_slice_files],
)
def test_list_only_annotates_scans(tmp_path, save_scans, input_name):
    def summarise_scans(scans):
        return [(scan.name, scan.case, type(scan.source), get_source_files(scan.source)) for scan in scans]

    protocol, images = save_scans(tmp_path / "in")
    expected = create_inference_dataset(tmp_path / "in", protocol).scans
    assert len({scan.case for scan in expected}) == 1
    (tmp_path / "in/list.csv").write_text("image,patient,height_cm\n" + "".join(f"{name},A,171\n" for name in images))
    scans = create_inference_dataset(tmp_path / input_name, protocol).scans
    assert summarise_scans(scans) == summarise_scans(expected)
    assert {(scan.patient, scan.metadata["height_cm"]) for scan in scans} == {("A", 171)}


def test_listed_patients_never_share_a_joined_scan(tmp_path):
    _, images = save_slice_files(tmp_path)
    (tmp_path / "list.csv").write_text("image,patient\n" + "".join(f"{name},{name[3]}\n" for name in images))
    scans = create_inference_dataset(tmp_path / "list.csv").scans
    assert [scan.source.name for scan in scans] == sorted(images)
    assert len({scan.case for scan in scans}) == len(images)


def test_listed_label_needs_exactly_one_scan(tmp_path):
    for name in ("two/a.nii.gz", "two/b.nii.gz", "mask.nii.gz", "one/manual_contours.nii.gz"):
        save_nifti(tmp_path / name, VOLUME, AFFINE)
    save_cine_dicom(tmp_path / "one", CINE, SPACING)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "list.csv").write_text("image,label\none,one/manual_contours.nii.gz\ntwo,mask.nii.gz\nnotes.txt,\n")
    catalogue = discover_labelled_scans(tmp_path)
    assert (catalogue.scans[0].name, catalogue.scans[0].label_path.name) == (
        "one/one_series5",
        "manual_contours.nii.gz",
    )
    assert [error.split(", ")[1].partition(":")[0] for error in catalogue.errors] == ["row 3", "row 4"]


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ('image,note\na.nii,"large heart\nb.nii,normal\n', 2),
        ('image,note\na.nii,"large heart\nb.nii,"normal"\n', 2),
        ('image,note\na.nii,"two\nlines"\nb.nii,"normal', 4),
        ('image,"note\na.nii,large\nb.nii,normal\n', 1),
        ('image,note\na.nii,"large\n' + "b.nii,normal\n" * 20_000, 2),
        ("\nimage,note,Note\na.nii,1,2\n", 2),
        ("image,patient,subject\na.nii,1,2\n", 1),
    ],
    ids=["open", "reopened", "last line", "header", "long", "repeated heading", "synonyms"],
)
def test_malformed_list_names_file_and_line(tmp_path, text, line_number):
    (tmp_path / "list.csv").write_text(text)
    with expect_error(f"list.csv: line {line_number} "):
        len(create_inference_dataset(tmp_path / "list.csv"))


def test_quoted_cells_keep_their_text(tmp_path):
    for name in "abc":
        save_nifti(tmp_path / f"{name}.nii", VOLUME, AFFINE)
    (tmp_path / "list.csv").write_text('image,note\n"a.nii" ,"two\nlines"\nb.nii,5\'9" tall\nc.nii,"a, ""b"""')
    notes = [scan.extra_columns["note"] for scan in create_inference_dataset(tmp_path / "list.csv").scans]
    assert notes == ["two\nlines", "5'9\" tall", 'a, "b"']


def test_inference_set_is_a_lazy_monai_dataset(tmp_path):
    dataset = create_inference_dataset(
        tmp_path / "in", transform=lambda item: {"image": read_scan(item["image"]).array}
    )
    for offset, name in enumerate("ab"):
        save_nifti(tmp_path / f"in/{name}.nii.gz", VOLUME + offset, AFFINE)
    (batch,) = DataLoader(dataset, batch_size=2)
    assert np.array_equal(batch["image"], [VOLUME, VOLUME + 1])
    assert list(InferenceDataset(tmp_path / "in")) == [{"image": tmp_path / f"in/{name}.nii.gz"} for name in "ab"]
