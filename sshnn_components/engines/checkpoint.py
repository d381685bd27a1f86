"""Periodic checkpoints. A state with NaN is never saved."""

import io
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from sshnn_components import distributed
from sshnn_components.engines.history import History
from sshnn_components.engines.trainer import Trainer
from sshnn_components.errors import InputError
from sshnn_components.files import write_bytes, write_csv
from sshnn_components.migrations.run import upgrade_checkpoint

CHECKPOINT = "checkpoint.pt"


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, in torch's format."""
    # Through memory, so that a full disk is an OSError that names the file.
    torch.save(content, stream := io.BytesIO())
    write_bytes(path, stream.getvalue())


class Checkpointer:
    """Writes the checkpoint and history.csv periodically, and at the end. It must be the last stateful handler."""

    def __init__(self, output_directory: str | Path, interval_seconds: float = 30) -> None:
        self.output_directory, self.interval_seconds = Path(output_directory), interval_seconds
        self._last_save_time = time.monotonic()

    def attach(self, trainer: Trainer) -> None:
        if distributed.is_rank_zero():
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self)
            trainer.add_event_handler(Events.TERMINATE, self)

    def resume(self, trainer: Trainer) -> bool:
        """Restore `trainer` from the checkpoint, and return whether there is one."""
        path = self.output_directory / CHECKPOINT
        readable = distributed.is_rank_zero() and path.exists()
        checkpoint = distributed.broadcast_from_rank_zero(
            torch.load(path, "cpu", weights_only=True) if readable else None
        )
        if checkpoint:
            trainer.load_checkpoint(upgrade_checkpoint(checkpoint))
        return bool(checkpoint)

    def __call__(self, trainer: Trainer) -> None:
        if trainer.progress < 1 and time.monotonic() < self._last_save_time + self.interval_seconds:
            return
        if not all(value.isfinite().all() for value in (trainer.losses["loss"], *trainer.method.state_dict().values())):
            raise InputError(
                f"The loss turned NaN by step {trainer.counters.steps}. The last good checkpoint in "
                f"{self.output_directory} is untouched. Try a lower learning rate (optimiser::lr) in a new output_dir."
            )
        save_tensors(self.output_directory / CHECKPOINT, trainer.create_checkpoint())
        if history := trainer.get_handler(History):
            write_csv(self.output_directory / "history.csv", history.columns, history.rows)
        self._last_save_time = time.monotonic()
