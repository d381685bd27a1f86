"""Discovering, pairing, splitting and checking data sets."""

import json
import pickle
import shutil

import nibabel as nib
import numpy as np
import pytest

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.discovery import choose_anatomy
from sshnn_components.discovery.scan_record import read_info_file
from sshnn_components.transforms import Grid
from tests import saving
from tests.commands import expect_error
from tests.sample_scans import MRI_ANATOMY
from tests.saving import LPS, save_nifti

AFFINE = LPS @ np.diag([3.6, 3.6, 10, 1])
IMAGE, LABELS = phantoms.create_short_axis_phantom(0, (40, 44, 3), (3.6, 3.6, 10))(0)


def create_training_dataset(root, anatomy=MRI_ANATOMY, protocol="short_axis", **settings):
    return TrainingDataset(root, anatomy, Grid(protocol, size=32, spacing=3.6), **settings)


def touch_files(root, *names):
    """Create empty files, which suffice because splitting reads only names."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def create_custom_dataset(root, labelled, unlabelled=0):
    names = [f"s{patient_number:03}" for patient_number in range(labelled + unlabelled)]
    return touch_files(root, *(f"images/{n}.nii.gz" for n in names), *(f"labels/{n}.nii.gz" for n in names[:labelled]))


def create_acdc_layout(root, patient_numbers, directory="training"):
    stems = [
        f"{directory}/patient{patient_number:03}/patient{patient_number:03}_frame01"
        for patient_number in patient_numbers
    ]
    return touch_files(root, *(stem + suffix for stem in stems for suffix in (".nii.gz", "_gt.nii.gz")))


def find_pairs(root):
    catalogue, _ = split_data_set(root)
    assert catalogue.errors == []
    return {s.name: (s.patient, s.label_path and s.label_path.relative_to(root).as_posix()) for s in catalogue.scans}


@pytest.mark.parametrize(
    ("image", "label", "patient"),
    [
        ("images/a.nii.gz", "labels/a.nrrd", "a"),
        ("Images/A_ED.nii.gz", "Labels/a_ed_gt.nii", "A"),
        ("images/p1/cine.nii.gz", "labels/p1/cine_seg.nii.gz", "p1"),
        ("images/p1/x.nii.gz", "labels/x_seg.seg.nrrd", "p1"),
        ("imagesTr/heart_07_0000.nii.gz", "labelsTr/heart_07.nii.gz", "heart_07"),
        ("p1/image.mha", "p1/label.mha", "p1"),
        ("MM-WHS/mr_train/mr_train_1001_image.nii.gz", "MM-WHS/mr_train/mr_train_1001_label.nii.gz", "mr_train_1001"),
        (
            "training/patient0001/patient0001_2CH_ED.mhd",
            "training/patient0001/patient0001_2CH_ED_gt.mhd",
            "patient0001",
        ),
    ],
)
def test_labels_are_matched_by_name(tmp_path, image, label, patient):
    touch_files(tmp_path, image, label, "images/0 sorts first.nii.gz", "images/earlier_seg.nii.gz")
    assert find_pairs(tmp_path) == {
        image.split(".")[0]: (patient, label),
        "images/0 sorts first": ("0 sorts first", None),
    }


def test_acdc_uses_the_literatures_split_and_holds_out_the_testing_directory(tmp_path):
    create_acdc_layout(create_acdc_layout(tmp_path, range(1, 101)), range(101, 151), "testing")
    _, split = split_data_set(tmp_path, labelled=3)
    assert [len(patients) for patients in split.patients.values()] == [70, 10, 20, 50]
    assert split.labelled == ["patient038", "patient050", "patient099"]
    assert [len(split_data_set(tmp_path, labelled)[1].labelled) for labelled in (1, 0.1, 1.0)] == [1, 7, 70]
    tests = [split_data_set(tmp_path, fold=fold)[1].patients["test"] for fold in range(1, 6)]
    assert sorted(patient for test in tests for patient in test) == [
        f"patient{patient_number:03}" for patient_number in range(1, 101)
    ]


def test_a_published_set_with_patients_missing_keeps_its_splits_and_adds_a_note(tmp_path):
    catalogue, split = split_data_set(create_acdc_layout(tmp_path, [1, 2, 3]))
    assert split.patients == {
        "train": ["patient003"],
        "validation": ["patient002"],
        "test": ["patient001"],
        "testing": [],
    }
    assert "97 of ACDC's patients are missing" in catalogue.notes[0]


def test_camus_folds_are_disjoint_and_fold_5_is_the_published_split(camus):
    published = split_data_set(camus)[1].patients
    folds = [split_data_set(camus, fold=fold)[1].patients for fold in range(1, 11)]
    assert folds[4] == published
    for fold, next_fold in zip(folds, [*folds[1:], folds[0]], strict=True):
        assert sorted(p for patients in fold.values() for p in patients) == [f"patient{n:04}" for n in range(1, 11)]
        assert fold["validation"] == next_fold["test"]
    with expect_error("from 1 to 10"):
        split_data_set(camus, fold=11)


def test_the_training_pool_excludes_held_out_patients_and_its_halves_are_disjoint(camus):
    dataset = create_training_dataset(camus, protocol="echo", labelled=3)
    first, second = (
        {v.patient for v in half.labelled + half.unlabelled} for half in dataset.pool.split_in_half(seed=0)
    )
    assert not first & second
    assert first | second == set(dataset.split.patients["train"])
    assert {volume.patient for volume in dataset.validation} == set(dataset.split.patients["validation"])
    # Each view has ED, ES and three frames between them.
    assert (len(dataset.pool.labelled), len(dataset.pool.unlabelled)) == (3 * 2 * 2, 8 * 2 * 3 + 5 * 2 * 2)
    assert len(create_training_dataset(camus, protocol="echo", labelled=3, unlabelled_ratio=2).pool.unlabelled) == 24
    assert np.array_equal(pickle.loads(pickle.dumps(dataset)).pool.labelled[0].images, dataset.pool.labelled[0].images)


@pytest.mark.parametrize(("labelled", "validation_count"), [(1, 0), (5, 0), (9, 0), (10, 2), (20, 4)])
def test_a_fifth_of_labelled_patients_validate_if_there_are_ten_or_more(tmp_path, labelled, validation_count):
    _, split = split_data_set(create_custom_dataset(tmp_path, labelled, 100 - labelled))
    assert (len(split.patients["validation"]), len(split.labelled)) == (validation_count, labelled - validation_count)
    assert len(split.patients["train"]) == 100 - validation_count


def test_folds_of_five_labelled_patients_test_each_once(tmp_path):
    create_custom_dataset(tmp_path, 5, 10)
    tests = [split_data_set(tmp_path, fold=fold)[1].patients["test"] for fold in range(1, 6)]
    assert sorted(tests) == [[f"s{patient_number:03}"] for patient_number in range(5)]


@pytest.mark.parametrize("labelled", [0, -1, 1.5, "7", True])
def test_an_invalid_label_budget_is_refused(tmp_path, labelled):
    with expect_error("labelled must be"):
        split_data_set(create_custom_dataset(tmp_path, 3), labelled)


def test_every_error_is_listed_at_once(tmp_path):
    for name in ("good", "shifted", "cropped", "odd", "truncated", "twice"):
        save_nifti(tmp_path / f"imagesTr/{name}.nii.gz", IMAGE, AFFINE)
    save_nifti(tmp_path / "imagesTs/twice.nii.gz", IMAGE, AFFINE)
    (tmp_path / "imagesTr/truncated.nii.gz").write_bytes((tmp_path / "imagesTr/truncated.nii.gz").read_bytes()[:900])
    for name, labels in {"good": LABELS, "orphan": LABELS, "cropped": LABELS[1:], "odd": LABELS * 7}.items():
        save_nifti(tmp_path / f"labelsTr/{name}.nii.gz", labels, AFFINE)
    save_nifti(tmp_path / "labelsTr/shifted.nii.gz", LABELS, AFFINE + np.eye(4, k=3) * 5)
    with expect_error(
        "orphan.nii.gz: a label with no image",
        "shifted.nii.gz: the label is on another grid",
        "cropped.nii.gz: the label is on another grid",
        "odd.nii.gz: unknown label value 7, 14, 21",
        "truncated.nii.gz: it is unreadable",
        "twice is in two splits",
    ):
        create_training_dataset(tmp_path).format_summary()


def test_labels_as_tools_save_them_equal_the_clean_one(tmp_path):
    order = np.array([[1, -1], [0, 1], [2, -1]])
    variants = {
        "clean": (LABELS, AFFINE),
        "float": (LABELS + np.float32(1e-5), AFFINE),
        "rounded": (LABELS, AFFINE + 1e-6 * np.eye(4)[:, ::-1] * [[1], [1], [1], [0]]),
        "flipped": (nib.apply_orientation(LABELS, order), AFFINE @ nib.orientations.inv_ornt_aff(order, LABELS.shape)),
    }
    for name, (labels, affine) in variants.items():
        save_nifti(tmp_path / f"images/{name}.nii.gz", IMAGE, AFFINE)
        save_nifti(tmp_path / f"labels/{name}.nii.gz", labels, affine)
    saving.save_cine_dicom(tmp_path / "images/dicom", IMAGE[..., None], (3.6, 3.6, 10))
    saving.save_itk(tmp_path / "labels/dicom_series5_seg.nrrd", LABELS, (3.6, 3.6, 10))
    volumes = create_training_dataset(tmp_path).pool.labelled
    assert len(volumes) == 5
    for volume in volumes:
        assert np.array_equal(volume.labels, LABELS.T)


def test_a_cines_frames_without_foreground_are_unlabelled(tmp_path):
    labels = np.zeros((*LABELS.shape, 4), np.uint8)
    labels[:, :, 0, 2] = LABELS[:, :, 0]
    save_nifti(tmp_path / "images/a.nii.gz", np.stack([IMAGE] * 4, axis=-1), AFFINE)
    save_nifti(tmp_path / "labels/a.nii.gz", labels, AFFINE)
    dataset = create_training_dataset(tmp_path)
    assert [[v.frame_index for v in volumes] for volumes in (dataset.pool.labelled, dataset.pool.unlabelled)] == [
        [2],
        [0, 1, 3],
    ]
    assert "3 labelled, 9 unlabelled" in dataset.format_summary()[1]


def test_the_cache_is_keyed_by_content(tmp_path):
    save_nifti(tmp_path / "images/a.nii.gz", IMAGE, AFFINE)
    for labels in (LABELS, LABELS[::-1]):
        save_nifti(tmp_path / "labels/a.nii.gz", labels, AFFINE)
        assert np.array_equal(create_training_dataset(tmp_path).pool.labelled[0].labels, labels.T)


def test_mmwhs_reads_its_label_values_their_alias_and_any_orientation(tmp_path):
    image, labels = phantoms.create_whole_heart_phantom(0)
    affine, values = np.diag([2.2, 2.2, 2.8, 1]), dict(zip("abcdefg", phantoms.WHOLE_HEART_VALUES, strict=True))
    for patient_number, order in {
        1001: [[0, 1], [1, 1], [2, 1]],
        1010: [[0, -1], [2, 1], [1, -1]],
        1011: [[2, 1], [0, -1], [1, 1]],
    }.items():
        aliased_labels = np.where((labels == 420) & (image % 2 == 0) & (patient_number == 1010), 421, labels).astype(
            np.uint16
        )
        reoriented_affine = affine @ nib.orientations.inv_ornt_aff(np.array(order), image.shape)
        for role, array in (("image", image.astype(np.uint16)), ("label", aliased_labels)):
            path = tmp_path / f"mr_train/mr_train_{patient_number}_{role}.nii.gz"
            save_nifti(
                path,
                nib.apply_orientation(array, order),
                reoriented_affine,
                lambda i: (i.set_qform(i.affine, 1), i.set_sform(None, 0)),
            )
    touch_files(
        tmp_path,
        "ct_train/ct_train_1001_image.nii.gz",
        "ct_train/ct_train_1001_label.nii.gz",
        "mr_test/mr_test_2001_image.nii.gz",
    )
    pool = create_training_dataset(tmp_path, choose_anatomy(built_in=values, aliases=[[421, 420]]), "axial").pool
    assert (len(pool.labelled), len(pool.unlabelled)) == (3, 0)
    for volume in pool.labelled:
        assert np.array_equal(volume.labels, pool.labelled[0].labels)
        assert set(np.unique(volume.labels)) == set(range(8))
    assert split_data_set(tmp_path, modality="ct")[1].labelled == ["ct_train_1001"]


CSV_LIST = """image,label,patient,split
scans/a.nii.gz,annotations/1.nii.gz,P1,train
scans/b.nii.gz,,P1,
scans/c.nii.gz,annotations/2.nii.gz,P2,test
"""


def split_list(root, content):
    touch_files(
        root, "scans/a.nii.gz", "scans/b.nii.gz", "scans/c.nii.gz", "annotations/1.nii.gz", "annotations/2.nii.gz"
    )
    (root / "My list.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
    catalogue, split = split_data_set(root)
    return catalogue.errors or (find_pairs(root), split.patients)


@pytest.mark.parametrize(
    "content",
    [
        CSV_LIST,
        "\ufeff" + CSV_LIST.replace("\n", "\r\n"),
        CSV_LIST.replace("\n", "\r"),
        "sep=;\n" + CSV_LIST.replace(",", ";"),
        CSV_LIST.replace(",", "\t"),
        CSV_LIST.replace(",", " , ").replace("/", "\\"),
        CSV_LIST.replace("image,label,patient,split", "Image,LABEL,Patient ID,Split").replace("train", "Training"),
        "My study,,,\n,,,\n" + CSV_LIST.replace("\n", ",,\n\n") + ",,,\n",
    ],
)
def test_a_list_saved_by_a_spreadsheet_reads_the_same(tmp_path, content):
    assert split_list(tmp_path, content) == (
        {"scans/a": ("P1", "annotations/1.nii.gz"), "scans/b": ("P1", None), "scans/c": ("P2", "annotations/2.nii.gz")},
        {"train": ["P1"], "validation": [], "test": ["P2"], "testing": []},
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("P2", "p1", "two splits"),
        ("P2", "Ｐ1\N{NO-BREAK SPACE}", "two splits"),
        ("test\n", "holdout\n", "row 4: split 'holdout'"),
        (",,P1", ",,", "row 3: its patient is empty"),
        ("b.nii", "a.nii", "already listed in row 2"),
        ("2.nii", "3.nii", "'annotations/3.nii.gz' does not exist"),
    ],
)
def test_a_lists_invalid_rows_are_reported(tmp_path, old, new, cause):
    assert cause in split_list(tmp_path, CSV_LIST.replace(old, new))[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(CSV_LIST.encode("utf-16"), "not UTF-8"), (CSV_LIST.replace("patient", "pateint"), "mean 'patient'")],
)
def test_an_unreadable_list_is_never_ignored(tmp_path, content, cause):
    with expect_error("My list.CSV", cause):
        split_list(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        {"labels": {"0": "background", "5": "scar", "1": "LV"}, "modality": {"0": "MRI"}},
        {"Labels": {"background": 0, "LV": 1, "scar": "5"}, "channel_names": {"0": "cine"}},
    ],
)
def test_dataset_json_gives_the_structures_unless_the_user_does(tmp_path, content):
    (tmp_path / "Dataset.JSON").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(content, indent=1).replace("\n", "\r\n").encode()
    )
    assert choose_anatomy(None, tmp_path, {"RV": 1}) == Anatomy.from_setting({"LV": 1, "scar": 5})
    assert choose_anatomy({"custom": 2}, tmp_path, {"RV": 1}).names == ["custom"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"labels": {"LV": 1,}}', "not valid JSON"),
        ('{"name": "x"}', '"labels"'),
        ('{"labels": {"heart": [1, 2]}}', "'heart' must have one name"),
        ('{"labels": {"a": 1, "b": 1}}', "used twice"),
        ('{"labels": {"a": 1}, "modality": {"0": "T1", "1": "T2"}}', "several image channels"),
    ],
)
def test_an_invalid_dataset_json_is_named(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with expect_error("dataset.json", cause):
        choose_anatomy(None, tmp_path)


@pytest.mark.parametrize("text", ["ED: 4\nES: 11", "\ufeffed : 04\r\n\r\nGroup: RV\r\nEs=11.0\r\n", "ES\t11\rED;4\r"])
def test_info_files_in_other_spellings_read_the_same(tmp_path, text):
    (tmp_path / "Info.cfg").write_bytes(text.encode())
    assert read_info_file(tmp_path / "Info.cfg")[0] == {"ED": 3, "ES": 10}


@pytest.mark.parametrize(("text", "cause"), [("ED: 0\nES: 3", "from 1"), ("ED: 1\nED: 2", "twice"), ("ED: 1", "both")])
def test_an_invalid_info_file_is_named(acdc, tmp_path, text, cause):
    shutil.copytree(acdc / "training/patient003", tmp_path / "patient003")
    (tmp_path / "patient003/Info.cfg").write_text(text)
    with expect_error("Info.cfg", cause):
        create_training_dataset(tmp_path).format_summary()


@pytest.mark.parametrize("header", ["", "patient,fold\n", "\ufeffPatient;Fold\r\n"])
def test_camus_folds_are_read_with_or_without_their_header(tmp_path, header):
    phantoms.write_camus(tmp_path, 4)
    (tmp_path / "folds.csv").write_text(header + "".join(f"patient000{n},{n}\n" for n in range(1, 5)))
    assert split_data_set(tmp_path, fold=1)[1].patients["test"] == ["patient0001"]
