"""A baseline: nnU-Net 2D as it plans itself for ACDC, with untrained weights. It needs an environment of its own.

    nnunet/bin/python scripts/baselines/nnunet_inference.py ACDC CINE SCRATCH

It prints the seconds that one fold takes for each slice of a cine's first frame, with its default mirroring and
tiling. Start-up, reading and writing are left out, and so are the other four folds of its default ensemble.
"""

import json
import os
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch


def write_raw_data_set(acdc_directory: Path, raw_directory: Path) -> None:
    """Write every fifth labelled frame of `acdc_directory` to `raw_directory`, in nnU-Net's layout."""
    labels = sorted(acdc_directory.rglob("*_gt.nii.gz"))[::5]
    for case_index, label in enumerate(labels):
        for source, name in ((str(label).replace("_gt", ""), "imagesTr/{}_0000"), (label, "labelsTr/{}")):
            image, target = nib.load(source), raw_directory / f"{name.format(case_index)}.nii.gz"
            target.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(np.asarray(image.dataobj), np.diag([*image.header.get_zooms(), 1])), target)
    classes = {"background": 0, "RV": 1, "myocardium": 2, "LV": 3}
    dataset_json = {
        "channel_names": {"0": "cine"},
        "labels": classes,
        "numTraining": len(labels),
        "file_ending": ".nii.gz",
    }
    (raw_directory / "dataset.json").write_text(json.dumps(dataset_json))


def main(acdc_directory: Path, cine_path: Path, scratch_directory: Path) -> None:
    os.environ |= {f"nnUNet_{name}": str(scratch_directory / name) for name in ("raw", "preprocessed", "results")}
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    write_raw_data_set(acdc_directory, raw_directory := scratch_directory / "raw/Dataset001_ACDC")
    extract_fingerprints([1], num_processes=1)
    plan_experiments([1])
    plans = PlansManager(str(scratch_directory / "preprocessed/Dataset001_ACDC/nnUNetPlans.json"))
    configuration, dataset_json = (
        plans.get_configuration("2d"),
        json.loads((raw_directory / "dataset.json").read_text()),
    )
    network = nnUNetTrainer.build_network_architecture(plans, configuration, 1, 4, enable_deep_supervision=False)
    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
    predictor.manual_initialization(
        network, plans, configuration, [network.state_dict()], dataset_json, "nnUNetTrainer", (0, 1)
    )

    image = nib.load(cine_path)
    frame = np.asarray(image.dataobj[..., 0], np.float32).T[None]
    start_time = time.perf_counter()
    predictor.predict_single_npy_array(frame, {"spacing": [float(mm) for mm in image.header.get_zooms()[2::-1]]})
    print((time.perf_counter() - start_time) / frame.shape[1])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
