"""The files that derive from a scan's mask. They can be written again at any time, so they may lag behind it."""

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import prefix_errors
from sshnn_components.files import digest_files, write_text
from sshnn_components.inference.segmenter import Segmentation
from sshnn_components.io import Source, write_nifti
from sshnn_components.outputs.dicom_seg import is_dicom_source, write_dicom_segs
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.preview import render_preview
from sshnn_components.outputs.review_files import get_sprite_sheet_key
from sshnn_components.outputs.scan_files import Corrections, ScanFiles, digest_array
from sshnn_components.outputs.schema import ScanEntry
from sshnn_components.outputs.slicer import extract_frame
from sshnn_components.outputs.sprite_sheets import create_sprite_sheets
from sshnn_components.protocols import ScanProtocol, ScanResult
from sshnn_components.protocols.phases import PHASES
from sshnn_components.transforms import GridMapping


def are_derived_files_current(directory: OutputDirectory, entry: ScanEntry, source: Source, dicom_seg: bool) -> bool:
    """Return whether the derived files of `entry` exist in `directory` and show its mask.

    They include DICOM SEG files if `dicom_seg` is true and `source` is DICOM.
    """
    required_paths = [directory.get_sprite_sheet_path(entry.name)]
    if dicom_seg and is_dicom_source(source):
        if not entry.dicom_seg_paths:
            return False
        required_paths += [directory.root / path for path in entry.dicom_seg_paths]
    return entry.exported_id == entry.export_id and all(path.exists() for path in required_paths)


def delete_dicom_segs(directory: OutputDirectory, entry: ScanEntry) -> None:
    """Delete the DICOM SEG files of `entry` from `directory`, and clear its list of them."""
    for path in entry.dicom_seg_paths:
        (directory.root / path).unlink(missing_ok=True)
    entry.dicom_seg_paths = []


def write_derived_files(
    files: ScanFiles,
    entry: ScanEntry,
    segmentation: Segmentation,
    corrections: Corrections,
    protocol: ScanProtocol,
    dicom_seg: bool,
) -> None:
    """Write a scan's previews, image, 3D Slicer files and DICOM SEG. The caller holds no lock.

    If the mask changes meanwhile, the files stay marked as outdated.

    Args:
        files: the scan and its paths.
        entry: its measured entry.
        segmentation: its current mask.
        corrections: the user's corrections. Corrected 3D Slicer files are not overwritten.
        protocol: the scan's protocol.
        dicom_seg: whether a DICOM source gets DICOM SEG files.
    """
    assert entry.findings is not None
    directory, record, result = (
        files.directory,
        entry.to_scan_record(files.record.source),
        entry.findings.to_scan_result(),
    )
    _write_previews(files, record, result, segmentation, protocol)
    has_image = _write_image(files, entry, segmentation.grid_mapping)
    with directory.lock_case(entry.case_name):
        if (current := directory.scans.read_record(entry.name)) is None:
            return
        current.has_image, current.exported_id = has_image, entry.export_id
        is_unchanged = current.export_id == entry.export_id and not directory.has_unmeasured_changes(current)
        try:
            if is_unchanged and protocol.geometry.has_slices and files.scan.voxels.shape[3] > 1:
                frames = dict(
                    zip(PHASES, protocol.measurements.get_preview_frames(record, result.measurements), strict=False)
                )
                frames = {phase: index for phase, index in frames.items() if phase not in corrections.slicer_frames}
                _write_slicer_files(files, current, segmentation.classes, frames)
            if is_unchanged and dicom_seg and is_dicom_source(record.source):
                key_frames = protocol.measurements.get_key_frames(record, result.measurements)
                with prefix_errors(record.source):
                    current.dicom_seg_paths = write_dicom_segs(
                        directory.root, record, segmentation.classes, key_frames, protocol.anatomy, entry.is_corrected
                    )
        finally:
            directory.scans.write_record(current)


def write_colour_tables(directory: OutputDirectory, anatomy: Anatomy) -> None:
    """Write the names and colours of the structures of `anatomy` to `directory`, for ITK-SNAP and 3D Slicer."""
    itk_snap_lines, slicer_lines = ['0 0 0 0 0 0 0 "Clear Label"'], ["0 Background 0 0 0 0"]
    for structure, (red, green, blue) in zip(anatomy.structures, anatomy.colours, strict=True):
        words = structure.name.replace('"', "'").split()
        itk_snap_lines.append(f'{structure.value} {red} {green} {blue} 1 1 1 "{" ".join(words)}"')
        slicer_lines.append(f"{structure.value} {'_'.join(words)} {red} {green} {blue} 255")
    write_text(directory.root / "labels_itksnap.txt", "\n".join(itk_snap_lines) + "\n")
    write_text(directory.root / "labels_slicer.ctbl", "\n".join(slicer_lines) + "\n")


def _lacks_sector(mapping: GridMapping) -> bool:
    """Return whether `mapping` is of an ultrasound screen without a sector, which may show the patient's data."""
    return mapping.sector_mask is not None and not mapping.sector_mask.any()


def _write_previews(
    files: ScanFiles, record: ScanRecord, result: ScanResult, segmentation: Segmentation, protocol: ScanProtocol
) -> None:
    mapping = segmentation.grid_mapping
    images, classes = mapping.reorient_voxels(files.scan.voxels), mapping.reorient_voxels(segmentation.classes)
    if _lacks_sector(mapping):
        images = np.broadcast_to(np.uint8(0), images.shape)
    frames = [
        (images[index], classes[index])
        for index in protocol.measurements.get_preview_frames(record, result.measurements)
    ]
    write_text(files.directory.get_preview_path(record.name), render_preview(frames, mapping, protocol))
    key_frames = {
        *protocol.measurements.get_key_frames(record, result.measurements),
        *(flag.location.frame_index for flag in result.flags if flag.location),
    }
    files.directory.review_files.write_script(
        get_sprite_sheet_key(record.name), create_sprite_sheets(images, classes, mapping, protocol, key_frames)
    )


def _write_image(files: ScanFiles, entry: ScanEntry, mapping: GridMapping) -> bool:
    """Write the image as NIfTI if viewers can't overlay the mask on the input. Return whether there is such a file."""
    scan, path = files.scan, files.directory.get_image_path(entry.name)
    if not scan.modality or entry.mask_names != [entry.name] or (path.exists() and not entry.has_image):
        return False
    if _lacks_sector(mapping):
        write_nifti(path, np.zeros(scan.array.shape, np.uint8), scan)
        return True
    if mapping.sector_mask is not None:  # names are burned into the margins; a copy would double a long clip's memory
        for frame in mapping.reorient_voxels(scan.voxels):
            frame[:] = mapping.mask_outside_sector(frame)
    write_nifti(path, _narrow_dtype(scan.array), scan)
    return True


def _write_slicer_files(files: ScanFiles, entry: ScanEntry, classes: np.ndarray, frames: dict[str, int]) -> None:
    """Write `frames` of (X, Y, Z, T) `classes` by phase, and record them in `entry`."""
    directory, slicer_files = files.directory, files.slicer_files
    for phase in frames:
        paths = [slicer_files.get_image_path(phase), slicer_files.get_label_path(phase)]
        if phase not in entry.slicer_frames and slicer_files.find_matching_frames(phase, files.scan) == []:
            directory.archive_files([path for path in paths if path.exists()])  # of another scan, whose entry is lost
    digests = [*entry.generated_digests, *(digest_array(classes[..., index, None]) for index in frames.values())]
    entry.slicer_frames, entry.generated_digests = entry.slicer_frames | frames, digests
    directory.scans.write_record(entry, is_durable=False)  # first, so that a crash leaves no label that looks corrected
    for phase, index in frames.items():
        slicer_files.write_phase(phase, extract_frame(files.scan, index), classes[..., index], files.anatomy)
        digests.append(digest_files([slicer_files.get_label_path(phase)]))
    entry.generated_digests, entry.mask_files_digest = list(dict.fromkeys(digests)), directory.digest_mask_files(entry)


def _narrow_dtype(array: np.ndarray) -> np.ndarray:
    """Return a floating-point `array` as int16 if that loses nothing."""
    if array.dtype.kind != "f":
        return array
    integers = array.astype(np.int16)
    return integers if np.array_equal(integers, array) else array
