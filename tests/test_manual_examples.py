"""The manual's commands and Python examples, run in this process on phantoms. A page's examples run in order."""

import argparse
import re
import runpy
import shlex
import shutil
import signal
import sys
import webbrowser
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import uvicorn
from monai.bundle import ConfigParser

from sshnn_components import phantoms
from sshnn_components.bundle import installation
from sshnn_components.files import read_json, write_json
from sshnn_components.outputs import open_output_directory
from sshnn_components.outputs.editor import CaseEditor
from sshnn_components.review.address import read_address
from sshnn_components.workflows import api
from tests.commands import BUNDLES, read_table, run_bundle
from tests.labelled_phantoms import write_labelled_phantoms
from tests.manual_pages import PAGES, REPOSITORY, list_anchors, list_examples, list_links
from tests.review_server import ReviewClient, save_cines, wait_until
from tests.sample_scans import AFFINE, CINE, CLIP, ECHO_AFFINE
from tests.saving import save_nifti

#: The prefixes of the commands that are not run, with the reason.
EXCLUDED_COMMANDS = {
    "python -m venv": "creates an environment, as scripts.dev does in CI",
    "source ": "is a shell builtin",
    "pip install": "changes the environment. test_sharing.py installs a wheel and a git URL into a directory.",
    "micromamba ": "downloads an environment",
    "ssh ": "needs another machine",
    'python -c "\nfrom monailabel.tasks': "needs dependencies of monailabel that the tests do not install",
    "python -m scripts.baselines.": "trains on real data for minutes, and has no argument parser",
}
_TINY_TRAINING = {
    "max_steps": 1,
    "batches::labelled_batch_size": 2,
    "batches::unlabelled_batch_size": 1,
    "train::handlers::0::validation_count": 1,
}
_COARSE_VOLUMES = {"grid::spacing": 6.0}
#: The overrides that are written into the bundles' configs.
TINY_OVERRIDES = {
    "acdc_ssl/configs/train.json": _TINY_TRAINING | {"batches::crop": 32},
    "camus_retrain/configs/train.json": _TINY_TRAINING | {"grid::size": 32},
    "camus_search/configs/train.json": _TINY_TRAINING | {"grid::size": 32, "network_def::filters": 4},
    "mmwhs_ssl/configs/train.json": _TINY_TRAINING | _COARSE_VOLUMES | {"batches::crop": 32},
    "mmwhs_ssl/configs/evaluate.json": _COARSE_VOLUMES | {"inferer::views": 1},
    "mmwhs_ssl/configs/inference.json": _COARSE_VOLUMES | {"inferer::views": 1},
}
#: The file that each config must write into `output_dir`.
EXPECTED_OUTPUTS = {"train": "models/model.pt", "evaluate": "summary.json", "inference": "measurements.csv"}


@pytest.fixture(scope="session")
def tiny_bundles(mri_run, tmp_path_factory):
    """The bundles with `TINY_OVERRIDES`. The phantom model replaces the pretrained one in acdc_ssl."""
    root = tmp_path_factory.mktemp("bundles")
    installation.copy_bundles(root)
    shutil.copytree(mri_run / "models", root / "acdc_ssl/models", dirs_exist_ok=True)
    for name in EXPECTED_OUTPUTS:
        path, trained = root / f"acdc_ssl/configs/{name}.json", read_json(mri_run / f"configs/{name}.json")
        write_json(path, read_json(path) | {key: trained[key] for key in ("network_def", "grid")})
    for name, overrides in TINY_OVERRIDES.items():
        parser = ConfigParser(read_json(path := root / name))
        parser.update(overrides)
        write_json(path, {key: value for key, value in parser.get().items() if key != "_meta_"})
    return root


@pytest.fixture(scope="session")
def tiny_data_sets(build_once, whole_hearts):
    """The smallest data sets on which the examples run, under the names that they use."""

    def write_data_sets(root):
        phantoms.write_acdc(root / "ACDC", patient_count=5)
        phantoms.write_camus(root / "CAMUS", patient_count=4)
        shutil.copytree(whole_hearts, root / "MM-WHS")
        shutil.copytree(whole_hearts / "mr_train", root / "HVSMR")
        shutil.copytree(root / "ACDC/training/patient001", root / "held_out")
        write_labelled_phantoms(root / "study", lambda labels: labels, count=1)
        save_nifti(root / "scan.nii.gz", CINE[..., 0], AFFINE)

    return build_once("tiny_data_sets", write_data_sets)


@pytest.fixture
def workspace(page, tiny_bundles, tiny_data_sets, mri_run, tmp_path, monkeypatch):
    """A working directory with the files that the examples of `page` assume."""
    monkeypatch.setattr(installation, "_BUNDLES", shutil.copytree(tiny_bundles, tmp_path / "bundles"))
    monkeypatch.chdir((tmp_path / page).parents[1] if page.startswith("bundles/") else tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    shutil.copytree(tiny_data_sets, ".", dirs_exist_ok=True)
    if not page.startswith("bundles/"):
        save_cines(Path("scans"), *(["anna", "ben"] if page == "docs/outputs.md" else ["anna"]))
    elif "camus" in page:
        save_nifti(Path("SCANS/anna.nii.gz"), CLIP, ECHO_AFFINE)
    elif "mmwhs" in page:
        phantoms.write_mmwhs(Path("SCANS"), patient_count=1)
    else:
        save_cines(Path("SCANS"), "anna")
    if page in ("docs/outputs.md", "docs/fine-tuning.md"):
        run_bundle(mri_run, "inference", dataset_dir="scans", output_dir="masks")
    elif page == "docs/sharing.md":
        shutil.copytree(mri_run, "runs/mine")
    elif page == "docs/installation.md":
        monkeypatch.setattr(installation, "_BUNDLES", Path("bundles").rename("installed"))


def accept_all_cases(output_directory):
    editor = CaseEditor(open_output_directory(Path(output_directory)), api.load_bundle("acdc_ssl").segmenter)
    for record in editor.list_cases():
        editor.set_verdict(record.name, "accepted", "", record.revision)


def get_option(arguments, name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


class ArgumentsParsedError(Exception):
    """Stops a script after it has parsed its arguments."""


def parse_script_arguments(module):
    """Check only the arguments of a development script, since it needs real data or installs packages."""

    def stop_after(parse):
        def parse_and_stop(parser):
            monkeypatch.undo()  # parse_args may call parse_known_args
            parse(parser)
            raise ArgumentsParsedError

        return parse_and_stop

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(ArgumentsParsedError):
        for name in ("parse_args", "parse_known_args"):
            monkeypatch.setattr(argparse.ArgumentParser, name, stop_after(getattr(argparse.ArgumentParser, name)))
        runpy.run_module(module, run_name="__main__")


def prepare_review(arguments, monkeypatch):
    """Make the review server stop once it has segmented the scans and served its page."""
    output_directory, run_server = Path(arguments[2]), uvicorn.Server.run

    def request_page(server):
        try:
            wait_until(lambda: server.started)
            client = ReviewClient(read_address(output_directory).url)
            with client.http:
                wait_until(lambda: (output_directory / "anna_seg.nii.gz").exists())
                assert "server_main.js" in client.http.get("").text
        finally:
            server.should_exit = True

    def run_with_client(server, sockets):
        with ThreadPoolExecutor(1) as pool:
            request = pool.submit(request_page, server)
            run_server(server, sockets)
            request.result()

    monkeypatch.setattr(uvicorn.Server, "run", run_with_client)
    monkeypatch.setattr("sshnn_components.review.address.user_state_path", lambda *_, **__: Path("state").resolve())
    for module, name in ((webbrowser, "open"), (sys, "setswitchinterval"), (signal, "signal")):
        monkeypatch.setattr(module, name, lambda *_: None)
    if "--port" in arguments:
        arguments[arguments.index("--port") + 1] = "0"  # the documented port may be in use


def run_command(command):
    """Run `command` as `python -m` does. `torchrun` gets one process here, and two in test_devices.py."""
    python, flag, module, *arguments = shlex.split(re.sub(r"^torchrun .*?-m ", "python -m ", command), comments=True)
    assert (python, flag) == ("python", "-m"), "Add the command to EXCLUDED_COMMANDS if it cannot run in a test."
    with pytest.MonkeyPatch.context() as monkeypatch:
        if arguments[:1] == ["review"]:
            prepare_review(arguments, monkeypatch)
        elif reviewed_directory := get_option(arguments, "--reviewed"):
            accept_all_cases(reviewed_directory)
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        if not arguments:  # the text only names the module
            assert find_spec(module)
        elif module.startswith("scripts."):
            parse_script_arguments(module)
        else:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    if (module, arguments[:1]) == ("monai.bundle", ["run"]):
        config_name = re.search(r"(\w+)\.json", get_option(arguments, "--config_file"))[1]
        assert Path(get_option(arguments, "--output_dir"), EXPECTED_OUTPUTS[config_name]).is_file()


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("page", filter(list_examples, PAGES))
def test_the_examples_of_a_page_run(page):
    logits = {name: torch.randn(2, 4, 8, 8) for name in ("labelled_logits", "unlabelled_logits", "teacher_logits")}
    namespace = {"array": CINE, "labels": torch.randint(4, (2, 8, 8)), **logits}
    for language, source in list_examples(page):
        print(source)  # pytest shows it after a failure
        if language == "python":
            if "reviewed=" in source:
                accept_all_cases("masks")
            exec(compile(source, page, "exec"), namespace)
        elif not source.startswith(tuple(EXCLUDED_COMMANDS)):
            run_command(source)
    if page == "docs/python.md":
        assert namespace["summary"]["mean_dice"] > 0.8
        assert [row["case"] for row in read_table(Path("masks/measurements.csv"))] == ["p60"]
        assert namespace["tuned"].root == Path("runs/reviewed").resolve()
    elif page == "docs/monai.md":
        assert namespace["mask"].shape == (1, *CINE.shape[:3])
    elif page == "docs/outputs.md":
        assert not list(Path("masks").glob("*_seg.nii.gz"))
    elif page == "docs/installation.md":
        assert Path("bundles/acdc_ssl/models/model.pt").is_file()
    elif page == "docs/sharing.md":
        assert {"model.ts", "model.onnx"} <= {path.name for path in Path("runs/mine/models").iterdir()}


def test_every_link_has_a_target():
    broken_links = [
        f"{page}: {path.relative_to(REPOSITORY)}#{anchor}"
        for page in PAGES
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken_links == []


def test_every_flag_is_documented():
    sources = (path.read_text("utf-8") for path in REPOSITORY.glob("sshnn_components/**/*.py"))
    codes = {code for source in sources for code in re.findall(r'define_flag\(\s*"(\w+)"', source)}
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", PAGES["docs/flags.md"])) == codes - {"message"}


def test_every_overlay_is_documented():
    overlays = {path.stem for path in BUNDLES.glob("*/configs/*.json")} - {"metadata", *EXPECTED_OUTPUTS}
    first_cells = re.findall(r"(?m)^\| (`\w+\.json`.*?) \|", PAGES["docs/settings.md"])
    assert set(re.findall(r"(\w+)\.json", " ".join(first_cells))) == overlays
