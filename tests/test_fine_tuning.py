"""Fine-tuning on reviewed cases, its progress file, and the decision to keep the new weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from sshnn_components import phantoms
from sshnn_components.bundle.progress import read_progress
from sshnn_components.datasets.cache import CachedVolume
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.files import read_json
from sshnn_components.io import read_scan
from sshnn_components.outputs import CaseEditor, open_output_directory
from sshnn_components.outputs.comparison import DICE, EF_ERRORS, Comparison, ComparisonRow, HeldOutScore
from sshnn_components.training.anchors import count_added_basal_slices, create_anchor
from sshnn_components.workflows import fine_tuning_folds, load_bundle
from sshnn_components.workflows.fine_tuning_score import compute_partial_dice, find_changed_slices
from tests.commands import TINY_SETTINGS, compute_dice, expect_error, have_same_weights, read_voxels, run_bundle
from tests.exports import CineExport, save_frames
from tests.labelled_phantoms import MRI, dilate_lv
from tests.sample_scans import AFFINE, CLIP, ECHO_AFFINE, SPACING, make_cine
from tests.saving import save_nifti
from tests.stored import STORED

QUICK_SETTINGS = {"batches::labelled_batch_size": 2, "batches::unlabelled_batch_size": 2}


def write_cine(directory, seed):
    save_nifti(directory / f"p{seed}.nii.gz", make_cine(phantoms.create_short_axis_phantom(seed))[0], AFFINE)


def widen_lv(path):
    mask = read_voxels(path)
    for frame_index in (0, 2):
        mask[..., frame_index][dilate_lv(mask[..., frame_index]) > 0] = 3
    save_nifti(path, mask, AFFINE)


def set_verdicts(root, bundle, verdicts):
    editor = CaseEditor(open_output_directory(root / "out"), load_bundle(bundle).segmenter)
    for name, verdict in verdicts.items():
        editor.set_verdict(name, verdict, "", editor.read_case(name).record.revision)


def fine_tune(root, start, name="run", **settings):
    paths = {"dataset_dir": root / "in", "reviewed": root / "out", "output_dir": root / name, "init_from": start}
    run_bundle(start, **paths | QUICK_SETTINGS | settings)
    return read_progress(root / name)


@pytest.fixture
def cohort(mri_run, segment, tmp_path):
    """Four segmented cines. p60 and p61 are corrected and accepted, p62 is rejected, and p63 has no verdict."""
    for seed in range(60, 64):
        write_cine(tmp_path / "in", seed)
    segment(mri_run)
    for name in ("p60", "p61"):
        widen_lv(tmp_path / f"out/{name}_seg.nii.gz")
    set_verdicts(tmp_path, mri_run, {"p60": "accepted", "p61": "accepted", "p62": "rejected"})
    return tmp_path


def test_corrections_are_learned_from_the_accepted_cases_alone(cohort, mri_run, capsys):
    (cohort / "in/p62.nii.gz").write_bytes(b"this file must not be read")
    progress = fine_tune(cohort, mri_run, max_steps=40, **{"fine_tuning::folds": 1, "fine_tuning::rate": 0.5})
    assert "Training images: 24 labelled, 0 unlabelled" in capsys.readouterr().out
    assert Provenance.read_from_bundle(cohort / "run").labelled == ["p60", "p61"]
    assert (progress.stage, progress.is_model_ready, progress.keeps_new_weights) == ("finished", True, True)
    means = {row.metric: row for row in progress.rows if row.patient is None}
    assert means[DICE].gain > 0.02
    assert means[EF_ERRORS["lv"]].before > 1
    assert EF_ERRORS["rv"] not in means  # nobody changed the RV
    image, labels = phantoms.create_short_axis_phantom(63)(0)
    before, after = (load_bundle(root).segment(image, SPACING).mask for root in (mri_run, cohort / "run"))
    expected = dilate_lv(labels) > 0
    assert compute_dice(after == 3, expected) > compute_dice(before == 3, expected) + 0.03
    assert str(cohort) not in (cohort / "run/configs/train.json").read_text()


def test_the_model_is_usable_before_its_score_which_resumes_while_the_review_goes_on(
    cohort, mri_run, monkeypatch, capsys
):
    score_patients, scored_patients = fine_tuning_folds.score_patients, []

    def interrupt_second_call(plan, network, patients):
        scored_patients.append(*patients)
        if len(scored_patients) == 2:
            raise KeyboardInterrupt
        return score_patients(plan, network, patients)

    monkeypatch.setattr(fine_tuning_folds, "score_patients", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        fine_tune(cohort, mri_run, max_steps=2)
    progress = read_progress(cohort / "run")
    assert (progress.stage, progress.is_model_ready, progress.keeps_new_weights) == ("scoring", True, None)
    assert progress.fraction >= 0.5
    assert load_bundle(cohort / "run").segment(cohort / "in/p63.nii.gz").mask.any()
    shutil.copytree(cohort / "run", cohort / "ready")

    set_verdicts(cohort, mri_run, {"p63": "accepted"})
    progress = fine_tune(cohort, mri_run, max_steps=2)
    assert len(scored_patients) == 3
    assert {row.patient for row in progress.rows} == {None, "p60", "p61"}
    assert have_same_weights(cohort / "run", cohort / "ready")
    with expect_error("other scans or labels"):
        fine_tune(cohort, mri_run, max_steps=2)
    set_verdicts(cohort, mri_run, {"p63": None})
    fine_tune(cohort, mri_run, max_steps=2)
    assert "already done" in capsys.readouterr().out

    set_verdicts(cohort, mri_run, {"p63": "accepted"})
    progress = fine_tune(cohort, cohort / "run", "second")
    assert progress.reason.startswith("On 1 held-out patient,")
    assert Provenance.read_from_bundle(cohort / "second").labelled == ["p60", "p61", "p63"]


def test_unreviewed_cases_give_anchors_and_are_recorded_as_unlabelled(cohort, mri_run):
    for seed in (64, 65):  # the LV ends two slices before the stack does
        cine = make_cine(phantoms.create_short_axis_phantom(seed))[0]
        save_nifti(cohort / f"in/p{seed}.nii.gz", np.pad(cine, [(0, 0), (0, 0), (2, 2), (0, 0)]), AFFINE)
    run_bundle(mri_run, "inference", dataset_dir=cohort / "in", output_dir=cohort / "out")
    (cohort / "in/p65.nii.gz").unlink()
    fine_tune(cohort, mri_run, max_steps=3, **{"fine_tuning::anchor_cases": 12, "fine_tuning::folds": 0})
    provenance = Provenance.read_from_bundle(cohort / "run")
    assert provenance.scans[read_scan(cohort / "in/p64.nii.gz").digest] == "unlabelled"
    assert provenance.labelled == ["p60", "p61"]
    assert {"p62", "p65"}.isdisjoint(provenance.trained_on)


def test_dicom_cases_fine_tune_and_other_scans_can_be_unlabelled(mri_run, segment, tmp_path, capsys):
    cine = make_cine(phantoms.create_short_axis_phantom(60))[0]
    save_frames(tmp_path / "in/p", CineExport(cine, SPACING).create_frames(3))
    write_cine(tmp_path / "in", 61)
    (name,) = segment(mri_run).keys() - {"p61"}
    set_verdicts(tmp_path, mri_run, {name: "accepted"})
    progress = fine_tune(tmp_path, mri_run, max_steps=1, **{"fine_tuning::unlabelled": True})
    assert "Training images: 12 labelled, 36 unlabelled" in capsys.readouterr().out
    assert (progress.keeps_new_weights, progress.rows) == (True, [])


def test_an_echo_clip_gives_its_beats_frames(echo_run, segment, tmp_path, capsys):
    for name, clip in {"a_4CH": CLIP, "b_4CH": make_cine(phantoms.create_echo_phantom(7), (0, 0.5, 1, 0))[0]}.items():
        save_nifti(tmp_path / f"in/{name}.nii.gz", clip.squeeze(), ECHO_AFFINE)
    set_verdicts(tmp_path, echo_run, dict.fromkeys(segment(echo_run), "accepted"))
    progress = fine_tune(tmp_path, echo_run, max_steps=1)
    assert "Training images: 4 labelled" in capsys.readouterr().out
    assert (progress.keeps_new_weights, progress.rows) == (True, [])  # no contour was changed
    assert progress.reason.startswith("On 2 held-out patients")


def test_a_whole_heart_volume_is_a_label(whole_hearts, segment, tmp_path):
    start, settings = tmp_path / "start", TINY_SETTINGS | {"grid::spacing": 6, "max_steps": 1}
    run_bundle("mmwhs_ssl", "train", "supervised", dataset_dir=whole_hearts, output_dir=start, **settings)
    label_path = min(whole_hearts.rglob("mr_*_label.nii.gz"))
    (tmp_path / "in").mkdir()
    shutil.copy(str(label_path).replace("_label", "_image"), tmp_path / "in/a.nii.gz")
    segment(start)
    shutil.copy(label_path, tmp_path / "out/a_seg.nii.gz")
    set_verdicts(tmp_path, start, {"a": "accepted"})
    assert fine_tune(tmp_path, start, max_steps=1).is_model_ready
    assert Provenance.read_from_bundle(tmp_path / "run").labelled == ["a"]


def test_a_released_run_takes_reviewed_cases(cohort):
    start = shutil.copytree(STORED / "release_0_2/finished", cohort / "start")
    settings = {"max_steps": 1, "fine_tuning::folds": 0}
    with expect_error("was reviewed with the structure 'RV'"):
        fine_tune(cohort, start, **settings)
    assert fine_tune(cohort, start, structures={"RV": 1, "myocardium": 2, "LV": 3}, **settings).is_model_ready
    assert read_json(cohort / "run/run.json")["reviewed_cases"]["accepted"] == ["p60", "p61"]


def test_unusable_reviews_are_refused(cohort, mri_run):
    with expect_error("is not one"):
        fine_tune(cohort, mri_run, reviewed=cohort / "in")
    assert not (cohort / "in/.sshnn").exists()
    save_nifti(cohort / "out/p60_seg.nii.gz", np.roll(read_voxels(cohort / "out/p60_seg.nii.gz"), 20, 0), AFFINE)
    set_verdicts(cohort, mri_run, {"p60": "accepted"})
    with expect_error("p60", "does not fit its image"):
        fine_tune(cohort, mri_run)
    set_verdicts(cohort, mri_run, {"p60": None, "p61": None})
    with expect_error("no accepted"):
        fine_tune(cohort, mri_run)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("label_areas", "expected"), [([2, 4, 6, 8], [4, 5]), ([2, 4, 6, 8, 8], [5, 6])])
def test_anchors_lie_beyond_the_base_that_the_corrections_imply(direction, label_areas, expected):
    def create_classes(areas):
        return np.uint8(3) * (np.arange(10) < np.pad(areas, (0, 7 - len(areas)))[::direction, None, None])

    predicted = create_classes([2, 4, 6, 8, 1])
    skipped_count = count_added_basal_slices([(create_classes(label_areas) == 3, predicted == 3)])
    anchor = create_anchor(CachedVolume("p", Path(), 0, 7), predicted, MRI, skipped_count)
    assert sorted(np.arange(7)[::direction][anchor.first_slice_index :][: anchor.slice_count]) == expected
    assert np.array_equal(anchor.labels, np.zeros((2, 1, 10)))


def test_errors_count_only_in_the_changed_slices():
    starting_mask = np.zeros((3, 20, 20), bool)
    starting_mask[:, :10, :10] = True
    label = starting_mask.copy()
    label[0] = False
    new_mask = np.roll(label, 1, axis=1)
    is_changed = find_changed_slices(label, starting_mask)
    assert is_changed.tolist() == [True, False, False]
    assert [compute_partial_dice(label, mask, is_changed) for mask in (starting_mask, new_mask)] == [0.8, 1]
    assert compute_partial_dice(label, new_mask, ~is_changed) == 0.9
    label = starting_mask.copy()
    label[0, 0, :8] = False  # as when a neighbouring structure is widened
    assert not find_changed_slices(label, starting_mask).any()


@pytest.mark.parametrize(
    ("metric", "pairs", "unchanged_dice", "is_harmful"),
    [
        (DICE, [(0.9, 0.89), (0.9, 0.89), (0.9, 0.89)], 0.95, False),
        (DICE, [(0.9, 0.75), (0.9, 0.91), (0.9, 0.92)], 0.95, False),
        (DICE, [(0.9, 0.85), (0.9, 0.86), (0.9, 0.84)], 0.95, True),
        (DICE, [(0.9, 0.87)], 0.95, False),
        (DICE, [(0.9, 0.8)], 0.95, True),
        (DICE, [(0.8, 0.9), (0.8, 0.9)], 0.3, True),
        (DICE, [(0.4, 0.4), (0.5, 0.5)], 0.95, True),
        (DICE, [(0.0, 0.4), (0.0, 0.5)], 0.95, False),
        (EF_ERRORS["lv"], [(2, 5), (3, 6), (8, 4)], 0.95, False),
        (EF_ERRORS["lv"], [(2, 12), (3, 14), (4, 12)], 0.95, True),
    ],
)
def test_only_a_large_and_consistent_loss_is_harm(metric, pairs, unchanged_dice, is_harmful):
    rows = [ComparisonRow(metric=metric, before=a, after=b, is_higher_better=metric == DICE) for a, b in pairs]
    scores = [
        HeldOutScore(patient="", rows=[row], unchanged_dice=unchanged_dice, preview_before="", preview_after="")
        for row in rows
    ]
    assert bool(Comparison(scores).harm) == is_harmful
