"""Benchmark inputs. Each writer returns its `output_directory`."""

import shutil
from itertools import cycle
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom

from sshnn_components import phantoms
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.discovery.scans import discover_scans
from sshnn_components.io import read_scan, write_nifti

CINE_DIRECTORY = "sunnybrook/images"


def _write_distinct_copies(image: np.ndarray, spacing: tuple[float, ...], targets: list[Path]) -> None:
    """Write `image` to `targets`, each with one more bright voxel, since equal scans count as duplicates."""
    image, max_intensity = image.copy(), image.max()
    for index, target in enumerate(targets):
        image.flat[index] = max_intensity
        phantoms.save_array(target, image, spacing)


def _write_copies(labels: np.ndarray, spacing: tuple[float, ...], targets: list[Path]) -> None:
    phantoms.save_array(targets[0], labels, spacing)
    for target in targets[1:]:
        shutil.copyfile(targets[0], target)


def _list_held_out_patients(acdc_directory: Path, patient_range: slice) -> list[Path]:
    """Return a range of the 20 test patients followed by the 10 validation patients."""
    patients = split_data_set(acdc_directory)[1].patients
    return [acdc_directory / "training" / name for name in [*patients["test"], *patients["validation"]][patient_range]]


def write_acdc_frames(acdc_directory: Path, output_directory: Path, patients: slice) -> Path:
    """Copy ED and ES of the range `patients` of ACDC's held-out patients, with their labels."""
    for patient in _list_held_out_patients(acdc_directory, patients):
        shutil.copytree(
            patient,
            output_directory / patient.name,
            ignore=shutil.ignore_patterns("*_4d*"),
            copy_function=shutil.copyfile,
        )
    return output_directory


def copy_cines(data_directory: Path, output_directory: Path, count: int) -> Path:
    """Copy the first `count` of Sunnybrook's cines in `data_directory`."""
    output_directory.mkdir()
    for path in sorted((data_directory / CINE_DIRECTORY).glob("*.nii.gz"))[:count]:
        shutil.copyfile(path, output_directory / path.name)
    return output_directory


def write_dicom_copies(export_directory: Path, output_directory: Path, count: int) -> Path:
    """Write `count` copies of the uncompressed series in the subdirectories of `export_directory`, taken in turn.

    Each keeps its scanner's headers and pixels, but for its patient, its UIDs and the first pixel of each image.
    """
    series_directories = sorted(path for path in export_directory.iterdir() if path.is_dir())
    for copy_index, series_directory in zip(range(count), cycle(series_directories)):
        (patient_directory := output_directory / f"patient{copy_index:02}").mkdir(parents=True)
        for path in series_directory.iterdir():
            with pydicom.config.disable_value_validation():  # the anonymiser's UIDs have leading zeros
                dataset = pydicom.dcmread(path)
                dataset.PatientID = patient_directory.name
                for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
                    dataset[keyword].value += f".{copy_index}"
                dataset.PixelData = bytes([copy_index]) + dataset.PixelData[1:]
                dataset.save_as(patient_directory / path.name)
    return output_directory


def convert_to_nifti(export_directory: Path, output_directory: Path) -> Path:
    """Write each DICOM series in `export_directory` as a .nii.gz file with the same voxels, type and geometry."""
    for record in discover_scans(export_directory).scans:
        scan = read_scan(record.source)
        write_nifti(output_directory / f"{record.patient}.nii.gz", scan.array, scan)
    return output_directory


def write_long_clips(camus_directory: Path, output_directory: Path, copy_count: int) -> Path:
    """Write `copy_count` copies of each native-size CAMUS sequence, played forwards and backwards for five beats."""
    for path in camus_directory.rglob("*_half_sequence.nii.gz"):
        sequence = nib.load(path)
        frames = np.asanyarray(sequence.dataobj).astype(np.uint8)
        clip = np.concatenate([frames, frames[..., ::-1]] * 5, axis=-1)
        name = path.name.replace("_half_sequence", "")
        _write_distinct_copies(
            clip, sequence.header.get_zooms()[:2], [output_directory / str(index) / name for index in range(copy_count)]
        )
    return output_directory


def write_echo_clips(camus_directory: Path, output_directory: Path) -> Path:
    """Copy the native-size sequences of `camus_directory`."""
    for path in camus_directory.rglob("*_half_sequence.nii.gz"):
        output_directory.mkdir(exist_ok=True)
        shutil.copy(path, output_directory)
    return output_directory


def write_stacks(output_directory: Path, count: int) -> Path:
    """Write `count` labelled phantoms of ACDC's size."""
    spacing = (1.5, 1.5, 10.0)
    image, labels = phantoms.create_short_axis_phantom(0, (216, 256, 10), spacing)(0)
    for write, array, suffix in ((_write_distinct_copies, image, ""), (_write_copies, labels, "_gt")):
        write(array, spacing, [output_directory / f"case{index}{suffix}.nii.gz" for index in range(count)])
    return output_directory


def write_small_stacks(output_directory: Path, count: int) -> Path:
    """Write `count` unlabelled phantoms of 64 × 64 × 3 voxels."""
    for index in range(count):
        image, _ = phantoms.create_short_axis_phantom(index, (64, 64, 3), (2.0, 2.0, 10.0))(0)
        phantoms.save_array(output_directory / f"{index}.nii.gz", image, (2.0, 2.0, 10.0))
    return output_directory


def write_whole_hearts(output_directory: Path) -> Path:
    """Write twenty labelled phantoms of MM-WHS's largest size."""
    image, labels = (
        a.repeat(4, 0).repeat(4, 1) for a in phantoms.create_whole_heart_phantom(0, (128, 128, 160), (3.12, 3.12, 1.6))
    )
    image += np.random.default_rng(0).integers(0, 16, image.shape, np.int16)
    for write, array, suffix in ((_write_distinct_copies, image, "image"), (_write_copies, labels, "label")):
        paths = [output_directory / f"mr_train/mr_train_{index}_{suffix}.nii.gz" for index in range(1001, 1021)]
        write(array, (0.78, 0.78, 1.6), paths)
    return output_directory


def write_full_camus(output_directory: Path) -> Path:
    """Write phantoms with as many frames as CAMUS: 2,000 labelled and 19,000 unlabelled."""
    image, labels = phantoms.create_echo_phantom(0)(0)
    frames = np.stack([image] * 21, axis=-1)
    label_frames = np.zeros_like(frames)
    label_frames[..., 0] = label_frames[..., -1] = labels
    for write, array, suffix in ((_write_distinct_copies, frames, "images"), (_write_copies, label_frames, "labels")):
        write(array, (1.2, 1.2), [output_directory / suffix / f"{index}.nii.gz" for index in range(1000)])
    return output_directory
