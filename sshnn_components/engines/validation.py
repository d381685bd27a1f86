"""Validation of the teacher during training, and selection of its best weights."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.engines import Evaluator
from monai.inferers import Inferer
from monai.networks import one_hot
from torch import Tensor, nn

from sshnn_components import distributed
from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.datasets import ValidationDataset
from sshnn_components.datasets.cache import CachedVolume
from sshnn_components.engines.trainer import Trainer
from sshnn_components.errors import InputError
from sshnn_components.inference import HeartInferer
from sshnn_components.metrics.overlap import compute_mean_dice
from sshnn_components.training.pseudo_labels import predict_volume

KEY_METRIC = "val_mean_dice"
_MIN_STEP_INTERVAL = 50  # between validations, which bounds their cost in a short run


def copy_weights_to_cpu(network: nn.Module) -> dict[str, Tensor]:
    """Return a contiguous CPU copy of the state dict of `network`."""
    return {name: value.to("cpu", copy=True).contiguous() for name, value in network.state_dict().items()}


class Validator(Evaluator):
    """A MONAI evaluator of the validation volumes, on the working grid. Its key metric is `val_mean_dice`.

    Args:
        dataset: the validation volumes.
        inferer: a `HeartInferer`, or any MONAI inferer to use as its `runner`.
        network: the network to score. `Validation` sets it to the teacher.
        additional_metrics: such as MONAI's `MeanDice`. The engine's output has one-hot (C, Z, H, W) "pred" and
            "label".
        val_handlers: MONAI handlers to attach.
    """

    def __init__(
        self,
        dataset: ValidationDataset,
        inferer: Inferer,
        network: nn.Module | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__("cpu", [], epoch_length=1, decollate=False)
        self.dataset, self.network, self.handlers = dataset, network, val_handlers
        self.inferer = HeartInferer.from_inferer(inferer, dataset.data.anatomy)
        self.state.key_metric_name = KEY_METRIC
        self._needs_one_hot_output = bool(additional_metrics or val_handlers)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._aggregate_scores)
        for name, metric in (additional_metrics or {}).items():
            metric.attach(self, name)
        for handler in val_handlers:
            handler.attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Score this rank's shard. Every rank must iterate, for the final gather, so an empty shard is `[None]`."""
        if volumes := self.dataset.volumes:
            self.data_loader = volumes[distributed.get_rank() :: distributed.get_world_size()] or [None]
            self.state.epoch_length, self._scores = len(self.data_loader), list[float]()
            super().run(global_epoch)

    def score_network(self, network: nn.Module, epoch: int = 1) -> float | None:
        """Return the mean Dice of `network`, or None without validation volumes. Handlers see `epoch`."""
        self.network = network
        self.run(epoch)
        return self.state.metrics.get(KEY_METRIC)

    def _iteration(self, engine: Engine, volume: CachedVolume | None) -> list[dict[str, Tensor]]:  # type: ignore[override]
        if volume is None:
            return []
        if self.network is None:
            raise InputError('validate::evaluator needs a network. Give it "network": "$@method.teacher".')
        prediction, class_count = predict_volume(volume, self.inferer, self.network), self.inferer.anatomy.num_classes
        classes = prediction.pad_to_grid(prediction.classes, volume.labels.shape)
        classes[(volume.labels == IGNORE_INDEX) | np.isin(classes, volume.unannotated_classes)] = 0
        labels = np.where(volume.labels == IGNORE_INDEX, 0, volume.labels)
        if (dice := compute_mean_dice(classes, labels, class_count)) is not None:
            self._scores.append(dice)
        masks = {"pred": classes, "label": labels} if self._needs_one_hot_output else {}
        return [{name: one_hot(torch.tensor(mask)[None], class_count, dim=0) for name, mask in masks.items()}]

    def _aggregate_scores(self) -> None:
        state: Any = self.state
        if scores := list(chain(*distributed.gather_from_all_ranks(self._scores))):
            state.metrics[KEY_METRIC] = dice = float(np.mean(scores))
            if dice > state.best_metric:
                state.best_metric, state.best_metric_epoch = dice, state.epoch


class Validation:
    """A training handler that validates the teacher, and keeps a copy of its best weights.

    Args:
        validator: the engine to run.
        validation_count: the maximum number of validations. They are evenly spaced, and the last one ends the run.
    """

    checkpoint_key = "validation"

    def __init__(self, validator: Validator, validation_count: int = 8) -> None:
        self.validator, self.validation_count = validator, validation_count
        self.completed_count, self.last_step = 0, 0  # at the last validation
        self.dice: float | None = None
        self.best_dice: float | None = None
        self.best_weights: dict[str, Tensor] | None = None

    def attach(self, trainer: Trainer) -> None:
        """Run after each iteration of `trainer`, and give `trainer` to the validation handlers that need it."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self)
        for handler in self.validator.handlers:
            if hasattr(handler, "set_trainer"):  # a reference to the trainer in a config would be circular
                handler.set_trainer(trainer)

    def __call__(self, trainer: Trainer) -> None:
        due_count = int(trainer.progress * self.validation_count)
        if trainer.progress < 1 and (
            due_count <= self.completed_count or trainer.counters.steps < self.last_step + _MIN_STEP_INTERVAL
        ):
            return
        self.completed_count, self.last_step = due_count, trainer.counters.steps
        self.dice = self.validator.score_network(trainer.method.teacher, trainer.state.epoch)
        trainer.state.metrics |= self.validator.state.metrics
        if self.dice is not None and self.dice >= (self.best_dice or 0):
            self.best_dice, self.best_weights = self.dice, copy_weights_to_cpu(trainer.method.teacher)

    def state_dict(self) -> dict[str, Any]:
        """Return the state under the keys of the checkpoint format."""
        return {
            "done": self.completed_count,
            "step": self.last_step,
            "dice": self.dice,
            "best_dice": self.best_dice,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completed_count, self.last_step, self.dice = state["done"], state["step"], state["dice"]
        self.best_dice, self.best_weights = state["best_dice"], state["best_weights"]
