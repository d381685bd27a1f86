"""A run's counters and budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sshnn_components.errors import InputError

DEFAULT_MINUTES = 20.0


@dataclass
class TrainingCounters:
    """The steps, time and labelled images that a run has used."""

    steps: int = 0
    seconds: float = 0.0
    labelled_images: int = 0
    cpu_seconds: float = 0.0  # of all threads of this process, and nearly independent of the machine's load

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainingCounters":
        """Parse `stored`, the result of `to_dict`."""
        return cls(stored["steps"], stored["seconds"], stored["labelled_images"], stored["cpu_seconds"])

    def to_dict(self) -> dict[str, Any]:
        """Return the checkpoint's entry."""
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "labelled_images": self.labelled_images,
            "cpu_seconds": self.cpu_seconds,
        }


@dataclass(frozen=True)
class Budget:
    """The limits of a run, which ends at the first that it reaches. Without any, it lasts `DEFAULT_MINUTES`."""

    max_minutes: float | None = None
    max_steps: int | None = None
    max_epochs: float | None = None
    max_cpu_minutes: float | None = None  # for fair comparisons on a busy machine

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and (type(limit) not in (int, float) or not 0 < limit < float("inf")):
                raise InputError(f"{name} must be a number above 0, not {limit!r}.")

    @property
    def is_set(self) -> bool:
        return any(vars(self).values())

    def compute_progress(self, counters: TrainingCounters, epoch_size: int) -> float:
        """Return the fraction of the budget that `counters` has used. An epoch has `epoch_size` labelled images."""
        usage = (
            (counters.seconds / 60, self.max_minutes if self.is_set else DEFAULT_MINUTES),
            (counters.steps, self.max_steps),
            (counters.labelled_images / epoch_size, self.max_epochs),
            (counters.cpu_seconds / 60, self.max_cpu_minutes),
        )
        return min(1.0, max(amount / limit for amount, limit in usage if limit))
