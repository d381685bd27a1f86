"""The samples of which batches are made: the slices of some volumes, or the whole volumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.datasets.cache import CachedVolume
from sshnn_components.datasets.partial_labels import list_classes
from sshnn_components.masks import compute_bounding_box

Layers = dict[str, Any]  # by name, arrays or tensors of (channels, *spatial)


@dataclass(frozen=True)
class PseudoLabelledVolume:
    """Consecutive slices of an unlabelled volume, with the teacher's pseudo-labels."""

    volume: CachedVolume
    first_slice_index: int
    labels: np.ndarray  # (Z, H, W)
    error_probabilities: np.ndarray  # 1 − the teacher's probability, so that zero padding is certain background
    centre: tuple[float, ...]

    @property
    def slice_count(self) -> int:
        return len(self.labels)

    @property
    def layers(self) -> dict[str, np.ndarray]:
        return {"image": self.volume.images, "label": self.labels, "error": self.error_probabilities}


@dataclass(frozen=True)
class Sample:
    """A slice or a volume, before cropping and augmentation."""

    layers: Layers
    centre: tuple[float, ...] | None  # of the heart, if that is known
    unannotated_classes: tuple[int, ...] = ()
    extent: tuple[int, ...] = (0,)  # of a volume's heart, in voxels


class SampleSource:
    """Indexes the samples of `volumes`. They are kept on a GPU if they need under a quarter of its free memory.

    Args:
        volumes: labelled, unlabelled or pseudo-labelled volumes.
        device: the training device.
        spatial_dims: 2 makes each slice a sample, and 3 each volume.
        context: the number of neighbouring slices on each side of an image. The end slices are replicated.
    """

    def __init__(
        self,
        volumes: Sequence[CachedVolume | PseudoLabelledVolume],
        device: torch.device,
        spatial_dims: int = 2,
        context: int = 0,
    ) -> None:
        self.volumes, self.device, self.spatial_dims, self.context = volumes, device, spatial_dims, context
        self.starts = np.cumsum([0, *(volume.slice_count if spatial_dims == 2 else 1 for volume in volumes)])

    def replace_volumes(self, volumes: Sequence[CachedVolume | PseudoLabelledVolume]) -> "SampleSource":
        """Return the samples of `volumes`, with the same device, dimensions and context."""
        return SampleSource(volumes, self.device, self.spatial_dims, self.context)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Sample:
        volume_index = int(np.searchsorted(self.starts, index, "right")) - 1
        volume, slice_index = self.volumes[volume_index], int(index - self.starts[volume_index])
        layers: Layers = self._device_layers[volume_index] if self._device_layers else volume.layers
        unannotated_classes = volume.unannotated_classes if isinstance(volume, CachedVolume) else ()
        if self.spatial_dims == 3:
            batched = {name: layer[None] for name, layer in layers.items()}
            box = self._boxes[volume_index]
            centre = tuple((span.start + span.stop) / 2 for span in box) if box else None
            return Sample(
                batched, centre, unannotated_classes, tuple(span.stop - span.start for span in box or [slice(0, 0)])
            )
        images = layers["image"]
        centre_index = slice_index + (volume.first_slice_index if isinstance(volume, PseudoLabelledVolume) else 0)
        neighbours = [
            images[min(max(centre_index + offset, 0), len(images) - 1)]
            for offset in range(-self.context, self.context + 1)
        ]
        image = torch.stack(neighbours) if self._device_layers else np.stack(neighbours)
        sliced = {name: layer[slice_index, None] for name, layer in layers.items() if name != "image"}
        return Sample({"image": image, **sliced}, volume.centre and volume.centre[1:], unannotated_classes)

    @cached_property
    def _boxes(self) -> list[tuple[slice, ...]]:
        """The bounding box of each volume's structures. It is empty without a label."""
        labels = (volume.layers.get("label", np.zeros(1)) for volume in self.volumes)
        return [compute_bounding_box((label > 0) & (label < IGNORE_INDEX)) for label in labels]

    @cached_property
    def has_unannotated_voxels(self) -> bool:
        return any(volume.labels.max() == IGNORE_INDEX for volume in self.volumes)

    @cached_property
    def missing_class_indices(self) -> list[int]:
        """The indices of the samples with fewer classes than the maximum. All volumes must have labels."""
        labels = (label for v in self.volumes for label in (v.labels if self.spatial_dims == 2 else [v.labels]))
        counts = [len(list_classes(label)) if label.max() < IGNORE_INDEX else -1 for label in labels]
        return [index for index, count in enumerate(counts) if 0 <= count < max(counts)]

    @cached_property
    def _device_layers(self) -> list[Layers]:
        if self.device.type == "cpu":
            return []
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else math.inf
        layers = [volume.layers for volume in self.volumes]
        # The pseudo-labelled slices of one volume have the same image array.
        arrays = {(a.ctypes.data, a.shape): a for volume_layers in layers for a in volume_layers.values()}
        if sum(array.nbytes for array in arrays.values()) > free_bytes / 4:
            return []
        tensors = {key: torch.tensor(array, device=self.device) for key, array in arrays.items()}
        return [
            {name: tensors[a.ctypes.data, a.shape] for name, a in volume_layers.items()} for volume_layers in layers
        ]
