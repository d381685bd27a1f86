"""The data sets that training configs name. Their constructors read no file."""

import copy
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.cache import CachedVolume, PreparedScan, prepare_scan
from sshnn_components.datasets.label_checks import find_exchanged_labels
from sshnn_components.datasets.partial_labels import PartialLabelPolicy
from sshnn_components.datasets.provenance import Provenance, merge_uses
from sshnn_components.datasets.published import Published
from sshnn_components.datasets.splits import SPLITS, Split, split_catalogue, split_data_set, split_patients_in_half
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, raise_if_errors
from sshnn_components.parallel import map_in_threads
from sshnn_components.protocols import ScanProtocol, create_protocol
from sshnn_components.transforms import Grid


@dataclass(frozen=True)
class VolumePool:
    """The volumes to train on."""

    labelled: list[CachedVolume]
    unlabelled: list[CachedVolume]

    @property
    def patients(self) -> set[str]:
        return {volume.patient for volume in self.labelled + self.unlabelled}

    def select_patients(self, patients: Collection[str]) -> "VolumePool":
        """Return the volumes of `patients`."""
        return VolumePool(
            *([v for v in volumes if v.patient in patients] for volumes in (self.labelled, self.unlabelled))
        )

    def split_in_half(self, seed: int) -> list["VolumePool"]:
        """Return the two pools of a search, which have no patient in common."""
        parts = split_patients_in_half({v.patient for v in self.labelled}, {v.patient for v in self.unlabelled}, seed)
        pools = [self.select_patients(patients) for patients in parts]
        if not pools[1].labelled:
            raise InputError("A search needs at least two labelled training patients, one for each half.")
        return pools


def count_images(volumes: list[CachedVolume]) -> int:
    """Return the total number of slices in `volumes`."""
    return sum(volume.slice_count for volume in volumes)


def sample_volumes(
    volumes: list[CachedVolume], max_images: float, seed: int | list[int], min_count: int = 0
) -> list[CachedVolume]:
    """Sample `volumes` without replacement, up to a total of `max_images` slices, but `min_count` so many volumes."""
    permuted = [volumes[index] for index in np.random.default_rng(seed).permutation(len(volumes))]
    totals = np.cumsum([volume.slice_count for volume in permuted])
    return permuted[: max(min_count, int(np.searchsorted(totals, max_images, "right")))]


def _to_item(volume: CachedVolume) -> dict[str, np.ndarray]:
    return {name: layer[None].astype(np.float32) for name, layer in volume.layers.items()}


@dataclass
class TrainingDataset:
    """A data set that is split by patient, validated as a whole, and prepared.

    An item is a training volume on the working grid: a (1, Z, H, W) "image" and, if it is labelled, a "label" of class
    indices, with 255 for unannotated voxels. The labelled volumes come first.

    Args:
        data: a directory, or a CSV list.
        anatomy: the classes.
        grid: the working grid.
        labelled: the number or fraction of training patients that keep their labels. No other label is opened.
        fold: the cross-validation fold, from 1.
        seed: selects the labelled patients and the unlabelled volumes.
        unlabelled_ratio: the maximum number of unlabelled images per labelled one, Nu/Nl.
        modality: "mr" or "ct": the half of MM-WHS to use.
        undrawn: the names of the only structures that may be unannotated. None infers them.
        check_labels: whether to refuse labels that do not fit their images.
        pretraining: the provenance of the starting model. No patient whose labels trained it validates.
        list_scans: returns the scans of this data set with their labels, in place of a search of `data`. No published
            or declared split applies to them, and all are prepared.
    """

    data: str | Path | None
    anatomy: Anatomy
    grid: Grid
    labelled: float | None = None
    fold: Any = None
    seed: int = 0
    unlabelled_ratio: float | None = None
    modality: str = "mr"
    undrawn: list[str] | None = None
    check_labels: bool = True
    pretraining: Provenance = field(default_factory=Provenance)
    list_scans: Callable[["TrainingDataset"], Catalogue] | None = None

    def __len__(self) -> int:
        return len(self.pool.labelled) + len(self.pool.unlabelled)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return _to_item((self.pool.labelled + self.pool.unlabelled)[index])

    def replace_pool(self, pool: VolumePool) -> "TrainingDataset":
        """Return a copy with the same split and prepared scans, which trains on `pool`."""
        dataset = copy.copy(self)
        dataset.pool = pool
        return dataset

    @cached_property
    def protocol(self) -> ScanProtocol:
        return create_protocol(self.grid, self.anatomy)

    @cached_property
    def partial_label_policy(self) -> PartialLabelPolicy:
        return PartialLabelPolicy(self.anatomy, self.protocol.required_roles, self.undrawn)

    @cached_property
    def _catalogue_and_split(self) -> tuple[Catalogue, Split]:
        root, identify_patients = require_dataset_dir(self.data), self.pretraining.identify_patients
        settings = self.labelled, self.fold, self.seed, self.modality
        if self.list_scans is None:
            return split_data_set(root, *settings, self.protocol.series_selection, identify_patients)
        catalogue = self.list_scans(self)
        return catalogue, split_catalogue(catalogue, Published(), *settings, identify_patients)

    @property
    def split(self) -> Split:
        return self._catalogue_and_split[1]

    @property
    def checks_labels(self) -> bool:
        """CAMUS's expert labels are exempt, since one false positive among its thousand pairs would stop every run."""
        return self.check_labels and self.split.data_set != "CAMUS"

    @cached_property
    def prepared(self) -> list[PreparedScan]:
        """Every scan that training or scoring uses. Raises one error that lists all the data set's errors."""
        catalogue, split = self._catalogue_and_split
        training, labelled = set(split.patients["train"]), set(split.labelled)
        records = [
            replace(record, label_path=None)
            if record.patient in training and record.patient not in labelled
            else record
            for record in catalogue.scans
            if record.patient in training or record.label_path
        ]
        records = [record for record in records if record.label_path or self.unlabelled_ratio != 0 or self.list_scans]
        policy = self.partial_label_policy

        def try_prepare_scan(record: ScanRecord) -> PreparedScan | str:
            try:
                return prepare_scan(record, self.protocol, policy)
            except InputError as error:
                return str(error)

        results = list(
            tqdm(
                map_in_threads(try_prepare_scan, records), "Preparing", len(records), leave=False, delay=1, disable=None
            )
        )
        scans = [result for result in results if isinstance(result, PreparedScan)]
        errors = catalogue.errors + [result for result in results if isinstance(result, str)]
        if not errors and not any(sum(scan.class_voxels[1:]) for scan in scans if scan.record.patient in training):
            errors.append(
                "no training patient has a label. Put labels in labels/, named as their images in images/ are"
            )
        if self.checks_labels:
            used = training.union(split.patients["validation"])
            errors += find_exchanged_labels([scan for scan in scans if scan.record.patient in used])
        raise_if_errors(f"{self.data} can't be trained on:", errors)
        dataset_classes = {index for scan in scans for volume in scan.volumes for index in volume.classes}
        for scan in scans:
            scan.volumes[:] = [
                volume
                if volume.label_index is None
                else replace(
                    volume, unannotated_classes=policy.get_unannotated_classes(volume.classes, dataset_classes)
                )
                for volume in scan.volumes
            ]
        return scans

    def _get_scans(self, split: str) -> list[PreparedScan]:
        patients = set(self.split.patients[split])
        return [scan for scan in self.prepared if scan.record.patient in patients]

    @cached_property
    def _held_out_duplicates(self) -> list[PreparedScan]:
        """The training scans whose voxels equal those of a held-out patient's scan."""
        held_out = {scan.voxel_digest for split in SPLITS[1:] for scan in self._get_scans(split)}
        return [scan for scan in self._get_scans("train") if scan.voxel_digest in held_out]

    def get_scan_uses(self) -> dict[str, str]:
        """Return each scan's use by its voxel digest: "validation", "unlabelled" or "labelled"."""
        digests = {scan.volumes[0].stem: scan.voxel_digest for scan in self.prepared}
        return merge_uses(
            ((digests[volume.stem], "validation") for volume in self.validation),
            (
                (digests[volume.stem], "unlabelled" if volume.label_index is None else "labelled")
                for volume in self.pool.unlabelled + self.pool.labelled
            ),
        )

    @cached_property
    def pool(self) -> VolumePool:
        scans = [scan for scan in self._get_scans("train") if scan not in self._held_out_duplicates]
        labelled = [volume for scan in scans for volume in scan.volumes if volume.label_index is not None]
        if not labelled:
            names = ", ".join(scan.record.name for scan in self._held_out_duplicates if scan.record.label_path)
            raise InputError(f"Nothing is left to train on: held-out patients have the same scans as {names}.")
        phase_files = {(scan.record.case, scan.record.view, scan.record.phase) for scan in scans if scan.record.phase}
        unlabelled = []
        for scan in scans:
            record = scan.record
            # A cine's ED and ES are skipped if they are also separate files.
            duplicates = {
                frame_index
                for phase, frame_index in record.phase_frames.items()
                if len(scan.volumes) > 1 and (record.case, record.view, phase) in phase_files
            }
            unlabelled += [v for v in scan.volumes if v.label_index is None and v.frame_index not in duplicates]
        if self.unlabelled_ratio is not None:
            unlabelled = sample_volumes(unlabelled, self.unlabelled_ratio * count_images(labelled), self.seed)
        return VolumePool(labelled, unlabelled)

    @cached_property
    def validation(self) -> list[CachedVolume]:
        """The labelled volumes of the validation patients."""
        scans = (scan for scan in self._get_scans("validation") if scan.record.patient not in self.pretraining_patients)
        return [volume for scan in scans for volume in scan.volumes if volume.label_index is not None]

    @cached_property
    def pretraining_patients(self) -> set[str]:
        """The patients whose labels trained the starting model."""
        uses = self.pretraining.match_patients((scan.record.patient, scan.voxel_digest) for scan in self.prepared)
        return {patient for patient, use in uses.items() if use == "labelled"}

    def describe_content(self) -> dict[str, Any]:
        """Return plain data that changes if anything that training reads does. A run stores its digest."""
        scans = [
            {"patient": scan.record.patient, "image": scan.image_digest, "label": scan.label_digest}
            for split in SPLITS[:2]
            for scan in self._get_scans(split)
        ]
        return {"anatomy": self.anatomy.to_dict(), "grid": self.grid.fingerprint_settings, "scans": scans}

    def format_summary(self) -> list[str]:
        """Return a few lines about the data, without paths or patients' names."""
        patients, pool = self.split.patients, self.pool
        spacings = np.array([scan.spacing for scan in self.prepared])
        voxels = np.sum([scan.class_voxels for scan in self._get_scans("train") if scan.class_voxels], axis=0)
        spacing = f"Pixels: {spacings[:, 1:].min():.2f} to {spacings[:, 1:].max():.2f} mm"
        if self.protocol.geometry.has_slices:
            spacing += f", in slices {spacings[:, 0].min():.2f} to {spacings[:, 0].max():.2f} mm apart"
        fractions = zip(self.anatomy.names, voxels[1:] / voxels.sum(), strict=True)
        return [
            f"Patients of {self.split.data_set}: {len(patients['train'])} train "
            f"({len(self.split.labelled)} with labels), "
            + ", ".join(
                f"{len(patients[split])} {split}" for split in SPLITS[1:] if patients[split] or split != "testing"
            ),
            f"Training images: {count_images(pool.labelled)} labelled, {count_images(pool.unlabelled)} unlabelled",
            spacing,
            "Share of the labelled pixels: " + ", ".join(f"{name} {fraction:.2%}" for name, fraction in fractions),
            *self._describe_partial_labels(),
        ]

    def _describe_partial_labels(self) -> list[str]:
        scans = self._get_scans("train")
        frames = [volume for scan in scans for volume in scan.volumes if volume.label_index is not None]
        counts = Counter(self.anatomy.names[index - 1] for volume in frames for index in volume.unannotated_classes)
        parts = [f"{name} in {count} of {len(frames)} labelled frames" for name, count in counts.items()]
        if partial_count := sum(bool(scan.unknown_voxels) for scan in scans):
            parts.append(f"some slices or voxels of {partial_count} labels")
        return [f"Not drawn, and so unknown: {'; '.join(parts)}. `undrawn` overrides this."] if parts else []

    @property
    def notes(self) -> list[str]:
        """Messages about the files that are not used. They may name patients."""
        return self._catalogue_and_split[0].notes + [
            f"{scan.record.name} is not trained on: a held-out patient has the same scan."
            for scan in self._held_out_duplicates
        ]


@dataclass
class ValidationDataset:
    """The labelled volumes of the validation patients of `data`. Items are like those of `TrainingDataset`."""

    data: TrainingDataset

    @property
    def volumes(self) -> list[CachedVolume]:
        return self.data.validation

    def __len__(self) -> int:
        return len(self.volumes)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return _to_item(self.volumes[index])


def require_dataset_dir(data: str | Path | None) -> Path:
    """Return `data` as a path, and raise if `dataset_dir` is not set."""
    if data is None:
        raise InputError("Say where the scans are: --dataset_dir DIRECTORY")
    return Path(data)
