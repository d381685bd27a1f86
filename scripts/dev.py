"""Set up `.venv` with all that the project needs, and run the demo, the tests or the linters in it.

    python -m scripts.dev demo

The demo and the tests need only Python. The linters also need Node.js. `install` only sets up `.venv` for the tests.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
ENVIRONMENT = REPOSITORY / ".venv"
_SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts", "venv", {"base": ENVIRONMENT}))
_IGNORE_CONFIG_WARNING = "-Wignore:parsing config_file"  # MONAI warns that a config can run code
TASKS = {
    "install": [],
    "demo": [
        [
            "python",
            _IGNORE_CONFIG_WARNING,
            "-m",
            "monai.bundle",
            "run",
            "--config_file",
            "bundles/camus_search/configs/train.json",
        ]
    ],
    "test": [
        ["python", "-Xutf8", "-m", "pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    ],
    "lint": [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        ["lint-imports"],
        ["npm", "ci", "--no-audit", "--no-fund"],
        ["npm", "run", "lint"],
    ],
}


def run_program(program: str, *arguments: str) -> None:
    """Run `program` from the environment, or else from the PATH, and exit with its status if it fails."""
    print(program, *arguments, flush=True)
    executable = shutil.which(program, path=_SCRIPTS_DIRECTORY) or shutil.which(program)
    if executable is None:
        sys.exit(f"{program} is not on the PATH.")
    if status := subprocess.run([executable, *arguments], cwd=REPOSITORY).returncode:
        sys.exit(status)


def install_package(extras: str) -> None:
    """Create the environment and install the package with `extras`, unless pyproject.toml is unchanged."""
    stamp = ENVIRONMENT / f"installed{extras}"
    if not stamp.exists() or stamp.stat().st_mtime < (REPOSITORY / "pyproject.toml").stat().st_mtime:
        if not ENVIRONMENT.exists():  # Windows cannot recreate the environment whose interpreter is running
            subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        run_program("python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
        if extras:  # the tests use only its client, and its dependencies have no builds for Python 3.14
            run_program("python", "-m", "pip", "install", "--quiet", "--no-deps", "monailabel==0.8.5")
        stamp.touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    tasks = parser.parse_args().tasks
    install_package("" if tasks == ["demo"] else "[dev,onnx]")
    for task in tasks:
        for command in TASKS[task]:
            run_program(*command)
