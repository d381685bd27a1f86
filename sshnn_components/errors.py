"""The exception that commands display without a traceback, and functions that raise and format it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

#: Python decodes each invalid byte of a file name to a surrogate. Most such names were written in Windows-1252.
_SURROGATE_REPLACEMENTS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


class InputError(ValueError):
    """A file or setting can't be used. The message names it and the cause."""


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix`, usually a path, to the message of any `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(replace_surrogates(f"{prefix}: {error}")) from error


def find_cause(error: BaseException | None, predicate: Callable[[BaseException], bool]) -> BaseException | None:
    """Return the first of `error` and its chain of causes that satisfies `predicate`. MONAI wraps exceptions."""
    while error is not None and not predicate(error):
        error = error.__cause__
    return error


def replace_surrogates(text: str) -> str:
    """Return `text` with the undecodable bytes of a file name read as Windows-1252, so that it can be encoded."""
    return text if text.isascii() else text.translate(_SURROGATE_REPLACEMENTS).encode(errors="replace").decode()


def raise_if_errors(heading: str, errors: Iterable[str]) -> None:
    """Raise one `InputError` that lists all of `errors` under `heading`, unless `errors` is empty."""
    lines = [f"  - {error}" for error in errors]
    if lines:
        raise InputError("\n".join([heading, *lines]))


def check_choice(setting: str, value: object, choices: Iterable[object]) -> None:
    """Raise an `InputError` that names `setting` unless `value` is one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{setting} must be one of {', '.join(map(str, allowed))}, not {value!r}.")
