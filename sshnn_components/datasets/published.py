"""The splits that published data sets come with."""

import csv
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, check_choice, prefix_errors
from sshnn_components.files import digest_values, read_text

# The split of the semi-supervised literature, and the order in which it gives patients their labels.
_ACDC_VALIDATION = (2, 19, 28, 30, 39, 45, 78, 82, 85, 87)
_ACDC_TEST = (1, 7, 8, 11, 13, 22, 24, 33, 52, 59, 64, 65, 66, 68, 75, 80, 81, 83, 84, 93)
_ACDC_LABEL_ORDER = (99, 38, 50, 100, 58, 21, 49)
#: The name of a data set that is not a published one.
UNPUBLISHED = "your data"
_CAMUS_LISTS = {"train": "training", "validation": "validation", "test": "testing"}
_CAMUS_PUBLISHED_FOLD = {"test": 5, "validation": 6}
_SPLIT_DIRECTORIES = {
    "train": r"train|imagestr",
    "validation": r"val|validation|imagesva",
    "test": r"test|imagests",
    "testing": r"testing|(mr|ct)_test",
}


@dataclass(frozen=True)
class Published:
    """A published data set's splits and folds. The default stands for an unpublished one."""

    name: str = UNPUBLISHED
    splits: list[tuple[str, str]] = field(default_factory=list)  # patient and split
    folds: dict[str, int] = field(default_factory=dict)  # the fold that tests each patient; k validates on k + 1
    label_order: tuple[str, ...] = ()
    fold_note: str | None = None
    unrecognised_scans: tuple[str, ...] = ()  # the names of the scans that are not part of it


def filter_by_modality(records: list[ScanRecord], modality: str) -> list[ScanRecord]:
    """Drop MM-WHS's scans of the other modality than `modality`, "mr" or "ct"."""
    check_choice("modality", modality, ("mr", "ct"))
    other = "ct" if modality == "mr" else "mr"
    kept = [record for record in records if not re.fullmatch(rf"{other}_(train|test)_\d{{4}}", record.patient)]
    if records and not kept:
        raise InputError(
            f"These are MM-WHS's {other.upper()} scans. A model is for MR, or with the ct.json overlay for CT."
        )
    return kept


def apply_directory_splits(records: list[ScanRecord]) -> list[ScanRecord]:
    """Assign the splits that directory names declare, such as ACDC's testing/ and Decathlon's imagesTs/."""
    result = []
    for record in records:
        directories = PurePosixPath(record.name.lower()).parent.parts
        declared = [
            split for split, name in _SPLIT_DIRECTORIES.items() if any(re.fullmatch(name, part) for part in directories)
        ]
        if record.split is None and declared:
            record = replace(record, split=declared[-1])
            if record.split == "testing" and record.view:  # the first CAMUS release numbers these from 1 again
                record = replace(record, patient=f"testing/{record.patient}")
        result.append(record)
    return result


def find_published(root: Path, records: list[ScanRecord]) -> Published:
    """Recognise the layout of ACDC or CAMUS, if most of the names in `records` follow it."""

    def find_mismatches(pattern: str) -> tuple[str, ...] | None:
        mismatches = tuple(
            record.name for record in records if not re.search(rf"(^|/)(?P<patient>{pattern}$", record.name)
        )
        return mismatches if len(mismatches) < len(records) / 2 else None

    if (mismatches := find_mismatches(r"patient\d{3})/(?P=patient)_(frame\d+|4d)")) is not None:
        held_out = dict.fromkeys(_ACDC_VALIDATION, "validation") | dict.fromkeys(_ACDC_TEST, "test")
        splits = [
            (f"patient{patient_number:03}", held_out.get(patient_number, "train")) for patient_number in range(1, 101)
        ]
        order = tuple(f"patient{patient_number:03}" for patient_number in _ACDC_LABEL_ORDER)
        return Published("ACDC", splits, label_order=order, unrecognised_scans=mismatches)
    directory = next(
        (candidate for candidate in (root, root.resolve().parent) if (candidate / "database_split").is_dir()), None
    )
    if directory and (mismatches := find_mismatches(r"patient\d{4})/(?P=patient)_[24]CH_\w+")) is not None:
        return replace(_read_camus_split(directory), unrecognised_scans=mismatches)
    return Published()


def _read_camus_split(directory: Path) -> Published:
    splits = []
    for split, name in _CAMUS_LISTS.items():
        with prefix_errors(path := directory / "database_split" / f"subgroup_{name}.txt"):
            if not path.is_file():
                raise InputError("this list of CAMUS's split is missing")
            splits += [(patient, split) for patient in re.findall(r"patient\d+", read_text(path).lower())]
    if (path := directory / "folds.csv").is_file():
        with prefix_errors(path):
            rows = [row for row in csv.reader(read_text(path).replace(";", ",").splitlines()) if any(row)]
            rows = rows if rows and re.search(r"patient\d", rows[0][0].lower()) else rows[1:]  # the header
            if not all(len(row) > 1 and row[1].strip().isdecimal() for row in rows):
                raise InputError("each row needs a patient and the number of its test fold")
        return Published("CAMUS", splits, {row[0].strip().lower(): int(row[1]) for row in rows})
    others = [fold for fold in range(1, 11) if fold not in _CAMUS_PUBLISHED_FOLD.values()]
    training = sorted((patient for patient, split in splits if split == "train"), key=digest_values)
    folds = {patient: _CAMUS_PUBLISHED_FOLD[split] for patient, split in splits if split != "train"}
    folds |= {patient: others[index % len(others)] for index, patient in enumerate(training)}
    return Published("CAMUS", splits, folds, fold_note="With no folds.csv, only fold 5 is the published one.")
