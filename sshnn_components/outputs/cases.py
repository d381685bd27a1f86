"""Cases: the rows of measurements.csv, each measured from one or more scans."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from sshnn_components.discovery.catalogue import FailedExamination
from sshnn_components.discovery.scan_record import ScanRecord, format_case_name
from sshnn_components.files import digest_values
from sshnn_components.flags import Flag, define_flag, format_flags, has_flag
from sshnn_components.grouping import group_by
from sshnn_components.protocols import ScanProtocol, flags
from sshnn_components.protocols.phases import NO_EJECTION, NO_VENTRICLE
from sshnn_components.protocols.records import Acquisition, CaseMember
from sshnn_components.protocols.short_axis.ef_uncertainty import UNCERTAINTY_SUFFIX

CORRECTED = define_flag("corrected", "mask manually corrected", is_warning=False)
NO_USABLE_SCAN = define_flag("no_usable_scan", "no {protocol} found")
UNREADABLE_EXAMINATION = define_flag("unreadable_examination", "examination files are unreadable")
#: The columns after the measurements, which every protocol has.
STATUS_COLUMNS = ("uncertainty", "label_next_rank", "flags", "flag_codes", "left_out", "verdict", "verdict_note")
_WITHHELD_EF_POINTS = 25  # the uncertainty that stands for an EF that a faulty mask does not give


@dataclass
class Case:
    """One row of measurements.csv: a patient, or a scan without a view or phase tag."""

    name: str
    scans: list[CaseMember] = field(default_factory=list)  # the scans that `values` are measured from
    values: dict[str, Any] = field(default_factory=dict)  # by column
    flags: list[Flag] = field(default_factory=list)
    skipped_series: list[str] = field(default_factory=list)  # each skipped series or scan, with the reason
    uncertainty: float | None = None
    label_next_rank: int | None = None
    protocol: ScanProtocol | None = None
    acquisitions: list[Acquisition] = field(default_factory=list)
    segments: list[dict[str, Any]] = field(default_factory=list)
    verdict: str | None = None  # "accepted" or "rejected"
    verdict_note: str | None = None
    extra_columns: dict[str, str] = field(default_factory=dict)  # the user's columns

    @property
    def warnings(self) -> list[Flag]:
        return [flag for flag in self.flags if flag.is_warning]

    @property
    def notes(self) -> list[Flag]:
        return [flag for flag in self.flags if not flag.is_warning]

    @property
    def combined_uncertainty(self) -> float | None:
        """The sort key for reviewing and labelling: `uncertainty` plus each EF's, all as fractions."""
        if self.uncertainty is None:
            return None
        points = sum(value for column, value in self.values.items() if column.endswith(UNCERTAINTY_SUFFIX))
        withheld_count = sum(has_flag([flag], NO_VENTRICLE, NO_EJECTION) for flag in self.flags)
        return self.uncertainty + (points + withheld_count * _WITHHELD_EF_POINTS) / 100

    @property
    def mask_id(self) -> str:
        """The `masks` cell of verdicts*.csv. The letter keeps spreadsheets from reading it as a number."""
        return "m" + digest_values([result.measurements.structure_sizes for _, result in self.scans] or self.name)[:12]

    @property
    def row(self) -> dict[str, Any]:
        uncertainty = None if self.uncertainty is None else round(self.uncertainty, 4)
        texts = *format_flags(self.flags).values(), "; ".join(self.skipped_series), self.verdict, self.verdict_note
        status = dict(zip(STATUS_COLUMNS, (uncertainty, self.label_next_rank, *texts), strict=True))
        return self.extra_columns | self._make_row(self.values) | status

    @property
    def segment_rows(self) -> list[dict[str, Any]]:
        return list(map(self._make_row, self.segments))

    @property
    def curve_rows(self) -> Iterator[dict[str, Any]]:
        for view, curve in ((item.view, item.curve) for item in self.acquisitions if item.curve):
            for index in range(len(curve.lv_volumes)):
                timing = {"view": view, "frame": index + 1, "time_ms": curve.frame_ms and index * curve.frame_ms}
                yield self._make_row(timing | {column: values[index] for column, values in curve.series.items()})

    def add_extra_columns(self, cells: Iterable[tuple[str, str]]) -> None:
        """Add (column, text) `cells` from a list. A column that has the name of a built-in one gets `list_`."""
        reserved = {"case", *STATUS_COLUMNS, *(self.protocol.measurements.columns if self.protocol else ())}
        for group in group_by(cells, lambda cell: cell[0]):
            column = f"list_{group[0][0]}" if group[0][0].lower() in reserved else group[0][0]
            self.extra_columns[column] = "; ".join(dict.fromkeys(text for _, text in group if text))

    def _make_row(self, values: Mapping[str, Any]) -> dict[str, Any]:
        rounded = {column: round(value, 2) if isinstance(value, float) else value for column, value in values.items()}
        return {"case": self.name} | rounded


def list_protocols(cases: Iterable[Case], first: ScanProtocol | None = None) -> list[ScanProtocol]:
    """Return the distinct protocol objects of `cases`, after `first` if it is given."""
    protocols = filter(None, (first, *(case.protocol for case in cases)))
    return list({id(protocol): protocol for protocol in protocols}.values())


def get_table_columns(protocol: ScanProtocol, cases: Sequence[Case]) -> list[str]:
    """Return the columns of measurements.csv: those of `protocol`, then any others that `cases` have."""
    measured = [column for other in list_protocols(cases, protocol) for column in other.measurements.columns]
    measured += [column for case in cases if not case.acquisitions for column in case.values]  # of a stored row
    return list(
        dict.fromkeys(["case", *measured, *STATUS_COLUMNS, *(name for case in cases for name in case.extra_columns)])
    )


def resolve_case_names(records: Sequence[ScanRecord]) -> list[str]:
    """Return the case name of each of `records`: the short form, or the whole path where that is ambiguous."""
    names = {group[0].case: format_case_name(group[0]) for group in group_by(records, lambda record: record.case)}
    counts = Counter(names.values())
    return [names[record.case] if counts[names[record.case]] == 1 else record.case for record in records]


def gather_cases(
    results: Iterable[CaseMember], protocol: ScanProtocol, labelled_patients: Collection[str] = ()
) -> list[Case]:
    """Group `results` into cases, measure them by `protocol`, and rank them with `labelled_patients` last."""
    members = list(results)
    named_members = zip(resolve_case_names([record for record, _ in members]), members, strict=True)
    cases = [
        measure_case(group[0][0], [member for _, member in group], protocol)
        for group in group_by(named_members, lambda pair: pair[0])
    ]
    rank_cases(cases, labelled_patients)
    return cases


def rank_cases(cases: Sequence[Case], labelled_patients: Collection[str]) -> None:
    """Set the `label_next_rank` of each of `cases`: the most uncertain first, and `labelled_patients` last."""
    for case in cases:
        case.label_next_rank = None
    candidates = [case for case in cases if case.scans and not has_flag(case.flags, CORRECTED, flags.BLANK_IMAGE)]
    # An image of another protocol may be the most uncertain of all, but is of no use as training data.
    candidates.sort(
        key=lambda case: (
            case.scans[0][0].patient in labelled_patients,
            not case.values and case.warnings != [flags.NO_HEART()],
            -(case.combined_uncertainty or 0),
        )
    )
    for rank, case in enumerate(candidates, 1):
        case.label_next_rank = rank


def get_failure_flag(failure: FailedExamination, protocol: ScanProtocol) -> Flag:
    """Return the flag for the row of `failure`, an examination that yields no scan of `protocol`."""
    return UNREADABLE_EXAMINATION() if failure.is_unreadable else NO_USABLE_SCAN(protocol=protocol.title)


def measure_case(name: str, members: Sequence[CaseMember], protocol: ScanProtocol) -> Case:
    """Return the case `name`, measured by `protocol` from its (record, result) `members`."""
    used_members, superseded = _prefer_reviewed_cines(members)
    measured = protocol.measurements.measure_case(used_members)
    uncertainties = [result.uncertainty for _, result in measured.members if result.uncertainty is not None]
    is_corrected = len(uncertainties) < len(measured.members)
    skipped = [
        *measured.skipped_series,
        *superseded,
        *(line for record, _ in members for line in record.skipped_series),
    ]
    case = Case(
        name,
        measured.members,
        measured.values,
        list(dict.fromkeys([*measured.flags, *[CORRECTED()] * is_corrected])),
        list(dict.fromkeys(skipped)),
        sum(uncertainties) / len(uncertainties) if uncertainties else None,
        protocol=protocol,
        acquisitions=measured.acquisitions or [Acquisition([member]) for member in measured.members],
        segments=measured.segments,
    )
    case.add_extra_columns(cell for record, _ in measured.members for cell in record.extra_columns.items())
    return case


def _prefer_reviewed_cines(members: Sequence[CaseMember]) -> tuple[list[CaseMember], list[str]]:
    """Drop uncorrected ED and ES files, which would be measured in place of a cine's pinned frames, and name them."""
    pinned_views = {record.view for record, _ in members if record.pinned_beats}
    used_members, superseded = [], []
    for record, result in members:
        if (
            record.phase
            and record.view in pinned_views
            and len(result.measurements.curve) == 1
            and result.uncertainty is not None
        ):
            superseded.append(f"{PurePosixPath(record.name).name}: the reviewed frames of the cine are measured")
        else:
            used_members.append((record, result))
    return used_members, superseded
