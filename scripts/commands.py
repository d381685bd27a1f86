"""The command lines that users type, for the scripts that time or repeat them."""

import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
BUNDLES = REPOSITORY / "bundles"


def get_config_paths(bundle: str, *overlays: str) -> list[Path]:
    """Return the paths of train.json and of the configs named `overlays` in the repository's `bundle`."""
    return [BUNDLES / bundle / f"configs/{stem}.json" for stem in ("train", *overlays)]


def build_bundle_command(configs: list[Path], module: str = "monai.bundle", **settings: object) -> list[str]:
    """Return the arguments of `python -m <module> run` for `configs`, with `settings` as overrides."""
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    return [sys.executable, "-m", module, "run", "--config_file", str(list(map(str, configs))), *flags]
