"""Quality flags. A flag is a code with parameters and a location; its message is only how it is displayed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

FlagParameter = str | int | float


class FlagLocation(NamedTuple):
    """Where a flag was raised.

    Attributes:
        frame_index: the frame, from 0.
        slice_index: the slice of the (T, Z, H, W) view, from 0, or None for the whole frame.
        scan_name: the scan, for a flag of a case that may have several.
    """

    frame_index: int
    slice_index: int | None = None
    scan_name: str | None = None


@dataclass(frozen=True)
class Flag:
    """One raised flag. Flags with the same code and parameters are equal, whatever their locations.

    Args:
        code: the code of its `FlagDefinition`.
        parameters: the values that the definition's template formats, and any others that explain the flag.
        location: where it was raised, if that is known.
    """

    code: str
    parameters: Mapping[str, FlagParameter] = field(default_factory=dict, hash=False)
    location: FlagLocation | None = field(default=None, compare=False)

    @property
    def message(self) -> str:
        """The sentence for the `flags` column."""
        return get_flag_definition(self.code).template.format_map(self.parameters)

    @property
    def is_warning(self) -> bool:
        return get_flag_definition(self.code).is_warning

    def replace_location(self, location: FlagLocation | None) -> "Flag":
        """Return a copy with `location`."""
        return replace(self, location=location)


@dataclass(frozen=True)
class FlagDefinition:
    """A type of flag. Call it with a location and the parameters to create a `Flag`.

    Args:
        code: the stable identifier in the `flag_codes` column and in stored records.
        template: the message, with the parameters as `str.format` fields.
        is_warning: True if measurements may be wrong or are withheld, and False for a note.
    """

    code: str
    template: str
    is_warning: bool = True

    def __call__(self, location: FlagLocation | None = None, **parameters: FlagParameter) -> Flag:
        return Flag(self.code, parameters, location)


_DEFINITIONS: dict[str, FlagDefinition] = {}


def define_flag(code: str, template: str, is_warning: bool = True) -> FlagDefinition:
    """Register and return `FlagDefinition(code, template, is_warning)`. Raises `ValueError` if `code` has another."""
    definition = FlagDefinition(code, template, is_warning)
    if _DEFINITIONS.setdefault(code, definition) != definition:
        raise ValueError(f"flag code {code!r} is already defined as {_DEFINITIONS[code].template!r}.")
    return definition


def get_flag_definition(code: str) -> FlagDefinition:
    """Return the definition of `code`. A code from a plug-in that is not imported is displayed as it is."""
    return _DEFINITIONS.get(code) or FlagDefinition(code, code)


def has_flag(flags: Iterable[Flag], *definitions: FlagDefinition) -> bool:
    """Return whether any of `flags` has the code of one of `definitions`."""
    return not {flag.code for flag in flags}.isdisjoint(definition.code for definition in definitions)


def format_flags(flags: Iterable[Flag]) -> dict[str, str]:
    """Return the `flags` and `flag_codes` cells of a table row, with the warnings first."""
    ordered = sorted(flags, key=lambda flag: not flag.is_warning)
    return {
        "flags": "; ".join(flag.message for flag in ordered),
        "flag_codes": "; ".join(dict.fromkeys(flag.code for flag in ordered)),
    }
