"""The evaluate step: scores of a model on labelled scans."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sshnn_components import distributed
from sshnn_components.bundle.configs import is_demo
from sshnn_components.bundle.run_directory import lock_output_directory, refuse_run_directory
from sshnn_components.datasets import EvaluationDataset
from sshnn_components.datasets.label_permutation import refuse_label_permutation
from sshnn_components.datasets.provenance import WITHHELD, Provenance
from sshnn_components.engines.evaluators import EvaluationEngine
from sshnn_components.errors import InputError, raise_if_errors
from sshnn_components.files import write_csv, write_json
from sshnn_components.grouping import group_by
from sshnn_components.metrics.overlap import DISTANCE_METRICS, OVERLAP_METRICS, compute_agreement
from sshnn_components.outputs.reports import write_evaluation_report
from sshnn_components.protocols.phases import PHASES
from sshnn_components.workflows.evaluation_statistics import (
    collect_measurement_pairs,
    compute_phase_dice,
    compute_structure_means,
    summarize_quality_control,
)

logger = logging.getLogger(__name__)

_WORST_IMAGE_COUNT = 12
_COLUMNS = [
    "image",
    "patient",
    "structure",
    *OVERLAP_METRICS,
    *DISTANCE_METRICS,
    "missed",
    "seen_in",
    "uncertainty",
    "flags",
    "flag_codes",
    "phase",
]


def evaluate(evaluator: EvaluationEngine, dataset: EvaluationDataset, output_dir: str | Path) -> dict[str, Any]:
    """Score `dataset` with `evaluator`, write the tables and the report into `output_dir`, and return the summary."""
    segmenter, directory = evaluator.segmenter, Path(output_dir)
    bundle, anatomy = Path(segmenter.bundle_root), segmenter.anatomy
    provenance = Provenance.read_from_bundle(bundle)
    records, split, default_split = dataset.select_scans(provenance, segmenter.protocol)
    label_anatomy = dataset.resolve_label_anatomy(anatomy)
    evaluator.label_anatomy, evaluator.partial_label_policy = (
        label_anatomy or anatomy,
        replace(evaluator.partial_label_policy, setting=dataset.undrawn),
    )
    parameters = sum(parameter.numel() for parameter in segmenter.network.parameters())
    segmenter.load_model()
    refuse_run_directory(directory)
    shards = distributed.map_across_ranks(
        lambda shard: (evaluator.process_all(shard), evaluator.error_messages), records
    )
    results, errors = (list(chain(*lists)) for lists in zip(*shards, strict=True))
    raise_if_errors("No scores were written, because they would leave these out:", errors)
    if not label_anatomy:
        refuse_label_permutation(np.sum([scored.confusion_matrix for _, scored in results], axis=0), anatomy)
    results = evaluator.drop_unannotated_rows(results)

    uses = provenance.match_patients(
        [(record.patient, scored.voxel_digest) for record, scored in results], default_split
    )
    seen = {patient: "validation" if use == "validation" else "training" for patient, use in uses.items()}
    rows: list[dict[str, Any]] = [
        row | {"seen_in": seen.get(row["patient"])} for _, scored in results for row in scored.rows
    ]
    if not rows:
        raise InputError("There is nothing to score: every label and every prediction is empty.")
    by_image = [[row["dice"] for row in group] for group in group_by(rows, lambda row: row["image"])]
    pairs = collect_measurement_pairs(results, segmenter.protocol)
    patients = {record.patient for record in records}
    summary = {
        "mean_dice": float(np.mean([np.mean(scores) for scores in by_image])),
        "split": split,
        "patients": len(patients),
        "images": len(by_image),
        "patients_seen_in_training": sum(seen.get(patient) == "training" for patient in patients),
        "patients_seen_in_validation": sum(seen.get(patient) == "validation" for patient in patients),
        "training_patients_withheld": WITHHELD in provenance.trained_on + provenance.validated_on,
        "training_scans_known": bool(provenance.scans),
        "demo": is_demo(bundle),
        "parameters": parameters,
        "structures": {
            name: compute_structure_means([row for row in rows if row["structure"] == name]) for name in anatomy.names
        },
        "phases": {phase: compute_phase_dice(phase, rows) for phase in PHASES},
        "measurements": {name: compute_agreement(*zip(*values, strict=True)) for name, values in pairs.items()},
        "quality": summarize_quality_control(results, segmenter.protocol),
    }
    if not distributed.is_rank_zero():
        return summary
    ranked = [(np.mean([row["dice"] for row in s.rows]), record.name, s.preview) for record, s in results if s.rows]
    with lock_output_directory(directory):
        write_csv(directory / "metrics.csv", _COLUMNS, rows)
        write_json(directory / "summary.json", summary)
        write_evaluation_report(
            directory / "report.html", summary, rows, pairs, sorted(ranked)[:_WORST_IMAGE_COUNT], anatomy
        )
    logger.info(
        "\n".join([*_format_summary(summary), f"metrics.csv, summary.json and report.html are in {directory}."])
    )
    return summary


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    yield "Mean Dice {mean_dice:.4f} on {images} images of {patients} patients (split: {split}).".format_map(summary)
    for stage, effect in (("training", "were trained on"), ("validation", "chose the model")):
        if count := summary[f"patients_seen_in_{stage}"]:
            yield f"{count} of these patients {effect}, so this is not a held-out score."
    if summary["training_patients_withheld"]:
        yield "The model was shared without its patients' names, so it may have been trained on some of these."
    elif not summary["training_scans_known"]:
        yield "The model knows its training patients by name alone, so it may have seen some of these under another."
