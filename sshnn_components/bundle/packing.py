"""Packing a bundle as an archive, for the model zoo or for a colleague."""

import ast
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from sshnn_components.bundle import configs, installation
from sshnn_components.bundle.anonymisation import Anonymiser
from sshnn_components.datasets.provenance import SPLIT, Provenance
from sshnn_components.errors import InputError, raise_if_errors
from sshnn_components.files import read_json, write_bytes
from sshnn_components.inference.segmenter import TRAINING_STATISTICS_PATH, WEIGHTS_PATH

#: The files that are packed unchanged. Any other file in a run directory may name patients.
_FILES = (
    "LICENSE",
    "configs/logging.conf",
    "docs/README.md",
    "docs/data_license.txt",
    WEIGHTS_PATH,
    TRAINING_STATISTICS_PATH,
)


def collect_shareable_files(root: Path) -> dict[str, bytes]:
    """Return the files of the bundle in `root` by relative path, without checkpoints, results, names or paths."""
    documents = {f"configs/{name}": config for name, config in configs.read_current_configs(root).items()}
    raise_if_errors(
        "Nothing was packed, because these settings hold paths of this computer. Take them out:",
        [f"{name}: {setting}" for name, content in documents.items() for setting in _find_absolute_paths(content)],
    )
    configs.open_bundle(root).get_parsed_content("segmenter").load_model()
    anonymiser = Anonymiser(Provenance.read_from_bundle(root), documents["configs/train.json"].get("fold"))

    def anonymise_genotype(entries: dict[str, Any]) -> dict[str, Any]:
        if "searched_on" in entries:
            entries["searched_on"] = anonymiser.anonymise_names(entries["searched_on"])
        return entries

    if (root / configs.GENOTYPE).is_file():
        documents[configs.GENOTYPE] = read_json(root / configs.GENOTYPE)
    documents = json.loads(json.dumps(documents), object_hook=anonymise_genotype)  # a config can hold one too
    documents[SPLIT] = anonymiser.anonymise_provenance().to_dict()
    files = {Path(name).as_posix(): (root / name).read_bytes() for name in _FILES if (root / name).is_file()}
    return files | {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in documents.items()}


def _find_absolute_paths(content: Any, setting: str = "") -> Iterator[str]:
    """Yield the id of each setting in `content` that holds an absolute path."""
    if isinstance(content, dict | list):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _find_absolute_paths(value, f"{setting}::{key}" if setting else str(key))
    elif isinstance(content, str):
        texts = _list_leading_literals(content[1:]) if content.startswith("$") else [content.removeprefix("%")]
        home = str(Path.home())
        if any(map(_is_absolute, texts)) or (len(home) > 1 and home in content):
            yield setting


def _is_absolute(text: str) -> bool:
    is_absolute = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return (is_absolute and text != "/") or text.startswith("~")


def _list_leading_literals(expression: str) -> list[str]:
    """Return the string literals of a `$` expression, except those that are appended to another value."""
    try:
        nodes = list(ast.walk(ast.parse(re.sub(r"@[\w#]+(::\w+)*", "reference", expression).strip())))
    except SyntaxError:
        return re.findall(r"""['"](.*?)['"]""", expression)
    suffixes = {node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)}
    suffixes |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in suffixes]
    return [value for value in constants if isinstance(value, str)]


def pack_bundle(bundle: Path, output_dir: Path, name: str | None = None) -> Path:
    """Write `<name>_v<version>.zip` into `output_dir`. It unpacks to a directory `<name>`, with the package's wheel."""
    name = name or bundle.resolve().name
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{name!r} can't name a bundle. Give a --name of letters, digits, _, . and -.")
    files = collect_shareable_files(bundle)
    metadata = json.loads(files["configs/metadata.json"]) | {"name": name}
    files["configs/metadata.json"] = json.dumps(metadata, indent=2).encode()
    files |= installation.build_wheel()
    path = output_dir / f"{name}_v{metadata['version']}.zip"
    if path.exists():
        raise InputError(f"{path} is already there. Remove it, or give another --name or --output_dir.")
    with ZipFile(stream := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for relative_path, content in files.items():
            archive.writestr(f"{name}/{relative_path}", content)
    write_bytes(path, stream.getvalue())
    return path
