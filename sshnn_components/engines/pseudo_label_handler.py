"""The handler that regenerates pseudo-labels during a run."""

import copy
from typing import Any

import numpy as np
from ignite.engine import Events
from torch import Tensor

from sshnn_components import distributed
from sshnn_components.datasets.training_dataset import sample_volumes
from sshnn_components.engines.trainer import Trainer
from sshnn_components.engines.validation import copy_weights_to_cpu
from sshnn_components.inference import HeartInferer
from sshnn_components.networks.layout import get_spatial_dims
from sshnn_components.training.pseudo_labels import generate_pseudo_labels
from sshnn_components.training.samples import PseudoLabelledVolume

_MIN_VOLUME_COUNT = 4


class PseudoLabelHandler:
    """In each round, the teacher segments unlabelled volumes, and the most certain results become pseudo-labels.

    Unlike labelling each warped crop, this uses whole volumes, test-time augmentation and 3D component filtering.

    Args:
        inferer: segments a volume with the teacher.
        rounds: the number of rounds.
        keep_fraction_range: the fraction of the segmented samples that is kept, in the first round and in the last.
        pseudo_label_ratio: the number of samples to segment per unlabelled sample that the student trains on in a
            round.
        skip_base: exclude the basal slices of short-axis stacks, where the teacher confuses the atrium with the RV and
            each round would reinforce that error.
    """

    checkpoint_key = "pseudo_labels"

    def __init__(
        self,
        inferer: HeartInferer,
        rounds: int = 5,
        keep_fraction_range: tuple[float, float] = (0.6, 0.9),
        pseudo_label_ratio: float = 0.2,
        skip_base: bool = False,
    ) -> None:
        self.inferer = inferer
        self.rounds = rounds
        self.keep_fraction_range = keep_fraction_range
        self.pseudo_label_ratio = pseudo_label_ratio
        self.skip_base = skip_base
        # The pseudo-labels are too large for a checkpoint. They are regenerated from these three.
        self.round, self.sample_count = -1, 0
        self.weights: dict[str, Tensor] = {}
        self._labelled_round = -1

    def attach(self, trainer: Trainer) -> None:
        """Run before each iteration of `trainer`."""
        trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Trainer) -> None:
        method, progress = trainer.method, trainer.progress
        if not (method.uses_unlabelled(progress) and trainer.dataset.pool.unlabelled and trainer.unlabelled_count):
            return
        round_length = (1 - method.unsupervised_start_progress) / self.rounds
        due_round = min(int((progress - method.unsupervised_start_progress) / round_length), self.rounds - 1)
        if due_round > self.round:
            image_count = trainer.counters.steps * trainer.unlabelled_count * distributed.get_world_size()
            self.round, self.weights = due_round, copy_weights_to_cpu(method.teacher)
            self.sample_count = (
                round(self.pseudo_label_ratio * round_length * image_count / progress) if progress else 0
            )
        if self._labelled_round != self.round:
            sampler = trainer.samplers[0]
            sampler.unlabelled = sampler.labelled.replace_volumes([])  # frees the last round's labels first
            sampler.unlabelled = sampler.labelled.replace_volumes(self._generate_pseudo_labels(trainer))
            self._labelled_round = self.round

    def _generate_pseudo_labels(self, trainer: Trainer) -> list[PseudoLabelledVolume]:
        teacher = copy.deepcopy(trainer.method.teacher)
        teacher.load_state_dict(self.weights)
        unlabelled, seed = trainer.dataset.pool.unlabelled, [trainer.dataset.seed, self.round]
        if get_spatial_dims(teacher) == 3:
            volumes = sample_volumes(unlabelled, 0, seed, max(self.sample_count, _MIN_VOLUME_COUNT))
        else:
            volumes = sample_volumes(unlabelled, self.sample_count, seed, _MIN_VOLUME_COUNT)
        keep_fraction = float(np.interp(self.round, [0, max(self.rounds - 1, 1)], self.keep_fraction_range))
        return generate_pseudo_labels(volumes, teacher, self.inferer, keep_fraction, self.skip_base)

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "slices": self.sample_count, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round, self.sample_count, self.weights = state["round"], state["slices"], state["weights"]
