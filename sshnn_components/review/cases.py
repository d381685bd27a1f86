"""Reading and changing cases in the terms of static/types.js."""

import threading
from collections import OrderedDict, defaultdict
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from sshnn_components.errors import InputError
from sshnn_components.outputs.editor import CaseSnapshot, LoadedScan, StaleRevisionError
from sshnn_components.outputs.reports.case_json import describe_case
from sshnn_components.outputs.review_files import get_review_id
from sshnn_components.outputs.schema import ScanEntry, Verdict
from sshnn_components.review.frames import ScanImages, decode_runs
from sshnn_components.review.session import ReviewSession
from sshnn_components.review.worklist import UnknownIdError, Worklist

Layer = Literal["image", "mask", "model"]

_CACHED_IMAGE_COUNT = 4
_MAX_NOTE_LENGTH = 20_000  # a spreadsheet's cell holds 32,767 characters


class _Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class SliceChange(_Body):
    """A whole slice of a scan's (T, Z, H, W) view, run-length encoded."""

    scan_id: str
    frame_index: int
    slice_index: int
    runs: list[int]


class CaseChange(_Body):
    """A change to the case at `revision`. An absent `verdict` or `note` is unchanged."""

    revision: str
    slices: list[SliceChange] = []
    manual_beats: dict[str, list[tuple[int, int]] | None] = {}
    verdict: Verdict | None = None
    note: str = Field("", max_length=_MAX_NOTE_LENGTH)


class CaseService:
    """The cases of `session`, by the IDs of `get_review_id`. It is thread-safe."""

    def __init__(self, session: ReviewSession) -> None:
        self._session, self.worklist = session, Worklist(session.directory)
        self._images, self._images_lock = OrderedDict[tuple[str, str], ScanImages](), threading.Lock()

    def read_case(self, case_id: str) -> dict[str, Any]:
        """Return the `CaseDetail` of `case_id`."""
        return self._describe_snapshot(self._session.editor.read_case(self.worklist.find_case_name(case_id)))

    def change_case(self, case_id: str, change: CaseChange) -> dict[str, Any]:
        """Store `change`, and return the new `CaseDetail`. An outdated revision raises `StaleRevisionError`."""
        editor, name = self._session.editor, self.worklist.find_case_name(case_id)
        record, snapshot = self._session.directory.cases.read_record(name), None
        if record is None or record.revision != change.revision:
            raise StaleRevisionError(f"{name} has changed since revision {change.revision!r}. Load it again.")
        scan_names = {get_review_id(scan_name): scan_name for scan_name in record.scan_names}
        if unknown_ids := {*(item.scan_id for item in change.slices), *change.manual_beats} - scan_names.keys():
            raise InputError(f"{name} has no scan with the ID {min(unknown_ids)!r}.")
        for scan_id, planes in self._decode_slices(change.slices).items():
            snapshot = editor.save_correction(scan_names[scan_id], planes, record.revision)
            record = snapshot.record
        for scan_id, beats in change.manual_beats.items():
            snapshot = editor.set_beats(self._read_entry(scan_id).name, beats or [], record.revision)
            record = snapshot.record
        if fields := change.model_dump(include=change.model_fields_set & {"verdict", "note"}):
            verdict, note = fields.get("verdict", record.verdict), fields.get("note", record.note)
            snapshot = editor.set_verdict(name, verdict, note, record.revision)
        return self._describe_snapshot(snapshot or editor.read_case(name))

    def read_geometry(self, scan_id: str) -> dict[str, Any]:
        """Return the `ScanGeometry` of `scan_id`."""
        return self._get_images(self._load_scan(scan_id)).geometry

    def read_frame(self, scan_id: str, frame_index: int, layer: Layer) -> bytes:
        """Return a frame's intensities, or the class indices of its current or its model's mask, as (Z, H, W) uint8."""
        loaded = self._load_scan(scan_id)
        frames = loaded.grid_mapping.reorient_voxels(loaded.model_classes if layer == "model" else loaded.classes)
        if not 0 <= frame_index < len(frames):
            raise InputError(f"frame_index must be from 0 to {len(frames) - 1}, got {frame_index}.")
        return self._get_images(loaded).encode_frame(frame_index) if layer == "image" else frames[frame_index].tobytes()

    def _read_entry(self, scan_id: str) -> ScanEntry:
        name = self.worklist.find_scan_name(scan_id)
        if (entry := self._session.directory.scans.read_record(name)) is None:
            raise UnknownIdError(f"{name} has been removed or renamed.")
        self._session.check_scan_access(entry)
        return entry

    def _load_scan(self, scan_id: str) -> LoadedScan:
        return self._session.editor.load_scan(self._read_entry(scan_id).name)

    def _get_images(self, loaded: LoadedScan) -> ScanImages:
        key, mapping = (loaded.entry.name, loaded.entry.voxel_digest), loaded.grid_mapping
        with self._images_lock:
            if key not in self._images:
                images, classes = map(mapping.reorient_voxels, (loaded.scan.voxels, loaded.model_classes))
                self._images[key] = ScanImages(images, classes, mapping, self._session.segmenter.protocol)
            self._images.move_to_end(key)
            if len(self._images) > _CACHED_IMAGE_COUNT:
                self._images.popitem(last=False)
            return self._images[key]

    def _decode_slices(self, slices: list[SliceChange]) -> dict[str, dict[tuple[int, int], np.ndarray]]:
        """Return the (H, W) planes of each scan ID, by frame and slice index."""
        planes = defaultdict[str, dict[tuple[int, int], np.ndarray]](dict)
        shapes = {scan_id: self.read_geometry(scan_id)["shape"] for scan_id in {item.scan_id for item in slices}}
        class_count = self._session.segmenter.anatomy.num_classes
        for item in slices:
            plane = decode_runs(item.runs, shapes[item.scan_id][1:], class_count)
            planes[item.scan_id][item.frame_index, item.slice_index] = plane
        return planes

    def _describe_snapshot(self, snapshot: CaseSnapshot) -> dict[str, Any]:
        entries = filter(
            None, (self._session.directory.scans.read_record(scan.name) for scan, _ in snapshot.case.scans)
        )
        scans = {
            get_review_id(entry.name): {
                "imageRevision": entry.voxel_digest,
                "editedSlices": self._find_edited_slices(entry) if entry.is_corrected else [],
                "manualBeats": entry.manual_beats or None,
            }
            for entry in entries
        }
        return describe_case(snapshot.case) | {"revision": snapshot.record.revision, "scans": scans}

    def _find_edited_slices(self, entry: ScanEntry) -> list[list[int]]:
        loaded = self._load_scan(get_review_id(entry.name))
        is_edited = loaded.grid_mapping.reorient_voxels(loaded.classes != loaded.model_classes)
        return np.argwhere(is_edited.any(axis=(2, 3))).tolist()
