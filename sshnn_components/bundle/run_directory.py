"""run.json, and the rules for writing to an output directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sshnn_components import __version__
from sshnn_components.datasets.provenance import SPLIT
from sshnn_components.engines.checkpoint import CHECKPOINT
from sshnn_components.errors import InputError
from sshnn_components.files import PARTIAL_FILE_PREFIX, digest_values, read_json, write_json
from sshnn_components.migrations.run import FORMAT, upgrade_data_digest, upgrade_run_record

RECORD = "run.json"
_LOCK = ".lock"
_RUN_FILES = ("configs", "models", "docs", "LICENSE", "history.csv", "report.html", SPLIT, CHECKPOINT)
#: The config's entry points, which are code and not settings.
_ENTRY_POINTS = ("imports", "initialize", "run")


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other commands, and delete the temporary files of any that was killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / _LOCK, timeout=0):
            for path in directory.rglob(f"{PARTIAL_FILE_PREFIX}*"):
                subdirectories = path.parents[: len(path.relative_to(directory).parts) - 1]
                if not any((subdirectory / _LOCK).exists() for subdirectory in subdirectories):
                    path.unlink()
            yield
    except Timeout:
        raise InputError(f"Another command is writing to {directory}.") from None


def refuse_run_directory(directory: Path) -> None:
    """Raise if `directory` holds a training run."""
    if (directory / RECORD).exists():
        raise InputError(
            f"{directory} holds a training run, whose report would be overwritten. Choose another output_dir."
        )


def read_run_record(directory: Path) -> dict[str, Any]:
    """Return the run.json in `directory`, in the current format. Empty unless the run is finished or resumable."""
    if not (directory / RECORD).exists():
        return {}
    record = upgrade_run_record(read_json(directory / RECORD))
    if record["format"] > FORMAT:
        raise InputError(f"The run in {directory} was made by a newer sshnn-components. Upgrade to go on with it.")
    return record if record["finished"] or (directory / CHECKPOINT).exists() else {}


class RunRecord:
    """Reserves `directory` for one set of `settings` and data, from its first checkpoint on.

    run.json has "format", "version", "finished", "data" (a digest), "settings" (the config), "reviewed_cases"
    (the cases that `reviewed` gave), "is_model_ready", and the results that `mark_finished` adds.
    """

    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings, self.stored = directory / RECORD, settings, read_run_record(directory)
        if not self.path.exists() and (existing := [name for name in _RUN_FILES if _has_content(directory / name)]):
            raise InputError(
                f"{directory} is not a run, and already has {', '.join(existing)}. Choose another output_dir."
            )
        if self.stored and (changes := list(_list_differences(self.stored["settings"], settings))):
            raise InputError(
                f"{directory} holds a run with other settings: {'; '.join(changes[:6])}. Choose another output_dir."
            )

    @property
    def finished(self) -> bool:
        return self.stored.get("finished", False)

    def claim_directory(self, data_description: Mapping[str, Any]) -> None:
        """Write run.json, or verify the existing one against the result of `TrainingDataset.describe_content`."""
        digest = digest_values(data_description)
        if self.stored and upgrade_data_digest(self.stored["data"], data_description) != digest:
            raise InputError(f"{self.path.parent} holds a run on other scans or labels. Choose another output_dir.")
        if not self.finished:
            initial = {"format": FORMAT, "version": __version__, "finished": False, "settings": self.settings}
            self.stored = initial | self.stored | {"data": digest}
            write_json(self.path, self.stored)

    def add_entries(self, entries: Mapping[str, Any]) -> None:
        """Add `entries` to run.json."""
        self.stored |= entries
        write_json(self.path, self.stored)

    def mark_finished(self, results: Mapping[str, Any]) -> None:
        """Add `results` to run.json, after which the run is never overwritten."""
        self.add_entries({"finished": True, **results})


def _has_content(path: Path) -> bool:
    """An empty directory does not count, since MONAI's handlers create theirs in their constructors."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _list_differences(stored: Any, current: Any, setting: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in stored | current:
            if setting or key not in _ENTRY_POINTS:
                yield from _list_differences(stored.get(key), current.get(key), f"{setting}::{key}" if setting else key)
    elif stored != current or (setting == "labelled" and type(stored) is not type(current)):  # 1 is not 1.0, or all
        yield f"{setting} was {stored!r}, and is now {current!r}"
