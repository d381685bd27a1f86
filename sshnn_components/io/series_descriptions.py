"""Hints from a series' free-text description. They only break ties that timing, geometry and coded attributes leave."""

import re
from functools import lru_cache

from sshnn_components.io.image_frame import INVERSION_RECOVERY, PARAMETRIC_MAP, PERFUSION, TAGGING_OR_FLOW

#: These have a cine's timing, so trigger times cannot rule them out.
_CINE_TIMED_TECHNIQUES = {
    TAGGING_OR_FLOW: re.compile(r"\btag(ged|ging|s)?(?![^\W\d])|spamm|flow(?!\W?comp)|\bvenc"),
    INVERSION_RECOVERY: re.compile(r"look.?locker|\bti\W?scout"),
}
_OTHER_TECHNIQUES = {
    PARAMETRIC_MAP: re.compile(r"t[12]\W?(star\W?|\*\W?)?map|molli|sasha"),
    PERFUSION: re.compile(r"perf|first.?pass"),
    "late enhancement": re.compile(r"\b(lge|psir|mde)\b|delayed|late\W?(gad|enh)"),
}
_CHAMBER_VIEW = r"(?<!\d)[234] ?ch"  # not a coil's "32ch"
_OTHER_VIEW = re.compile(rf"{_CHAMBER_VIEW}|\b(lax|hla|vla|[lr]vot)\b|long|loca|scout|survey")
_SHORT_AXIS = re.compile(r"\bsax?\b|short")
_STRESS = re.compile(r"stress|dobu|adeno|exercise")


@lru_cache(maxsize=1024)
def strip_numbers(description: str) -> str:
    """Return the words of `description`, which are equal for the series of a stack that is numbered by slice."""
    return " ".join(re.findall(rf"{_CHAMBER_VIEW}|[^\W\d]+", description))


@lru_cache(maxsize=1024)
def guess_technique(description: str, has_cine_timing: bool) -> str | None:
    """Return the technique that `description` names, unless `has_cine_timing` rules it out."""
    patterns = _CINE_TIMED_TECHNIQUES if has_cine_timing else _OTHER_TECHNIQUES | _CINE_TIMED_TECHNIQUES
    return next((technique for technique, pattern in patterns.items() if pattern.search(description)), None)


def mentions_short_axis(description: str) -> bool:
    """Return whether `description` names the short-axis view."""
    return bool(_SHORT_AXIS.search(strip_numbers(description)))


def mentions_other_view(description: str) -> bool:
    """Return whether `description` names a long-axis view or a localiser, and not the short axis."""
    return bool(_OTHER_VIEW.search(strip_numbers(description))) and not mentions_short_axis(description)


def mentions_stress(description: str) -> bool:
    """Return whether `description` names a stress protocol."""
    return bool(_STRESS.search(description))
