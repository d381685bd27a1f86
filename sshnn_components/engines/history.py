"""The handlers that record and display training progress."""

import sys
import time
from collections.abc import Callable
from typing import Any

from ignite.engine import Events
from torch import Tensor, nn
from tqdm import tqdm

from sshnn_components import distributed
from sshnn_components.engines.trainer import Trainer
from sshnn_components.engines.validation import Validation
from sshnn_components.networks import SSHNN


class History:
    """Records about `length` rows over the run: mean losses, validation Dice, class confidence and α."""

    checkpoint_key = "history"

    def __init__(self, length: int = 200) -> None:
        self.length = length
        self.rows: list[dict[str, Any]] = []
        self.sums: dict[str, tuple[Tensor | float, int]] = {}  # since the last row; tensors stay on their device

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, trainer: Trainer) -> None:
        for name, loss in trainer.losses.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = (loss + total, count + 1)
        validation, counters = trainer.get_handler(Validation), trainer.counters
        is_validated = validation is not None and validation.last_step == counters.steps
        last_progress = self.rows[-1]["progress"] if self.rows else -1
        if not is_validated and trainer.progress < min(1, last_progress + 1 / self.length):
            return
        row: dict[str, Any] = {"step": counters.steps, "minutes": counters.seconds / 60, "progress": trainer.progress}
        row |= {name: float(total) / count for name, (total, count) in self.sums.items()}
        row["validation_dice"] = validation.dice if validation and is_validated else None
        names = ["background", *trainer.dataset.anatomy.names]
        for statistic, values in getattr(trainer.method.unsupervised, "class_statistics", dict)().items():
            row |= {f"{statistic}_{name}": value for name, value in zip(names, values.tolist(), strict=True)}
        if isinstance(network := trainer.method.student, SSHNN) and isinstance(network.alpha, nn.Parameter):
            weights = network.alpha.detach().softmax(dim=1)
            means = zip(network.operations, weights.mean(dim=0).tolist(), strict=True)
            row |= {f"alpha_{name}": value for name, value in means}
            row["strongest_alpha"] = float(weights.amax(dim=1).mean())
            for branch, probability in network.encoder.list_branch_probabilities():
                row["branch_{layer}_{scale}_from_{source}".format_map(branch)] = probability
        self.rows.append(row)
        self.sums = {}

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in reversed(self.rows) for column in row))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "sums": {name: (float(total), count) for name, (total, count) in self.sums.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.sums = state["rows"], state["sums"]


class ProgressCallback:
    """Calls `callback` with the trainer's progress, from 0 to 1, at most once in `interval_seconds`."""

    def __init__(self, callback: Callable[[float], None], interval_seconds: float = 0.5) -> None:
        self.callback, self.interval_seconds = callback, interval_seconds
        self._next_call_time = time.monotonic()

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._next_call_time:
            self._next_call_time = time.monotonic() + self.interval_seconds
            self.callback(trainer.progress)


class ProgressBar:
    """Shows the remaining time, the losses and validation Dice. Without a terminal it updates every 30 seconds."""

    def attach(self, trainer: Trainer) -> None:
        if distributed.is_rank_zero():
            trainer.add_event_handler(Events.STARTED, self._open_bar)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_bar)
            trainer.add_event_handler(Events.COMPLETED, lambda: self._bar.close())

    def _open_bar(self, trainer: Trainer) -> None:
        layout = "Training {percentage:3.0f}%|{bar:20}| {remaining} left{postfix}"
        interval = 0.5 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            total=1.0, initial=trainer.progress, bar_format=layout, mininterval=interval, miniters=0, smoothing=0
        )

    def _update_bar(self, trainer: Trainer) -> None:
        history, validation = trainer.get_handler(History), trainer.get_handler(Validation)
        latest = history.rows[-1] if history and history.rows else {}
        parts = [f"step {trainer.counters.steps}"]
        parts += [f"{name} {latest[name]:.3f}" for name in ("supervised", "unsupervised") if name in latest]
        if validation and validation.dice is not None:
            parts.append(f"validation Dice {validation.dice:.3f}")
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(trainer.progress - self._bar.n)
