"""Which series of an examination are used, and how examinations without a usable scan are reported."""

import numpy as np
import pydicom
import pytest
from pydicom.uid import ImplicitVRLittleEndian, generate_uid

from sshnn_components.errors import InputError
from sshnn_components.flags import has_flag
from sshnn_components.io import read_scan
from sshnn_components.io.stack_flags import DESCRIBED_AS_OTHER_TECHNIQUE, UNREADABLE_FILES
from tests.exports import (
    FIRST_CINE,
    NOISE_EXPORT,
    SECOND_CINE,
    CineExport,
    assert_contains_cines,
    build_catalogue,
    find_scans,
    save_frames,
)
from tests.saving import create_dataset, save_enhanced_dicom

LONG_AXIS_EXPORT = CineExport(SECOND_CINE, NOISE_EXPORT.spacing, (0.67, -0.62, -0.41, 0.679, 0.734, 0))


@pytest.mark.parametrize(
    "description",
    [
        "CINE EJE CORTO DE VI",
        "sBTFE_BH_32ch",
        "SA post perfusion",
        "cine flowcomp",
        "bSSFP 4ch coil",
        "long breath-hold",
    ],
)
def test_a_description_does_not_outrank_timing_and_geometry(tmp_path, description):
    """The stack is used alone, joins other slices, and is kept beside another cine."""
    first_part = NOISE_EXPORT.create_frames(1, range(3), SeriesDescription=description)
    save_frames(tmp_path / "joined", first_part, NOISE_EXPORT.create_frames(2, range(3, 6)))
    assert_contains_cines(tmp_path / "joined", FIRST_CINE)
    second_cine = NOISE_EXPORT.create_frames(2, cine=SECOND_CINE)
    save_frames(tmp_path / "two", NOISE_EXPORT.create_frames(1, SeriesDescription=description), second_cine)
    assert_contains_cines(tmp_path / "two", FIRST_CINE, SECOND_CINE)


@pytest.mark.parametrize(("description", "is_flagged"), [("SA tagging", True), ("SA cine post perfusion", False)])
def test_a_lone_cine_described_as_a_technique_with_cine_timing_is_flagged(tmp_path, description, is_flagged):
    save_frames(tmp_path, NOISE_EXPORT.create_frames(1, SeriesDescription=description))
    (record,) = find_scans(tmp_path)
    assert has_flag(record.flags, DESCRIBED_AS_OTHER_TECHNIQUE) == is_flagged


def test_a_long_axis_stack_is_skipped_though_its_description_says_short_axis(tmp_path):
    save_frames(tmp_path, NOISE_EXPORT.create_frames(1, SeriesDescription="x"), LONG_AXIS_EXPORT.create_frames(2))
    assert_contains_cines(tmp_path, FIRST_CINE)


@pytest.mark.parametrize(
    ("series", "expected_cines"),
    [
        (3, [FIRST_CINE]),
        ("7", [SECOND_CINE]),
        ((3, 7), [FIRST_CINE, SECOND_CINE]),
        ("3, 7", [FIRST_CINE, SECOND_CINE]),
        ("Retro_2", [SECOND_CINE]),
    ],
)
def test_the_series_setting_overrides_the_selection(tmp_path, series, expected_cines):
    inverted = NOISE_EXPORT.create_frames(7, cine=SECOND_CINE, SeriesDescription="sa_retro_2", InversionTime=200)
    save_frames(tmp_path, NOISE_EXPORT.create_frames(3), NOISE_EXPORT.create_frames(4, [2], SECOND_CINE), inverted)
    records = assert_contains_cines(tmp_path, *expected_cines, series=series)
    assert "series 4" in records[0].skipped_series[0]


def test_an_examination_without_the_named_series_is_a_failure(tmp_path):
    save_frames(tmp_path / "anna", NOISE_EXPORT.create_frames(3))
    catalogue = build_catalogue(tmp_path, series=9)
    assert (catalogue.scans, [failure.name for failure in catalogue.failures]) == ([], ["anna"])


@pytest.mark.parametrize("series", ["", [], ["cine", "sa"], 2.5, True])
def test_an_invalid_series_setting_is_refused(tmp_path, series):
    with pytest.raises(InputError, match="series must be"):
        build_catalogue(tmp_path, series=series)


@pytest.mark.parametrize("is_implicit_vr", [False, True])
def test_ge_phase_images_are_skipped(tmp_path, is_implicit_vr):
    for component, cine in enumerate([FIRST_CINE, SECOND_CINE]):
        for path in save_frames(tmp_path, NOISE_EXPORT.create_frames(1, cine=cine, SeriesInstanceUID="1.2")):
            header = pydicom.dcmread(path)
            header.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", component)
            if is_implicit_vr:
                header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
            header.save_as(path, implicit_vr=is_implicit_vr)
    assert_contains_cines(tmp_path, FIRST_CINE)


@pytest.mark.parametrize(
    "attributes",
    [{"InversionRecovery": "YES"}, {"InversionTimes": [100.0, 130.0]}, {"Tagging": "GRID"}, {"PhaseContrast": "YES"}],
)
def test_enhanced_attributes_identify_other_techniques(tmp_path, attributes):
    save_enhanced_dicom(tmp_path / "cine.dcm", FIRST_CINE, NOISE_EXPORT.spacing)
    save_enhanced_dicom(path := tmp_path / "other.dcm", SECOND_CINE, NOISE_EXPORT.spacing, [2])
    header = pydicom.dcmread(path)
    header.SeriesNumber, header.SharedFunctionalGroupsSequence[0].MRModifierSequence = 9, [create_dataset(**attributes)]
    header.save_as(path)
    (record,) = find_scans(tmp_path)
    assert np.array_equal(read_scan(record.source).array, FIRST_CINE)


@pytest.mark.parametrize(("second_name", "expected_count"), [("A^B^^^", 1), ("A^B^=", 1), ("A^C", 2)])
def test_trailing_delimiters_do_not_change_a_patients_name(tmp_path, second_name, expected_count):
    first_part = NOISE_EXPORT.create_frames(1, range(3), PatientName="A^B")
    save_frames(tmp_path, first_part, NOISE_EXPORT.create_frames(2, range(3, 6), PatientName=second_name))
    assert len(find_scans(tmp_path)) == expected_count


@pytest.mark.parametrize(
    ("get_uid", "expected_codes"),
    [
        (lambda frame: "1.2.3", []),
        (lambda frame: generate_uid(), []),
        (lambda frame: f"1.2.{frame['SeriesNumber']}", ["mixed_frames_of_reference"]),
    ],
    ids=["one", "per file", "per series"],
)
def test_frames_of_reference_are_flagged_unless_assigned_per_file(tmp_path, get_uid, expected_codes):
    frames = NOISE_EXPORT.create_frames(1, range(3)) + NOISE_EXPORT.create_frames(2, range(3, 6))
    save_frames(tmp_path, [frame | {"FrameOfReferenceUID": get_uid(frame)} for frame in frames])
    assert [flag.code for flag in assert_contains_cines(tmp_path, FIRST_CINE)[0].flags] == expected_codes


@pytest.mark.parametrize(("series_number", "weight_kg"), [(1, 70), (2, 85)])
def test_patients_anonymised_alike_are_selected_separately(tmp_path, series_number, weight_kg):
    save_frames(tmp_path / "a", NOISE_EXPORT.create_frames(1, PatientWeight=70))
    attributes = {"cine": SECOND_CINE, "PatientWeight": weight_kg}
    save_frames(
        tmp_path / "b", NOISE_EXPORT.create_frames(series_number, ImageType=["DERIVED", "SECONDARY"], **attributes)
    )
    assert [record.skipped_series for record in assert_contains_cines(tmp_path, FIRST_CINE, SECOND_CINE)] == [(), ()]

    save_frames(tmp_path / "c", NOISE_EXPORT.create_frames(1, InversionTime=200, PatientWeight=60))
    assert [failure.name for failure in build_catalogue(tmp_path).failures] == ["c"]


def test_a_directory_per_series_is_one_examination(tmp_path):
    save_frames(tmp_path / "a", NOISE_EXPORT.create_frames(1, PatientWeight=70))
    save_frames(
        tmp_path / "b", NOISE_EXPORT.create_frames(2, cine=SECOND_CINE, ImageType=["DERIVED"], PatientWeight="70.0")
    )
    assert_contains_cines(tmp_path, FIRST_CINE)
    assert build_catalogue(tmp_path).failures == []


def test_failed_examinations_in_one_directory_have_distinct_names(tmp_path):
    save_frames(tmp_path / "maps", *(NOISE_EXPORT.create_frames(1, InversionTime=200, PatientID=name) for name in "AB"))
    failures = build_catalogue(tmp_path).failures
    assert [(failure.name, len(failure.files)) for failure in failures] == [("maps", 30), ("maps_2", 30)]


def test_a_file_without_columns_is_named_and_the_other_scans_are_found(tmp_path):
    save_frames(tmp_path / "anna", NOISE_EXPORT.create_frames(1, PatientID="anna"))
    path = save_frames(tmp_path / "ben", NOISE_EXPORT.create_frames(1, PatientID="ben"))[-1]
    header = pydicom.dcmread(path)
    del header.Columns
    header.save_as(path)
    (tmp_path / "carl").mkdir()
    (tmp_path / "carl/1.dcm").write_bytes(b"truncated")
    catalogue = build_catalogue(tmp_path)
    assert [has_flag(record.flags, UNREADABLE_FILES) for record in catalogue.scans] == [False, True]
    assert np.array_equal(read_scan(catalogue.scans[0].source).array, FIRST_CINE)
    assert path.name in catalogue.errors[0]
    assert [(failure.name, failure.is_unreadable) for failure in catalogue.failures] == [("carl", True)]


@pytest.mark.parametrize("attributes", [{"ImageOrientationPatient": [1, 0, 0] * 2}, {"ImagePositionPatient": [1, 2]}])
def test_invalid_geometry_fails_only_its_own_examination(tmp_path, attributes):
    save_frames(tmp_path / "anna", NOISE_EXPORT.create_frames(1, [0], PatientID="anna"))
    save_frames(tmp_path / "ben", NOISE_EXPORT.create_frames(1, [0], PatientID="ben", **attributes))
    catalogue = build_catalogue(tmp_path)
    assert [record.patient for record in catalogue.scans] == ["anna"]
    assert [failure.name for failure in catalogue.failures] == ["ben"]
