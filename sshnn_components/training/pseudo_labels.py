"""The teacher's pseudo-labels for whole unlabelled volumes, and the selection of the most reliable ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import nn

from sshnn_components import distributed
from sshnn_components.datasets.cache import CachedVolume
from sshnn_components.inference.inferer import HeartInferer
from sshnn_components.inference.prediction import Prediction
from sshnn_components.networks.layout import get_spatial_dims
from sshnn_components.training.samples import PseudoLabelledVolume


def predict_volume(volume: CachedVolume, inferer: HeartInferer, network: nn.Module) -> Prediction:
    """Run `inferer` with `network` on the (Z, H, W) images of a cached `volume`."""
    images = torch.tensor(volume.images[None], device=next(network.parameters()).device)
    return next(inferer.predict_frames(images, network))


def generate_pseudo_labels(
    volumes: Sequence[CachedVolume],
    teacher: nn.Module,
    inferer: HeartInferer,
    keep_fraction: float,
    skip_base: bool = False,
) -> list[PseudoLabelledVolume]:
    """Pseudo-label `volumes`, and return the samples of lowest estimated error, in ascending order of it.

    Args:
        volumes: the unlabelled volumes, which are sharded across ranks.
        teacher: a 2D network gives one sample per slice, and a 3D network one per volume.
        inferer: runs `teacher`.
        keep_fraction: the fraction of the samples to keep.
        skip_base: omit the basal slices of short-axis stacks.
    """
    shards = distributed.map_across_ranks(
        lambda shard: [list(_label_volume(volume, teacher, inferer, skip_base)) for volume in shard], volumes
    )
    ranked = [
        (estimated_error, replace(sample, volume=volume))  # a volume from another rank refers to that rank's cache
        for volume, samples in zip(volumes, chain(*shards), strict=True)
        for estimated_error, sample in samples
    ]
    ranked.sort(key=lambda entry: entry[0])
    return [sample for _, sample in ranked[: int(np.ceil(keep_fraction * len(ranked)))]]


def _label_volume(
    volume: CachedVolume, teacher: nn.Module, inferer: HeartInferer, skip_base: bool
) -> Iterator[tuple[float, PseudoLabelledVolume]]:
    """Yield each sample with its estimated error. Empty samples are omitted, since they are often false negatives."""
    prediction = predict_volume(volume, inferer, teacher)
    labels = prediction.pad_to_grid(prediction.classes, volume.images.shape)
    error_probabilities = prediction.pad_to_grid(
        1 - prediction.probabilities.amax(dim=1).half().cpu().numpy(), labels.shape
    )
    if get_spatial_dims(teacher) == 3:
        spans = [slice(0, len(labels))] if labels.any() else []
    else:
        slice_indices = find_non_basal_slices(labels) if skip_base else np.flatnonzero(labels.any(axis=(1, 2)))
        spans = [slice(slice_index, slice_index + 1) for slice_index in slice_indices.tolist()]
    for span in spans:
        foreground_indices = np.argwhere(labels[span])
        estimated_error = (
            error_probabilities[span].sum(dtype=np.float32) / len(foreground_indices) + prediction.raw_uncertainty
        )
        yield (
            float(estimated_error),
            PseudoLabelledVolume(
                volume,
                span.start,
                labels[span].copy(),
                error_probabilities[span].copy(),
                tuple(foreground_indices.mean(axis=0)),
            ),
        )


def find_non_basal_slices(labels: np.ndarray) -> np.ndarray:
    """Return the indices of the non-empty slices of (Z, H, W) short-axis `labels`, without the basal ones.

    The base is the end with the larger area. It extends to the first slice that has every class that at least half of
    the non-empty slices have.
    """
    class_count = int(labels.max()) + 1
    areas = np.array([np.bincount(slice_labels.ravel(), minlength=class_count)[1:] for slice_labels in labels])
    foreground_indices = np.flatnonzero(areas.any(axis=1))
    is_common_class = np.count_nonzero(areas, axis=0) >= len(foreground_indices) / 2
    complete_indices = foreground_indices[areas[foreground_indices][:, is_common_class].all(axis=1)]
    if len(complete_indices) < 3:  # too few to distinguish base from apex
        return foreground_indices
    first_index, last_index = complete_indices[[0, -1]]
    return (
        foreground_indices[foreground_indices > first_index]
        if areas[first_index].sum() > areas[last_index].sum()
        else foreground_indices[foreground_indices < last_index]
    )
