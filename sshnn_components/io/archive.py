"""Paths to the members of a zip archive, which are read in place."""

import io
import lzma
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from sshnn_components.io.scan import MAX_VOXELS

#: What reading a file or a member of a corrupt archive can raise.
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
MAX_MEMBER_BYTES = 2 * MAX_VOXELS

_MemberKey = tuple[str, ...]


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip file on disk. A nested archive is not."""
    return path.suffix.lower() == ".zip" and os.path.isfile(path)


def create_source_path(path: str | Path) -> Path:
    """Return `path` as an `ArchivePath` if one of its parents is a zip file, and otherwise as a `Path`."""
    return ArchivePath(path) if any(map(is_archive, Path(path).parents)) else Path(path)


class _ArchiveIndex:
    """The members of an open archive, by path components without "..", drive letters or a root."""

    def __init__(self, path: str) -> None:
        self.archive = zipfile.ZipFile(path)
        self.members: dict[_MemberKey, zipfile.ZipInfo] = {}
        self.children: dict[_MemberKey, set[str]] = defaultdict(set, {(): set()})
        for member in self.archive.infolist():
            name = member.filename.replace("\\", "/").replace(":", "_")
            key = tuple(part for part in name.split("/") if part not in ("", ".", ".."))
            if not key or name.endswith("/"):
                continue
            if self.members.setdefault(key, member).CRC != member.CRC:
                raise zipfile.BadZipFile(f"two different members are named {'/'.join(key)}")
            for length, part in enumerate(key):
                self.children[key[:length]].add(part)


@lru_cache(maxsize=4)
def _load_index(path: str, *cache_key: int) -> _ArchiveIndex:
    return _ArchiveIndex(path)


class ArchivePath(Path):
    """A read-only path such as `study.zip/series1/IM0001`. Open it with its own methods, not with `open(path)`.

    It holds no state, so it can be pickled, and is the same in every run. Outside an archive it acts as a `Path`.
    """

    def _locate_member(self) -> tuple[_ArchiveIndex, _MemberKey] | None:
        for length, part in enumerate(self.parts, 1):
            if part.lower().endswith(".zip") and is_archive(path := Path(*self.parts[:length])):
                status = path.stat()
                # Forked processes must not share a file offset.
                index = _load_index(os.path.abspath(path), status.st_size, status.st_mtime_ns, os.getpid())
                return index, self.parts[length:]
        return None

    def _get_member(self) -> tuple[zipfile.ZipFile, zipfile.ZipInfo] | None:
        if (location := self._locate_member()) is None:
            return None
        index, key = location
        if key not in index.members:
            raise FileNotFoundError(f"the archive has no member {'/'.join(key)}")
        return index.archive, index.members[key]

    def open(  # type: ignore[override]
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        if (entry := self._get_member()) is None:
            return super().open(mode, buffering, encoding, errors, newline)
        archive, member = entry
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"mode must be 'r' or 'rb' for an archive member, got {mode!r}")
        if member.file_size > MAX_MEMBER_BYTES:
            raise OSError(f"it expands to {member.file_size:,} bytes, over the limit of {MAX_MEMBER_BYTES:,}")
        try:
            stream = archive.open(member)
        except RuntimeError as error:
            raise OSError("it is encrypted, or its compression method is unsupported: extract the archive") from error
        return stream if mode == "rb" else io.TextIOWrapper(stream, encoding, errors, newline)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if (entry := self._get_member()) is None:
            return super().stat(follow_symlinks=follow_symlinks)
        return os.stat_result((stat.S_IFREG | 0o444, 0, 0, 1, 0, 0, entry[1].file_size, 0, 0, 0))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        location = self._locate_member()
        return location[1] in location[0].members if location else os.path.isfile(self)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        location = self._locate_member()
        return location[1] in location[0].children if location else os.path.isdir(self)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        try:
            return self.is_file() or self.is_dir()
        except READ_ERRORS:
            return False

    def iterdir(self) -> Generator[Any]:
        location = self._locate_member()
        names = location[0].children.get(location[1], ()) if location else os.listdir(self)
        return (self / name for name in sorted(names))

    def has_same_content(self, path: Path) -> bool:
        """Return whether the file `path` has this member's size and CRC-32."""
        entry = self._get_member()
        if entry is None or path.stat().st_size != entry[1].file_size:
            return False
        checksum = 0
        with path.open("rb") as stream:
            while chunk := stream.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
        return checksum == entry[1].CRC


@contextmanager
def provide_disk_path(path: Path, data_files: Sequence[Path]) -> Iterator[Path]:
    """Yield a path on disk with the content of `path`, for libraries that can't read a stream.

    An archive member and the `data_files` beside it are copied to a temporary directory, which is deleted on exit.
    """
    if not isinstance(path, ArchivePath):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="sshnn-") as directory:
        for member in (path, *data_files):
            with member.open("rb") as source, Path(directory, member.name).open("wb") as target:
                shutil.copyfileobj(source, target)
        yield Path(directory, path.name)
