"""The data set that evaluate.json scores."""

from functools import cached_property
from pathlib import Path
from typing import Any

from monai.data import Dataset
from monai.transforms import apply_transform

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.datasets.published import UNPUBLISHED
from sshnn_components.datasets.splits import SPLITS, Split, split_data_set
from sshnn_components.datasets.training_dataset import require_dataset_dir
from sshnn_components.discovery.dataset_json import choose_anatomy, read_dataset_json
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, check_choice, raise_if_errors
from sshnn_components.protocols import ScanProtocol, create_protocol
from sshnn_components.transforms import Grid


class EvaluationDataset(Dataset):
    """The labelled scans to evaluate. An item is `{"image": source, "label": path}`. The constructor reads no file.

    Args:
        data: a directory, or a CSV list.
        split: "train", "validation", "test", "testing" or "all".
        structures: the names of the label values, if they differ from the model's.
        undrawn: the names of the only structures that may be unannotated. None infers them.
        grid, anatomy: the model's. Indexing needs them to select the series of a DICOM export.
        bundle_root: the bundle whose stored split applies to indexing.
        transform: applied to each item.
    """

    def __init__(
        self,
        data: str | Path | None,
        split: str = "test",
        structures: Any = None,
        undrawn: list[str] | None = None,
        grid: Grid | None = None,
        anatomy: Anatomy | None = None,
        bundle_root: str | Path | None = None,
        transform: Any = None,
    ) -> None:
        super().__init__(data, transform)  # type: ignore[arg-type]
        self.source, self.split, self.structures, self.undrawn = data, split, structures, undrawn
        self.grid, self.anatomy, self.bundle_root = grid, anatomy, bundle_root

    @cached_property
    def _records(self) -> list[ScanRecord]:
        provenance = Provenance.read_from_bundle(self.bundle_root) if self.bundle_root else Provenance()
        protocol = create_protocol(self.grid, self.anatomy) if self.grid and self.anatomy else None
        return self.select_scans(provenance, protocol)[0]

    def __len__(self) -> int:
        return len(self._records)

    def _transform(self, index: int) -> Any:
        record = self._records[index]
        return apply_transform(self.transform, {"image": record.source, "label": str(record.label_path)})

    def resolve_label_anatomy(self, model: Anatomy) -> Anatomy | None:
        """Return the classes of `model` with the labels' values. None if nothing names those values."""
        if self.structures is None and not read_dataset_json(require_dataset_dir(self.source)):
            return None
        labels = choose_anatomy(self.structures, self.source, aliases=model.aliases.items())
        if not set(labels.match_keys) & set(model.match_keys):
            raise InputError(f"The labels have {labels.names}, and the model has none of them: it has {model.names}.")
        return model.remap_label_values(labels)

    def select_scans(
        self, provenance: Provenance, protocol: ScanProtocol | None
    ) -> tuple[list[ScanRecord], str, Split]:
        """Return the scans to score, the name of their split, and the data set's default split."""
        check_choice("split", self.split, (*SPLITS, "all"))
        catalogue, default = split_data_set(
            require_dataset_dir(self.source),
            modality=provenance.modality,
            series_selector=protocol.series_selection if protocol else None,
        )
        raise_if_errors(f"{self.source} can't be scored:", catalogue.errors)
        records = [record for record in catalogue.scans if record.label_path]
        present = {record.patient for record in records}
        stored = _verify_stored_split(provenance, records, default)
        new_patients = present.difference(*stored.values())
        patients, split = default.patients, self.split
        if new_patients != present:
            patients = stored | {"testing": stored["testing"] + default.patients["testing"]}
            if split == "test" and not default.patients["test"] and new_patients - set(default.patients["testing"]):
                patients["test"] = [*new_patients, *stored["test"]]
            elif split == "test" and present.isdisjoint(stored["test"]):
                split = "validation"
        elif split == "test" and not patients["test"]:
            split = "all"
        selected = [record for record in records if split == "all" or record.patient in patients[split]]
        if not selected:
            raise InputError(
                f"{self.source} has no labelled {self.split} patient. Choose others with --split ({', '.join(SPLITS)} "
                "or all), or train with --fold to hold some out."
            )
        return selected, split, default


def _verify_stored_split(provenance: Provenance, records: list[ScanRecord], default: Split) -> dict[str, list[str]]:
    """Return the run's split, without the training and validation patients whose names belong to other scans now."""
    if provenance.data_set == default.data_set != UNPUBLISHED:
        return provenance.patients
    names = {name for split in SPLITS[:2] for name in provenance.patients.get(split, [])}
    namesakes = names - provenance.identify_patients([record for record in records if record.patient in names]).keys()
    return {
        split: [name for name in patients if name not in namesakes] for split, patients in provenance.patients.items()
    }
