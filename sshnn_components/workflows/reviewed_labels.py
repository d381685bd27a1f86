"""`reviewed`: the accepted cases of an output directory, as a training data set's labelled scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.cache import get_cache_directory
from sshnn_components.datasets.splits import shuffle_patients
from sshnn_components.datasets.training_dataset import require_dataset_dir
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.discovery.scans import discover_scans
from sshnn_components.errors import InputError
from sshnn_components.files import digest_values
from sshnn_components.io import write_nifti
from sshnn_components.outputs import open_output_directory
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.reviewed import (
    AcceptedScan,
    list_accepted_cases,
    list_unreviewed_cases,
    read_accepted_case,
    read_systolic_scan,
)
from sshnn_components.outputs.scan_files import digest_array
from sshnn_components.parallel import map_in_threads


@dataclass(frozen=True)
class ReviewedLabels:
    """The accepted cases `case_names` of the output `directory`, and its unreviewed cases that give anchor slices."""

    directory: OutputDirectory
    case_names: Sequence[str]
    anchor_case_names: Sequence[str]

    @classmethod
    def from_path(cls, root: Path, protocol: str, anchor_case_count: int) -> "ReviewedLabels":
        """Select the accepted cases of `protocol` in the output directory `root`, and a sample of unreviewed ones."""
        if not OutputDirectory(root).state_directory.is_dir():
            raise InputError(f"reviewed must be the output_dir of inference or of a review, and {root} is not one.")
        directory = open_output_directory(root)
        candidates = shuffle_patients(list_unreviewed_cases(directory, protocol)) if anchor_case_count else []
        return cls(directory, list_accepted_cases(directory, protocol), candidates[:anchor_case_count])

    def list_scans(self, dataset: TrainingDataset) -> Catalogue:
        """Return the accepted scans with label files. `dataset.data` is searched only if unlabelled scans are used."""
        root = require_dataset_dir(dataset.data)
        if not root.exists():
            raise InputError(f"dataset_dir {root} does not exist.")

        def export_case(name: str) -> list[ScanRecord]:
            return [_export_label(scan, dataset) for scan in read_accepted_case(self.directory, name)]

        cases = [records for records in map_in_threads(export_case, self.case_names) if records]
        if not cases:
            raise InputError(
                f"reviewed: {self.directory.root} has no accepted and measured case of protocol {dataset.grid.kind!r}. "
                "Accept some in a review. After editing masks or verdicts with another program, run inference again."
            )
        records = [record for records in cases for record in records]
        records += filter(None, map_in_threads(partial(read_systolic_scan, self.directory), self.anchor_case_names))
        note = f"Cases of {self.directory.root}: {len(cases)} accepted, {len(self.anchor_case_names)} as anchors"
        catalogue = Catalogue(records, notes=[note])
        if dataset.unlabelled_ratio != 0:
            listed_names = {record.name for record in records}
            others = discover_scans(root, dataset.protocol.series_selection).scans
            catalogue.scans += [record for record in others if record.name not in listed_names]
        return catalogue


def _export_label(accepted: AcceptedScan, dataset: TrainingDataset) -> ScanRecord:
    """Write the measured frames into the cache, with the label values of `dataset`, and return the labelled record.

    Training and scoring read that copy, so the review can go on meanwhile.
    """
    scan, anatomy, class_indices = accepted.scan, dataset.anatomy, [0]
    for name in accepted.anatomy.names:
        if not (class_index := anatomy.find_class_by_name(name)):
            raise InputError(
                f"{accepted.case_name} was reviewed with the structure {name!r}, which is none of {anatomy.names}. "
                "Set init_from to the model that segmented it, or name the structure in structures."
            )
        class_indices.append(class_index)
    mapping, classes = dataset.protocol.geometry.compute_mapping(scan), np.zeros_like(accepted.classes)
    frames = mapping.reorient_voxels(accepted.classes)[accepted.frame_indices]
    mapping.reorient_voxels(classes)[accepted.frame_indices] = np.array(class_indices, np.uint8)[frames]
    values = anatomy.to_values(classes)
    path = get_cache_directory() / "reviewed" / f"{digest_values(digest_array(values), scan.affine.tolist())}.nii.gz"
    write_nifti(path, values.reshape(scan.array.shape), scan)
    return replace(accepted.record, label_path=path)
