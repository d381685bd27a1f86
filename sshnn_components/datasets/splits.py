"""Which patients train, validate and test, and whose labels are used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sshnn_components.datasets.published import (
    UNPUBLISHED,
    Published,
    apply_directory_splits,
    filter_by_modality,
    find_published,
)
from sshnn_components.discovery.catalogue import Catalogue, SeriesSelector
from sshnn_components.discovery.list_rows import find_list
from sshnn_components.discovery.pairing import discover_labelled_scans
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError
from sshnn_components.files import digest_values

SPLITS = ("train", "validation", "test", "testing")
_MIN_PATIENTS_FOR_VALIDATION = 10
_DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class Split:
    """The assignment of a data set's patients to splits."""

    data_set: str
    patients: dict[str, list[str]]  # for each of SPLITS
    labelled: list[str]  # the training patients whose labels are used
    modality: str


def shuffle_patients(patients: Iterable[str], seed: int = 0) -> list[str]:
    """Return `patients` in a pseudo-random order in which any two keep their order when others are added."""
    return sorted(patients, key=lambda patient: digest_values(seed, patient))


def split_patients_in_half(labelled: set[str], unlabelled: set[str], seed: int) -> tuple[set[str], set[str]]:
    """Return a search's two disjoint sets of patients, each with half of `labelled` and of `unlabelled`."""
    order = shuffle_patients(labelled, seed) + shuffle_patients(unlabelled - labelled, seed)
    return set(order[::2]), set(order[1::2])


def split_data_set(
    root: Path,
    labelled: float | None = None,
    fold: int | None = None,
    seed: int = 0,
    modality: str = "mr",
    series_selector: SeriesSelector | None = None,
    identify_patients: Callable[[list[ScanRecord]], Mapping[str, str]] | None = None,
) -> tuple[Catalogue, Split]:
    """Find the scans in `root` and split their patients. Errors and notes are added to the catalogue.

    Args:
        root: a directory, or a CSV list.
        labelled, fold, seed, modality: see `TrainingDataset`.
        series_selector: selects the series of a DICOM export.
        identify_patients: gives the use of each patient in a starting model. Its validation patients validate again,
            and the patients whose labels trained it never do.
    """
    catalogue = discover_labelled_scans(root, series_selector)
    catalogue.scans = apply_directory_splits(filter_by_modality(catalogue.scans, modality))
    is_declared = find_list(root) or any(record.split in ("train", "validation", "test") for record in catalogue.scans)
    published = Published() if is_declared else find_published(root, catalogue.scans)
    if published.unrecognised_scans:  # one may be a held-out patient's scan under another name
        catalogue.notes.append(f"Left out, as no part of {published.name}: {', '.join(published.unrecognised_scans)}")
        catalogue.scans = [record for record in catalogue.scans if record.name not in published.unrecognised_scans]
    return catalogue, split_catalogue(catalogue, published, labelled, fold, seed, modality, identify_patients)


def split_catalogue(
    catalogue: Catalogue,
    published: Published,
    labelled: float | None,
    fold: int | None,
    seed: int,
    modality: str,
    identify_patients: Callable[[list[ScanRecord]], Mapping[str, str]] | None,
) -> Split:
    """Split the patients of `catalogue`, within the splits of `published`. See `split_data_set` for the arguments."""
    assigned = _get_declared_splits(catalogue, published)
    with_labels = {record.patient for record in catalogue.scans if record.label_path}

    if fold is not None:
        assigned |= _assign_fold_splits(assigned, with_labels, published, fold)
        catalogue.notes += [published.fold_note] if published.fold_note else []
    trainable = shuffle_patients(patient for patient in with_labels if assigned[patient] == "train")
    is_unpublished_split = not published.splits or (fold is not None and not published.folds)
    selects_validation = is_unpublished_split and "validation" not in assigned.values()
    if selects_validation and len(trainable) >= _MIN_PATIENTS_FOR_VALIDATION:
        candidates = [record for record in catalogue.scans if record.label_path and assigned[record.patient] == "train"]
        uses = identify_patients(candidates) if identify_patients else {}
        validated = [patient for patient in trainable if uses.get(patient) == "validation"]
        unseen = [patient for patient in trainable if uses.get(patient) not in ("validation", "labelled")]
        assigned |= dict.fromkeys((validated + unseen)[: max(len(validated), round(len(trainable) / 5))], "validation")

    patients = {split: sorted(patient for patient in assigned if assigned[patient] == split) for split in SPLITS}
    first = [patient for patient in published.label_order if patient in patients["train"]]
    order = [p for p in first + shuffle_patients(set(patients["train"]) - set(first), seed) if p in with_labels]
    count = _count_labelled_patients(labelled, len(patients["train"]), len(order), catalogue.errors)
    return Split(published.name, patients, sorted(order[:count]), modality)


def count_folds(root: Path, modality: str, series_selector: SeriesSelector | None = None) -> int:
    """Return the number of cross-validation folds of the data set in `root`."""
    catalogue, split = split_data_set(root, modality=modality, series_selector=series_selector)
    if split.data_set != UNPUBLISHED and (folds := find_published(root, catalogue.scans).folds):
        return max(folds.values())
    fold_patients = {
        record.patient for record in catalogue.scans if record.label_path and record.split in (None, "train")
    }
    if len(fold_patients) < 2:
        raise InputError("fold needs at least two labelled patients.")
    return min(_DEFAULT_FOLD_COUNT, len(fold_patients))


def _get_declared_splits(catalogue: Catalogue, published: Published) -> dict[str, str]:
    declared: dict[str, set[str]] = defaultdict(set)
    for patient, split in [*published.splits, *((record.patient, record.split or "") for record in catalogue.scans)]:
        declared[patient] |= {split} - {""}
    present = sorted({record.patient for record in catalogue.scans})
    for patient in present:
        if len(declared[patient]) > 1:
            catalogue.errors.append(f"patient {patient} is in two splits: {' and '.join(sorted(declared[patient]))}")
    if missing := len(declared) - len(present):
        catalogue.notes.append(
            f"{missing} of {published.name}'s patients are missing. The others keep their published splits."
        )
    return {patient: min(declared[patient], default="train") for patient in present}


def _assign_fold_splits(
    assigned: dict[str, str], with_labels: set[str], published: Published, fold: int
) -> dict[str, str]:
    """Assign the splits of `fold`. Folds cover all of a published data set, and the training patients of another."""
    fold_patients = [
        patient for patient, split in assigned.items() if split == "train" or (published.splits and split != "testing")
    ]
    folds = published.folds or {
        patient: index % _DEFAULT_FOLD_COUNT + 1
        for index, patient in enumerate(shuffle_patients(with_labels.intersection(fold_patients)))
    }
    count = max(folds.values(), default=0)
    if count < 2:
        raise InputError("fold needs at least two labelled patients.")
    if type(fold) is not int or not 1 <= fold <= count:
        raise InputError(f"fold must be a whole number from 1 to {count}, or all, not {fold!r}.")
    roles = {fold: "test"} | ({fold % count + 1: "validation"} if published.folds else {})
    # Declared test patients stay out of training, separate from the fold's test patients.
    held_out = {patient: "testing" for patient, split in assigned.items() if split == "test"}
    return held_out | {patient: roles.get(folds.get(patient, 0), "train") for patient in fold_patients}


def _count_labelled_patients(labelled: float | None, training: int, available: int, errors: list[str]) -> int:
    if labelled is None or (type(labelled) is float and labelled == 1.0):
        return available
    if type(labelled) is int and labelled > 0:
        count = labelled
    elif type(labelled) is float and 0 < labelled < 1:
        count = max(1, round(labelled * training))
    else:
        raise InputError(
            f"labelled must be a number of patients, or a fraction above 0 and up to 1.0, not {labelled!r}."
        )
    if count > available > 0:
        errors.append(f"labelled asks for {count} patients, but only {available} training patients have labels")
    return count
