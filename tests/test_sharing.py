"""Archives, wheels and exports, used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from zipfile import ZipFile

import monai.bundle
import numpy as np
import pytest
import torch
from monai.bundle.scripts import _add_model_card_metadata

from sshnn_components import phantoms
from sshnn_components.bundle import installation
from sshnn_components.bundle.packing import collect_shareable_files, pack_bundle
from sshnn_components.datasets.provenance import WITHHELD
from sshnn_components.files import read_json, write_json
from sshnn_components.workflows import load_bundle
from tests.commands import BUNDLES, TINY_SETTINGS, build_command_line, expect_error, read_table, read_voxels, run_bundle
from tests.exports import require_program
from tests.labelled_phantoms import write_labelled_phantoms
from tests.review_server import ReviewClient
from tests.stored import STORED

REPOSITORY = BUNDLES.parent
STATIC_DIRECTORY = REPOSITORY / "sshnn_components/review/static"
STACK = "training/patient001/patient001_frame01.nii.gz"


def pack_and_extract(bundle, directory):
    with ZipFile(pack_bundle(bundle, directory / "dist", "shared")) as archive:
        archive.extractall(directory)
    return directory / "shared"


def test_an_archive_and_its_wheel_run_and_serve_the_review_page_without_the_checkout(mri_run, acdc, tmp_path):
    bundle, site = pack_and_extract(mri_run, tmp_path), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site]
    subprocess.run([*pip, *bundle.glob("*.whl")], check=True, capture_output=True)
    script = f"""
import runpy, sys, monai.bundle, sshnn_components
assert sshnn_components.__file__.startswith({str(site)!r})
assert type(monai.bundle.load("shared", bundle_dir=".")).__name__ == "UNet"
sys.argv[1:] = {build_command_line(bundle, "inference", "--dataset_dir", acdc / STACK, "--output_dir", "masks")[3:]!r}
runpy.run_module("monai.bundle", run_name="__main__")
review = ["review", {str(acdc / STACK)!r}, "masks", "--bundle", "shared", "--no-browser"]
for sys.argv[1:] in (["bundles"], ["pack", "bundles/acdc_ssl"], review):
    runpy.run_module("sshnn_components", run_name="__main__")
"""
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_STATE_HOME": str(tmp_path / "state")}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=environment) as process:
        try:
            client = ReviewClient(next(line for line in process.stdout if "http://" in line).split()[-1])
            assert client.http.get("").content == (STATIC_DIRECTORY / "index.html").read_bytes()
            for path in STATIC_DIRECTORY.iterdir():
                assert client.http.get(f"static/{path.name}").content == path.read_bytes()
            assert client.get_case("patient001")["scans"]
        finally:
            process.terminate()
            process.communicate()
    assert (
        read_voxels(tmp_path / "masks/patient001_frame01_seg.nii.gz") == load_bundle(mri_run).segment(acdc / STACK).mask
    ).all()
    assert {path.name for path in (tmp_path / "bundles").iterdir()} == {path.name for path in BUNDLES.iterdir()}
    assert (tmp_path / "dist/acdc_ssl_v0.3.0.zip").is_file()


@require_program("git")
def test_the_archives_wheel_is_the_one_that_pip_builds_from_a_git_url(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "node_modules", "tests", "*.egg-info")
    source = shutil.copytree(REPOSITORY, tmp_path / "source", ignore=ignored)
    shutil.copy(REPOSITORY / ".gitignore", source)
    for private in ("runs/private/split.json", "runs/private/models/model.pt", "masks/anna_seg.nii.gz"):
        write_json(source / "bundles/acdc_ssl" / private, {})
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in ("init", "add --all", "add --force bundles/acdc_ssl/runs", "commit --message test"):
        subprocess.run([*git, *arguments.split()], check=True, capture_output=True, cwd=source)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, f"git+{source.as_uri()}"], check=True, capture_output=True)
    ((name, content),) = installation.build_wheel().items()
    (tmp_path / "packed.zip").write_bytes(content)
    with ZipFile(tmp_path / name) as built, ZipFile(tmp_path / "packed.zip") as packed:
        files = [
            {n: archive.read(n) for n in archive.namelist() if ".dist-info" not in n} for archive in (built, packed)
        ]
    assert files[0].keys() == files[1].keys()
    assert files[0] == files[1]
    sources = {path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("sshnn_components/**/*.py")}
    assert sources | {"sshnn_components/bundles/camus_retrain/models/model.pt"} <= files[0].keys()


def test_an_archive_names_no_patient_and_no_path_and_its_scores_warn_of_unknown_patients(tmp_path):
    for seed, name in enumerate(["anna_meier", "boris_koch"]):
        for subdirectory, array in zip(("images", "labels"), phantoms.create_echo_phantom(seed)(0), strict=True):
            phantoms.save_array(tmp_path / f"clinic/{subdirectory}/{name}.nii.gz", array, (1.2, 1.2))
    small = {"max_steps": 1, "grid::size": 32, "batches::labelled_batch_size": 2}
    run_bundle("camus_search", dataset_dir=tmp_path / "clinic", output_dir=tmp_path / "run", **small)
    assert "anna_meier" in (tmp_path / "run/models/genotype.json").read_text()
    (tmp_path / "run/docs/notes on anna_meier.txt").write_text("anna_meier")
    bundle = pack_and_extract(tmp_path / "run", tmp_path)
    files = {path.relative_to(bundle).as_posix(): path.read_bytes() for path in bundle.rglob("*.*")}
    assert {"configs/metadata.json", "models/model.pt", "docs/README.md", "docs/data_license.txt"} <= files.keys()
    assert not files.keys() & {"checkpoint.pt", "run.json", "history.csv", "report.html"}
    for secret in ("anna_meier", "boris_koch", "clinic", str(tmp_path), str(REPOSITORY)):
        assert [name for name, content in files.items() if secret.encode() in content + name.encode()] == []
    run_bundle(bundle, "evaluate", dataset_dir=tmp_path / "clinic", output_dir=tmp_path / "scores")
    assert "may have been trained on" in (tmp_path / "scores/report.html").read_text()


def test_private_scans_in_acdcs_naming_are_packed_as_private(mri_run, tmp_path):
    private_digests = read_json(mri_run / "split.json")["scans"]
    stored = read_json(pack_and_extract(mri_run, tmp_path) / "split.json")
    assert private_digests
    assert (stored["scans"], stored["trained_on"]) == ({}, [WITHHELD])


def test_a_model_fine_tuned_on_private_scans_keeps_only_the_public_digests(tmp_path):
    data = write_labelled_phantoms(tmp_path / "data", np.asarray, 1)
    run_bundle("acdc_ssl", dataset_dir=data, output_dir=tmp_path / "run", init_from=BUNDLES / "acdc_ssl", max_steps=1)
    public_digests = read_json(BUNDLES / "acdc_ssl/split.json")["scans"]
    assert len(read_json(tmp_path / "run/split.json")["scans"]) == len(public_digests) + 1
    assert read_json(pack_and_extract(tmp_path / "run", tmp_path) / "split.json")["scans"] == public_digests


@pytest.mark.parametrize(
    ("value", "is_refused"),
    [
        ("%/data/anna/overlay.json::grid", True),
        ("$open('/data/anna/list.txt').read()", True),
        ("$@workflows.Path(r'D:\\anna') / 'x'", True),
        ("$'/data/' + str(@seed)", True),
        ("$str(@bundle_root) + '/models/notes.txt'", False),
        ("$f'{@bundle_root}/models'", False),
    ],
)
def test_packing_finds_absolute_paths_in_macros_and_expressions(tmp_path, value, is_refused):
    bundle = shutil.copytree(STORED / "release_0_2/finished", tmp_path / "run")
    write_json(bundle / "configs/train.json", read_json(bundle / "configs/train.json") | {"notes": value})
    with expect_error("train.json: notes") if is_refused else nullcontext():
        assert "configs/train.json" in collect_shareable_files(bundle)


def test_an_archive_recognises_the_published_patients_that_it_was_trained_on(mri_run, acdc, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "_BUNDLES", shutil.copytree(BUNDLES, tmp_path / "bundles"))
    shutil.copy(mri_run / "split.json", tmp_path / "bundles/acdc_ssl")  # which makes the phantoms public
    bundle = pack_and_extract(mri_run, tmp_path)
    assert "patient0" not in (bundle / "split.json").read_text()
    run_bundle(bundle, "evaluate", dataset_dir=acdc, output_dir=tmp_path / "scores", split="all")
    seen = {row["patient"][-1]: row["seen_in"] for row in read_table(tmp_path / "scores/metrics.csv")}
    assert seen == dict.fromkeys("178", "") | {"2": "validation"} | dict.fromkeys("3456", "training")
    assert not read_json(tmp_path / "scores/summary.json")["training_patients_withheld"]


def test_packing_refuses_a_path_in_a_setting_missing_weights_and_an_existing_archive(mri_run, acdc, tmp_path):
    run_bundle(
        "acdc_ssl",
        dataset_dir=acdc,
        output_dir=tmp_path / "run",
        max_steps=1,
        **TINY_SETTINGS,
        **{"train::dataset::data": acdc},
    )
    with expect_error("train.json: train::dataset::data"):
        pack_bundle(tmp_path / "run", tmp_path)
    with expect_error("There are no weights", "Train some"):
        pack_bundle(BUNDLES / "camus_search", tmp_path)
    with expect_error("--name"):
        pack_bundle(mri_run, tmp_path, "../up")
    assert not list(tmp_path.glob("*.zip"))
    pack_bundle(mri_run, tmp_path)
    with expect_error("already there"):
        pack_bundle(mri_run, tmp_path)


def test_copying_the_bundles_overwrites_no_edit(tmp_path):
    installation.copy_bundles(tmp_path)
    installation.copy_bundles(tmp_path)
    (edited := tmp_path / "acdc_ssl/configs/train.json").write_text("{}")
    with expect_error(str(edited)):
        installation.copy_bundles(tmp_path)
    assert edited.read_text() == "{}"


@pytest.mark.parametrize("name", ["acdc_ssl", "camus_retrain"])
def test_shipped_weights_pass_monais_checks_and_export_to_torchscript_and_onnx(name, tmp_path):
    bundle = BUNDLES / name
    assert (bundle / "models/model.pt").stat().st_size < 10e6
    files = {"config_file": str(bundle / "configs/inference.json"), "meta_file": str(bundle / "configs/metadata.json")}
    monai.bundle.verify_net_in_out("network_def", n=2, **files)
    files["ckpt_file"] = str(bundle / "models/model.pt")
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), **files)
    monai.bundle.onnx_export("network_def", str(tmp_path / "model.onnx"), input_shape=[2, 1, 128, 96], **files)

    images = torch.rand(2, 1, 128, 96, generator=torch.Generator().manual_seed(0))
    eager = monai.bundle.load(name, bundle_dir=BUNDLES, device="cpu").eval()(images).detach()
    for model in (torch.jit.load(tmp_path / "model.ts"), load_bundle(bundle, "cpu").segmenter.model):
        torch.testing.assert_close(model(images), eager, atol=1e-4, rtol=0)
    if sys.version_info >= (3, 15):
        pytest.skip("ONNX Runtime has no build for this Python")
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    exported = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    torch.testing.assert_close(exported, eager, atol=1e-4, rtol=0)


def test_a_bundle_from_a_newer_version_is_refused_by_every_entry_point(mri_run, acdc, tmp_path):
    directory = shutil.copytree(mri_run, tmp_path / "run")
    newer = {"sshnn_format": 99, "required_packages_version": {"sshnn-components": "9.0"}}
    (directory / "configs/metadata.json").write_text(json.dumps(read_json(directory / "configs/metadata.json") | newer))
    for open_bundle in (
        lambda: run_bundle(directory, "inference", dataset_dir=acdc, output_dir=tmp_path / "masks"),
        lambda: load_bundle(directory),
        lambda: monai.bundle.load("run", bundle_dir=tmp_path),
        lambda: pack_bundle(directory, tmp_path),
    ):
        with expect_error("9.0", "Upgrade"):
            open_bundle()


def test_no_bundle_with_weights_is_marked_as_apache_by_monais_upload(mri_run, tmp_path):
    marks = {}
    for bundle in (BUNDLES / "camus_search", BUNDLES / "acdc_ssl", BUNDLES / "camus_retrain", mri_run):
        shutil.copy(bundle / "LICENSE", tmp_path)
        _add_model_card_metadata(shutil.copy(bundle / "docs/README.md", tmp_path))
        marks[bundle.name] = "license: apache" in (tmp_path / "README.md").read_text()
    assert [name for name, is_apache in marks.items() if is_apache] == ["camus_search"]


def test_a_run_on_the_first_releases_echo_network_resumes_and_fine_tunes_under_the_current_config(
    camus, tmp_path, capsys
):
    small = {
        "dataset_dir": camus,
        "max_steps": 1,
        "grid::size": 32,
        "batches::labelled_batch_size": 2,
        "batches::unlabelled_batch_size": 0,
    }
    run_bundle("camus_retrain", "train", "paper_network", output_dir=tmp_path / "old", **small)
    record = read_json(tmp_path / "old/run.json")
    write_json(tmp_path / "old/run.json", record | {"version": "0.1.0"})
    run_bundle("camus_retrain", output_dir=tmp_path / "old", **small)
    assert "already done" in capsys.readouterr().out
    run_bundle("camus_retrain", output_dir=tmp_path / "new", init_from=tmp_path / "old", **small)
    assert len(read_json(tmp_path / "new/models/genotype.json")["blocks"]) == 5
    assert load_bundle(tmp_path / "new").segmenter.network.stem_skip is False
