"""Atomic file writes, text and JSON reading, and content digests."""

import csv
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from sshnn_components.errors import InputError

PARTIAL_FILE_PREFIX = ".sshnn-partial-"
_FORMULA = re.compile(r"(?![+-][0-9.,]+\Z)[=+\-@\t\r]")  # a signed number is not a formula


@contextmanager
def write_atomically(path: Path, is_durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to `path` when the block completes.

    With `is_durable`, the content is flushed to disk first, so `path` is also intact after a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_FILE_PREFIX}{uuid.uuid4().hex[:12]}{''.join(path.suffixes[-2:])}")
    try:
        yield temporary_path
        if is_durable:
            with temporary_path.open("r+b") as stream:
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}, while writing", str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically and durably."""
    with write_atomically(path, is_durable=True) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Write `text`, or its chunks, to `path` atomically as UTF-8."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as stream,
    ):
        stream.writelines([text] if isinstance(text, str) else text)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically as indented JSON. Raises `ValueError` for NaN."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file `path`."""
    return json.loads(path.read_bytes())


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, without a byte order mark. Raises `InputError` for any other encoding."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("it is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as “CSV UTF-8”)")
    return text


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Path:
    """Write `rows` under `columns` to `path`. Missing values are empty, and spreadsheet formulas are escaped.

    Returns the path that was written: `<stem>_new<n>.csv` if `path` is locked, as Excel locks it on Windows.
    """

    def format_cell(value: Any) -> Any:
        if isinstance(value, str) and _FORMULA.match(value):
            return "'" + value
        return f"{value:.6g}" if isinstance(value, float) else value

    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(format_cell, columns))
    writer.writerows([format_cell(row.get(column)) for column in columns] for row in rows)
    for attempt in count():
        target = path.with_stem(f"{path.stem}_new{attempt}") if attempt else path
        try:
            with write_atomically(target) as temporary_path:
                temporary_path.write_bytes(text.getvalue().encode(errors="backslashreplace"))
            break
        except PermissionError:
            if not target.exists():
                raise
    return target


def digest_files(paths: Iterable[Path]) -> str:
    """Return a digest of the content of `paths`, independent of their names and dates."""
    digests = []
    for path in paths:
        with path.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest_values(digests)


def digest_values(*values: Any) -> str:
    """Return a digest of JSON-serialisable `values` that is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:32]
