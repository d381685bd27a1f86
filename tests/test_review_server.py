"""The review server's API and background jobs. A scripted process stands in for the training command."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sshnn_components.bundle.progress import ComparisonRow, RunProgress, write_progress
from sshnn_components.inference import Segmenter
from sshnn_components.outputs import directory
from sshnn_components.outputs.review_files import get_review_id
from sshnn_components.review import fine_tuning_job
from tests.cines import approximate_volume
from tests.commands import read_table, read_voxels, read_weights
from tests.review_server import save_cines, serve_in_thread, wait_until


@pytest.fixture
def serve(mri_run, tmp_path):
    save_cines(tmp_path / "in", *"abc")
    return lambda bundle=mri_run: serve_in_thread(tmp_path / "in", tmp_path / "out", bundle)


@pytest.fixture
def processes(monkeypatch):
    """The stand-ins of the training processes that were started. Setting `returncode` ends one."""
    started = []

    @contextmanager
    def run_training_process(arguments, log_path, lock_path):
        settings = dict(zip(arguments[::2], map(Path, arguments[1::2]), strict=True))
        process = SimpleNamespace(run=settings["--output_dir"], start=settings["--init_from"], returncode=None)
        process.poll = lambda: process.returncode
        process.run.mkdir(parents=True, exist_ok=True)
        log_path.write_text("Preparing\n\nError: the labels are empty\n")
        started.append(process)
        yield process

    monkeypatch.setattr(fine_tuning_job, "run_training_process", run_training_process)
    monkeypatch.setattr(fine_tuning_job, "lower_priority", lambda process: None)
    return started


def start_round(client, processes):
    process_count = len(processes)
    client.control_fine_tuning("start").raise_for_status()
    return wait_until(lambda: processes[process_count:])[0]


def publish_model(client, process):
    """Give `process` a model whose masks differ a little from its starting model's, and wait for those masks."""
    shutil.copytree(process.start, process.run, ignore=shutil.ignore_patterns("progress.json"), dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=generator)) if tensor.ndim > 1 else tensor
        for name, tensor in read_weights(process.run).items()
    }
    torch.save(weights, process.run / "models/model.pt")
    write_progress(process.run, RunProgress(stage="scoring", is_model_ready=True))
    wait_until(lambda: client.get_json("status")["fineTuning"]["state"] == "scoring")


def finish_round(client, process, keeps_new_weights=True):
    rows = [ComparisonRow(metric="Dice", before=0.8, after=0.9, is_higher_better=True)]
    progress = RunProgress(stage="finished", is_model_ready=True, keeps_new_weights=keeps_new_weights, rows=rows)
    write_progress(process.run, progress)
    process.returncode = 0
    return client.wait_until_idle()["fineTuning"]


def read_masks(tmp_path):
    return {path.name[0]: read_voxels(path).tobytes() for path in (tmp_path / "out").glob("*_seg.nii.gz")}


def list_changed_masks(tmp_path, masks):
    return sorted(name for name, mask in read_masks(tmp_path).items() if mask != masks[name])


def read_rows(tmp_path):
    return {row["case"]: row for row in read_table(tmp_path / "out/measurements.csv")}


def test_edits_reach_the_files_and_a_stale_or_invalid_one_changes_nothing(serve, tmp_path):
    inputs = {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}
    with serve() as client:
        client.wait_until_idle()
        stale_revision, scan_id = client.get_case("a")["revision"], get_review_id("a")
        detail = client.clear_slice("a", verdict="accepted", note="base").json()
        assert detail["scans"][scan_id]["editedSlices"] == [[0, 2]]
        assert detail["revision"] in [entry["revision"] for entry in client.get_json("cases")]
        assert client.change_case("a", revision=stale_revision, verdict="rejected").status_code == 409
        assert client.clear_slice("a", slice_index=99).status_code == 422
        assert client.change_case("a", verdict="maybe").status_code == 422
        assert client.change_case("b", manualBeats={scan_id: [[1, 0]]}).status_code == 422
        assert client.http.get("api/cases/unknown").status_code == 410
        assert client.get_case("a") == detail
        wait_until(lambda: read_rows(tmp_path)["a"]["verdict_note"] == "base")
        client.change_case("b", verdict="rejected").raise_for_status()
    rows, mask = read_rows(tmp_path), read_voxels(tmp_path / "out/a_seg.nii.gz")
    assert [row["verdict"] for row in rows.values()] == ["accepted", "rejected", ""]
    assert float(rows["a"]["lv_edv_ml"]) == approximate_volume(mask[..., 0] == 3)
    assert not np.any(mask[:, :, 2, 0])
    assert {path: path.read_bytes() for path in (tmp_path / "in").iterdir()} == inputs


def test_a_case_can_be_edited_and_a_batch_run_started_while_others_are_segmented(serve, segment, mri_run, monkeypatch):
    permits, segment_scan = threading.Semaphore(1), Segmenter.__call__
    monkeypatch.setattr(
        Segmenter, "__call__", lambda *args, **options: permits.acquire(timeout=180) and segment_scan(*args, **options)
    )
    is_batch_waiting = threading.Event()
    monkeypatch.setattr(directory.logger, "info", lambda *args: is_batch_waiting.set())
    with serve() as client, ThreadPoolExecutor() as pool:
        assert [entry["name"] for entry in wait_until(lambda: client.get_json("cases"))] == ["a"]
        batch_run = pool.submit(segment, mri_run)
        wait_until(lambda: batch_run.done() or is_batch_waiting.is_set())
        client.clear_slice("a", verdict="accepted").raise_for_status()
        permits.release(2)
        rows = batch_run.result()
    assert [row["verdict"] for row in rows.values()] == ["accepted", "", ""]
    assert "corrected" in rows["a"]["flag_codes"]


def test_the_bundle_of_a_batch_run_is_remembered_and_its_masks_stay(serve, segment, mri_run, tmp_path):
    segment(mri_run, **{"grid::spacing": 1.9})
    masks = read_masks(tmp_path)
    with serve(None) as client:
        client.wait_until_idle()
        assert client.session.bundle == mri_run.resolve()
    assert list_changed_masks(tmp_path, masks) == []


def test_rounds_replace_only_unreviewed_masks_and_are_undone_in_turn(serve, processes, tmp_path):
    with serve() as client:
        client.wait_until_idle()
        assert client.control_fine_tuning("start").status_code == 422
        for name, fields in {"a": {"verdict": "accepted"}, "b": {"verdict": "rejected"}, "c": {"note": "odd"}}.items():
            client.change_case(name, **fields).raise_for_status()
        original_masks, first = read_masks(tmp_path), start_round(client, processes)
        assert client.control_fine_tuning("start").status_code == 422
        publish_model(client, first)
        assert list_changed_masks(tmp_path, original_masks) == ["c"]
        assert finish_round(client, first)["comparison"] == [{"label": "Dice", "before": "0.800", "after": "0.900"}]
        first_masks = read_masks(tmp_path)
    with serve() as client:  # the same command keeps the fine-tuned model
        second = start_round(client, processes)
        assert second.start == first.run != second.run
        publish_model(client, second)
        finish_round(client, second)
        assert list_changed_masks(tmp_path, first_masks) == ["c"]
        for expected_masks, can_undo in ((first_masks, True), (original_masks, False)):
            client.control_fine_tuning("undo").raise_for_status()
            assert client.wait_until_idle()["fineTuning"]["canUndo"] == can_undo
            assert list_changed_masks(tmp_path, expected_masks) == []
    rows = read_rows(tmp_path).values()
    assert [row["verdict"] + row["verdict_note"] for row in rows] == ["accepted", "rejected", "odd"]


def test_a_failed_cancelled_or_harmful_round_leaves_the_starting_masks(serve, processes, mri_run, tmp_path):
    with serve() as client:
        client.wait_until_idle()
        client.change_case("a", verdict="accepted").raise_for_status()
        client.clear_slice("b").raise_for_status()
        masks = read_masks(tmp_path)
        start_round(client, processes).returncode = 1
        status = client.wait_until_idle()["fineTuning"]
        assert (status["state"], status["message"].splitlines()[0]) == ("failed", "the labels are empty")
        assert client.session.state_file.state.rounds[0].omitted_cases == ["b"]
        publish_model(client, start_round(client, processes))
        client.control_fine_tuning("cancel").raise_for_status()
        assert client.wait_until_idle()["fineTuning"]["state"] == "cancelled"
        assert list_changed_masks(tmp_path, masks) == []
        publish_model(client, start_round(client, processes))
    with serve(None) as client:  # it resumes the round
        resumed = wait_until(lambda: processes[3:])[0]
        assert (resumed.run, list_changed_masks(tmp_path, masks)) == (processes[2].run, ["c"])
        assert not finish_round(client, resumed, keeps_new_weights=False)["canUndo"]
        assert (client.session.bundle, list_changed_masks(tmp_path, masks)) == (mri_run.resolve(), [])
