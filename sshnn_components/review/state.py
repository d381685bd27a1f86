"""`.sshnn/review.json`: what a restarted server must know about its models, besides `directory.json`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from sshnn_components.errors import InputError
from sshnn_components.files import write_bytes
from sshnn_components.outputs import OutputDirectory
from sshnn_components.workflows.bundle_references import decode_bundle_path, encode_bundle_path

Outcome = Literal["kept", "refused", "cancelled", "failed", "undone"]


class FineTuningRound(BaseModel):
    """One run of the training command. Bundles are references from `encode_bundle_path`."""

    model_config = ConfigDict(extra="forbid")

    run: str
    starting_bundle: str
    settings: dict[str, int | float] = {}
    accepted_count: int
    omitted_cases: list[str] = []  # corrected, but without a verdict
    outcome: Outcome | None = None  # None while it runs
    error: str = ""


class ReviewState(BaseModel):
    """`pending_bundle` is the model that the unreviewed cases are yet to be segmented with."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    pending_bundle: str | None = None
    rounds: list[FineTuningRound] = []


class ReviewStateFile:
    """The `state` of `directory`. Only the server that holds `lock_review` may create this."""

    def __init__(self, directory: OutputDirectory) -> None:
        self._root, self._path = directory.root, directory.state_directory / "review.json"
        self._lock = threading.Lock()
        try:
            self.state = ReviewState.model_validate_json(self._path.read_bytes() if self._path.exists() else "{}")
        except ValidationError:
            raise InputError(f"{self._path} is damaged or from a newer version. Delete it, or upgrade.") from None

    @contextmanager
    def edit_state(self) -> Iterator[ReviewState]:
        """Yield a copy of `state`, which is then written and replaces it."""
        with self._lock:
            yield (state := self.state.model_copy(deep=True))
            write_bytes(self._path, state.model_dump_json(indent=2).encode())
            self.state = state

    def encode_bundle(self, bundle: Path) -> str:
        """Return the stored form of the path `bundle`."""
        return encode_bundle_path(bundle, self._root)

    def decode_bundle(self, reference: str) -> Path:
        """Return the absolute path of a stored `reference`."""
        return decode_bundle_path(reference, self._root)

    def list_ancestors(self, bundle: Path) -> list[Path]:
        """Return the bundles that `bundle` was fine-tuned from in this directory, the latest first."""
        ancestors = [bundle]
        for entry in reversed(self.state.rounds):
            if self.decode_bundle(entry.run) == ancestors[-1]:
                ancestors.append(self.decode_bundle(entry.starting_bundle))
        return ancestors[1:]
