"""Generated scans with their labels, and a check that a mask is independent of the file's encoding."""

import nibabel as nib
import numpy as np
import pytest

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from tests import saving
from tests.commands import compute_dice, read_table, read_voxels, run_bundle
from tests.saving import LPS

MRI_ANATOMY = Anatomy.from_setting({"RV": 1, "myocardium": 2, "LV": 3})
ECHO_ANATOMY = Anatomy.from_setting({"LV": 1, "myocardium": 2, "LA": 3})
SPACING = (1.8, 1.8, 10.0)
AFFINE, ECHO_AFFINE = LPS @ np.diag([*SPACING, 1]), LPS @ np.diag([1.2, 1.2, 1, 1])


def make_cine(heart, contractions=(0, 0.5, 1, 0.08)):
    """Return the images and the labels of the phantom `heart`, with one frame per contraction on the last axis."""
    return tuple(np.stack(layers, axis=-1) for layers in zip(*map(heart, contractions), strict=True))


CINE, CINE_LABELS = make_cine(phantoms.create_short_axis_phantom(100))
CLIP, CLIP_LABELS = make_cine(phantoms.create_echo_phantom(1000), (0, 0.5, 1, 0))


def check_encodings(bundle, tmp_path, cine, spacing):
    encodings = saving.save_all_variants(tmp_path / "in", cine, spacing)
    input_contents = {path: path.read_bytes() for path in (tmp_path / "in").rglob("*") if path.is_file()}
    run_bundle(bundle, "inference", dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    assert input_contents == {path: path.read_bytes() for path in (tmp_path / "in").rglob("*") if path.is_file()}
    masks = {
        path.relative_to(tmp_path / "out").as_posix()[:-11]: path for path in (tmp_path / "out").rglob("*_seg.nii.gz")
    }
    assert set(masks) == set(encodings)
    reference_mask = read_voxels(masks["clean"])
    scores = {
        name: compute_dice(restore_orientation(read_voxels(masks[name])), reference_mask)
        for name, (_, restore_orientation) in encodings.items()
    }
    assert {name: score for name, score in scores.items() if score < encodings[name][0]} == {}

    for path in (tmp_path / "in").glob("*.nii*"):
        image, mask = nib.load(path).header, nib.load(masks[path.name.split(".")[0]]).header
        for field in ("dim", "pixdim", "xyzt_units", "sform_code", "qform_code", "srow_x", "srow_z", "quatern_b"):
            assert np.array_equal(image[field], mask[field]), (path.name, field)
        assert mask.get_data_dtype() == np.uint8
    # Each volume is checked against its own mask, since a rotated header can change an uncertain slice.
    counts = [
        (restore_orientation(read_voxels(masks[name])) == 3).sum()
        for name, (_, restore_orientation) in encodings.items()
    ]
    reported = [float(row["lv_volume_ml"]) for row in read_table(tmp_path / "out/measurements.csv")]
    assert sorted(reported) == pytest.approx(np.sort(counts) * np.prod(spacing) / 1000, rel=0.001)
    return reference_mask
