"""A model's masks and measurements beside those of a cohort's experts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from sshnn_components.datasets.labels import read_labels
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.grouping import group_by
from sshnn_components.inference import Segmenter
from sshnn_components.io import read_scan
from sshnn_components.metrics.overlap import compute_mean_dice
from sshnn_components.parallel import map_in_threads
from sshnn_components.protocols import ScanResult
from sshnn_components.protocols.phases import PHASES
from sshnn_components.protocols.records import CaseMember
from sshnn_components.workflows import load_bundle


@dataclass(frozen=True)
class Comparison:
    """One patient's results.

    Args:
        dice: by "<structure> at <phase>", for the structures that the experts drew.
        predicted: the model's measurements. In a cine, it selects ED and ES among all frames.
        expected: the same measurements of the experts' labels.
    """

    dice: dict[str, float]
    predicted: dict[str, Any]
    expected: dict[str, Any]


def list_labelled_scans(data_directory: Path, *splits: str) -> list[ScanRecord]:
    """Return the labelled scans of the patients in `splits` of the data set in `data_directory`."""
    catalogue, split = split_data_set(data_directory)
    patients = {patient for name in splits for patient in split.patients[name]}
    return [record for record in catalogue.scans if record.label_path and record.patient in patients]


def compare_patients(bundle: Path, records: Sequence[ScanRecord]) -> dict[str, Comparison]:
    """Segment `records`, whose ED and ES are labelled, with `bundle`, and return each patient's comparison."""
    groups = list(group_by(records, lambda record: record.patient))
    comparisons = map_in_threads(partial(_compare_patient, load_bundle(bundle).segmenter), groups)
    return {group[0].patient: comparison for group, comparison in zip(groups, comparisons, strict=True)}


def _compare_patient(segmenter: Segmenter, records: Sequence[ScanRecord]) -> Comparison:
    anatomy, measurements = segmenter.anatomy, segmenter.protocol.measurements
    lv_index = anatomy.get_class_index("lv")
    dice, predicted_members, expected_members = (
        defaultdict[str, list[float]](list),
        list[CaseMember](),
        list[CaseMember](),
    )
    for record in records:
        assert record.label_path is not None
        scan = read_scan(record.source)
        segmentation = segmenter(scan, phase_frames=record.phase_frames)
        mapping = segmentation.grid_mapping
        frames = mapping.reorient_voxels(segmentation.classes)
        labels = read_labels(record.label_path, scan, mapping, anatomy)
        indices = sorted(labels, key=lambda index: -np.count_nonzero(labels[index] == lv_index))
        for phase, index in zip([record.phase] if record.phase else PHASES, indices, strict=True):
            for class_index, name in enumerate(anatomy.names, 1):
                if class_index in labels[index]:
                    score = compute_mean_dice(frames[index] == class_index, labels[index] == class_index, 2)
                    dice[f"{name} at {phase}"].append(score or 0.0)
        for members, masks in ((predicted_members, frames), (expected_members, [labels[index] for index in indices])):
            # Without flags, which would withhold the worst results.
            result = ScanResult(measurements.measure_scan(masks, mapping, scan, record), None, [])
            members.append((replace(record, flags=()), result))
    return Comparison(
        {name: fmean(scores) for name, scores in dice.items()},
        measurements.measure_case(predicted_members).values,
        measurements.measure_case(expected_members).values,
    )


def average_dice(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Return the mean of each entry of `Comparison.dice` over those of `comparisons` that have it."""
    names = sorted({name for comparison in comparisons for name in comparison.dice})
    return {name: fmean(patient.dice[name] for patient in comparisons if name in patient.dice) for name in names}
