"""MONAI's inference contract: `preprocessing`, `inferer` and `postprocessing`, without and with the command."""

import json

import monai.bundle
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, decollate_batch, list_data_collate
from monai.engines import SupervisedEvaluator
from monai.transforms import Compose, SaveImaged, SpatialResample

from sshnn_components import phantoms
from sshnn_components.errors import InputError
from sshnn_components.files import read_json
from sshnn_components.io import read_scan
from sshnn_components.migrations.inference_config import add_processing_sections
from sshnn_components.migrations.run import upgrade_config
from tests import sample_scans, saving
from tests.commands import BUNDLES, compute_dice, expect_error, get_config_paths, read_voxels
from tests.sample_scans import AFFINE, ECHO_AFFINE, SPACING
from tests.saving import save_nifti
from tests.stored import STORED

CINE, CLIP = sample_scans.CINE[..., :3], sample_scans.CLIP[..., :3]
#: Axes that are permuted and reversed, so that a mapping that ignores the orientation fails.
OBLIQUE_AFFINE = np.array([[0, 1.8, 0, 5], [-1.8, 0, 0, 7], [0, 0, -10, 9], [0, 0, 0, 1]])
SCANS = {
    "echo frame": ("camus_retrain", CLIP[..., 0], ECHO_AFFINE),
    "echo clip": ("camus_retrain", CLIP, ECHO_AFFINE),
    "stack": ("acdc_ssl", CINE[..., 0], OBLIQUE_AFFINE),
    "cine": ("acdc_ssl", CINE, OBLIQUE_AFFINE),
    "whole heart": ("mmwhs_ssl", phantoms.create_whole_heart_phantom(0, (30, 28, 20))[0], np.diag([2.2, 2.2, 2.8, 1])),
}


@pytest.fixture
def get_settings(mri_run, echo_run):
    """Return the overrides that give a shipped config small weights that segment the phantoms."""

    def get_settings(bundle):
        if bundle == "mmwhs_ssl":
            return {"bundle_root": str(BUNDLES / bundle), "grid::spacing": 2.2}
        root = mri_run if bundle == "acdc_ssl" else echo_run
        config = read_json(root / "configs/inference.json")
        return {"bundle_root": str(root), "network_def": config["network_def"], "grid": config["grid"]}

    return get_settings


def parse_config(bundle, settings):
    parser = ConfigParser()
    parser.read_config(BUNDLES / bundle / "configs/inference.json")
    parser.update(settings | {"device": "cpu"})
    return parser


def load_components(bundle, settings):
    parser = parse_config(bundle, settings)
    components = [parser.get_parsed_content(n) for n in ("preprocessing", "inferer", "postprocessing", "network_def")]
    components[-1].load_state_dict(torch.load(f"{settings['bundle_root']}/models/model.pt"))
    return components


def predict_item(components, image):
    preprocessing, inferer, postprocessing, network_def = components
    batch = list_data_collate([preprocessing({"image": image})])
    batch["pred"] = inferer(batch["image"], network_def)
    return postprocessing(decollate_batch(batch)[0])


def run_command(bundle, settings, path, overlay=None):
    overlay_path, output_directory = path.with_name("overlay.json"), path.parent / "out"
    overlay_path.write_text(json.dumps(settings | (overlay or {})))
    paths = {"dataset_dir": str(path), "output_dir": str(output_directory), "bundle_root": settings["bundle_root"]}
    monai.bundle.run(config_file=[*get_config_paths(bundle, "inference"), str(overlay_path)], device="cpu", **paths)
    return output_directory / "scan_seg.nii.gz"


@pytest.mark.parametrize("name", SCANS)
def test_config_parser_and_supervised_evaluator_give_the_command_mask(name, get_settings, tmp_path):
    bundle, array, affine = SCANS[name]
    settings, path = get_settings(bundle), save_nifti(tmp_path / "scan.nii.gz", array, affine)
    expected = read_voxels(run_command(bundle, settings, path))
    assert len(np.unique(expected)) > 2
    _, inferer, postprocessing, network = components = load_components(bundle, settings)

    mask = predict_item(components, str(path))["pred"]
    assert np.array_equal(mask, np.moveaxis(expected, 3, 0) if array.ndim == 4 else expected[None])
    np.testing.assert_allclose(mask.affine, affine, atol=1e-5)

    loader = DataLoader(parse_config(bundle, settings | {"dataset_dir": str(path)}).get_parsed_content("dataset"))
    writer = SaveImaged("pred", output_dir=tmp_path, output_postfix="monai", separate_folder=False, print_log=False)
    SupervisedEvaluator("cpu", loader, network, inferer=inferer, postprocessing=Compose([postprocessing, writer])).run()
    assert np.array_equal(read_voxels(tmp_path / "scan_monai.nii.gz"), expected)


def test_unbatched_calls_as_in_monai_label_give_the_same_mask(get_settings, tmp_path):
    path = save_nifti(tmp_path / "scan.nii.gz", CINE[..., 0], OBLIQUE_AFFINE)
    preprocessing, inferer, postprocessing, network = components = load_components("acdc_ssl", get_settings("acdc_ssl"))
    item = {"image": str(path), "device": "cpu"}
    for transform in preprocessing.transforms:
        item = transform(item)
    item["pred"] = inferer(item["image"][None].to("cpu"), network)[0]
    for transform in postprocessing.transforms:
        item = transform(item)
    assert torch.equal(item["pred"], predict_item(components, path)["pred"])
    assert not np.any(np.not_equal(item["pred"].shape[1:], item["image"].meta["spatial_shape"]))  # as in its Restored


def test_dicom_directory_is_loaded_if_it_holds_one_scan(get_settings, tmp_path):
    components = load_components("acdc_ssl", get_settings("acdc_ssl"))
    saving.save_cine_dicom(tmp_path / "in/a", CINE, SPACING)
    path = save_nifti(tmp_path / "in/scan.nii.gz", CINE, AFFINE)
    assert torch.equal(predict_item(components, tmp_path / "in/a")["pred"], predict_item(components, path)["pred"])
    with expect_error("exactly one scan", "holds 2"):
        predict_item(components, tmp_path / "in")


@pytest.mark.parametrize("name", ["stack", "whole heart", "echo frame"])
def test_working_grid_affine_locates_each_voxel(name, get_settings, tmp_path):
    bundle, array, affine = SCANS[name]
    path = save_nifti(tmp_path / "scan.nii.gz", array, affine)
    image = load_components(bundle, get_settings(bundle))[0]({"image": path})["image"]
    original = monai.data.MetaTensor(np.atleast_3d(array)[None].astype(np.float32), torch.tensor(affine))
    expected = SpatialResample()(original, image.affine, image.shape[1:])
    assert np.corrcoef(image.ravel(), expected.ravel())[0, 1] > 0.95


def test_overlay_transforms_change_the_command_mask(get_settings, tmp_path):
    settings, path = get_settings("acdc_ssl"), save_nifti(tmp_path / "scan.nii.gz", CINE, OBLIQUE_AFFINE)
    original = read_voxels(run_command("acdc_ssl", settings, path))
    merge = {"_target_": "MapLabelValued", "keys": "pred", "orig_labels": [2], "target_labels": [3]}
    merged = read_voxels(run_command("acdc_ssl", settings, path, {"+postprocessing::transforms": [merge]}))
    assert np.array_equal(merged, np.where(original == 2, 3, original))
    assert (original == 2).any()
    erase = {"_target_": "Lambdad", "keys": "image", "func": "$lambda image: image * 0"}
    assert not read_voxels(run_command("acdc_ssl", settings, path, {"+preprocessing::transforms": [erase]})).any()


def test_added_spatial_transform_is_inverted_by_invertd(get_settings, tmp_path):
    scan = read_scan(save_nifti(tmp_path / "scan.nii.gz", CINE, OBLIQUE_AFFINE))
    settings = get_settings("acdc_ssl") | {"inferer::min_roi_size": 0}  # the ROI depends on the order of the slices
    expected = parse_config("acdc_ssl", settings).get_parsed_content("segmenter")(scan).classes
    parser = parse_config("acdc_ssl", settings)
    parser["preprocessing::transforms"] += [{"_target_": "Flipd", "keys": "image", "spatial_axis": 0}]
    invert = {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"}
    parser["postprocessing::transforms"] = [invert, *parser["postprocessing::transforms"]]
    segmenter = parser.get_parsed_content("segmenter")
    segmenter.load_model()
    assert compute_dice(segmenter(scan).classes, expected) > 0.99


@pytest.mark.parametrize(
    ("section", "index", "transform", "message"),
    [
        ("postprocessing", 2, {"_target_": "ShiftIntensityd", "keys": "pred", "offset": 9}, "label values"),
        ("postprocessing", 2, {"_target_": "AsDiscreted", "keys": "pred", "to_onehot": 4}, "one channel"),
        ("preprocessing", 1, {"_target_": "Flipd", "keys": "image", "spatial_axis": 0}, "must follow ToWorkingGridd"),
        ("preprocessing", 2, {"_target_": "BorderPadd", "keys": "image", "spatial_border": 1}, "Invertd"),
    ],
)
def test_transform_that_breaks_the_mask_raises_input_error(section, index, transform, message, get_settings, tmp_path):
    parser = parse_config("acdc_ssl", get_settings("acdc_ssl"))
    parser[f"{section}::transforms"].insert(index, transform)
    scan = read_scan(save_nifti(tmp_path / "scan.nii.gz", CINE[..., 0], OBLIQUE_AFFINE))
    with pytest.raises(InputError, match=message):
        parser.get_parsed_content("segmenter")(scan)


@pytest.mark.parametrize("name", ["echo clip", "cine"])
def test_probabilities_are_on_the_file_grid(name, get_settings, tmp_path):
    bundle, array, affine = SCANS[name]
    segmenter = parse_config(bundle, get_settings(bundle)).get_parsed_content("segmenter")
    scan = read_scan(save_nifti(tmp_path / "scan.nii.gz", array, affine))
    segmentation = segmenter(scan, return_probabilities=True)
    assert segmentation.probabilities.shape == (4, *scan.voxels.shape)
    np.testing.assert_allclose(segmentation.probabilities.sum(axis=0), 1, atol=1e-4)
    assert compute_dice(segmentation.probabilities.argmax(axis=0), segmentation.classes) > 0.9999
    assert segmenter(scan).probabilities is None


def test_long_clip_is_postprocessed_before_all_frames_are_predicted(get_settings, tmp_path):
    settings, events = get_settings("camus_retrain"), []
    segmenter = parse_config("camus_retrain", settings).get_parsed_content("segmenter")
    segmenter.model.register_forward_hook(lambda _, inputs, output: events.append(len(output)))
    segmenter.postprocessing = Compose([segmenter.postprocessing, lambda item: events.append(-1) or item])
    segmenter(read_scan(save_nifti(tmp_path / "scan.nii", np.tile(CLIP, 100), SCANS["echo clip"][2])))
    pending_frame_counts = np.cumsum(events)
    assert events.count(-1) == 300
    assert pending_frame_counts.max() < 100


def test_fingerprint_follows_settings_and_not_python_names(get_settings):
    settings = get_settings("acdc_ssl")

    def get_fingerprint(overrides, transforms=()):
        parser = parse_config("acdc_ssl", json.loads(json.dumps(settings)) | overrides)
        parser["postprocessing::transforms"] += transforms
        return parser.get_parsed_content("segmenter").fingerprint

    original = get_fingerprint({})
    lambdas = [{"_target_": "Lambdad", "keys": "pred", "func": f"$lambda mask: mask * (mask > {n})"} for n in (1, 2)]
    changed = [get_fingerprint(change) for change in ({"inferer::views": 1}, {"grid::spacing": 2.0})]
    changed += [get_fingerprint({}, [transform]) for transform in lambdas]
    assert len({original, *changed}) == 5
    assert get_fingerprint({}, lambdas[:1]) == changed[2]

    segmenter = parse_config("acdc_ssl", settings).get_parsed_content("segmenter")
    parts = [segmenter.grid, segmenter.inferer, segmenter.anatomy, segmenter.network, segmenter.training_statistics]
    for part in [*parts, *segmenter.preprocessing.transforms, *segmenter.postprocessing.transforms]:
        renamed_class = type("Renamed", (type(part),), {"__repr__": lambda _: "renamed"})
        object.__setattr__(part, "__class__", renamed_class)
    assert segmenter.fingerprint == original


@pytest.mark.parametrize("step", ["inference", "evaluate"])
def test_migration_adds_the_shipped_processing_sections(step):
    stored = read_json(path := STORED / f"format_1/configs/{step}.json")
    shipped = read_json(BUNDLES / f"acdc_ssl/configs/{step}.json")
    migrated = upgrade_config(stored, read_json(path.with_name("metadata.json")))
    for name in (
        "preprocessing",
        "postprocessing",
        "segmenter",
        *(["dataset", "series"] if step == "inference" else []),
    ):
        assert migrated[name] == shipped[name]
    assert add_processing_sections(migrated) == migrated
    assert "preprocessing" not in stored
