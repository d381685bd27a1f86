"""split.json: the patients and scans that a model has seen, identified by the content of their scans."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sshnn_components.datasets.cache import read_voxel_digest
from sshnn_components.datasets.published import UNPUBLISHED
from sshnn_components.datasets.splits import Split
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.files import read_json
from sshnn_components.migrations.run import FORMAT, upgrade_split
from sshnn_components.parallel import map_in_threads

SPLIT = "split.json"
#: In a list of patients, the placeholder for those whose names were removed.
WITHHELD = "(names withheld)"
#: The uses of a scan in a model, in ascending order of precedence.
_USES = ("validation", "unlabelled", "labelled")


def format_placeholder(data_set: str, split: str) -> str:
    """Return the entry that stands for a whole split of a published data set in a list of patients."""
    return f"({data_set}: {split})"


def merge_uses(*records: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the use of highest precedence for each key of the (key, use) pairs in `records`."""
    return dict(sorted((pair for record in records for pair in record), key=lambda pair: _USES.index(pair[1])))


@dataclass(frozen=True)
class Provenance:
    """The content of a bundle's split.json. The default is that of a bundle without one.

    Args:
        data_set, patients, labelled, modality: the run's `Split`.
        trained_on, validated_on: patients' names or placeholders. `trained_on` includes those of starting models.
        scans: for each voxel digest, its use: "validation", "unlabelled" or "labelled".
        matched_by_name: the entries of `trained_on` and `validated_on` whose scans may be missing from `scans`. Only
            these are recognised by name.
    """

    data_set: str = UNPUBLISHED
    patients: dict[str, list[str]] = field(default_factory=dict)
    labelled: list[str] = field(default_factory=list)
    modality: str = "mr"
    trained_on: list[str] = field(default_factory=list)
    validated_on: list[str] = field(default_factory=list)
    scans: dict[str, str] = field(default_factory=dict)
    matched_by_name: list[str] = field(default_factory=list)

    @classmethod
    def read_from_bundle(cls, bundle_root: str | Path) -> "Provenance":
        """Read the split.json in `get_bundle_root`, of any format."""
        if not (path := Path(bundle_root) / SPLIT).is_file():
            return cls()
        stored = cls().to_dict() | upgrade_split(read_json(path))
        return cls(
            data_set=stored["data_set"],
            patients=stored["patients"],
            labelled=stored["labelled"],
            modality=stored["modality"],
            trained_on=stored["trained_on"],
            validated_on=stored["validated_on"],
            scans=stored["scans"],
            matched_by_name=stored["matched_by_name"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of split.json."""
        return {
            "format": FORMAT,
            "data_set": self.data_set,
            "patients": self.patients,
            "labelled": self.labelled,
            "modality": self.modality,
            "trained_on": self.trained_on,
            "validated_on": self.validated_on,
            "matched_by_name": self.matched_by_name,
            "scans": self.scans,
        }

    def match_patients(self, digests: Iterable[tuple[str, str]], split: Split | None = None) -> dict[str, str]:
        """Return the use of each patient whom the model has seen.

        Args:
            digests: a (patient, voxel digest) pair for each scan.
            split: the split of those patients' data set, which resolves the placeholders of a published one.
        """
        members = (
            {format_placeholder(split.data_set, key): split.patients[key] for key in split.patients} if split else {}
        )
        names = {"validation": self.validated_on, "unlabelled": self.trained_on, "labelled": self.labelled}
        by_name = [
            (patient, use)
            for use, entries in names.items()
            for entry in set(entries) & set(self.matched_by_name)
            for patient in members.get(entry, [entry])
        ]
        return merge_uses(
            by_name, ((patient, self.scans[digest]) for patient, digest in digests if digest in self.scans)
        )

    def identify_patients(self, records: list[ScanRecord]) -> dict[str, str]:
        """Like `match_patients`, but computes the digests of the scans in `records`."""
        records = records if self.scans else []
        digests = map_in_threads(lambda record: (record.patient, read_voxel_digest(record.source)), records)
        return self.match_patients(digests)
