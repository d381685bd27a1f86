"""How well the shipped MRI model's EF uncertainty predicts the error of its EF.

    python -m scripts.ef_uncertainty DATA/acdc test
    python -m scripts.ef_uncertainty DATA/sunnybrook train validation test

The formula and the flag's limit were chosen on ACDC's splits train and validation.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from scripts.commands import BUNDLES
from sshnn_components.datasets.labels import read_labels
from sshnn_components.datasets.splits import SPLITS, split_data_set
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.inference import Segmenter
from sshnn_components.io import read_scan
from sshnn_components.outputs.cases import Case, gather_cases
from sshnn_components.protocols import ScanResult
from sshnn_components.protocols.records import CaseMember
from sshnn_components.protocols.short_axis.ef_uncertainty import UNCERTAIN_EF, UNCERTAINTY_SUFFIX
from sshnn_components.workflows import load_bundle

SMALL_ERROR_POINTS, LARGE_ERROR_POINTS = 5, 10


def measure_mask_and_label(segmenter: Segmenter, record: ScanRecord) -> tuple[CaseMember, CaseMember]:
    """Measure the scan of `record` as inference does, and measure the labelled frames of its label."""
    assert record.label_path is not None
    scan = read_scan(record.source)
    segmentation = segmenter(scan, phase_frames=record.phase_frames)
    mapping, label_record = segmentation.grid_mapping, replace(record, phase_frames={})
    labels = list(read_labels(record.label_path, scan, mapping, segmenter.anatomy).values())
    expected = segmenter.protocol.measurements.measure_scan(labels, mapping, scan, label_record)
    return (record, segmenter.measure_scan(segmentation, scan, record)), (label_record, ScanResult(expected, None, []))


def print_scores(role: str, cases: Sequence[Case], errors: np.ndarray) -> None:
    """Print how the uncertainties and flags of `cases` follow the absolute EF `errors` of the ventricle `role`."""
    points = np.array([case.values[role + UNCERTAINTY_SUFFIX] for case in cases])
    is_flagged = np.array(
        [
            any(flag.code == UNCERTAIN_EF.code and flag.parameters["ventricle"] == role.upper() for flag in case.flags)
            for case in cases
        ]
    )
    print(f"{role.upper()}, {len(cases)} cases: mean uncertainty {points.mean():.1f}, mean error {errors.mean():.1f}")
    print(f"  error under twice the uncertainty: {np.count_nonzero(errors < 2 * points)}")
    for name, values in (
        ("EF uncertainty", points),
        ("uncertainty column", [case.uncertainty for case in cases]),
        ("review order", [case.combined_uncertainty for case in cases]),
    ):
        print(f"  Spearman correlation of the error and the {name}: {spearmanr(values, errors).statistic:.2f}")
    for name, is_included in (
        (f"over {LARGE_ERROR_POINTS}", errors > LARGE_ERROR_POINTS),
        (f"under {SMALL_ERROR_POINTS}", errors < SMALL_ERROR_POINTS),
    ):
        print(f"  flagged: {is_flagged[is_included].sum()} of {is_included.sum()} with an error {name} points")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_set", type=Path)
    parser.add_argument("splits", choices=SPLITS, nargs="+")
    options = parser.parse_args()
    catalogue, split = split_data_set(options.data_set)
    patients = {patient for name in options.splits for patient in split.patients[name]}
    segmenter = load_bundle(BUNDLES / "acdc_ssl").segmenter
    members = [
        measure_mask_and_label(segmenter, record)
        for record in catalogue.scans
        if record.label_path and record.patient in patients
    ]
    predicted, expected = (gather_cases(group, segmenter.protocol) for group in zip(*members, strict=True))
    for role in ("lv", "rv"):
        column = f"{role}_ef_percent"
        pairs = [pair for pair in zip(predicted, expected, strict=True) if all(column in case.values for case in pair)]
        if pairs:
            errors = np.abs([case.values[column] - reference.values[column] for case, reference in pairs])
            print_scores(role, [case for case, _ in pairs], errors)
