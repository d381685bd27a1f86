"""Count the flags of the shipped models on real scans.

    python -m scripts.flag_rates stacks DATA validation test
    python -m scripts.flag_rates cines DIRECTORY
    python -m scripts.flag_rates views DATA

stacks: ACDC's stacks in DATA/acdc, whole and truncated. The limits were set on the splits train and validation.
cines: every short-axis cine in DIRECTORY.
views: the echo frames that are rejected, among CAMUS's in DATA/camus and those of each directory in DATA/other_echo.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from scripts.commands import BUNDLES
from sshnn_components.datasets.splits import SPLITS, split_data_set
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.flags import has_flag
from sshnn_components.grouping import group_by
from sshnn_components.inference import Segmenter
from sshnn_components.io import read_scan
from sshnn_components.outputs.cases import Case, gather_cases
from sshnn_components.protocols.echo.checks import NOT_APICAL
from sshnn_components.workflows import load_bundle
from sshnn_components.workflows.api import Model


def list_truncations(lv_areas: np.ndarray) -> Iterator[tuple[str, slice]]:
    """Yield each variant's title and kept slices, given `lv_areas` at ED. ACDC's stacks start at the base."""
    lv_indices, fractions = np.flatnonzero(lv_areas), np.cumsum(lv_areas) / lv_areas.sum()
    yield "whole", slice(None)
    for divisor in (3, 2):
        removed_count = math.ceil(len(lv_indices) / divisor)
        yield f"without 1/{divisor} of its length at the base", slice(lv_indices[0] + removed_count, None)
        yield f"without 1/{divisor} of its length at the apex", slice(lv_indices[-1] + 1 - removed_count)
    yield "without 1/3 of its volume at the base", slice(int(np.searchsorted(fractions, 1 / 3)) + 1, None)
    yield "without 1/3 of its volume at the apex", slice(int(np.searchsorted(fractions, 2 / 3, "right")))


def measure_case(segmenter: Segmenter, records: list[ScanRecord], kept_slices: slice = slice(None)) -> Case:
    """Segment `kept_slices` along the third axis of the scans in `records`, and return their case."""
    members = []
    for record in records:
        scan = read_scan(record.source)
        scan = scan if kept_slices == slice(None) else replace(scan, array=scan.array[:, :, kept_slices])
        members.append((record, segmenter.measure_scan(segmenter(scan), scan, record)))
    return gather_cases(members, segmenter.protocol)[0]


def measure_file(segmenter: Segmenter, path: Path) -> Case:
    """Measure `path` alone, and ignore the view and the phase in its name."""
    return measure_case(segmenter, [ScanRecord(path, path.name, path.name, path.name)])


def measure_truncated_stacks(
    data_directory: Path, split: str, variant_count: int | None = None
) -> dict[str, list[Case]]:
    """Return the cases of ACDC's `split` for each of the first `variant_count` truncations."""
    segmenter, cases = load_bundle(BUNDLES / "acdc_ssl").segmenter, dict[str, list[Case]]()
    catalogue, splits = split_data_set(data_directory / "acdc")
    labelled = (record for record in catalogue.scans if record.label_path and record.patient in splits.patients[split])
    for records in group_by(labelled, lambda record: record.patient):
        diastole = next(record for record in records if record.phase == "ED")
        lv_areas = (read_scan(diastole.label_path).array == 3).sum(axis=(0, 1))
        for title, kept_slices in list(list_truncations(lv_areas))[:variant_count]:
            cases.setdefault(title, []).append(measure_case(segmenter, records, kept_slices))
    return cases


def check_apical_views(model: Model, paths: Iterable[Path]) -> Counter[str]:
    """Count the files in `paths` that are "kept", rejected as "not apical", or "otherwise rejected"."""
    cases = (measure_file(model.segmenter, path) for path in paths)
    return Counter(
        "kept" if case.values else "not apical" if has_flag(case.flags, NOT_APICAL) else "otherwise rejected"
        for case in cases
    )


def print_flag_counts(title: str, cases: list[Case]) -> None:
    """Print how many of `cases` are flagged or lack volumes, and the count of each flag code."""
    flagged_count = sum(bool(case.warnings) for case in cases)
    withheld_count = sum("lv_sv_ml" not in case.values for case in cases)
    codes = dict(Counter(flag.code for case in cases for flag in case.warnings))
    print(f"{title}: {flagged_count} of {len(cases)} flagged, {withheld_count} without volumes. {codes}")


def report_stacks(options: argparse.Namespace) -> None:
    """Run the `stacks` command."""
    for split in options.splits:
        for title, cases in measure_truncated_stacks(options.data, split, 1 if options.whole else None).items():
            print_flag_counts(f"{split}, {title}", cases)


def report_cines(options: argparse.Namespace) -> None:
    """Run the `cines` command."""
    segmenter = load_bundle(BUNDLES / "acdc_ssl").segmenter
    cases = [measure_file(segmenter, path) for path in sorted(options.directory.glob("*.nii*"))]
    for case in cases:
        for flag in case.warnings:
            print(f"{case.name}: {flag.message}, at {flag.location}")
    print_flag_counts(str(options.directory), cases)


def report_views(options: argparse.Namespace) -> None:
    """Run the `views` command."""
    model = load_bundle(options.bundle)
    for directory in sorted(filter(Path.is_dir, options.data.glob("other_echo/*"))):
        print(f"{directory.name}: {dict(check_apical_views(model, directory.rglob('*.nii.gz')))}", flush=True)
    catalogue, splits = split_data_set(options.data / "camus")
    for split in options.splits:
        paths = [Path(str(r.source)) for r in catalogue.scans if r.phase and r.patient in splits.patients[split]]
        print(f"CAMUS {split}: {dict(check_apical_views(model, paths))}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    stacks, cines, views = (commands.add_parser(name) for name in ("stacks", "cines", "views"))
    stacks.add_argument("data", type=Path)
    stacks.add_argument("splits", nargs="+", choices=SPLITS)
    stacks.add_argument("--whole", action="store_true", help="truncate nothing")
    stacks.set_defaults(report=report_stacks)
    cines.add_argument("directory", type=Path)
    cines.set_defaults(report=report_cines)
    views.add_argument("data", type=Path)
    views.add_argument("--splits", nargs="*", choices=SPLITS, default=["validation", "test"], help="of CAMUS")
    views.add_argument("--bundle", default="camus_retrain", help="a shipped bundle's name, or a run's directory")
    views.set_defaults(report=report_views)
    options = parser.parse_args()
    options.report(options)
