"""MONAI Label's datastore and active learning, on the cases of a review."""

import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sshnn_components.datasets.labels import read_classes
from sshnn_components.errors import InputError
from sshnn_components.flags import has_flag
from sshnn_components.io import Scan, read_scan, write_nifti
from sshnn_components.outputs.cases import CORRECTED
from sshnn_components.outputs.directory import UPLOAD_DIRECTORY
from sshnn_components.outputs.editor import LoadedScan, StaleRevisionError
from sshnn_components.outputs.processor import ScanProcessor
from sshnn_components.outputs.scan_files import digest_array, digest_voxels
from sshnn_components.outputs.schema import CaseRecord
from sshnn_components.review.monai_label.samples import Sample, SampleIndex
from sshnn_components.review.monai_label.transfer import (
    NIFTI_SUFFIX,
    LabelName,
    extract_volume,
    resolve_label_anatomy,
    select_frame,
)
from sshnn_components.review.session import ReviewSession
from sshnn_components.review.worklist import UnknownIdError

LabelTag = Literal["final", "original"]  # a reviewed mask, and the model's

#: For each strategy, its description and its sort key.
STRATEGIES: dict[str, tuple[str, Callable[[CaseRecord], Any]]] = {
    "uncertainty": ("The most uncertain case first", lambda record: record.label_next_rank or float("inf")),
    "first": ("In the order of the cases' names", lambda record: record.name),
    "random": ("In random order", lambda _: random.random()),
}
_SEGMENTATION_TIMEOUT_SECONDS, _POLL_SECONDS = 30, 0.5
_MAX_STEM_LENGTH = 40


class Datastore:
    """The samples of `session`, with their images and labels. It is thread-safe."""

    def __init__(self, session: ReviewSession) -> None:
        self._session, self.index, self._lock = session, SampleIndex(session), threading.Lock()
        self._offer_counts = Counter[Sample]()
        self._offered_digests: dict[Sample, str] = {}  # of each sample's mask when the client last received it
        self._unsubmitted: set[Sample] = set()  # the other samples of the cases that a submission has accepted
        self._upload_names: dict[str, str] = {}  # the scan name of each uploaded image ID

    def find_sample(self, image_id: str) -> Sample:
        """Return the sample `image_id`, which may be the ID that the client gave to an upload."""
        return self.index.find_sample(self._upload_names.get(image_id, image_id))

    def list_objects(self) -> dict[str, dict[str, Any]]:
        """Return the `image` and the `labels` of each sample, by image ID."""
        label = {"ext": NIFTI_SUFFIX, "info": {"params": {"label_names": self.get_label_names()}}}
        return {
            sample.image_id: {
                "image": {"ext": NIFTI_SUFFIX, "info": sample.describe_image() | {"case": record.name}},
                "labels": {"original": label} | ({"final": label} if self._is_labelled(record, sample) else {}),
            }
            for record, samples in self.index.list_samples()
            for sample in samples
        }

    def count_samples(self) -> dict[str, int]:
        """Return the `total` number of samples, and the number of `completed` ones."""
        states = [self._is_labelled(record, item) for record, samples in self.index.list_samples() for item in samples]
        return {"total": len(states), "completed": sum(states)}

    def get_label_names(self) -> dict[str, int]:
        """Return each structure's value in the labels that the client receives."""
        return {name: index for index, name in enumerate(self._session.segmenter.anatomy.names, 1)}

    def select_next_sample(self, strategy: str) -> Sample | None:
        """Return the next sample to label by one of `STRATEGIES`. The rest of a submitted case comes first."""
        deadline = time.monotonic() + _SEGMENTATION_TIMEOUT_SECONDS
        while True:
            is_final = self._session.segmentation_job.finished.is_set() or time.monotonic() > deadline
            if (candidates := self._list_candidates(strategy)) or is_final:
                break
            self._session.segmentation_job.finished.wait(_POLL_SECONDS)
        if not candidates:
            return None
        with self._lock:
            sample = min(candidates, key=lambda item: (self._offer_counts[item], item not in self._unsubmitted))
            self._offer_counts[sample] += 1
            self._upload_names.pop(sample.image_id, None)
        self._record_offer(sample)
        return sample

    def read_image(self, sample: Sample) -> Scan:
        """Return the (X, Y, Z) image of `sample`."""
        loaded = self._load_scan(sample)
        return extract_volume(loaded.scan, sample.frame_index, loaded.grid_mapping)

    def read_label(self, sample: Sample, tag: LabelTag) -> np.ndarray:
        """Return the (X, Y, Z, 1) class indices of `sample`. Only an accepted or corrected one has a "final" label."""
        loaded = self._load_scan(sample)
        if tag == "original":
            return select_frame(loaded.model_classes, sample.frame_index, loaded.grid_mapping)
        if not (loaded.entry.is_corrected or self._read_record(loaded).verdict == "accepted"):
            raise UnknownIdError(f"{sample.image_id} has no final label: it is neither accepted nor corrected.")
        return self._record_offer(sample)

    def predict_classes(self, sample: Sample) -> np.ndarray:
        """Return the current model's (X, Y, Z, 1) class indices of `sample`, without corrections."""
        loaded, segmenter = self._load_scan(sample), self._session.segmenter
        if (
            loaded.entry.model
            and loaded.entry.model.model_id == ScanProcessor(self._session.directory, segmenter).model_id
        ):
            return self.read_label(sample, "original")
        return segmenter(self.read_image(sample)).classes

    def read_label_file(self, sample: Sample, path: Path, label_names: Sequence[LabelName]) -> np.ndarray:
        """Return the (X, Y, Z, 1) class indices in `path`. A .seg.nrrd's names take precedence over `label_names`."""
        anatomy = resolve_label_anatomy(self._session.segmenter.anatomy, label_names)
        return read_classes(path, self.read_image(sample), anatomy)

    def submit_label(self, sample: Sample, classes: np.ndarray) -> list[Sample]:
        """Store (X, Y, Z, 1) `classes` as the mask of `sample`, and accept its case.

        Returns the case's other samples that have not been reviewed.
        """
        editor = self._session.editor
        with self._lock:
            record = self._read_record(self._load_scan(sample))
            loaded = self._load_scan(sample)  # after the record, so that it is no older than the revision
            mapping = loaded.grid_mapping
            self._refuse_lost_update(sample, loaded)
            other_samples = set(self.index.list_case_samples(record) if record.verdict != "accepted" else ())
            stored_frame = mapping.reorient_voxels(loaded.classes)[sample.frame_index]
            planes = {
                (sample.frame_index, slice_index): plane
                for slice_index, plane in enumerate(mapping.reorient_voxels(classes)[0])
                if not np.array_equal(plane, stored_frame[slice_index])
            }
            if planes:
                record = editor.save_correction(sample.scan_name, planes, record.revision).record
            record = editor.set_verdict(record.name, "accepted", record.note, record.revision).record
            for other in other_samples:
                self._offer_counts.pop(other, None)
            self._unsubmitted = (self._unsubmitted | other_samples) - {sample}
            self._record_offer(sample)
            return [other for other in self.index.list_case_samples(record) if other in self._unsubmitted]

    def add_image(self, image_id: str, scan: Scan) -> Sample:
        """Make the uploaded `scan` a case, unless it is one already, and let `image_id` refer to it."""
        mapping = self._session.segmenter.protocol.geometry.compute_mapping(scan)
        if (frame_count := len(mapping.reorient_voxels(scan.voxels))) > 1:
            raise InputError(f"{image_id!r} has {frame_count} frames. Upload one, or add the file to SCANS.")
        if not (scan_name := self._find_scan_name(digest := digest_voxels(scan))):
            stem = re.sub(r"[^A-Za-z0-9]+", "_", image_id).strip("_")[:_MAX_STEM_LENGTH] or "upload"
            path = self._session.directory.root / UPLOAD_DIRECTORY / f"{stem}_{digest[:8]}{NIFTI_SUFFIX}"
            volume = extract_volume(scan, 0, mapping)
            write_nifti(path, volume.array, volume)
            self._session.segment_paths([path])
            scan_name = self._find_scan_name(digest_voxels(read_scan(path)))
        if scan_name is None:
            raise InputError(f"{image_id!r} is no {self._session.segmenter.protocol.title}, and was not segmented.")
        sample = self.index.find_sample(scan_name)
        self._upload_names[image_id] = scan_name
        return sample

    def _list_candidates(self, strategy: str) -> list[Sample]:
        """A case that was corrected elsewhere is not offered, since Slicer would start from the model's mask."""
        get_sort_key = STRATEGIES[strategy][1]
        return [
            sample
            for record, samples in sorted(self.index.list_samples(), key=lambda pair: get_sort_key(pair[0]))
            for sample in samples
            if (record.verdict == "accepted" and sample in self._unsubmitted)
            or not (record.verdict or has_flag(record.to_case().flags, CORRECTED))
        ]

    def _is_labelled(self, record: CaseRecord, sample: Sample) -> bool:
        return record.verdict == "accepted" and sample not in self._unsubmitted

    def _find_scan_name(self, voxel_digest: str) -> str | None:
        entries = self._session.directory.scans.read_all_records()
        return next((entry.name for entry in entries if entry.voxel_digest == voxel_digest and entry.findings), None)

    def _load_scan(self, sample: Sample) -> LoadedScan:
        return self._session.editor.load_scan(sample.scan_name)

    def _read_record(self, loaded: LoadedScan) -> CaseRecord:
        return self._session.editor.read_case(loaded.entry.case_name).record

    def _record_offer(self, sample: Sample) -> np.ndarray:
        """Note that the client knows the current mask of `sample`, and return its (X, Y, Z, 1) class indices."""
        loaded = self._load_scan(sample)
        classes = select_frame(loaded.classes, sample.frame_index, loaded.grid_mapping)
        self._offered_digests[sample] = digest_array(classes)
        return classes

    def _refuse_lost_update(self, sample: Sample, loaded: LoadedScan) -> None:
        """The API has no revisions, so a frame that was corrected after it was offered is refused once."""
        offered_digest, classes = self._offered_digests.get(sample), self._record_offer(sample)
        model_classes = select_frame(loaded.model_classes, sample.frame_index, loaded.grid_mapping)
        if offered_digest not in (None, digest_array(classes)) and not np.array_equal(classes, model_classes):
            raise StaleRevisionError(
                f"{sample.image_id} was corrected elsewhere after it was loaded. Submit again to replace that."
            )
