"""The training engine."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.utils import ensure_tuple
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sshnn_components import devices, distributed, schedules
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.training_dataset import VolumePool
from sshnn_components.migrations.run import FORMAT
from sshnn_components.networks.layout import convert_to_channels_last, count_context_slices, get_spatial_dims
from sshnn_components.training import BatchBuilder
from sshnn_components.training.batch_sampler import BatchSampler
from sshnn_components.training.budget import Budget, TrainingCounters
from sshnn_components.training.samples import SampleSource
from sshnn_components.training.student_teacher import StudentTeacher, get_norm_statistics

OptimiserFactory = Callable[[list[nn.Parameter]], Optimizer | Sequence[Optimizer]]

_UNBOUNDED_EPOCHS = 10**6  # epochs, for a budget in minutes


class Trainer(Engine):
    """Trains a `StudentTeacher` until its budget is spent. Building one reads no data.

    Each step seeds the random generator from the seed and the step's number. So the random state is that
    number, and a resumed run repeats an unbroken one. Under `torchrun` each process draws a batch of its own, and
    all hold the same state after every step.

    It keeps Ignite's and MONAI's contracts, so their handlers work. An epoch has as many steps as one pass over the
    labelled images needs, and the last one ends with the budget. `state.output` is a list of one dict of losses, and
    `state.metrics` has the latest validation's. A handler that calls `terminate` ends the run as a finished one.

    Args:
        method, dataset, batches: the networks with their losses, the volumes, and the batch builder.
        inferer: runs a network on (N, C, *spatial) images.
        max_minutes, max_steps, max_epochs, max_cpu_minutes: the `Budget`.
        optimiser: makes one or several optimisers from a list of parameters.
        learning_rate: a function of progress, which scales each optimiser's initial rate.
        learning_rate_scale: a constant factor on that function.
        survey: a `PseudoLabelHandler`, to make pseudo-labels a volume at a time. Without one, the teacher labels each
            batch.
        bfloat16: train the networks in it. By default where the device computes in it.
        compile: arguments of `torch.compile` for the student. `{"mode": "reduce-overhead"}` gives CUDA graphs.
        train_handlers: objects with `attach(trainer)`. Checkpoints hold the `state_dict` of each that has one, under
            its `checkpoint_key`, or else its class name.
    """

    def __init__(
        self,
        method: StudentTeacher,
        dataset: TrainingDataset,
        batches: BatchBuilder,
        inferer: Callable[..., Tensor],
        optimiser: OptimiserFactory,
        learning_rate: Callable[[float], float] = schedules.compute_trapezoid,
        device: str | None = None,
        max_minutes: float | None = None,
        max_steps: int | None = None,
        max_epochs: float | None = None,
        max_cpu_minutes: float | None = None,
        survey: Any = None,
        bfloat16: bool | None = None,
        compile: dict[str, Any] | None = None,
        train_handlers: Sequence[Any] = (),
        learning_rate_scale: float = 1.0,
    ) -> None:
        super().__init__(lambda engine, _: [self._run_iteration()])
        self.method, self.dataset, self.batches, self.inferer = method, dataset, batches, inferer
        self.make_optimiser, self.learning_rate = optimiser, learning_rate
        self.learning_rate_scale = learning_rate_scale
        self.device = devices.select_device(device)
        self.bfloat16 = devices.has_bfloat16(self.device) if bfloat16 is None else bfloat16
        self.compile = compile
        self.budget = Budget(max_minutes, max_steps, max_epochs, max_cpu_minutes)
        self.counters, self.progress = TrainingCounters(), 0.0
        self.losses: dict[str, Tensor] = {}
        self.samplers: list[BatchSampler] = []
        self.optimisers: dict[str, tuple[Optimizer, ...]] = {}
        self.handlers = [get_handler for get_handler in (survey, *train_handlers) if get_handler]
        self.add_event_handler(Events.TERMINATE, lambda: setattr(self, "progress", 1.0))
        for get_handler in self.handlers:
            get_handler.attach(self)

    def get_handler[Handler](self, handler_type: type[Handler]) -> Handler | None:
        """Return the first handler that is a `handler_type`."""
        return next((handler for handler in self.handlers if isinstance(handler, handler_type)), None)

    def set_up(self) -> None:
        """Prepare the data and make the optimisers, ready for a checkpoint or for `fit`."""
        devices.tune_cpu()
        convert_to_channels_last(self.method.to(self.device)).train()
        template = SampleSource(
            [], self.device, get_spatial_dims(self.method.student), count_context_slices(self.method.student)
        )
        self.samplers = [
            BatchSampler(
                template.replace_volumes(pool.labelled),
                template.replace_volumes(pool.unlabelled),
                self.batches,
                self.dataset.seed,
            )
            for pool in self._get_pools()
        ]
        self.method.set_unsupervised_scale(len(self.dataset.split.labelled))
        self._epoch_images = sum(len(stream.labelled) for stream in self.samplers)
        self.optimisers = {name: ensure_tuple(created) for name, created in self._make_optimisers().items()}
        for group in self._get_parameter_groups(*self.optimisers):
            group["initial_lr"] = group["lr"]
        self._student: Any = self.method.student
        self._trained = list(self._student.parameters())
        self._statistics = get_norm_statistics(self._student)
        if distributed.get_world_size() > 1:
            self._student = DistributedDataParallel(self._student, broadcast_buffers=False)
        if self.compile is not None:
            self._student = torch.compile(self._student, **self.compile)

    def fit(self) -> None:
        """Train from the current step until the budget is spent. Call `set_up` first."""
        self._started = time.monotonic() - self.counters.seconds
        self._cpu_started = time.process_time() - self.counters.cpu_seconds
        if self.progress < 1:
            length = math.ceil(
                self._epoch_images
                / (self.batches.labelled_batch_size + self.batches.unlabelled_batch_size)
                / distributed.get_world_size()
            )
            epochs = math.ceil(self.budget.max_steps / length) if self.budget.max_steps else _UNBOUNDED_EPOCHS
            self.load_state_dict({"iteration": self.counters.steps, "epoch_length": length, "max_epochs": epochs})
            self.run()

    @property
    def unlabelled_count(self) -> int:
        """The unlabelled batch size, once unlabelled images are used."""
        return math.ceil(self.method.unsupervised_scale * self.batches.unlabelled_batch_size)

    def _get_pools(self) -> list[VolumePool]:
        return [self.dataset.pool]

    def _make_optimisers(self) -> dict[str, Any]:
        return {"weights": self.make_optimiser(list(self.method.student.parameters()))}

    def _run_step(self) -> dict[str, Tensor]:
        return self._update_parameters(self.samplers[0], "weights")

    def _run_iteration(self) -> dict[str, Tensor]:
        steps = self.counters.steps + 1
        torch.manual_seed(self.dataset.seed * 1_000_003 + steps * distributed.get_world_size() + distributed.get_rank())
        self.losses = self._run_step()
        labelled_image_count = sum(stream.labelled_sample_count for stream in self.samplers)
        counters = TrainingCounters(
            steps, time.monotonic() - self._started, labelled_image_count, time.process_time() - self._cpu_started
        )
        self.counters = distributed.broadcast_from_rank_zero(counters)  # all must stop at the same step
        self.progress = self.budget.compute_progress(self.counters, self._epoch_images)
        if self.progress >= 1:
            self.state.max_epochs = self.state.epoch
            self.terminate_epoch()
        return self.losses

    def _update_parameters(self, stream: BatchSampler, *names: str) -> dict[str, Tensor]:
        """One batch, one step of the named optimisers, and the teacher's update. No other parameter changes."""
        step, progress = self.counters.steps, self.progress
        unlabelled_count = self.unlabelled_count if self.method.uses_unlabelled(progress) else 0
        labelled, unlabelled = stream.sample_batches(unlabelled_count, progress)
        losses = self.method(labelled, unlabelled, step, progress, self._run_network)
        groups = self._get_parameter_groups(*names)
        parameters = [parameter for group in groups for parameter in group["params"]]
        losses["loss"].backward(
            inputs=parameters if distributed.get_world_size() == 1 else None
        )  # DDP waits for every gradient
        for group in groups:
            group["lr"] = group["initial_lr"] * (self.learning_rate_scale * self.learning_rate(progress))
        for name in names:
            for optimiser in self.optimisers[name]:
                optimiser.step()
        for parameter in self._trained:
            parameter.grad = None
        losses = {name: loss.detach() for name, loss in losses.items()}
        distributed.average_across_ranks([*losses.values(), *self._statistics])
        self.method.update_teacher(step, progress)
        return losses

    def _run_network(self, images: Tensor, network: nn.Module) -> Tensor:
        """Only the networks run in low precision: warps, losses and Muon need float32."""
        with devices.get_autocast_context(self.device, self.bfloat16):
            return self.inferer(images, self._student if network is self.method.student else network).float()

    def _get_parameter_groups(self, *names: str) -> list[dict[str, Any]]:
        return [group for name in names for optimiser in self.optimisers[name] for group in optimiser.param_groups]

    def _get_stateful_components(self) -> dict[str, Any]:
        parts = {f"{name} {i}": part for name, parts in self.optimisers.items() for i, part in enumerate(parts)}
        handlers = {
            getattr(handler, "checkpoint_key", type(handler).__name__): handler
            for handler in self.handlers
            if hasattr(handler, "state_dict")
        }
        return {"method": self.method} | parts | handlers

    def create_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint: all that resuming needs, as tensors and plain values."""
        position = {
            "clock": self.counters.to_dict(),
            "progress": self.progress,
            "drawn": [s.labelled_sample_count for s in self.samplers],
        }
        return (
            {"format": FORMAT}
            | position
            | {name: part.state_dict() for name, part in self._get_stateful_components().items()}
        )

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load a result of `create_checkpoint`, after `set_up`."""
        self.counters, self.progress = TrainingCounters.from_dict(checkpoint["clock"]), checkpoint["progress"]
        for stream, sample_count in zip(self.samplers, checkpoint["drawn"], strict=True):
            stream.labelled_sample_count = sample_count
        for name, part in self._get_stateful_components().items():
            part.load_state_dict(checkpoint[name])
