"""The accepted cases of an output directory, as labels for fine-tuning, and its unreviewed cases."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError
from sshnn_components.io import Scan
from sshnn_components.outputs.case_records import build_case
from sshnn_components.outputs.corrections import restore_erased_frames
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.scan_files import reopen_scan
from sshnn_components.protocols.records import Acquisition, CaseMember, find_member

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AcceptedScan:
    """A scan that an accepted case's measurements rest on.

    Args:
        case_name: its row.
        record: its description, with the input as `source`.
        scan: its voxels.
        anatomy: the structures of the class indices.
        frame_indices: the measured frames, on the time axis of the (T, Z, H, W) view.
        classes: the final (X, Y, Z, T) mask, with corrections.
        model_classes: the model's (X, Y, Z, T) mask.
    """

    case_name: str
    record: ScanRecord
    scan: Scan
    anatomy: Anatomy
    frame_indices: list[int]
    classes: np.ndarray
    model_classes: np.ndarray


def list_accepted_cases(directory: OutputDirectory, protocol: str | None = None) -> list[str]:
    """Return the names of the accepted cases in `directory`, of one `protocol` if given."""
    records = directory.cases.read_all_records()
    return [record.name for record in records if record.verdict == "accepted" and protocol in (None, record.protocol)]


def read_accepted_case(directory: OutputDirectory, name: str) -> list[AcceptedScan]:
    """Return the measured scans of the case `name` in `directory` if it is accepted, without running a network.

    A case whose masks changed after its verdict is skipped with a warning. A missing input raises `InputError`.
    """
    with directory.lock_case(name):
        return list(_read_case(directory, name))


def read_accepted_scans(directory: OutputDirectory, protocol: str | None = None) -> Iterator[AcceptedScan]:
    """Yield the measured scans of all accepted cases in `directory`, of one `protocol` if given."""
    for name in list_accepted_cases(directory, protocol):
        yield from read_accepted_case(directory, name)


def _read_case(directory: OutputDirectory, name: str) -> Iterator[AcceptedScan]:
    record = directory.cases.read_record(name)
    if record is None or record.verdict != "accepted":
        return
    entries = {entry.name: entry for entry in filter(None, map(directory.scans.read_record, record.scan_names))}
    if any(entry.is_stale or directory.has_unmeasured_changes(entry) for entry in entries.values()):
        logger.warning("Skipped the accepted case %s: it must be measured again. Run inference on it.", name)
        return
    case = build_case(name, list(entries.values()))
    for acquisition in case.acquisitions:
        for member in acquisition.members:
            if case.protocol and (frame_indices := _get_measured_frames(acquisition, member)):
                entry = entries[member[0].name]
                files = reopen_scan(directory, entry, case.protocol)
                if (model_classes := files.read_model_classes()) is None:
                    raise InputError(f"{entry.name}: the model's mask is missing. Run inference on it again")
                classes = files.read_corrections(entry, model_classes, dict).classes
                if classes is not None:
                    restore_erased_frames(classes, model_classes, case.protocol.geometry.compute_mapping(files.scan))
                final_classes = model_classes if classes is None else classes
                yield AcceptedScan(
                    name, files.record, files.scan, files.anatomy, frame_indices, final_classes, model_classes
                )


def list_unreviewed_cases(directory: OutputDirectory, protocol: str) -> list[str]:
    """Return the names of the cases of `protocol` in `directory` that have an LV EF, and no verdict."""
    return [
        record.name
        for record in directory.cases.read_all_records()
        if record.protocol == protocol and record.verdict is None and record.values.get("lv_ef_percent")
    ]


def read_systolic_scan(directory: OutputDirectory, name: str) -> ScanRecord | None:
    """Return the scan that has the ES of the case `name`, with that frame in `pinned_beats`. None if it is unusable."""
    record = directory.cases.read_record(name)
    entries = {
        entry.name: entry
        for entry in filter(None, map(directory.scans.read_record, record.scan_names if record else ()))
    }
    if not entries or any(entry.is_stale for entry in entries.values()):
        return None
    case = build_case(name, list(entries.values()))
    if not (case.protocol and case.acquisitions and (acquisition := case.acquisitions[0]).beats):
        return None
    diastole, systole = acquisition.beats[0]
    try:
        files = reopen_scan(directory, entries[find_member(systole, acquisition.members)[0].name], case.protocol)
    except InputError as error:
        logger.warning("Skipped an unreviewed case: %s", error)
        return None
    return replace(files.record, pinned_beats=((diastole.frame_index, systole.frame_index),))


def _get_measured_frames(acquisition: Acquisition, member: CaseMember) -> list[int]:
    measurements = member[1].measurements
    if len(measurements.curve) == 1:
        return [0]
    return sorted(
        {frame.frame_index for beat in acquisition.beats for frame in beat if frame.measurements is measurements}
    )
