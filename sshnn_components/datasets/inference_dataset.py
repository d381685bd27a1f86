"""The data set that a trained model segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.data import Dataset
from monai.transforms import Compose

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.training_dataset import require_dataset_dir
from sshnn_components.discovery.catalogue import Catalogue, ExplicitSeriesSelector, SeriesSelector
from sshnn_components.discovery.csv_list import apply_list, read_list
from sshnn_components.discovery.list_rows import find_list
from sshnn_components.discovery.pairing import find_unpaired_labels
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.discovery.scans import discover_scans, format_skipped_note
from sshnn_components.errors import InputError, raise_if_errors, replace_surrogates
from sshnn_components.protocols import create_protocol
from sshnn_components.transforms import Grid


@dataclass
class InferenceDataset(Dataset):
    """The scans to segment. Item `i` is `transform({"image": source})`, where `read_scan` reads `source`.

    Args:
        data: a directory, a zip archive, a CSV list or one file. It is not read before the first use.
        grid: with `anatomy`, selects the series that fit the model. Without them, every series is an item.
        transform: applied to each item, as in `monai.data.Dataset`.
        series: series numbers, or a substring of the series description, that override that selection.
    """

    data: Any
    grid: Grid | None = None
    anatomy: Anatomy | None = None
    transform: Any = None
    series: int | str | Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.scans)

    def _transform(self, index: int) -> Any:
        return Compose(self.transform)({"image": self.scans[index].source})

    @cached_property
    def scans(self) -> list[ScanRecord]:
        """The record of each item. Raises if discovery met an unreadable file."""
        catalogue = self.discover_scans(
            create_protocol(self.grid, self.anatomy).series_selection if self.grid and self.anatomy else None
        )
        raise_if_errors(f"{self.data} can't be read:", catalogue.errors)
        return catalogue.scans

    @property
    def base_directory(self) -> Path:
        """The directory from which the scans are named."""
        root = require_dataset_dir(self.data)
        return root if root.is_dir() else root.parent

    def discover_scans(self, series_selector: SeriesSelector | None, skip: Sequence[Path] = ()) -> Catalogue:
        """Discover the scans outside the directories `skip`. A list in the data directory only annotates them."""
        root = require_dataset_dir(self.data)
        if series_selector and self.series is not None:
            series_selector = ExplicitSeriesSelector(series_selector, self.series)
        if root.is_file() and find_list(root):
            return read_list(root, series_selector)
        catalogue = discover_scans(root, series_selector, skip)
        try:
            errors = apply_list(catalogue, list_path, series_selector) if (list_path := find_list(root)) else []
        except InputError as error:
            errors = [str(error)]
        catalogue.notes += [replace_surrogates(f"Not used from the directory's list: {error}") for error in errors]
        if unpaired := find_unpaired_labels(catalogue):
            catalogue.notes.append(
                format_skipped_note(unpaired, self.base_directory, "named as labels are, or in a directory of labels")
            )
        return catalogue
