"""The result of searching a directory or a list for scans, and the interface that selects among series."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError
from sshnn_components.grouping import group_by
from sshnn_components.io import Source, Stack
from sshnn_components.io.image_frame import Series, normalize_description


class SeriesSelector(Protocol):
    """The part of a protocol that selects among the stacks and clips of an examination."""

    @property
    def accepts_clips(self) -> bool:
        """Whether the protocol uses ultrasound clips."""

    def get_rejection_reasons(self, stacks: Sequence[Stack]) -> Sequence[str | None]:
        """Return the reason to skip each of one examination's `stacks`, or None to use it."""


class ExplicitSeriesSelector:
    """Restricts a protocol's selection to the series that the user names.

    Args:
        selector: the protocol's selector. It chooses among the matching stacks, but cannot reject them all.
        series: series numbers, or a case-insensitive substring of the series description.
    """

    def __init__(self, selector: SeriesSelector, series: int | str | Sequence[int]) -> None:
        self._selector = selector
        text = ",".join(map(str, series)) if isinstance(series, list | tuple) else str(series)
        is_numeric = re.fullmatch(r"[\d,\s]*", text)
        self._numbers = set(map(int, re.findall(r"\d+", text))) if is_numeric else set()
        self._substring = "" if is_numeric else normalize_description(text.strip())
        if not (self._numbers or (self._substring and isinstance(series, str))):
            raise InputError(f"series must be series numbers or one substring of a description, got {series!r}.")

    @property
    def accepts_clips(self) -> bool:
        return self._selector.accepts_clips

    def matches_series(self, series: Series) -> bool:
        """Return whether the user has named `series`."""
        return series.number in self._numbers if self._numbers else self._substring in series.description

    def get_rejection_reasons(self, stacks: Sequence[Stack]) -> list[str | None]:
        """Return the reason to skip each of `stacks`, which consist of matching series, or None to use it."""
        reasons: dict[Stack, str | None] = {}
        for group in group_by(stacks, lambda stack: stack.series_number if self._numbers else None):
            group_reasons = self._selector.get_rejection_reasons(group)
            if self.accepts_clips or None in group_reasons:
                reasons |= zip(group, group_reasons, strict=True)
        return [reasons.get(stack) for stack in stacks]


@dataclass(frozen=True)
class ScanCandidate:
    """A scan whose name is not yet unique."""

    source: Source
    name: str
    suffix: str = ""
    case: str | None = None  # set if its header, and not its name, determines its case
    skipped_series: tuple[str, ...] = ()


@dataclass(frozen=True)
class FailedExamination:
    """An examination that yields no scan, because none is usable or none is readable."""

    name: str  # relative to the data directory, as a case's name is
    files: tuple[Path, ...]
    reasons: tuple[str, ...]  # without absolute paths or series descriptions
    is_unreadable: bool = False  # if true, the catalogue's errors name its files too


@dataclass
class Catalogue:
    """The scans and label files that a search found. Errors are collected, so that all are reported at once."""

    scans: list[ScanRecord] = field(default_factory=list)
    labels: dict[Path, str] = field(default_factory=dict)  # each label file's name, formed as a scan's is
    #: NIfTI files that are joined into a scan or skipped, each as a scan of its own. Labels are paired with these.
    partial_scans: dict[Path, ScanRecord] = field(default_factory=dict)
    failures: list[FailedExamination] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
