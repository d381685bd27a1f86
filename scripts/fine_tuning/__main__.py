"""Correct a shipped model's masks of a few patients, fine-tune with `--reviewed`, and score the result on the others.

    python -m scripts.fine_tuning DATA OUT sunnybrook 3:0 3:1 3:2 3:3 3:4

DATA holds sunnybrook/ or camus/. Each draw is a number of patients and a seed. The corrections are the experts'
contours, pasted into the model's masks. Settings for the runs may follow, as in `--fine_tuning::steps 600`.
The shipped model's masks and scores are kept in OUT, for later commands with other draws.
"""

import argparse
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import monai.bundle
import numpy as np

from scripts.commands import build_bundle_command
from scripts.comparison import Comparison, average_dice, compare_patients
from scripts.fine_tuning.cohorts import COHORTS, Cohort
from sshnn_components.anatomy import Anatomy
from sshnn_components.bundle.progress import read_progress
from sshnn_components.datasets.splits import shuffle_patients
from sshnn_components.files import read_json, write_json
from sshnn_components.io import read_scan, write_nifti
from sshnn_components.outputs import CaseEditor, open_output_directory
from sshnn_components.workflows import load_bundle

_POLL_SECONDS = 0.2


def paste_contours(label: np.ndarray, mask: np.ndarray, anatomy: Anatomy) -> np.ndarray:
    """Return one frame's (X, Y, Z) `mask` with the structures of `label`. Both have the label values of `anatomy`.

    If only the cavity was drawn, the model's myocardium adjoins it, and is removed from the slices without a cavity.
    """
    values = {structure.role: structure.value for structure in anatomy.structures}
    lv, myocardium = values["lv"], values["myocardium"]
    has_model_wall = (label == lv).any(axis=(0, 1)) & (myocardium not in label)
    is_replaced = np.isin(mask, [lv, myocardium, *np.unique(label[label > 0])])
    remainder = np.where(is_replaced, myocardium * (has_model_wall & np.isin(mask, [lv, myocardium])), mask)
    return np.where(label > 0, label, remainder).astype(mask.dtype)


def review_patients(cohort: Cohort, patients: Sequence[str], mask_directory: Path) -> None:
    """Correct the masks of `patients` in the output directory `mask_directory`, and accept their cases.

    The ED and ES of a cine are set to the experts' frames, as a reviewer would set them.
    """
    directory, segmenter = open_output_directory(mask_directory), load_bundle(cohort.bundle).segmenter
    editor, case_names = CaseEditor(directory, segmenter), set()
    for record in (record for record in cohort.scans if record.patient in patients):
        entry = directory.scans.read_record(Path(str(record.source)).name.removesuffix(".nii.gz"))
        assert entry is not None and record.label_path is not None
        mask = read_scan(mask_path := directory.get_mask_path(entry.name))
        labels, voxels = read_scan(record.label_path).align_voxels(mask), mask.voxels.copy()
        frame_indices = np.flatnonzero(labels.any(axis=(0, 1, 2))).tolist()
        for index in frame_indices:
            voxels[..., index] = paste_contours(labels[..., index], voxels[..., index], segmenter.anatomy)
        write_nifti(mask_path, voxels.reshape(mask.array.shape), mask)
        if len(frame_indices) == 2:
            lv_voxel_counts = np.count_nonzero(labels == segmenter.anatomy.get_class_index("lv"), axis=(0, 1, 2))
            es_frame, ed_frame = sorted(frame_indices, key=lv_voxel_counts.__getitem__)
            editor.set_beats(entry.name, [(ed_frame, es_frame)], editor.read_case(entry.case_name).record.revision)
        case_names.add(entry.case_name)
    for name in case_names:
        editor.set_verdict(name, "accepted", "", editor.read_case(name).record.revision)


def segment_cohort(cohort: Cohort, scan_directory: Path, mask_directory: Path) -> None:
    """Copy the images of `cohort` into `scan_directory`, and run inference, unless `mask_directory` exists."""
    if not mask_directory.exists():
        scan_directory.mkdir(parents=True, exist_ok=True)
        for record in cohort.scans:
            shutil.copy(str(record.source), scan_directory)
        config = str(cohort.bundle / "configs/inference.json")
        monai.bundle.run(config_file=config, dataset_dir=str(scan_directory), output_dir=str(mask_directory))


def run_fine_tuning(cohort: Cohort, paths: Mapping[str, Path], settings: Sequence[str]) -> str:
    """Run the training command with `paths` and `settings`, and return its times and its decision."""
    command = build_bundle_command(
        [cohort.bundle / "configs/train.json"], "monai.bundle", init_from=cohort.bundle, **paths
    )
    start_time, ready_seconds = time.perf_counter(), None
    with subprocess.Popen([*command, *settings]) as process:
        while process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if ready_seconds is None and read_progress(paths["output_dir"]).is_model_ready:
                ready_seconds = time.perf_counter() - start_time
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds = time.perf_counter() - start_time
    reason = read_progress(paths["output_dir"]).reason
    return f"ready after {ready_seconds or seconds:.0f} s, finished after {seconds:.0f} s. {reason}"


def format_scores(comparisons: Sequence[Comparison]) -> str:
    """Return the mean Dice scores of `comparisons`, and the mean absolute error and the bias of the LV's EF."""
    errors = np.array(
        [patient.predicted.get("lv_ef_percent", 0) - patient.expected["lv_ef_percent"] for patient in comparisons]
    )
    scores = average_dice(comparisons) | {"EF error": np.abs(errors).mean(), "EF bias": errors.mean()}
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cohort", choices=COHORTS)
    parser.add_argument("draws", nargs="*")
    parser.add_argument("--time-only", action="store_true", help="do not score the models on the other patients")
    options, settings = parser.parse_known_args()
    cohort = COHORTS[options.cohort](options.data, options.out / "cohort")
    segment_cohort(cohort, options.out / "scans", options.out / "masks")
    shipped_path = options.out / "shipped_scores.json"
    if not (options.time_only or shipped_path.exists()):
        write_json(
            shipped_path,
            {
                patient: asdict(comparison)
                for patient, comparison in compare_patients(cohort.bundle, cohort.scans).items()
            },
        )
    for draw in options.draws:
        patient_count, seed = map(int, draw.split(":"))
        patients = shuffle_patients(cohort.patients, seed)[:patient_count]
        paths = {
            "dataset_dir": options.out / "scans",
            "reviewed": options.out / f"masks_{patient_count}_{seed}",
            "output_dir": options.out / f"run_{patient_count}_{seed}",
        }
        if not paths["reviewed"].exists():
            review_patients(cohort, patients, shutil.copytree(options.out / "masks", paths["reviewed"]))
        print(f"{draw}: {', '.join(patients)}: {run_fine_tuning(cohort, paths, settings)}", flush=True)
        if not options.time_only:
            scores = compare_patients(
                paths["output_dir"], [scan for scan in cohort.scans if scan.patient not in patients]
            )
            shipped_scores = read_json(shipped_path)
            print(f"{draw}: shipped: {format_scores([Comparison(**shipped_scores[patient]) for patient in scores])}")
            print(f"{draw}: fine-tuned: {format_scores(list(scores.values()))}", flush=True)


if __name__ == "__main__":
    main()
