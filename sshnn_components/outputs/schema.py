"""The stored format of `.sshnn/`. The field names here are the format, and no other Python name is.

Changing a field needs a new `FORMAT` and a step in `migrations/output_directory.py`. Paths are relative to the output
directory, and indices count from 0.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.files import digest_values
from sshnn_components.flags import Flag, FlagLocation, FlagParameter, define_flag, has_flag
from sshnn_components.io import Source
from sshnn_components.outputs.cases import CORRECTED, Case
from sshnn_components.protocols import FrameMeasurements, ScanResult

FORMAT = 3
#: Increase it when measuring a mask gives another result, so that stored ones count as stale.
FINDINGS_VERSION = 4

VERDICT_LAPSED = define_flag("verdict_lapsed", "verdict expired: {verdict} before the mask changed", is_warning=False)
VERDICT_CONFLICT = define_flag("verdict_conflict", "conflicting verdicts (accepted and rejected)")

Verdict = Literal["accepted", "rejected"]
Beats = tuple[tuple[int, int], ...]  # the ED and ES frame indices of each beat


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class StoredLocation(_Schema):
    frame_index: int
    slice_index: int | None = None
    scan_name: str | None = None


class StoredFlag(_Schema):
    code: str
    parameters: dict[str, FlagParameter] = {}
    location: StoredLocation | None = None


def store_flags(flags: Iterable[Flag]) -> list[StoredFlag]:
    """Convert `flags` to their stored form."""

    def store_location(location: FlagLocation) -> StoredLocation:
        frame_index, slice_index, scan_name = location
        return StoredLocation(frame_index=frame_index, slice_index=slice_index, scan_name=scan_name)

    return [
        StoredFlag(
            code=flag.code,
            parameters=dict(flag.parameters),
            location=store_location(flag.location) if flag.location else None,
        )
        for flag in flags
    ]


def restore_flags(flags: Iterable[StoredFlag]) -> list[Flag]:
    """Invert `store_flags`."""

    def restore_location(location: StoredLocation) -> FlagLocation:
        return FlagLocation(location.frame_index, location.slice_index, location.scan_name)

    return [
        Flag(flag.code, flag.parameters, restore_location(flag.location) if flag.location else None) for flag in flags
    ]


class ScanDescription(_Schema):
    """What discovery derived from a scan's name, header, info file and list."""

    patient: str
    case: str
    view: str | None = None
    phase: str | None = None
    phase_frames: dict[str, int] = {}
    is_tagged: bool = False
    flags: list[StoredFlag] = []
    skipped_series: list[str] = []
    source_description: str = ""
    metadata: dict[str, float] = {}
    extra_columns: dict[str, str] = {}

    @classmethod
    def from_scan_record(cls, record: ScanRecord) -> Self:
        return cls(
            patient=record.patient,
            case=record.case,
            view=record.view,
            phase=record.phase,
            phase_frames=record.phase_frames,
            is_tagged=record.is_tagged,
            flags=store_flags(record.flags),
            skipped_series=list(record.skipped_series),
            source_description=record.source_description,
            metadata=record.metadata,
            extra_columns=record.extra_columns,
        )


class StoredScanResult(_Schema):
    """The measurements of a scan's current mask. `details` has the layout of `version`."""

    version: int
    structure_sizes: list[list[float]]
    volume_curve: list[float]
    details: dict[str, Any]
    is_calibrated: bool
    metadata: dict[str, float]
    slice_uncertainties: list[dict[str, list[float]]] = []
    uncertainty: float | None
    flags: list[StoredFlag]
    view: str | None

    @classmethod
    def from_scan_result(cls, result: ScanResult) -> Self:
        measurements = result.measurements
        return cls(
            version=FINDINGS_VERSION,
            structure_sizes=measurements.structure_sizes,
            volume_curve=measurements.curve,
            details=measurements.details,
            is_calibrated=measurements.is_calibrated,
            metadata=measurements.metadata,
            slice_uncertainties=measurements.slice_uncertainties,
            uncertainty=result.uncertainty,
            flags=store_flags(result.flags),
            view=result.view,
        )

    def to_scan_result(self) -> ScanResult:
        measurements = FrameMeasurements(
            self.structure_sizes,
            self.volume_curve,
            self.details,
            self.is_calibrated,
            self.metadata,
            self.slice_uncertainties,
        )
        return ScanResult(measurements, self.uncertainty, restore_flags(self.flags), self.view)


class ModelOutput(_Schema):
    """What the model returned besides its mask, which is in `.sshnn/model_masks/`."""

    model_id: str
    uncertainty: float
    slice_uncertainties: list[dict[str, list[float]]] = []  # by frame, role and slice, in ml
    image_flags: list[StoredFlag]
    mask_flags: list[StoredFlag]
    view: str | None


class ScanEntry(_Schema):
    """One scan, or one examination without a usable scan. With neither `findings` nor `failure` it is pending."""

    format: int = FORMAT
    name: str  # the stem of its output files
    case_name: str = ""  # the row that it contributes to
    description: ScanDescription
    origin: str  # its input's directory and stem
    input_paths: list[str]
    input_digest: str = ""  # of the input files' bytes
    voxel_digest: str = ""  # of the voxels and affine, which a new export or an anonymiser leaves unchanged
    protocol: str
    structures: dict[str, int]
    mask_names: list[str]
    model: ModelOutput | None = None
    findings: StoredScanResult | None = None
    failure: list[StoredFlag] = []
    manual_beats: Beats = ()  # set by a reviewer
    pinned_beats: Beats = ()  # set by a reviewer or by a correction
    measurement_id: str = ""  # of the settings that `findings` were measured with
    mask_digest: str | None = None  # of the current mask's voxels, if known
    content_id: str = ""  # changes when the scan or its current mask does. Verdicts are bound to it.
    mask_files_digest: str = ""  # of the mask files at the time of measuring
    generated_digests: list[str] = []  # of the bytes and the voxels of all masks written here, except corrections
    has_image: bool = False  # whether `<name>_image.nii.gz` was written here
    slicer_frames: dict[str, int] = {}  # the frame that each phase's file in `for_slicer/` holds
    dicom_seg_paths: list[str] = []
    exported_id: str = ""  # the `export_id` at which the derived files were written

    @property
    def is_corrected(self) -> bool:
        return self.findings is not None and self.findings.uncertainty is None

    @property
    def is_stale(self) -> bool:
        """Whether another version measured it, so that `findings.details` can't be interpreted."""
        return self.findings is not None and self.findings.version != FINDINGS_VERSION

    @property
    def is_pending(self) -> bool:
        return self.findings is None and not self.failure

    @property
    def export_id(self) -> str:
        """Changes when the derived files must be written again."""
        return digest_values(self.name, self.content_id, self.measurement_id, self.pinned_beats)

    def to_scan_record(self, source: Source) -> ScanRecord:
        """Return the scan as it is measured, with manual beats in place of the info file's."""
        description, phase_frames = self.description, self.description.phase_frames
        if self.manual_beats:
            is_single = len(self.manual_beats) == 1
            phase_frames = dict(zip(("ED", "ES"), self.manual_beats[0], strict=True)) if is_single else {}
        return ScanRecord(
            source,
            self.name,
            description.patient,
            description.case,
            view=description.view,
            phase=description.phase,
            phase_frames=phase_frames,
            is_tagged=description.is_tagged,
            flags=tuple(restore_flags(description.flags)),
            skipped_series=tuple(description.skipped_series),
            source_description=description.source_description,
            metadata=description.metadata,
            extra_columns=description.extra_columns,
            pinned_beats=self.pinned_beats,
        )


class Review(_Schema):
    """What users decided or typed about a case. Unlike the rest of its record, it can't be computed again."""

    verdict: Verdict | None = None
    note: str = ""
    is_conflicted: bool = False
    content_ids: list[str] = []  # of the scans that the three fields above apply to
    edited_content_id: str = ""  # of the last mask that the reviewer saved. They carry over to it, even after a kill.
    user_columns: dict[str, str] = {}  # added to measurements.csv
    file_rows: dict[str, list[str]] = {}  # for each row of verdicts*.csv, the content ids when it was first read
    file_digest: str = ""  # of what those files said when they were last applied
    file_verdict: Verdict | None = None
    table_digest: str = ""  # of the last applied edit of measurements.csv


class CaseRecord(_Schema):
    """One row of measurements.csv, and its review."""

    format: int = FORMAT
    name: str
    scan_names: list[str] = []
    content_ids: list[str] = []  # of its scans, sorted
    measurement_ids: list[str] = []
    protocol: str = ""
    values: dict[str, int | float | str | None] = {}
    flags: list[StoredFlag] = []  # from measuring
    status_flags: list[StoredFlag] = []  # about its files and runs
    skipped_series: list[str] = []
    uncertainty: float | None = None
    label_next_rank: int | None = None
    extra_columns: dict[str, str] = {}
    mask_id: str = ""  # as in the `masks` column of verdicts*.csv
    review: Review = Review()

    @property
    def is_review_current(self) -> bool:
        return self.review.content_ids == self.content_ids

    @property
    def verdict(self) -> Verdict | None:
        """None if there is none, or if it has lapsed."""
        return self.review.verdict if self.is_review_current else None

    @property
    def note(self) -> str:
        return self.review.note if self.is_review_current else ""

    @property
    def is_corrected(self) -> bool:
        return has_flag(restore_flags(self.flags), CORRECTED)

    @property
    def revision(self) -> str:
        """The token for compare-and-set. It changes with the masks, the phases, the verdict and the note."""
        return digest_values(self.content_ids, self.measurement_ids, self.verdict, self.note)

    def set_verdict(self, verdict: Verdict | None, note: str, is_conflicted: bool = False) -> None:
        """Bind `verdict` and `note` to the current scans and masks."""
        review = self.review
        review.verdict, review.note, review.is_conflicted = verdict, note, is_conflicted
        review.content_ids = list(self.content_ids)

    def to_case(self) -> Case:
        """Return the stored row as a `Case` without scans."""
        flags = restore_flags([*self.flags, *self.status_flags])
        if self.is_review_current and self.review.is_conflicted:
            flags.append(VERDICT_CONFLICT())
        elif self.review.verdict and not self.verdict:
            flags.append(VERDICT_LAPSED(verdict=self.review.verdict))
        return Case(
            self.name,
            values=dict(self.values),
            flags=flags,
            skipped_series=self.skipped_series,
            uncertainty=self.uncertainty,
            label_next_rank=self.label_next_rank,
            verdict=self.verdict,
            verdict_note=self.note or None,
            extra_columns=self.review.user_columns | self.extra_columns,
        )


class DirectoryState(_Schema):
    """`.sshnn/directory.json`."""

    format: int = FORMAT
    model_ids: dict[str, str] = {}  # for each protocol, the model of the last run
    is_demo: bool = False
    # The review server goes on with these settings of the last run.
    bundle: str | None = None  # a shipped bundle's name, or a path
    series: int | str | list[int] | None = None
    dicom_seg: bool = False
