"""The bundles as MONAI sees them: configs, overlays, the demo and export."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import monai.bundle
import pytest
import torch
import yaml
from monai.bundle import ConfigWorkflow, create_workflow

from sshnn_components import __version__
from sshnn_components.files import read_json
from sshnn_components.workflows import load_bundle
from tests.commands import (
    BUNDLES,
    TINY_SETTINGS,
    expect_error,
    get_config_paths,
    read_voxels,
    read_weights,
    run_bundle,
    run_subprocess,
)

BUNDLE_NAMES = ["camus_search", "camus_retrain", "acdc_ssl", "mmwhs_ssl"]
OVERLAYS = [
    (path.parts[-3], path.stem)
    for path in sorted(BUNDLES.glob("*/configs/*.json"))
    if path.stem not in ("train", "evaluate", "inference", "metadata")
]


@pytest.mark.parametrize("bundle", BUNDLE_NAMES)
@pytest.mark.parametrize(("step", "workflow_type"), [("train", "train"), ("evaluate", "infer"), ("inference", "infer")])
def test_configs_have_the_zoos_properties_without_any_data(bundle, step, workflow_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workflow = ConfigWorkflow(get_config_paths(bundle, step), workflow_type=workflow_type)
    workflow.initialize()
    assert workflow.check_properties() == []
    assert workflow.bundle_root == BUNDLES / bundle
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("bundle", BUNDLE_NAMES)
def test_a_bundles_configs_describe_one_model(bundle):
    train, *others, metadata = (
        read_json(BUNDLES / bundle / f"configs/{n}.json") for n in ("train", "evaluate", "inference", "metadata")
    )
    for other in others:
        assert (other["grid"], other["network_def"]) == (train["grid"], train["network_def"])
    assert others[0]["inferer"] == others[1]["inferer"]
    channels = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    trained, evaluated, segmented = (
        monai.bundle.ConfigParser(config).get_parsed_content("anatomy") for config in (train, *others)
    )
    assert list(channels.values()) == ["background", *segmented.names]
    assert evaluated.structures == segmented.structures
    assert (trained == segmented) == (bundle != "mmwhs_ssl")  # whose weights have HVSMR's labels, not MM-WHS's
    assert metadata["required_packages_version"]["sshnn-components"] == __version__


@pytest.mark.parametrize(("bundle", "overlay"), OVERLAYS)
def test_every_overlay_changes_its_bundle_and_trains(bundle, overlay, camus, acdc, whole_hearts, tmp_path):
    data = {"camus_search": camus, "camus_retrain": camus, "acdc_ssl": acdc}.get(bundle, whole_hearts)
    files = get_config_paths(bundle, "train", overlay)
    assert monai.bundle.ConfigParser.load_config_files(files) != read_json(BUNDLES / bundle / "configs/train.json")
    small = {
        "batches::labelled_batch_size": 2,
        "batches::unlabelled_batch_size": 1,
        "method::unsupervised_start_progress": 0,
        "train::handlers": [],
        "max_steps": 1,
    }
    small |= {"grid::size": 32} if "camus" in bundle else {"batches::crop": 32, "labelled": 1}
    small |= {"grid::spacing": 4.0} if bundle == "mmwhs_ssl" else {}
    trainer = create_workflow(config_file=files, dataset_dir=str(data), output_dir=str(tmp_path), **small).trainer
    trainer.set_up()
    trainer.fit()
    assert trainer.losses["loss"].isfinite()
    assert ("unsupervised" in trainer.losses) == (overlay != "supervised")


def test_a_yaml_overlay_works_and_its_typos_are_caught(acdc, tmp_path):
    overlay = tmp_path / "overlay.yaml"
    overlay.write_text("max_steps: 1\nconfidence::fusion::curve: weibull\nconfidence::indicators: [entropy]\n")
    settings = {"config_file": [*get_config_paths("acdc_ssl"), str(overlay)], "dataset_dir": str(acdc), **TINY_SETTINGS}
    monai.bundle.run(output_dir=str(tmp_path / "run"), **settings)
    assert read_json(tmp_path / "run/configs/train.json")["confidence"]["fusion"]["curve"] == "weibull"
    overlay.write_text("max_stpes: 1\n")
    with expect_error("Did you mean max_steps?"):
        monai.bundle.run(output_dir=str(tmp_path / "other"), **settings)


def test_a_yaml_overlays_syntax_error_names_the_file_and_line(tmp_path):
    (tmp_path / "overlay.yaml").write_text("max_steps: 1\nseed: 1: 2\n")
    with pytest.raises(yaml.YAMLError, match=r"overlay\.yaml.*line 2"):
        monai.bundle.run(config_file=[*get_config_paths("acdc_ssl"), str(tmp_path / "overlay.yaml")])


@pytest.mark.parametrize(
    ("bundle", "arguments"), [("camus_search", []), ("mmwhs_ssl", ["--grid::spacing=4", "--batches::crop=32"])]
)
def test_the_demo_writes_masks_and_a_preview_and_is_marked_as_a_demo(bundle, arguments, tmp_path):
    result = run_subprocess(bundle, "train", "--max_steps", "2", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines, run_directory = result.stdout.strip().splitlines(), tmp_path / f"runs/{bundle}_demo"
    assert "DEMO" in lines[0]
    assert "DEMO" in lines[-2]
    assert "--dataset_dir" in lines[-1]
    assert read_voxels(next((run_directory / "demo").rglob("*_seg.nii.gz"))).ndim in (2, 3)
    assert (run_directory / "demo/preview.png").read_bytes().startswith(b"\x89PNG")
    assert read_json(run_directory / "configs/metadata.json")["demo"]
    assert all(
        "This is a demo" in (run_directory / name).read_text()
        for name in ("docs/README.md", "report.html", "demo/report.html")
    )


@pytest.mark.parametrize("network", ["derived", "unet"])
def test_a_run_passes_monais_export_and_checks(network, echo_run, camus, tmp_path):
    run_directory = tmp_path / "run"
    if network == "unet":
        shutil.copytree(echo_run, run_directory)
    else:
        run_bundle("camus_retrain", dataset_dir=camus, output_dir=run_directory, max_steps=2, **{"grid::size": 64})
    files = {
        "config_file": str(run_directory / "configs/inference.json"),
        "meta_file": str(run_directory / "configs/metadata.json"),
    }
    monai.bundle.verify_net_in_out("network_def", n=2, **files)
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), bundle_root=str(run_directory), **files)
    eager, images = monai.bundle.load("run", bundle_dir=tmp_path, device="cpu").eval(), torch.rand(2, 1, 96, 64)
    torch.testing.assert_close(
        torch.jit.load(tmp_path / "model.ts", "cpu")(images), eager(images), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(
        load_bundle(run_directory, "cpu").segmenter.model(images), eager(images), atol=1e-4, rtol=1e-4
    )


def test_the_whole_heart_weights_pass_monais_export_and_checks(tmp_path):
    root = BUNDLES / "mmwhs_ssl"
    files = {"config_file": str(root / "configs/inference.json"), "meta_file": str(root / "configs/metadata.json")}
    monai.bundle.verify_net_in_out("network_def", **files)
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), bundle_root=str(root), **files)
    images, expected_network = torch.rand(1, 1, 32, 32, 32), load_bundle("mmwhs_ssl", "cpu").segmenter.model
    torch.testing.assert_close(
        torch.jit.load(tmp_path / "model.ts", "cpu")(images), expected_network(images), atol=1e-3, rtol=1e-3
    )
    assert (root / "models/model.pt").stat().st_size < 10_000_000


def test_an_explicit_bundle_root_has_precedence_and_commands_work_from_inside_a_bundle(
    mri_run, acdc, tmp_path, monkeypatch
):
    scan = acdc / "training/patient001/patient001_frame01.nii.gz"
    small = {"network_def::widths": [16, 24, 32], "dataset_dir": scan}
    run_bundle("acdc_ssl", "inference", bundle_root=mri_run, output_dir=tmp_path / "first", **small)
    monkeypatch.chdir(mri_run)
    monai.bundle.run(config_file="configs/inference.json", dataset_dir=str(scan), output_dir=str(tmp_path / "second"))
    assert len({(tmp_path / name / "patient001_frame01_seg.nii.gz").read_bytes() for name in ("first", "second")}) == 1


def test_weights_saved_on_a_gpu_load_on_a_cpu_also_in_a_spawned_worker(mri_run, acdc, tmp_path, monkeypatch):
    run_directory, scan = (
        shutil.copytree(mri_run, tmp_path / "run"),
        acdc / "training/patient001/patient001_frame01.nii.gz",
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(read_weights(mri_run), run_directory / "models/model.pt")
    assert b"cuda:0" in (run_directory / "models/model.pt").read_bytes()
    run_bundle(run_directory, "inference", dataset_dir=scan, output_dir=tmp_path / "masks", device="cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(load_bundle(run_directory, "cpu").segment, scan).result()
    assert (result.mask == read_voxels(tmp_path / "masks/patient001_frame01_seg.nii.gz")).all()
