"""Which scans an MRI examination contains, however it was acquired, exported and converted."""

import json
import subprocess
import tempfile
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.dataset import FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MediaStorageDirectoryStorage,
    RawDataStorage,
    generate_uid,
)
from scipy import ndimage

from sshnn_components.datasets.splits import split_data_set
from sshnn_components.flags import has_flag
from sshnn_components.io import read_scan, stack_assembly
from sshnn_components.io.stack_flags import REPEATED_ACQUISITION
from tests import saving
from tests.commands import compute_dice, expect_error, read_voxels
from tests.exports import (
    FIRST_CINE,
    NOISE_EXPORT,
    SECOND_CINE,
    CineExport,
    assert_contains_cines,
    create_noise,
    find_scans,
    require_program,
    save_frames,
)
from tests.sample_scans import CINE, CINE_LABELS, SPACING

PHANTOM_EXPORT = CineExport(CINE, SPACING)


def create_series_per_slice(start, **attributes):
    return [NOISE_EXPORT.create_frames(start + slice_index, [slice_index], **attributes) for slice_index in range(6)]


@pytest.mark.parametrize(
    "parts", [[range(4), range(4, 6)], [range(3), range(3, 6)], [[0, 1], [4, 5], [2, 3]], [[0, 2, 4], [1, 3, 5]]]
)
def test_a_stack_in_several_series_is_one_scan(tmp_path, parts):
    names = ["cine sa", "extra basal slices", "cine"]
    save_frames(
        tmp_path,
        *(
            NOISE_EXPORT.create_frames(index + 1, part, SeriesDescription=names[index], SliceThickness=10)
            for index, part in enumerate(parts)
        ),
    )
    (record,) = assert_contains_cines(tmp_path, FIRST_CINE)
    assert (record.flags, record.skipped_series) == ((), ())


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_scan_is_independent_of_series_and_directories(data):
    frames = NOISE_EXPORT.create_frames(1)
    units = {
        "frame": lambda frame: frame["InstanceNumber"] - 1,
        "slice": lambda frame: frame["slice_index"],
        "phase": lambda frame: frame["phase_index"],
    }
    series, directories = (
        (
            units[data.draw(st.sampled_from(list(units)))],
            data.draw(st.lists(st.integers(1, 6), min_size=30, max_size=30)),
        )
        for _ in range(2)
    )
    for frame in frames:
        series_number, directory = (assignment[unit(frame)] for unit, assignment in (series, directories))
        frame |= {
            "SeriesNumber": series_number,
            "SeriesInstanceUID": f"1.2.{series_number}",
            "subdirectory": "a/b/c"[: directory % 3 * 2] + str(directory),
        }
    duplicates = data.draw(st.lists(st.sampled_from(frames), max_size=3))
    with tempfile.TemporaryDirectory() as directory:
        save_frames(Path(directory), data.draw(st.permutations(frames)), duplicates)
        assert assert_contains_cines(Path(directory), FIRST_CINE)[0].flags == ()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 5)), st.sets(st.integers(1, 5)), st.booleans(), st.sampled_from([500, 800]))
def test_rest_and_stress_stay_separate_in_any_series_layout(
    rest_boundaries, stress_boundaries, has_subdirectories, beat_ms
):
    parts = [(part, FIRST_CINE, 800) for part in np.split(np.arange(6), sorted(rest_boundaries))]
    parts += [(part, SECOND_CINE, beat_ms) for part in np.split(np.arange(6), sorted(stress_boundaries))]
    series = [
        NOISE_EXPORT.create_frames(
            index, slice_indices.tolist(), *arguments, subdirectory=f"S{index}" * has_subdirectories
        )
        for index, (slice_indices, *arguments) in enumerate(parts)
    ]
    with tempfile.TemporaryDirectory() as directory:
        save_frames(Path(directory), *series)
        assert [record.flags for record in assert_contains_cines(Path(directory), FIRST_CINE, SECOND_CINE)] == [(), ()]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 5), min_size=1), st.permutations(range(6)), st.booleans())
def test_the_scan_is_independent_of_the_file_layout(boundaries, series_numbers, enhanced):
    edges = [0, *sorted(boundaries), 6]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for series_number, start, stop in zip(series_numbers, edges, edges[1:], strict=False):
            if enhanced:
                saving.save_enhanced_dicom(
                    directory / f"{series_number}.dcm", FIRST_CINE, NOISE_EXPORT.spacing, range(start, stop)
                )
            else:
                NOISE_EXPORT.save_nifti_part(directory / f"cine_{series_number}.nii", slice(start, stop))
                (directory / f"cine_{series_number}.json").write_text(
                    json.dumps({"Modality": "MR", "SeriesNumber": series_number})
                )
        (record,) = find_scans(directory)
        assert np.array_equal(read_scan(record.source).array, FIRST_CINE)


@pytest.mark.parametrize("slice_index", [0, 3])
@pytest.mark.parametrize(("zoom", "shift"), [(1.01, 0), (1, 4)])
def test_a_slice_with_other_pixels_or_a_shift_is_resampled_into_the_stack(tmp_path, slice_index, zoom, shift):
    smooth = ndimage.gaussian_filter(create_noise(2, (60, 60, 6, 5)) * 20.0, (3, 3, 0, 0))
    transformed = ndimage.affine_transform(smooth, [zoom, zoom, 1, 1], [shift, 0, 0, 0], mode="nearest")
    outlier_export = CineExport(
        transformed, (2.0 * zoom, 2.5 * zoom, 10.0), origin=NOISE_EXPORT.origin + NOISE_EXPORT.axes[0] * 2.0 * shift
    )
    save_frames(
        tmp_path,
        NOISE_EXPORT.create_frames(1, set(range(6)) - {slice_index}, smooth),
        outlier_export.create_frames(2, [slice_index]),
    )
    scan = read_scan(find_scans(tmp_path)[0].source)
    np.testing.assert_allclose(scan.affine, NOISE_EXPORT.affine, atol=1e-3)
    np.testing.assert_allclose(scan.array[5:-2, 2:-2], smooth[5:-2, 2:-2], rtol=0.005)


@pytest.mark.parametrize("phases", [5, 10])
def test_a_slice_acquired_again_replaces_the_first_and_is_flagged(tmp_path, phases):
    corrupted_cine = FIRST_CINE.copy()
    corrupted_cine[:, :, 2] = 7
    save_frames(
        tmp_path,
        NOISE_EXPORT.create_frames(3, cine=corrupted_cine),
        NOISE_EXPORT.create_frames(9, [2], FIRST_CINE.repeat(phases // 5, 3), beat_ms=770),
    )
    (record,) = assert_contains_cines(tmp_path, FIRST_CINE)
    assert record.flags == (REPEATED_ACQUISITION(slice_number=3),)
    assert "part of series 3" in record.skipped_series[0]


def test_a_slice_reacquired_at_rest_joins_the_rest_stack(tmp_path):
    corrupted_cine = FIRST_CINE.copy()
    corrupted_cine[:, :, 2] = 7
    save_frames(
        tmp_path,
        *create_series_per_slice(1, cine=corrupted_cine),
        NOISE_EXPORT.create_frames(7, [2]),
        *create_series_per_slice(20, cine=SECOND_CINE),
    )
    assert_contains_cines(tmp_path, FIRST_CINE, SECOND_CINE)


@pytest.mark.parametrize(
    "other",
    [
        {"SeriesDescription": "cine sa stress"},
        {"StudyInstanceUID": "1.2.4"},
        {"StudyDate": "20240101"},
        {"PatientID": "B"},
    ],
)
def test_slices_of_stress_or_of_another_visit_never_replace_any(tmp_path, other):
    save_frames(tmp_path, NOISE_EXPORT.create_frames(1), NOISE_EXPORT.create_frames(1, range(3), SECOND_CINE, **other))
    assert sorted(read_scan(record.source).array.shape[2] for record in find_scans(tmp_path)) == [3, 6]
    assert len({record.name for record in find_scans(tmp_path)}) == 2


@pytest.mark.parametrize(
    "second", [NOISE_EXPORT, CineExport(FIRST_CINE, NOISE_EXPORT.spacing, (0.8, 0.6, 0, 0.3, -0.4, 0.87))]
)
@pytest.mark.parametrize("by_slice", [False, True])
def test_two_patients_anonymised_identically_stay_separate(tmp_path, second, by_slice):
    for export, cine, directory in ((NOISE_EXPORT, FIRST_CINE, "a"), (second, SECOND_CINE, "b")):
        frames = export.create_frames(1, cine=cine, subdirectory=directory, SeriesInstanceUID="1.2")
        for frame in frames if by_slice else ():
            frame |= {"SeriesNumber": frame["slice_index"], "SeriesInstanceUID": f"1.{frame['slice_index']}"}
        save_frames(tmp_path, frames)
    assert [record.patient for record in assert_contains_cines(tmp_path, FIRST_CINE, SECOND_CINE)] == ["a", "b"]


@pytest.mark.parametrize("slice_indices", [[2], range(4), range(6)])
def test_frames_exported_twice_with_new_uids_are_dropped(tmp_path, slice_indices):
    save_frames(
        tmp_path,
        NOISE_EXPORT.create_frames(1, subdirectory="first"),
        NOISE_EXPORT.create_frames(1, slice_indices, subdirectory="second"),
    )
    (record,) = assert_contains_cines(tmp_path, FIRST_CINE)
    assert record.flags == ()
    assert "duplicates" in record.skipped_series[0]


OTHER_SERIES = {
    "a T1 map": (
        lambda frame: {
            "InversionTime": 100 + 400 * frame["phase_index"],
            "TriggerTime": 700 + frame["phase_index"] % 2,
        },
        "inversion",
    ),
    "a T2 map": (lambda frame: {"EchoTime": 1 + 20 * frame["phase_index"], "TriggerTime": 700}, "trigger times"),
    "a Look-Locker scout": (lambda frame: {"ScanningSequence": ["GR", "IR"]}, "inversion"),
    "perfusion": (lambda frame: {"TriggerTime": 200 + 900 * frame["phase_index"]}, "trigger times"),
    "phase images": (lambda frame: {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "not a magnitude"),
    "tagging": (lambda frame: {"SeriesDescription": "sa_tag_grid"}, "tagging"),
    "late enhancement": (
        lambda frame: not frame["phase_index"] and {"TriggerTime": 650, "SeriesDescription": "x"},
        "not a cine",
    ),
}


@pytest.mark.parametrize("slice_indices", [range(2, 5), range(6)])
@pytest.mark.parametrize("other", OTHER_SERIES)
def test_other_series_at_the_cines_positions_are_named_and_skipped(tmp_path, other, slice_indices):
    edit_frame, reason = OTHER_SERIES[other]
    save_frames(
        tmp_path,
        NOISE_EXPORT.create_frames(1),
        [
            frame | edit_frame(frame)
            for frame in NOISE_EXPORT.create_frames(14, slice_indices, SECOND_CINE)
            if edit_frame(frame)
        ],
    )
    (record,) = assert_contains_cines(tmp_path, FIRST_CINE)
    ((line,), flags) = record.skipped_series, record.flags
    assert (line.startswith("series 14"), reason in line, flags) == (True, True, ())


def test_each_bundle_selects_its_protocols_series(tmp_path):
    volume = CineExport(create_noise(3, (20, 24, 40, 1)), (1.5, 1.5, 1.5), (1, 0, 0, 0, 1, 0))
    save_frames(
        tmp_path,
        NOISE_EXPORT.create_frames(1),
        volume.create_frames(2, SliceThickness=1.5, SeriesDescription="whole heart"),
    )
    assert "series 2" in assert_contains_cines(tmp_path, FIRST_CINE)[0].skipped_series[0]
    (record,) = find_scans(tmp_path, "axial")
    assert np.array_equal(read_scan(record.source).voxels, volume.cine)
    assert "series 1" in record.skipped_series[0]
    assert find_scans(tmp_path, "echo") == []


def test_objects_that_are_not_images_are_skipped_by_their_class(mri_run, segment, tmp_path):
    save_frames(tmp_path / "in", PHANTOM_EXPORT.create_frames(1))
    for name, sop_class in {
        "XX_0001": RawDataStorage,
        "INDEX": MediaStorageDirectoryStorage,
        "PS_1": "1.3.46.670589.11.0.0.12.2",
    }.items():
        content = saving.create_dataset(Modality="MR")
        content.file_meta = FileMetaDataset()
        content.file_meta.update({"MediaStorageSOPClassUID": sop_class, "MediaStorageSOPInstanceUID": generate_uid()})
        content.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        content.save_as(tmp_path / "in" / name, enforce_file_format=True)
    assert len(segment(mri_run)) == 1
    assert "Skipped 3 DICOM files" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("split_axis", ["slice", "trigger time"])
def test_a_cine_in_many_nifti_files_is_one_row_and_masks_match_the_files(mri_run, segment, tmp_path, split_axis):
    if split_axis == "slice":
        parts = {
            f"cine_{slice_index + 7}": (slice(slice_index, slice_index + 1), slice(None)) for slice_index in range(6)
        }
    else:
        parts = {f"SA_501{f'_t{34 * phase}' * bool(phase)}": (slice(None), phase) for phase in range(4)}
    for name, part in parts.items():
        PHANTOM_EXPORT.save_nifti_part(tmp_path / f"in/p/{name}.nii.gz", *part)
    PHANTOM_EXPORT.save_nifti_part(tmp_path / "in/whole.nii.gz")
    joined, whole = segment(mri_run).values()
    assert float(joined["lv_ef_percent"]) == float(whole["lv_ef_percent"])
    mask = read_voxels(tmp_path / "out/whole_seg.nii.gz")
    for name, part in parts.items():
        file_mask = nib.load(tmp_path / f"out/p/{name}_seg.nii.gz")
        assert np.array_equal(file_mask.dataobj, mask[:, :, *part])
        assert np.array_equal(file_mask.affine, nib.load(tmp_path / f"in/p/{name}.nii.gz").affine)

    name, part = next(iter(parts.items()))
    PHANTOM_EXPORT.save_nifti_part(tmp_path / f"out/p/{name}_seg.nii.gz", *part, cine=CINE_LABELS)
    mask[:, :, *part] = CINE_LABELS[:, :, *part]
    edv = (mask[..., 0] == 3).sum() * np.prod(SPACING) / 1000
    assert float(next(iter(segment(mri_run).values()))["lv_edv_ml"]) == pytest.approx(edv, abs=0.02)


def test_files_of_one_cine_are_one_patient_in_training_and_keep_their_labels(tmp_path):
    for slice_index in range(6):
        NOISE_EXPORT.save_nifti_part(tmp_path / f"images/cine_{slice_index}.nii", slice(slice_index, slice_index + 1))
    NOISE_EXPORT.save_nifti_part(tmp_path / "labels/cine_4.nii", slice(4, 5))
    catalogue, split = split_data_set(tmp_path)
    assert [bool(record.label_path) for record in catalogue.scans] == [False] * 4 + [True, False]
    assert split.patients["train"] == ["cine_0"]


def test_nifti_files_that_only_have_equal_geometry_are_not_joined(tmp_path):
    for series_number in range(3):
        NOISE_EXPORT.save_nifti_part(
            tmp_path / f"slice{series_number}.nii", slice(0, 1), cine=create_noise(series_number)
        )
        NOISE_EXPORT.save_nifti_part(
            tmp_path / f"scan_t{series_number}.nii", phases=0, cine=create_noise(series_number)
        )
        NOISE_EXPORT.save_nifti_part(
            tmp_path / f"cine{series_number}.nii", slice(0, 2 + 2 * series_number), cine=create_noise(series_number)
        )
    assert len(find_scans(tmp_path)) == 9


@require_program("dcm2niix")
def test_a_dcm2niix_conversion_gives_the_same_scan_as_its_dicom(tmp_path):
    corrupted_cine = FIRST_CINE.copy()
    corrupted_cine[:, :, 2] = 7
    long_axis = CineExport(SECOND_CINE, NOISE_EXPORT.spacing, (1, 0, 0, 0, 0, 1)).create_frames(
        2, range(3), SeriesDescription="cine 4ch"
    )
    mapping = [
        frame | OTHER_SERIES["a T1 map"][0](frame) for frame in NOISE_EXPORT.create_frames(9, range(2, 5), SECOND_CINE)
    ]
    save_frames(
        tmp_path / "dicom",
        long_axis,
        NOISE_EXPORT.create_frames(3, range(4), corrupted_cine),
        NOISE_EXPORT.create_frames(4, [4, 5]),
        NOISE_EXPORT.create_frames(5, [2]),
        mapping,
    )
    (tmp_path / "nifti").mkdir()
    subprocess.run(["dcm2niix", "-o", tmp_path / "nifti", tmp_path / "dicom"], check=True, capture_output=True)
    (record,) = find_scans(tmp_path / "nifti")
    scan, expected = read_scan(record.source), read_scan(find_scans(tmp_path / "dicom")[0].source)
    assert np.array_equal(scan.align_voxels(expected), FIRST_CINE)
    assert has_flag(record.flags, REPEATED_ACQUISITION)
    assert len(record.skipped_series) == 2


def test_itks_five_axes_are_a_cine(mri_run, segment, tmp_path):
    (tmp_path / "in").mkdir()
    image = sitk.GetImageFromArray(CINE.transpose(2, 1, 0, 3), isVector=True)
    image.SetSpacing(SPACING)
    sitk.WriteImage(image, tmp_path / "in/cine.nii.gz")
    assert segment(mri_run)["cine"]["lv_ef_percent"]
    assert compute_dice(read_voxels(tmp_path / "out/cine_seg.nii.gz"), CINE_LABELS[:, :, :, None]) > 0.85


@pytest.mark.parametrize(("unit", "scale"), [("mm", 1), ("cm", 10), ("m", 1000)])
@pytest.mark.parametrize(("axis_kind", "axis"), [("time", 3), ("list", 0)])
def test_nrrd_is_read_in_its_space_units_with_time_on_any_axis(tmp_path, unit, scale, axis_kind, axis):
    directions = np.insert(NOISE_EXPORT.affine[:3, :3].T / scale, axis, np.nan, axis=0)
    header = {"space": "right-anterior-superior", "space directions": directions, "space units": [unit] * 3}
    header |= {
        "kinds": np.insert(["domain"] * 3, axis, axis_kind).tolist(),
        "space origin": NOISE_EXPORT.affine[:3, 3] / scale,
    }
    nrrd.write(str(tmp_path / "cine.nrrd"), np.moveaxis(FIRST_CINE, 3, axis), header)
    assert_contains_cines(tmp_path, FIRST_CINE)


def test_a_missing_slice_between_two_series_is_refused(tmp_path):
    save_frames(tmp_path, NOISE_EXPORT.create_frames(1, range(3)), NOISE_EXPORT.create_frames(2, [4, 5]))
    with expect_error("unevenly spaced"):
        read_scan(find_scans(tmp_path)[0].source)


def test_a_cohort_in_one_directory_is_listed_without_reading_any_scan_twice(tmp_path, monkeypatch):
    read_paths, read_frames = [], stack_assembly.read_file_frames
    monkeypatch.setattr(
        stack_assembly, "read_file_frames", lambda path: (read_paths.append(path), read_frames(path))[1]
    )
    for series_number in range(30):
        NOISE_EXPORT.save_nifti_part(
            tmp_path / f"no_sidecar/{series_number}.nii",
            slice(0, 1 + series_number % 2),
            cine=create_noise(series_number),
        )
        NOISE_EXPORT.save_nifti_part(tmp_path / f"sidecar/{series_number}.nii", cine=create_noise(series_number))
        (tmp_path / f"sidecar/{series_number}.json").write_text('{"Modality": "MR"}')
    assert len(find_scans(tmp_path)) == 60
    assert len(read_paths) == len(set(read_paths)) <= 30
