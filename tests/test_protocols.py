"""Adding a protocol from outside the package, in one module and one config."""

import json
import pickle

import monai.bundle
import numpy as np
import pytest

from sshnn_components import phantoms
from sshnn_components.errors import InputError
from sshnn_components.protocols import create_protocol
from sshnn_components.transforms import Grid
from tests.cines import get_flag_codes
from tests.commands import get_config_paths
from tests.heart_masks import MRI_PROTOCOL
from tests.sample_scans import SPACING, make_cine

OVERLAY = {
    "grid::kind": "tests.single_slice_cine.SingleSliceCine",
    "network_def::widths": [16, 24],
    "batches::crop": 48,
    "batches::labelled_batch_size": 4,
    "grid::spacing": 2.4,
    "max_steps": 150,
}


def test_an_external_protocol_trains_segments_and_stays_in_stored_results(mri_run, segment, tmp_path):
    for seed in range(4):
        for phase, contraction in (("ED", 0), ("ES", 1)):
            for directory, array in zip(
                ("images", "labels"), phantoms.create_short_axis_phantom(seed)(contraction), strict=True
            ):
                phantoms.save_array(tmp_path / f"data/{directory}/p{seed}_{phase}.nii.gz", array[:, :, 2:3], SPACING)
    (tmp_path / "single_slice.json").write_text(json.dumps(OVERLAY))
    monai.bundle.run(
        config_file=[*get_config_paths("acdc_ssl"), str(tmp_path / "single_slice.json")],
        dataset_dir=str(tmp_path / "data"),
        output_dir=str(tmp_path / "run"),
    )

    heart = phantoms.create_short_axis_phantom(100)
    cine = make_cine(heart, [0, 0.5, 1, 0.3])[0]
    phantoms.save_array(tmp_path / "in/slice.nii.gz", cine[:, :, 2:3], SPACING)
    phantoms.save_array(tmp_path / "in/stack.nii.gz", cine[..., 0], SPACING)
    rows = segment(tmp_path / "run")
    ed_area, es_area = (np.count_nonzero(heart(contraction)[1][:, :, 2] == 3) for contraction in (0, 1))
    assert float(rows["slice"]["lv_fac_percent"]) == pytest.approx(100 * (1 - es_area / ed_area), abs=6)
    assert "lv_ef_percent" not in rows["slice"]
    assert (rows["stack"]["lv_fac_percent"], "multiple_slices" in get_flag_codes(rows["stack"])) == ("", True)

    phantoms.save_array(tmp_path / "later/other.nii.gz", cine[..., 0], SPACING)
    later_rows = segment(mri_run, dataset_dir=tmp_path / "later")
    assert later_rows["slice"]["lv_fac_percent"] == rows["slice"]["lv_fac_percent"]
    assert float(later_rows["other"]["lv_volume_ml"]) > 0


@pytest.mark.parametrize("name", ["echo", "short_axis", "axial", OVERLAY["grid::kind"]])
def test_a_protocol_can_be_pickled_for_spawned_workers(name):
    protocol = create_protocol(Grid(name), MRI_PROTOCOL.anatomy)
    assert pickle.loads(pickle.dumps(protocol)).measurements.columns == protocol.measurements.columns


@pytest.mark.parametrize("name", ["shortaxis", "", "tests.single_slice_cine.Missing", "pathlib.Path", "builtins.max"])
def test_a_name_that_is_not_a_protocol_raises_input_error(name):
    with pytest.raises(InputError, match=f"grid::kind must be one of echo, short_axis, axial.*got '{name}'"):
        create_protocol(Grid(name), MRI_PROTOCOL.anatomy)
