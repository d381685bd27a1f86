"""Building batches: samples are cropped by index, and augmented together on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.errors import InputError, check_choice
from sshnn_components.training.cutmix import RandomCutMix
from sshnn_components.training.samples import Sample, SampleSource
from sshnn_components.transforms import RandomIntensity, RandomWarp


@dataclass(frozen=True)
class Batch:
    """Tensors in MONAI's shapes, with two or three spatial axes."""

    image: Tensor  # (N, channels, *spatial): the student's input
    weak_image: Tensor  # the teacher's input: `image` without intensity augmentation and CutMix
    label: Tensor | None = None  # (N, 1, *spatial) class indices: labels or pseudo-labels
    pseudo_label_confidence: Tensor | None = None  # (N, 1, *spatial): the teacher's probability of its pseudo-labels
    unannotated_classes: Sequence[tuple[int, ...]] = ()  # each sample's unannotated classes
    ignore_mask: Tensor | None = None  # (N, 1, *spatial): true for unannotated voxels, whose label is 0
    cutmix_mask: Tensor | None = None  # (N, 1, *spatial): true where `image` is from the previous sample


def _flip_slice_order(images: Tensor) -> Tensor:
    """Randomly reverse the neighbours of (N, neighbours, H, W) images, since a stack may start at either end."""
    return images.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(1))


@dataclass(frozen=True)
class BatchBuilder:
    """Crops and augments samples. All randomness comes from torch's generator.

    Args:
        labelled_batch_size, unlabelled_batch_size: the batch sizes. Until unlabelled samples are used, labelled ones
            replace them.
        warp, intensity: the geometric and the intensity augmentation.
        crop: the side of the square or cubic crop. None uses whole, square images.
        foreground_crop_fraction: the fraction of crops that are centred near the structures, for samples with labels.
        centre_jitter: the range of those crops' centres, as a fraction of `crop`. In 3D it grows with the heart's
            extent.
        labelled_view: "strong" or "weak": whether `intensity` applies to the student's labelled images.
        cavity_class: the class index that `warp` rescales, in images with labels or pseudo-labels.
        missing_class_sample_fraction: the fraction of labelled samples that come from the slices that lack a
            class, such as those beyond the base or the apex. They are rare, and only they show where a ventricle ends.
        small_until: the progress until which crops have about two thirds of the side, which halves a step's time.
        cutmix: mixes the student's unlabelled images with each other. None or False disables it.
    """

    labelled_batch_size: int
    unlabelled_batch_size: int
    warp: RandomWarp
    intensity: RandomIntensity
    crop: int | None = None
    foreground_crop_fraction: float = 0.8
    centre_jitter: float = 0.25
    labelled_view: str = "strong"
    cavity_class: int | None = None
    missing_class_sample_fraction: float = 0.0
    small_until: float = 0.0
    cutmix: RandomCutMix | None = None

    def __post_init__(self) -> None:
        check_choice("labelled_view", self.labelled_view, ("strong", "weak"))
        if self.labelled_batch_size < 1:
            raise InputError(f"batches::labelled_batch_size must be >= 1, got {self.labelled_batch_size}.")
        if self.unlabelled_batch_size < 0:
            raise InputError(f"batches::unlabelled_batch_size must be >= 0, got {self.unlabelled_batch_size}.")
        if (self.crop or 0) % 16:
            raise InputError(f"batches::crop must be a multiple of 16, got {self.crop}.")

    def resolve_crop(self, progress: float) -> "BatchBuilder":
        """Return a copy with the crop size at `progress`."""
        if not self.crop or progress >= self.small_until:
            return self
        return replace(self, crop=32 * round(self.crop / 48) or self.crop)  # networks take multiples of 32

    def oversample_missing_classes(self, labelled: SampleSource, indices: list[int]) -> list[int]:
        """Replace a random fraction of `indices` by those of samples in `labelled` that lack a class."""
        if not (self.missing_class_sample_fraction and labelled.missing_class_indices):
            return indices
        candidates = torch.tensor(labelled.missing_class_indices)
        replacements = candidates[torch.randint(len(candidates), (len(indices),))]
        return replacements.where(
            torch.rand(len(indices)) < self.missing_class_sample_fraction, torch.tensor(indices)
        ).tolist()

    def build_batch(self, samples: SampleSource, indices: Sequence[int]) -> Batch:
        """Return the augmented batch of the `samples` at `indices`."""
        selected = [samples[index] for index in indices]
        windows = [self._crop_sample(sample) for sample in selected]
        layers = {
            name: torch.stack([window[name] for window in windows]).to(samples.device).float() for name in windows[0]
        }
        image, label = layers.pop("image"), layers.get("label")
        image, input_size = _flip_slice_order(image) if samples.context else image, image.shape[-1]
        grid = self.warp.sample_grid(
            len(image), input_size, self.crop or input_size, samples.device, samples.spatial_dims
        )
        if self.cavity_class is not None and label is not None and samples.spatial_dims == 2:
            grid = self.warp.scale_cavity(grid, label[:, 0] == self.cavity_class)
        weak = self.warp.apply_grid(image, grid)
        if label is None:
            return Batch(self.intensity(weak), weak)
        warped_channels = self.warp.apply_grid(torch.cat([*layers.values()], 1), grid, "nearest")
        warped = dict(zip(layers, warped_channels.split(1, 1), strict=True))
        if "error" in warped:
            return Batch(self.intensity(weak), weak, warped["label"].long(), 1 - warped["error"])
        image = self.intensity(weak) if self.labelled_view == "strong" else weak
        label, unannotated_classes = warped["label"].long(), [sample.unannotated_classes for sample in selected]
        if not samples.has_unannotated_voxels:
            return Batch(image, weak, label, unannotated_classes=unannotated_classes)
        return Batch(
            image,
            weak,
            label.where(label != IGNORE_INDEX, 0),
            unannotated_classes=unannotated_classes,
            ignore_mask=label == IGNORE_INDEX,
        )

    def apply_cutmix(self, batch: Batch) -> Batch:
        """Return the unlabelled `batch` with its `image` mixed, and the mask that its targets must be mixed with."""
        if not self.cutmix:
            return batch
        mask = self.cutmix.sample_mask(batch.image)
        return replace(batch, image=self.cutmix.apply_mask(batch.image, mask), cutmix_mask=mask)

    def _crop_sample(self, sample: Sample) -> dict[str, Tensor]:
        """Crop the same random window from each layer of `sample`, with zero padding."""
        shape = np.array(sample.layers["image"].shape[1:])
        start, stop = np.zeros_like(shape), shape
        if self.crop is not None:
            random_value, *position = torch.rand(1 + len(shape)).tolist()
            if sample.centre is not None and random_value < self.foreground_crop_fraction:
                centre_range = np.maximum(self.crop * self.centre_jitter, np.subtract(sample.extent, 0.65 * self.crop))
                centre = sample.centre + (np.array(position) - 0.5) * centre_range
            else:
                centre = (0.15 + 0.7 * np.array(position)) * shape
            input_size = self.crop * 3 // 2  # a margin to rotate and zoom out
            start = centre.astype(int) - input_size // 2
            stop = start + input_size
        box = tuple(map(slice, start.clip(0), stop))
        padding = np.column_stack([-start, stop - shape]).clip(0)[::-1].ravel().tolist()
        cropped = {name: layer[:, *box] for name, layer in sample.layers.items()}
        return {
            name: F.pad(part if isinstance(part, Tensor) else torch.tensor(part), padding)
            for name, part in cropped.items()
        }
