"""`--fold all`: a run and a score for every fold, pooled into one."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import monai.bundle
import numpy as np

from sshnn_components import distributed
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.splits import count_folds
from sshnn_components.errors import InputError
from sshnn_components.files import read_json, write_json

logger = logging.getLogger(__name__)


def cross_validate(
    dataset: TrainingDataset, output_directory: Path, configs: Sequence[str], overrides: Mapping[str, Any]
) -> None:
    """Run `configs` with `overrides` for each fold of `dataset`, and pool the scores.

    Each fold has a subdirectory of `output_directory`, and resumes separately.
    """
    if dataset.data is None:
        raise InputError("--fold all needs --dataset_dir.")
    data_directory = Path(dataset.data)
    run_directories = [
        output_directory / f"fold{fold}"
        for fold in range(1, 1 + count_folds(data_directory, dataset.modality, dataset.protocol.series_selection))
    ]
    for fold, run_directory in enumerate(run_directories, 1):
        monai.bundle.run(
            config_file=list(configs),
            **{**overrides, "fold": fold, "dataset_dir": data_directory, "output_dir": run_directory},
        )
        distributed.broadcast_from_rank_zero(None)  # a barrier, until rank 0 has written the run
        common_overrides = {name: overrides[name] for name in ("device", "undrawn") if name in overrides}
        monai.bundle.run(
            config_file=str(run_directory / "configs/evaluate.json"),
            dataset_dir=data_directory,
            output_dir=run_directory / "scores",
            **common_overrides,
        )
    if not distributed.is_rank_zero():
        return
    summaries = [read_json(run_directory / "scores/summary.json") for run_directory in run_directories]
    names = [
        name for name in dataset.anatomy.names if any(summary["structures"][name]["images"] for summary in summaries)
    ]
    pooled = {
        "mean_dice": _pool_means([(summary["mean_dice"], summary["images"]) for summary in summaries]),
        "patients": sum(summary["patients"] for summary in summaries),
        "folds": [summary["mean_dice"] for summary in summaries],
        "structures": {
            name: _pool_means(
                [(summary["structures"][name]["dice"], summary["structures"][name]["images"]) for summary in summaries]
            )
            for name in names
        },
    }
    write_json(output_directory / "summary.json", pooled)
    logger.info(
        f"Over {len(summaries)} folds, mean Dice is {pooled['mean_dice']:.4f} on {pooled['patients']} held-out "
        f"patients. It is in {output_directory / 'summary.json'}. For a model of all of them, train without --fold."
    )


def _pool_means(fold_means: Sequence[tuple[float, int]]) -> float:
    """Return the mean over all images, from each fold's (mean, image count)."""
    values, counts = zip(*((value, count) for value, count in fold_means if count), strict=True)
    return float(np.average(values, weights=counts))
