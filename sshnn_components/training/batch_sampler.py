"""Sampling the indices of each step."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from sshnn_components import distributed
from sshnn_components.training.batches import Batch, BatchBuilder
from sshnn_components.training.samples import SampleSource


@lru_cache(maxsize=8)
def _get_epoch_order(item_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(item_count)


def get_epoch_indices(item_count: int, seed: int, start: int, length: int) -> list[int]:
    """Return `length` indices from position `start` of consecutive epochs of `item_count` items, shuffled by `seed`."""
    return [
        int(_get_epoch_order(item_count, seed, position // item_count)[position % item_count])
        for position in range(start, start + length)
    ]


@dataclass
class BatchSampler:
    """Samples `labelled` in shuffled epochs, sharded across ranks, and `unlabelled` with replacement."""

    labelled: SampleSource
    unlabelled: SampleSource
    batches: BatchBuilder
    seed: int
    labelled_sample_count: int = 0  # labelled samples so far

    def sample_batches(self, unlabelled_count: int, progress: float) -> tuple[Batch, Batch | None]:
        """Return the labelled and the unlabelled batch of the step at `progress`.

        The second has `unlabelled_count` samples, or is None without any. The first has the rest of the batch size.
        """
        builder, unlabelled_count = self.batches.resolve_crop(progress), unlabelled_count if len(self.unlabelled) else 0
        labelled_count = builder.labelled_batch_size + builder.unlabelled_batch_size - unlabelled_count
        indices = get_epoch_indices(
            len(self.labelled),
            self.seed,
            self.labelled_sample_count + labelled_count * distributed.get_rank(),
            labelled_count,
        )
        self.labelled_sample_count += labelled_count * distributed.get_world_size()
        labelled_batch = builder.build_batch(self.labelled, builder.oversample_missing_classes(self.labelled, indices))
        if not unlabelled_count:
            return labelled_batch, None
        unlabelled_indices = torch.randint(len(self.unlabelled), (unlabelled_count,)).tolist()
        return labelled_batch, builder.apply_cutmix(builder.build_batch(self.unlabelled, unlabelled_indices))
