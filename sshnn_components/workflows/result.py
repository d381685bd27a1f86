"""The result of `Model.segment`: masks and tables, which can be shown in a notebook or saved."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.bundle.configs import is_demo
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.engines import InferenceEngine
from sshnn_components.errors import check_choice
from sshnn_components.inference.segmenter import Segmentation, Segmenter
from sshnn_components.io import Scan
from sshnn_components.outputs.cases import Case, gather_cases, get_failure_flag, get_table_columns
from sshnn_components.outputs.mask_files import get_mask_files
from sshnn_components.outputs.reports.review import render_standalone_page
from sshnn_components.protocols import ScanResult
from sshnn_components.workflows.segmentation import write_results
from sshnn_components.workflows.unsaved_images import UnsavedImages

_DEFAULT_CASE_COUNT = 5  # for `show`. Each case adds up to 3 MB to a notebook.


class ScanArrays(NamedTuple):
    """One scan's entries of `Result.masks` and `Result.probabilities`."""

    masks: dict[str, np.ndarray]
    probabilities: dict[str, np.ndarray]

    def restore_layout(self, restore_axes: Callable[[np.ndarray], np.ndarray]) -> "ScanArrays":
        """Apply `restore_axes` to each mask, and to each class of the probabilities."""
        return ScanArrays(
            {name: restore_axes(mask) for name, mask in self.masks.items()},
            {name: np.stack(list(map(restore_axes, array))) for name, array in self.probabilities.items()},
        )


def extract_arrays(record: ScanRecord, scan: Scan, segmentation: Segmentation, anatomy: Anatomy) -> ScanArrays:
    """Return the `segmentation` of `scan` as label values of `anatomy`, in the shapes of the files of `record`."""
    masks = {
        file.name: anatomy.to_values(file.extract_classes(segmentation.classes)).reshape(file.reference.array.shape)
        for file in get_mask_files(record, scan)
    }
    if segmentation.probabilities is None:
        return ScanArrays(masks, {})
    return ScanArrays(masks, {record.name: segmentation.probabilities.reshape(-1, *scan.array.shape)})


@dataclass(frozen=True, repr=False)
class Review:
    """The review page, as a notebook shows it."""

    page: str

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 820px; border: 0"
        return f'<iframe srcdoc="{html.escape(self.page)}" title="Review" style="{style}"></iframe>'


@dataclass(repr=False)
class Result:
    """The masks and measurements of some scans.

    Args:
        segmenter: the model.
        catalogue: the scans.
        base_directory: the directory from which they are named.
        unsaved_images: their images, if those were passed in memory.
        masks: by file name or key. Each has its image's shape, and the training data's label values.
        probabilities: if they were requested, (C, *the image's shape) float32 for each scan. Class 0 is the background.
        findings: the measurements and flags of each scan of `catalogue`.
        segmentations: by the `digest_voxels` of their scans.
    """

    segmenter: Segmenter
    catalogue: Catalogue
    base_directory: Path
    unsaved_images: UnsavedImages | None = None
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    probabilities: dict[str, np.ndarray] = field(default_factory=dict)
    scan_results: list[ScanResult] = field(default_factory=list)
    segmentations: dict[str, Segmentation] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Result(masks={list(self.masks)})"

    @property
    def mask(self) -> np.ndarray:
        """The mask, if there is only one."""
        if len(self.masks) != 1:
            raise ValueError(f"There are {len(self.masks)} masks. Choose one from `masks`.")
        return next(iter(self.masks.values()))

    @property
    def measurements(self) -> list[dict[str, Any]]:
        """The rows of measurements.csv, with None for empty."""
        empty_row = dict.fromkeys(get_table_columns(self.segmenter.protocol, self._cases))
        return [empty_row | case.row for case in self._cases]

    @property
    def curves(self) -> list[dict[str, Any]]:
        """The rows of curves.csv."""
        return [row for case in self._cases for row in case.curve_rows]

    @property
    def segments(self) -> list[dict[str, Any]]:
        """The rows of segments.csv."""
        return [row for case in self._cases for row in case.segment_rows]

    def save(self, directory: str | Path, dicom_seg: bool = False) -> None:
        """Write all that the inference command would into `directory`, without segmenting again.

        An image that came from no file is saved too, in `images/`, under a name that no other image has.
        """
        self._write_directory(Path(directory), self.catalogue, dicom_seg)

    def show(self, *cases: str) -> Review:
        """Return the review page of the named `cases`, or else of the first five."""
        cases_by_name = {case.name: case for case in self._cases}
        for name in cases:
            check_choice("case", name, cases_by_name)
        case_names = cases or list(cases_by_name)[:_DEFAULT_CASE_COUNT]
        case_keys = {record.case for name in case_names for record, _ in cases_by_name[name].scans}
        selected = [record for record in self.catalogue.scans if record.case in case_keys]
        with TemporaryDirectory() as directory:
            written_cases = self._write_directory(Path(directory), Catalogue(selected))
            return Review(
                render_standalone_page(Path(directory), written_cases, is_demo(Path(self.segmenter.bundle_root)))
            )

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    @cached_property
    def _cases(self) -> list[Case]:
        protocol = self.segmenter.protocol
        cases = gather_cases(zip(self.catalogue.scans, self.scan_results, strict=True), protocol)
        return cases + [
            Case(failure.name, flags=[get_failure_flag(failure, protocol)], skipped_series=list(failure.reasons))
            for failure in self.catalogue.failures
        ]

    def _write_directory(self, root: Path, catalogue: Catalogue, dicom_seg: bool = False) -> list[Case]:
        if self.unsaved_images:
            catalogue = self.unsaved_images.write_images(root / "images")
        engine = InferenceEngine(self.segmenter, root, dicom_seg=dicom_seg)
        engine.processor.precomputed = self.segmentations
        summary = write_results(engine, catalogue, self.base_directory)
        summary.raise_if_failed()
        return summary.cases
