"""Count the correct labels that training's label checks refuse, and the corrupted labels that they detect.

python -m scripts.label_checks DATA_DIRECTORY acdc_ssl
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from sshnn_components.datasets import TrainingDataset, label_checks
from sshnn_components.training.pseudo_labels import predict_volume
from sshnn_components.workflows import load_bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset_dir", type=Path)
    parser.add_argument("bundle", help="the starting model")
    parser.add_argument("--volume_count", type=int, default=40, help="the number of labels to compare with the model")
    options = parser.parse_args()
    segmenter = load_bundle(options.bundle).segmenter
    dataset = TrainingDataset(
        options.dataset_dir, segmenter.anatomy, segmenter.grid, unlabelled_ratio=0, check_labels=False
    )

    for split, patients in dataset.split.patients.items():
        pairs = label_checks.pair_labelled_frames(
            [scan for scan in dataset.prepared if scan.record.patient in patients]
        )
        frames = [(first, second) for (_, first), (_, second) in pairs]
        correlations = sorted(round(label_checks.compute_change_correlation(*pair), 2) for pair in frames)
        given_count = sum(label_checks.are_exchanged(*pair) for pair in frames)
        exchanged_count = sum(
            label_checks.are_exchanged(
                replace(first, completed_labels=second.labels), replace(second, completed_labels=first.labels)
            )
            for first, second in frames
        )
        print(
            f"{split}: {len(frames)} pairs of frames, lowest correlations {correlations[:4]}. "
            f"Refused without a model: {given_count} as given, {exchanged_count} if exchanged."
        )

    volumes = dataset.pool.labelled[: options.volume_count]
    counts = dict.fromkeys(["as given", "slices reversed", "rows mirrored", "columns mirrored"], 0)
    for volume in volumes:
        prediction = predict_volume(volume, segmenter.inferer, segmenter.model)
        classes = prediction.pad_to_grid(prediction.classes, volume.labels.shape)
        for name, axes in zip(counts, ((), 0, 1, 2), strict=True):
            counts[name] += label_checks.is_misplaced(
                replace(volume, completed_labels=np.flip(volume.labels, axes)), classes
            )
    print(f"Refused as misplaced, of {len(volumes)} labels: {counts}")


if __name__ == "__main__":
    main()
