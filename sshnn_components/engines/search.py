"""SSHNN's two-level search."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from sshnn_components.datasets.training_dataset import VolumePool
from sshnn_components.engines.trainer import OptimiserFactory, Trainer
from sshnn_components.errors import InputError
from sshnn_components.networks import SSHNN
from sshnn_components.networks.layout import count_context_slices
from sshnn_components.training.time_cost import TimeCost


class SearchTrainer(Trainer):
    """Each step updates the weights w on one half of the patients, and then α and γ on the other.

    The branch gates of a supernet with `prune_grid` are trained with α.

    Args:
        alpha_optimiser: creates the optimiser of α. That of γ comes from `optimiser`, like that of w.
        warmup: the fraction of the run for which α is frozen and γ trains with w.
        time_cost: a penalty on the time of operations and branches. None searches for accuracy alone.
        trainer_arguments: passed to `Trainer`.
    """

    def __init__(
        self,
        alpha_optimiser: OptimiserFactory,
        warmup: float = 0.25,
        time_cost: TimeCost | None = None,
        **trainer_arguments: Any,
    ) -> None:
        super().__init__(**trainer_arguments)
        self.make_alpha_optimiser, self.warmup, self.time_cost = alpha_optimiser, warmup, time_cost

    def set_up(self) -> None:
        """Set up as `Trainer` does, and measure the nodes' and operations' times if there is a `time_cost`."""
        super().set_up()
        if self.time_cost:
            image_size = self.batches.crop or self.dataset.grid.size
            batch_size = self.batches.labelled_batch_size + self.batches.unlabelled_batch_size
            images = torch.rand(
                batch_size, 2 * count_context_slices(self._supernet) + 1, image_size, image_size, device=self.device
            )
            self.time_cost.measure_times(self._supernet, images, self._run_network)

    @property
    def _supernet(self) -> SSHNN:
        network = self.method.student
        if not (isinstance(network, SSHNN) and isinstance(network.alpha, nn.Parameter)):
            raise InputError("A search needs SSHNN without a genotype as network_def. Train others with camus_retrain.")
        return network

    def _get_stateful_components(self) -> dict[str, Any]:
        return super()._get_stateful_components() | ({"time_cost": self.time_cost} if self.time_cost else {})

    def _get_pools(self) -> list[VolumePool]:
        return self.dataset.pool.split_in_half(self.dataset.seed)

    def _make_optimisers(self) -> dict[str, Any]:
        network = self._supernet
        choices = [cast(nn.Parameter, network.alpha), *network.get_gate_parameters()]
        architecture = {*choices, *network.get_fusion_parameters()}
        return {
            "weights": self.make_optimiser([p for p in network.parameters() if p not in architecture]),
            "gamma": self.make_optimiser(network.get_fusion_parameters()),
            "alpha": self.make_alpha_optimiser(choices),
        }

    def _run_step(self) -> dict[str, Tensor]:
        weight_sampler, architecture_sampler = self.samplers
        if self.progress < self.warmup:
            return self._update_parameters(weight_sampler, "weights", "gamma")
        losses = self._update_parameters(weight_sampler, "weights")
        if self.time_cost:
            self.time_cost(self._supernet).backward()  # the batch's gradient is added to this one
        return losses | {"architecture": self._update_parameters(architecture_sampler, "alpha", "gamma")["loss"]}
