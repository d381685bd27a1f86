"""bfloat16, compilation, distributed training and CUDA."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from monai.bundle import create_workflow

from sshnn_components.engines import Validation
from sshnn_components.files import read_json
from sshnn_components.losses import ClassConfidence
from sshnn_components.networks.layout import convert_to_channels_last, get_spatial_dims
from sshnn_components.training.muon import Muon
from sshnn_components.workflows import load_bundle
from tests.commands import (
    BUNDLES,
    TINY_SETTINGS,
    build_command_line,
    compute_dice,
    get_config_paths,
    read_table,
    run_bundle,
)
from tests.search_settings import FIXED_TIMES
from tests.trainers import build_trainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FIRST_STACK = "training/patient001/patient001_frame01.nii.gz"


def run_torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--rdzv_backend", "c10d"]
    command += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=BUNDLES.parent, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("bundle", ["acdc_ssl", "camus_search"])
def test_step_with_the_configured_optimizers_reads_no_tensor_value(bundle, acdc, camus, monkeypatch):
    """A meta tensor has no values, so any operation that would synchronise a GPU with the host raises."""
    # The fused AdamW kernel has a meta implementation, which only torch's list of devices omits.
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    settings = {"survey::_disabled_": True} if bundle == "acdc_ssl" else FIXED_TIMES
    trainer = build_trainer(bundle, acdc if bundle == "acdc_ssl" else camus, device="meta", max_steps=1, **settings)
    trainer.fit()
    optimizers = [optimizer for group in trainer.optimisers.values() for optimizer in group]
    assert {Muon, torch.optim.AdamW} <= {type(optimizer) for optimizer in optimizers}
    assert all(optimizer.state for optimizer in optimizers)
    assert trainer.losses["unsupervised"].is_meta
    assert all(layer.is_meta for layer in trainer.samplers[0].labelled[0].layers.values())


def train_three_steps(dataset_directory, **trainer_settings):
    settings = {f"train::trainer::{name}": value for name, value in ({"bfloat16": False} | trainer_settings).items()}
    trainer = build_trainer("acdc_ssl", dataset_directory, max_steps=3, device="cpu", **settings)
    trainer.fit()
    return trainer


def test_bfloat16_changes_the_loss_only_slightly(acdc):
    expected, loss = (float(train_three_steps(acdc, bfloat16=value).losses["supervised"]) for value in (False, True))
    assert loss == pytest.approx(expected, rel=0.02)
    assert loss != expected


def test_compiled_student_runs_in_every_step_and_gives_the_eager_loss(acdc):
    executed_graphs = []

    def compile_graph(graph, example_inputs):
        return lambda *inputs: executed_graphs.append(graph) or graph(*inputs)

    eager, compiled = train_three_steps(acdc), train_three_steps(acdc, compile={"backend": compile_graph})
    assert len(executed_graphs) == 3  # one per step, so there is no graph break either
    assert float(compiled.losses["supervised"]) == pytest.approx(float(eager.losses["supervised"]), rel=1e-4)
    assert compiled.method.state_dict().keys() == eager.method.state_dict().keys()


def test_search_updates_alpha_in_bfloat16(camus):
    trainer = build_trainer("camus_search", camus, max_steps=1, device="cpu", **{"train::trainer::bfloat16": True})
    before = trainer.method.student.alpha.detach().clone()
    trainer.fit()
    assert trainer.losses["architecture"].isfinite()
    assert not torch.equal(before, trainer.method.student.alpha)


@pytest.fixture(scope="session")
def two_rank_outputs(build_once, acdc, camus, mri_run):
    """The outputs of tests/two_processes.py, whose inference resumes a copy of `single_process/` without 7 scans."""

    def run_two_ranks(root):
        run_bundle(mri_run, "inference", dataset_dir=acdc, output_dir=root / "single_process", device="cpu")
        shutil.copytree(root / "single_process", root / "masks")
        for record in sorted(root.glob("masks/.sshnn/scans/*.json"))[:7]:
            for name in read_json(record)["mask_names"]:
                (root / f"masks/{name}_seg.nii.gz").unlink()
            record.unlink()
        (root / "stdout.txt").write_text(run_torchrun("-m", "tests.two_processes", acdc, camus, mri_run, root))

    return build_once("two_rank_outputs", run_two_ranks)


def test_two_ranks_have_equal_state_and_different_batches_and_resume_exactly(two_rank_outputs):
    first, second = (torch.load(two_rank_outputs / f"{rank}.pt") for rank in range(2))
    for bundle in ("acdc_ssl", "camus_search"):
        torch.testing.assert_close(first[bundle]["state"], second[bundle]["state"], rtol=0, atol=0)
        assert not torch.equal(first[bundle]["images"], second[bundle]["images"])
        assert first[bundle]["steps"] == second[bundle]["steps"]
    for result in (first, second):
        assert result["resumed_at"] == 3
        torch.testing.assert_close(result["resumed"], result["uninterrupted"], rtol=0, atol=0)
    expected_confidence = ClassConfidence(4)
    expected_confidence.update(*(torch.cat([first[name], second[name]]) for name in ("logits", "labels")))
    torch.testing.assert_close(first["confidence"], expected_confidence.running)


def test_torchrun_trains_with_the_same_config(acdc, tmp_path):
    flags = [argument for name, value in TINY_SETTINGS.items() for argument in (f"--{name}", json.dumps(value))]
    train = build_command_line("acdc_ssl", "train", "--dataset_dir", acdc, "--output_dir", tmp_path / "run", *flags)
    output = run_torchrun(*train[1:], "--labelled", 2, "--max_steps", 40, "--device", "cpu")
    assert output.count("Trained for 40 steps") == output.count("Patients of ACDC") == 1
    record = read_json(tmp_path / "run/run.json")
    assert "2 processes" in record["hardware"]

    single_process_trainer = create_workflow(
        config_file=get_config_paths(tmp_path / "run"), dataset_dir=str(acdc)
    ).trainer
    validator = single_process_trainer.get_handler(Validation).validator
    # Without norm folding, as in training: bfloat16 rounding can change which component an undertrained model keeps.
    network = load_bundle(tmp_path / "run").segmenter.network.eval()
    assert record["validation_dice"] == pytest.approx(validator.score_network(network), abs=1e-3)


def test_two_ranks_give_the_scores_of_one(two_rank_outputs, mri_run, acdc, tmp_path):
    run_bundle(mri_run, "evaluate", dataset_dir=acdc, output_dir=tmp_path, device="cpu")
    assert read_table(two_rank_outputs / "scores/metrics.csv") == read_table(tmp_path / "metrics.csv")


def test_two_ranks_resume_inference_and_match_single_process_tables(two_rank_outputs):
    assert (two_rank_outputs / "stdout.txt").read_text().count("24 masks (17 were already there)") == 1
    for name in ("measurements.csv", "curves.csv", "segments.csv"):
        assert read_table(two_rank_outputs / "masks" / name) == read_table(two_rank_outputs / "single_process" / name)


@needs_cuda
@pytest.mark.parametrize("bundle", ["acdc_ssl", "camus_search"])
def test_cuda_step_does_not_synchronize(bundle, acdc, camus):
    trainer = build_trainer(bundle, acdc if bundle == "acdc_ssl" else camus, max_steps=3, device="cuda")
    trainer.fit()  # moves the data there
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer._run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@needs_cuda
@pytest.mark.parametrize("bundle", ["acdc_ssl", "camus_retrain"])
def test_cuda_logits_match_cpu(bundle):
    images = torch.rand(2, 1, 128, 128)
    on_cpu, on_cuda = (load_bundle(BUNDLES / bundle, name).segmenter.model(images.to(name)) for name in ("cpu", "cuda"))
    torch.testing.assert_close(on_cuda.cpu().softmax(1), on_cpu.softmax(1), atol=0.02, rtol=0)  # convolutions use TF32


@needs_cuda
@pytest.mark.parametrize("bundle", ["acdc_ssl", "camus_search", "camus_retrain", "mmwhs_ssl"])
def test_cuda_gradients_match_cpu(bundle):
    workflow = create_workflow(config_file=get_config_paths(bundle), bundle_root=str(BUNDLES / bundle))
    network, gradients = workflow.parser.get_parsed_content("network_def"), []
    images = torch.rand(2, 1, *[64] * get_spatial_dims(network), dtype=torch.float64)
    for device in ("cpu", "cuda"):
        network_copy = convert_to_channels_last(copy.deepcopy(network).double().to(device))
        network_copy(images.to(device)).square().mean().backward()
        gradients.append(
            [parameter.grad.cpu() for parameter in network_copy.parameters() if parameter.grad is not None]
        )
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-5)


@needs_cuda
def test_cuda_trained_model_gives_equal_masks_on_cpu_and_cuda(mri_run, acdc):
    assert torch.cuda.get_device_name() in read_json(mri_run / "run.json")["hardware"]
    assert (
        compute_dice(*(load_bundle(mri_run, name).segment(acdc / FIRST_STACK).mask for name in ("cpu", "cuda"))) > 0.995
    )
