"""Sets of labelled patients that stand for a user's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from scripts.commands import BUNDLES
from scripts.comparison import list_labelled_scans
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.io import read_scan, write_nifti

Transform = Callable[[np.ndarray], np.ndarray]
_ECHO_PATIENT_COUNT = 30


@dataclass(frozen=True)
class Cohort:
    """The shipped `bundle` to start from, and labelled `scans` in .nii.gz files."""

    bundle: Path
    scans: list[ScanRecord]

    @property
    def patients(self) -> list[str]:
        return sorted({record.patient for record in self.scans})


def _write_transformed_copy(source: Path, target: Path, transform: Transform) -> Path:
    scan = read_scan(source)
    write_nifti(target, transform(scan.array).astype(scan.array.dtype), scan)
    return target


def list_sunnybrook_cohort(data: Path, output_directory: Path) -> Cohort:
    """Another hospital, with its own scanner and contouring convention."""
    return Cohort(BUNDLES / "acdc_ssl", list_labelled_scans(data / "sunnybrook", "train", "validation"))


def write_changed_echo_cohort(data: Path, output_directory: Path) -> Cohort:
    """CAMUS training patients from a softer, darker scanner, with the LV drawn three pixels into its wall."""

    def blur_and_darken(image: np.ndarray) -> np.ndarray:
        return 255 * (ndimage.gaussian_filter(image.astype(np.float32), 1.5) / 255) ** 1.6

    def dilate_lv(labels: np.ndarray) -> np.ndarray:
        return np.where(ndimage.binary_dilation(labels == 1, iterations=3) & (labels == 2), 1, labels)

    phase_records = [record for record in list_labelled_scans(data / "camus", "train") if record.phase]
    patients = sorted({record.patient for record in phase_records})[-_ECHO_PATIENT_COUNT:]
    records = [
        replace(
            record,
            source=_write_transformed_copy(
                Path(str(record.source)), output_directory / f"{record.name}.nii.gz", blur_and_darken
            ),
            label_path=_write_transformed_copy(
                record.label_path, output_directory / f"{record.name}_gt.nii.gz", dilate_lv
            ),
        )
        for record in phase_records
        if record.patient in patients and record.label_path
    ]
    return Cohort(BUNDLES / "camus_retrain", records)


COHORTS = {"sunnybrook": list_sunnybrook_cohort, "changed_echo": write_changed_echo_cohort}
