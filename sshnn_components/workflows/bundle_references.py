"""How an output directory refers to a bundle: by a shipped one's name, or by a path relative to itself."""

import os
from pathlib import Path

from sshnn_components.bundle.installation import list_shipped_bundles
from sshnn_components.outputs.paths import make_relative_paths


def encode_bundle_path(bundle: Path, output_directory: Path) -> str:
    """Return a reference to `bundle` that stays valid when it is moved together with `output_directory`."""
    bundle = bundle.resolve()
    if bundle in list_shipped_bundles():
        return bundle.name
    path = make_relative_paths([bundle], output_directory)[0]
    return path if "/" in path else f"./{path}"


def decode_bundle_path(reference: str, output_directory: Path) -> Path:
    """Invert `encode_bundle_path`. The result is absolute."""
    shipped_bundles = {path.name: path for path in list_shipped_bundles()}
    return shipped_bundles.get(reference) or Path(os.path.normpath(output_directory.resolve() / reference))
