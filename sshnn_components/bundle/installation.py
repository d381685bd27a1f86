"""The installed package's bundles and wheel, which are available without a checkout or a network."""

import base64
import hashlib
import io
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from sshnn_components import __version__
from sshnn_components.errors import raise_if_errors
from sshnn_components.files import write_bytes

_PACKAGE = Path(__file__).resolve().parents[1]
#: A wheel has the bundles inside the package, and a checkout has them beside it.
_BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.with_name("bundles")
# These are pyproject.toml's package data. A test compares the two wheels.
_PACKAGE_FILES = ("**/*.py", "py.typed", "protocols/**/*.pt", "outputs/reports/templates/*", "review/static/*")
_BUNDLE_FILES = ("*/LICENSE", "*/split.json", "*/configs/*", "*/docs/*", "*/models/*.json", "*/models/model.pt")


def _read_files(directory: Path, patterns: tuple[str, ...], prefix: str = "") -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return {prefix + path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def find_bundle(root: str | Path) -> Path:
    """Return `root` as a path, or the shipped bundle of that name if no such path exists."""
    path = Path(root).expanduser()
    return _BUNDLES / path if not path.exists() and path.name == str(root) and (_BUNDLES / path).is_dir() else path


def list_shipped_bundles() -> list[Path]:
    """Return the directories of the package's bundles."""
    return sorted(path for path in _BUNDLES.iterdir() if path.is_dir())


def copy_bundles(directory: Path) -> None:
    """Copy the four bundles into `directory`. If that would change a file, nothing is written."""
    files = {directory / name: content for name, content in _read_files(_BUNDLES, _BUNDLE_FILES).items()}
    changed = [str(path) for path, content in files.items() if path.exists() and path.read_bytes() != content]
    raise_if_errors("Nothing was copied, because these would be overwritten. Choose another directory:", changed)
    for path, content in files.items():
        write_bytes(path, content)


def build_wheel() -> dict[str, bytes]:
    """Return `{file name: content}` of a wheel of the running code."""
    stem, installed = f"{_PACKAGE.name}-{__version__}", distribution("sshnn-components")
    files = _read_files(_PACKAGE, _PACKAGE_FILES, f"{_PACKAGE.name}/")
    files |= _read_files(_BUNDLES, _BUNDLE_FILES, f"{_PACKAGE.name}/bundles/")
    info = {
        "METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO") or "",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: sshnn-components\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "licenses/LICENSE": (_BUNDLES / "camus_search/LICENSE").read_text("utf-8"),
    }
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in info.items()}
    record, lines = f"{stem}.dist-info/RECORD", []
    with ZipFile(stream := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            lines.append(f"{name},sha256={digest},{len(content)}\n")
        archive.writestr(record, "".join([*lines, f"{record},,\n"]))
    return {f"{stem}-py3-none-any.whl": stream.getvalue()}
