"""Matching structures by name."""

import numpy as np
import pytest
import slicerio

from sshnn_components.anatomy import Anatomy, Structure
from sshnn_components.datasets.labels import read_classes
from sshnn_components.io import read_scan
from tests.commands import expect_error
from tests.sample_scans import AFFINE, ECHO_ANATOMY, MRI_ANATOMY
from tests.saving import LPS, save_nifti


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("myocardium", ["Left ventricular myocardium", "LV wall", "LV_Myo", "myocardium of the left ventricle"]),
        ("lv", ["LV", "left ventricle", "Left ventricular cavity", "LV blood pool", "LV-endo"]),
        ("rv", ["right_ventricle", "RV cavity"]),
        ("atrium", ["LA", "Left atrium"]),
        ("right_atrium", ["RA", "right atrium"]),
        ("vessel", ["aorta", "Pulmonary artery", "SVC"]),
        (None, ["left ventricular outflow tract", "left ventricle scar", "right ventricular myocardium", "wall"]),
        (None, ["left atrial appendage", "LV epicardium", "left ventricular"]),
    ],
)
def test_a_name_has_a_role_only_if_the_vocabulary_lists_it(role, names):
    assert [Structure(name, 1).role for name in names] == [role] * len(names)


def test_a_long_name_of_the_myocardium_is_not_remapped_to_the_cavity():
    labels = Anatomy.from_setting({"left ventricle": 1, "left ventricular myocardium": 2, "left ventricle scar": 3})
    assert MRI_ANATOMY.remap_label_values(labels).to_classes(np.arange(4)).tolist() == [0, 3, 2, 0]


def test_a_right_atrium_is_not_remapped_to_the_left_one():
    labels = Anatomy.from_setting({"right atrium": 1, "left atrium": 2})
    assert ECHO_ANATOMY.remap_label_values(labels).to_classes(np.arange(3)).tolist() == [0, 0, 3]


def test_two_synonyms_in_one_anatomy_stay_two_structures():
    labels = Anatomy.from_setting({"LV": 1, "LV cavity": 2})
    assert labels.remap_label_values(labels).to_classes(np.arange(3)).tolist() == [0, 1, 2]
    assert labels.merge_structures(MRI_ANATOMY).names == ["LV", "LV cavity", "RV", "myocardium"]


def read_segments(directory, names):
    voxels = np.arange(18, dtype=np.uint8).reshape(3, 3, 2) % 3
    segments = [{"name": name, "labelValue": value} for value, name in enumerate(names, 1)]
    path = directory / "a.seg.nrrd"
    slicerio.write_segmentation(str(path), {"voxels": voxels, "ijkToLPS": LPS @ AFFINE, "segments": segments})
    save_nifti(directory / "a.nii", voxels, AFFINE)
    return read_classes(path, read_scan(directory / "a.nii"), MRI_ANATOMY).ravel()[:3].tolist()


def test_slicer_segments_are_matched_by_the_vocabulary(tmp_path):
    assert read_segments(tmp_path, ["Left ventricle", "Left ventricular myocardium"]) == [0, 3, 2]


@pytest.mark.parametrize(
    "names",
    [
        ["LV", "left ventricular outflow tract"],
        ["LV", "LV cavity"],
        ["myocardium", "Segment_2"],
        ["LV", "labelled scar"],
    ],
)
def test_slicer_segments_are_never_merged(tmp_path, names):
    with expect_error(repr(names[1])):
        read_segments(tmp_path, names)
