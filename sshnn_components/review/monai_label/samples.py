"""The volumes that a review offers to MONAI Label: each measured image, and each cine's ED and ES."""

import re
from dataclasses import dataclass, field
from typing import Any

from sshnn_components.outputs.case_records import build_case
from sshnn_components.outputs.schema import CaseRecord, ScanEntry
from sshnn_components.protocols.phases import PHASES
from sshnn_components.review.monai_label.transfer import NIFTI_SUFFIX
from sshnn_components.review.session import ReviewSession
from sshnn_components.review.worklist import UnknownIdError

_FRAME_ID = re.compile(r"(?s)(?P<scan_name>.+)_(?P<phase>ED|ES)_frame(?P<frame_number>[1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Sample:
    """One frame of a scan.

    Args:
        scan_name: the name of its `ScanEntry`.
        frame_index: on the time axis of the (T, Z, H, W) view.
        phase: "ED" or "ES" for a frame of a cine, and otherwise None.
        voxel_digest: of the scan.
    """

    scan_name: str
    frame_index: int
    phase: str | None = field(compare=False)
    voxel_digest: str = field(compare=False)

    @property
    def image_id(self) -> str:
        """It has the frame number, so that a label reaches its frame even if ED or ES has moved meanwhile."""
        return f"{self.scan_name}_{self.phase}_frame{self.frame_index + 1}" if self.phase else self.scan_name

    @property
    def file_name(self) -> str:
        """Slicer caches downloads by file name, so it depends on the voxels."""
        return f"{self.voxel_digest}_{self.frame_index}{NIFTI_SUFFIX}"

    def describe_image(self) -> dict[str, Any]:
        """Return the image's `info`. Slicer names the volume after `PatientID`."""
        return {"id": self.image_id, "name": self.file_name, "PatientID": self.image_id}


class SampleIndex:
    """Lists and finds the samples of `session` from its records, without reading voxels."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._cache: dict[str, tuple[str, list[Sample]]] = {}  # by case name, with the case's revision

    def list_samples(self) -> list[tuple[CaseRecord, list[Sample]]]:
        """Return each segmented case of the model's protocol with its samples, by name."""
        protocol_name = self._session.segmenter.grid.kind
        records = (record for record in self._session.editor.list_cases() if record.protocol == protocol_name)
        return [(record, samples) for record in records if (samples := self.list_case_samples(record))]

    def list_case_samples(self, record: CaseRecord) -> list[Sample]:
        """Return the samples of the case `record`."""
        revision, samples = self._cache.get(record.name, ("", []))
        if revision != record.revision or not samples:
            samples = self._build_samples(record)
            self._cache[record.name] = record.revision, samples
        return samples

    def find_sample(self, image_id: str) -> Sample:
        """Return the sample `image_id`. Raises `UnknownIdError` if there is none."""
        scans = self._session.directory.scans
        if (entry := scans.read_record(image_id)) and _count_frames(entry) == 1:
            sample = Sample(entry.name, 0, None, entry.voxel_digest)
        elif (
            (match := _FRAME_ID.fullmatch(image_id))
            and (entry := scans.read_record(match["scan_name"]))
            and int(match["frame_number"]) <= _count_frames(entry)
        ):
            sample = Sample(entry.name, int(match["frame_number"]) - 1, match["phase"], entry.voxel_digest)
        else:
            raise UnknownIdError(f"There is no segmented image {image_id!r}.")
        self._session.check_scan_access(entry)
        return sample

    def _build_samples(self, record: CaseRecord) -> list[Sample]:
        entries = {
            entry.name: entry
            for entry in filter(None, map(self._session.directory.scans.read_record, record.scan_names))
        }
        if any(entry.is_pending or entry.is_stale for entry in entries.values()):
            return []
        case, samples = build_case(record.name, list(entries.values())), []
        for scan_record, result in case.scans:
            assert case.protocol is not None
            entry = entries[scan_record.name]
            try:
                self._session.check_scan_access(entry)
            except PermissionError:
                return []
            frame_indices = case.protocol.measurements.get_preview_frames(scan_record, result.measurements)
            frames = zip(frame_indices, PHASES, strict=False) if _count_frames(entry) > 1 else [(0, None)]
            samples += [Sample(entry.name, index, phase, entry.voxel_digest) for index, phase in frames]
        return samples


def _count_frames(entry: ScanEntry) -> int:
    return len(entry.findings.volume_curve) if entry.findings else 0
