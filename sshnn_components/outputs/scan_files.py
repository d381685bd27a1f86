"""Reading and writing one scan's masks: the model's, and users' corrections. None of this runs the network."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets.labels import read_classes
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.discovery.scans import discover_scans_in_paths
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import digest_files, digest_values, write_bytes
from sshnn_components.io import Scan, get_image_suffix, read_scan, write_nifti
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.mask_files import MaskFile, get_mask_files
from sshnn_components.outputs.schema import ScanEntry
from sshnn_components.outputs.slicer import SlicerFiles, extract_frame
from sshnn_components.protocols import ScanProtocol
from sshnn_components.protocols.phases import PHASES


def digest_array(array: np.ndarray, dtype: type[np.generic] | None = None) -> str:
    """Return a digest of the values of `array` as `dtype`, whatever its memory order, without copying it whole."""
    digest = hashlib.sha256()
    for part in array.T:
        digest.update(np.ascontiguousarray(part, dtype).data)
    return digest.hexdigest()[:32]


def digest_voxels(scan: Scan) -> str:
    """Return a digest of the voxels and affine of `scan`, which a new export of it leaves unchanged."""
    return digest_values(digest_array(scan.array, scan.digest_dtype), scan.affine.round(3).tolist())


@dataclass
class Corrections:
    """The files that differ from every generated mask."""

    classes: np.ndarray | None = None  # (X, Y, Z, T): the model's classes with those files inserted
    paths: list[Path] = field(default_factory=list)
    slicer_frames: dict[str, int] = field(default_factory=dict)  # the corrected phases in `for_slicer/`


@dataclass
class ScanFiles:
    """The mask files in `directory` of `record`, whose voxels are `scan`. Label values are those of `anatomy`."""

    directory: OutputDirectory
    record: ScanRecord
    scan: Scan
    anatomy: Anatomy

    @cached_property
    def mask_files(self) -> list[MaskFile]:
        return get_mask_files(self.record, self.scan)

    @cached_property
    def slicer_files(self) -> SlicerFiles:
        return SlicerFiles(self.directory.root, self.record.name)

    def read_model_classes(self) -> np.ndarray | None:
        """Return the model's stored (X, Y, Z, T) classes, or None if they are missing or don't fit the scan."""
        classes = np.zeros(self.scan.voxels.shape, np.uint8, order="F")
        try:
            for file in self.mask_files:
                path = self.directory.get_model_mask_path(file.name)
                file.insert_classes(read_classes(path, file.reference, self.anatomy), classes)
        except InputError:
            return None
        return classes

    def write_model_classes(self, classes: np.ndarray) -> list[str]:
        """Store the model's (X, Y, Z, T) `classes` in `.sshnn/`, and return the files' digests."""
        paths = [self.directory.get_model_mask_path(file.name) for file in self.mask_files]
        for file, path in zip(self.mask_files, paths, strict=True):
            self._write_mask(path, file, classes)
        return [digest_files([path]) for path in paths]

    def copy_model_mask(self, file: MaskFile) -> None:
        """Replace the visible mask `file` by the model's."""
        write_bytes(self.directory.get_mask_path(file.name), self.directory.get_model_mask_path(file.name).read_bytes())

    def write_correction(self, file: MaskFile, classes: np.ndarray) -> None:
        """Replace the visible mask `file` by its part of (X, Y, Z, T) `classes`."""
        self._write_mask(self.directory.get_mask_path(file.name), file, classes)

    def has_corrections(self, entry: ScanEntry) -> bool:
        """Return whether any file is a correction, without needing the model's mask."""
        if not self.directory.find_edited_files(entry):
            return False
        background = np.zeros(self.scan.voxels.shape, np.uint8, order="F")
        return bool(self.read_corrections(entry, background, dict).paths)

    def read_corrections(
        self, entry: ScanEntry, model_classes: np.ndarray, get_model_phases: Callable[[], Mapping[str, int]]
    ) -> Corrections:
        """Read all corrections into a copy of (X, Y, Z, T) `model_classes`. Files in `for_slicer/` take precedence.

        `get_model_phases` returns the model's ED and ES frames, for a Slicer file that `entry` doesn't list.
        """
        corrections = Corrections()

        def get_classes() -> np.ndarray:
            if corrections.classes is None:
                corrections.classes = model_classes.copy("F")
            return corrections.classes

        for file in self.mask_files:
            paths = self.directory.find_mask_files(file.name)
            if classes_by_path := self._read_edited_files(paths, file.reference, entry.generated_digests):
                corrections.paths += classes_by_path
                file.insert_classes(classes_by_path.popitem()[1], get_classes())
        for phase in PHASES if self.scan.voxels.shape[3] > 1 else ():
            path = self.slicer_files.get_label_path(phase)
            if not path.is_file() or digest_files([path]) in entry.generated_digests:
                continue
            index = entry.slicer_frames.get(phase)
            if index is None and (index := self._identify_slicer_frame(phase, get_model_phases().get(phase))) is None:
                continue
            generated_digests = [*entry.generated_digests, digest_array(model_classes[..., index, None])]
            if classes_by_path := self._read_edited_files([path], extract_frame(self.scan, index), generated_digests):
                corrections.paths.append(path)
                get_classes()[..., index, None], corrections.slicer_frames[phase] = classes_by_path[path], index
        return corrections

    def _identify_slicer_frame(self, phase: str, model_frame: int | None) -> int | None:
        """Find the frame of a label without a record by its image. Return None if that is of another scan."""
        matches = self.slicer_files.find_matching_frames(phase, self.scan)
        return model_frame if matches is None or model_frame in matches else next(iter(matches), None)

    def _read_edited_files(
        self, paths: Sequence[Path], reference: Scan, generated_digests: Sequence[str]
    ) -> dict[Path, np.ndarray]:
        """Return the classes of those `paths` of one mask that were not generated. Raise if they disagree."""
        classes_by_path, digests = {}, set()
        for path in paths:
            if digest_files([path]) not in generated_digests:
                with prefix_errors(
                    f"{path} was changed by hand or by another program, and is kept. Remove it to go on"
                ):
                    classes = read_classes(path, reference, self.anatomy)
                if (digest := digest_array(classes)) not in generated_digests:
                    classes_by_path[path] = classes
                    digests.add(digest)
        if len(digests) > 1:
            names = " and ".join(map(str, classes_by_path))
            raise InputError(f"{names} are different corrections of one mask. Keep one")
        return classes_by_path

    def _write_mask(self, path: Path, file: MaskFile, classes: np.ndarray) -> None:
        values = self.anatomy.to_values(file.extract_classes(classes))
        write_nifti(path, values.reshape(file.reference.array.shape), file.reference)


def reopen_scan(directory: OutputDirectory, entry: ScanEntry, protocol: ScanProtocol) -> ScanFiles:
    """Read the scan of `entry` from its input files. Raise `InputError` if they are missing or hold another scan."""
    paths = list(directory.get_input_paths(entry))
    with prefix_errors(entry.name):
        is_single_file = len(paths) == 1 and get_image_suffix(paths[0])
        for source in (
            paths
            if is_single_file
            else [record.source for record in discover_scans_in_paths(paths, protocol.series_selection)[0].scans]
        ):
            scan = read_scan(source)
            if digest_voxels(scan) == entry.voxel_digest:
                return ScanFiles(directory, entry.to_scan_record(source), scan, protocol.anatomy)
        raise InputError("its input is not the scan that was segmented. Run inference on it again")
