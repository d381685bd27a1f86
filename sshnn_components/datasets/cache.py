"""The cache of prepared scans: each is read, validated and resampled once, and then memory-mapped."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import platformdirs

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.datasets.labels import read_labels
from sshnn_components.datasets.partial_labels import PartialLabelPolicy, list_classes
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, prefix_errors
from sshnn_components.files import digest_values, read_json, write_atomically, write_json, write_text
from sshnn_components.io import Source, digest_source, read_scan
from sshnn_components.protocols import ScanProtocol

_VERSION = 5  # increment when preparation or an entry's schema changes


def get_cache_directory() -> Path:
    """Return `SSHNN_CACHE`, or else the user's cache directory."""
    return Path(os.environ.get("SSHNN_CACHE") or platformdirs.user_cache_dir("sshnn"))


@dataclass(frozen=True)
class CachedVolume:
    """One frame of a scan on the working grid. Its arrays are (Z, H, W)."""

    patient: str
    stem: Path  # the cache entry's path without a suffix
    frame_index: int
    slice_count: int
    label_index: int | None = None  # the index into the entry's labels
    centre: tuple[float, ...] | None = field(default=None, compare=False)  # of the structures: slice, row, column
    classes: tuple[int, ...] = ()  # the classes in its label
    unannotated_classes: tuple[int, ...] = ()  # the unannotated classes, which its label's background may include
    completed_labels: np.ndarray | None = field(default=None, compare=False)  # replaces the stored label
    first_slice_index: int = 0  # above 0 only for a part of a frame, which must have `completed_labels`

    @property
    def images(self) -> np.ndarray:
        return _map_array(self.stem, ".images.npy")[self.frame_index, self.first_slice_index :][: self.slice_count]

    @property
    def labels(self) -> np.ndarray:
        return (
            _map_array(self.stem, ".labels.npy")[self.label_index]
            if self.completed_labels is None
            else self.completed_labels
        )

    @property
    def layers(self) -> dict[str, np.ndarray]:
        has_labels = self.label_index is not None or self.completed_labels is not None
        return {"image": self.images, "label": self.labels} if has_labels else {"image": self.images}


@dataclass(frozen=True)
class PreparedScan:
    """A scan in the cache."""

    record: ScanRecord
    image_digest: str  # of the files
    label_digest: str | None
    voxel_digest: str  # the voxel digest, which is independent of the file's name and format
    spacing: list[float]  # the file's: slice, row, column
    class_voxels: list[int]
    unknown_voxels: int
    volumes: list[CachedVolume]


@lru_cache(maxsize=128)  # each map keeps a file open
def _map_array(stem: Path, suffix: str) -> np.ndarray:
    return np.asarray(np.load(stem.with_suffix(suffix), mmap_mode="r"))


def _get_entry_stem(*key: object) -> Path:
    return get_cache_directory() / f"prepared_{_VERSION}" / digest_values(*key)


def read_voxel_digest(source: Source) -> str:
    """Return the cached `Scan.digest` of `source`. It is empty for an unreadable file, which preparation reports."""
    try:
        path = _get_entry_stem(digest_source(source)).with_suffix(".digest")
        if not path.exists():
            write_text(path, read_scan(source).digest)
    except InputError:
        return ""
    return path.read_text()


def prepare_scan(record: ScanRecord, protocol: ScanProtocol, policy: PartialLabelPolicy) -> PreparedScan:
    """Return the cache entry of `record`, and create it if needed. The key is the files' content and the settings."""
    with prefix_errors(record.source):
        image_digest, label_digest = digest_source(record.source), None
    if record.label_path:
        with prefix_errors(record.label_path):
            label_digest = digest_source(record.label_path)
    label_key = label_digest and (label_digest, protocol.anatomy.to_dict(), policy.infers_unannotated_slices)
    stem = _get_entry_stem(image_digest, protocol.grid.fingerprint_settings, label_key)
    suffixes = (".json", ".images.npy", *([".labels.npy"] if record.label_path else []))
    if not all(stem.with_suffix(suffix).exists() for suffix in suffixes):
        write_text(_get_entry_stem(image_digest).with_suffix(".digest"), _write_entry(record, protocol, policy, stem))
    entry = read_json(stem.with_suffix(".json"))
    labelled = {
        frame: (index, centre, tuple(classes)) for index, (frame, centre, classes) in enumerate(entry["labelled"])
    }
    volumes = [
        CachedVolume(record.patient, stem, frame, entry["slice_count"], *labelled.get(frame, (None, None)))
        for frame in range(entry["frame_count"])
    ]
    statistics = (entry[key] for key in ("voxel_digest", "spacing", "class_voxels", "unknown_voxels"))
    return PreparedScan(record, image_digest, label_digest, *statistics, volumes=volumes)  # type: ignore[misc]


def _write_entry(record: ScanRecord, protocol: ScanProtocol, policy: PartialLabelPolicy, stem: Path) -> str:
    """Write the arrays and the JSON file of a cache entry, and return the scan's voxel digest."""
    with prefix_errors(record.source):
        scan = read_scan(record.source)
        mapping = protocol.geometry.compute_mapping(scan)
        images = np.stack([mapping.resample_image(frame).numpy() for frame in mapping.reorient_voxels(scan.voxels)])
        if not images.any():
            raise InputError("the image is blank")
    frames = read_labels(record.label_path, scan, mapping, protocol.anatomy, policy) if record.label_path else {}
    labels = np.array([mapping.resample_labels(frame).numpy() for frame in frames.values()], np.uint8)
    for suffix, array in [(".images.npy", images), *([(".labels.npy", labels)] if record.label_path else [])]:
        with write_atomically(stem.with_suffix(suffix)) as temporary_path:
            np.save(temporary_path, array)
    centres = [
        np.argwhere(mask).mean(axis=0).tolist() if mask.any() else None
        for mask in (labels > 0) & (labels < IGNORE_INDEX)
    ]
    counts, voxel_digest = np.bincount(labels.ravel(), minlength=IGNORE_INDEX + 1).tolist(), scan.digest
    entry = {
        "frame_count": len(images),
        "slice_count": images.shape[1],
        "spacing": mapping.spacing,
        "labelled": list(zip(frames, centres, map(list_classes, labels), strict=True)),
        "class_voxels": counts[: protocol.anatomy.num_classes] if frames else [],
        "unknown_voxels": counts[IGNORE_INDEX],
        "voxel_digest": voxel_digest,
    }
    write_json(stem.with_suffix(".json"), entry)
    return voxel_digest
