"""Test-time augmentation (TTA): run a network on flipped, transposed or resized images, and invert the transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from monai.inferers import Inferer
from torch import Tensor
from torch.nn import functional as F

from sshnn_components.devices import get_autocast_context
from sshnn_components.inference.prediction import NOISE_FLOOR
from sshnn_components.networks.layout import count_context_slices, get_spatial_dims

Network = Callable[[Tensor], Tensor]

SIZE_DIVISOR = 32  # for a network without a `size_divisor` attribute
MAX_BATCH_VOXELS = 24 * 128 * 128
_AREA_OFFSET = 100  # pixels added to the foreground area, so that TTA also stops early in a nearly empty frame


class TTATransform(NamedTuple):
    """One invertible augmentation: resize by `zoom`, flip `flip_dims`, then transpose the last two dimensions."""

    flip_dims: tuple[int, ...] = ()
    transpose: bool = False
    zoom: float = 1.0

    def apply_orientation(self, maps: Tensor) -> Tensor:
        """Flip and transpose the last two dimensions of `maps`."""
        maps = maps.flip(self.flip_dims) if self.flip_dims else maps
        return maps.mT.contiguous() if self.transpose else maps

    def invert_orientation(self, maps: Tensor) -> Tensor:
        """Invert `apply_orientation`."""
        maps = maps.mT if self.transpose else maps
        return maps.flip(self.flip_dims) if self.flip_dims else maps


#: For a network trained on all orientations. Each transform differs as much as possible from the preceding ones.
DIHEDRAL_TRANSFORMS = [
    TTATransform(),
    TTATransform((-2, -1), transpose=True),
    TTATransform((-2,), transpose=True),
    TTATransform((-1,)),
    TTATransform((-2, -1)),
    TTATransform(transpose=True),
    TTATransform((-1,), transpose=True),
    TTATransform((-2,)),
]
#: For a network trained on mirrored images, but not on rotated ones.
MIRROR_TRANSFORMS = [
    TTATransform(),
    TTATransform((-1,)),
    TTATransform(zoom=0.8),
    TTATransform((-1,), zoom=1.2),
    TTATransform((-1,), zoom=0.8),
    TTATransform(zoom=1.2),
]


def find_canonical_orientation(frame: Tensor, mirror_only: bool) -> TTATransform:
    """Return the transform that maps a (Z, H, W) `frame` and all its flips and quarter turns to the same image.

    That image has its intensity centroid above and left of the centre, and further from it along the rows' axis.
    With `mirror_only`, only the last dimension is flipped.
    """
    projection = frame.sum(dim=0, dtype=torch.float32).cpu().double()
    row_moment, column_moment = (
        float(sums @ (torch.arange(len(sums)).double() - (len(sums) - 1) / 2))
        for sums in (projection.sum(dim=1), projection.sum(dim=0))
    )
    if mirror_only:
        return TTATransform((-1,) * (column_moment > 0))
    return TTATransform((-2,) * (row_moment > 0) + (-1,) * (column_moment > 0), abs(row_moment) < abs(column_moment))


def resize_samples(samples: Tensor, spatial_size: Sequence[int]) -> Tensor:
    """Interpolate (N, C, *spatial) `samples` linearly to `spatial_size`."""
    return F.interpolate(samples.float(), spatial_size, mode="trilinear" if len(spatial_size) == 3 else "bilinear")


def zoom_samples(samples: Tensor, zoom: float) -> Tensor:
    """Resize (N, C, *spatial) `samples` by the factor `zoom` along every spatial dimension."""
    if zoom == 1:
        return samples
    return resize_samples(samples, [max(1, round(zoom * size)) for size in samples.shape[2:]])


@dataclass(frozen=True)
class TTAPredictor:
    """Runs a 2D or 3D network under one `TTATransform` at a time.

    Args:
        network: maps (N, channels, *spatial) images to (N, C, *spatial) logits.
        runner: the MONAI inferer that calls `network` on each batch.
        orientation: is applied before every transform, and inverted after it.
        bfloat16: run `network` under bfloat16 autocast.
    """

    network: Network
    runner: Inferer
    orientation: TTATransform
    bfloat16: bool

    @cached_property
    def spatial_dims(self) -> int:
        return get_spatial_dims(self.network)

    @cached_property
    def context_slice_count(self) -> int:
        return count_context_slices(self.network)

    @property
    def size_divisor(self) -> int:
        """The number of which every spatial size of the network's input must be a multiple."""
        return getattr(self.network, "size_divisor", SIZE_DIVISOR)

    def make_samples(self, frames: Tensor) -> Tensor:
        """Convert (T, Z, H, W) `frames` to (T, 1, Z, H, W) volumes, or to (T·Z, channels, H, W) adjacent slices."""
        if self.spatial_dims == 3:
            return frames.unsqueeze(1)
        if not self.context_slice_count:
            return frames.unsqueeze(2).flatten(0, 1)
        offsets = torch.arange(-self.context_slice_count, self.context_slice_count + 1)
        slice_indices = torch.arange(frames.shape[1])[:, None] + offsets
        return frames[:, slice_indices.clamp(0, frames.shape[1] - 1)].flatten(0, 1)

    def group_by_frame(self, maps: Tensor, frame_count: int) -> Tensor:
        """Reshape (N, C, *spatial) `maps`, in the sample order of `make_samples`, to (T, Z, C, H, W)."""
        return maps.transpose(1, 2) if self.spatial_dims == 3 else maps.unflatten(0, (frame_count, -1))

    @torch.no_grad()
    def predict_probabilities(self, samples: Tensor, transform: TTATransform) -> Tensor:
        """Return the (N, C, *spatial) softmax of (N, channels, *spatial) `samples`, with `transform` inverted."""
        if transform.zoom != 1:
            zoomed = self.predict_probabilities(zoom_samples(samples, transform.zoom), transform._replace(zoom=1))
            return resize_samples(zoomed, samples.shape[2:])
        samples = self.orientation.apply_orientation(samples)
        padding, unpadded_box = list[int](), [slice(None), slice(None)]
        for size in samples.shape[2:]:
            total = -size % self.size_divisor
            # A volume may be cropped tightly. Symmetric padding centres the heart, as in the training crops.
            leading = total // 2 if self.spatial_dims == 3 else 0
            padding[:0] = leading, total - leading
            unpadded_box.append(slice(leading, leading + size))
        padded = F.pad(samples, padding)
        outputs = []
        for batch in padded.split(max(1, MAX_BATCH_VOXELS // padded[0].numel())):
            with get_autocast_context(batch.device, self.bfloat16):
                logits = self.runner(transform.apply_orientation(batch).float(), self.network)
            outputs.append(transform.invert_orientation(logits.float().softmax(dim=1))[tuple(unpadded_box)])
        return self.orientation.invert_orientation(torch.cat(outputs) if len(outputs) > 1 else outputs[0]).contiguous()

    def average_passes(self, frames: Tensor, transforms: Sequence[TTATransform], tolerance: float) -> Tensor:
        """Return the (T, Z, C, H, W) mean probabilities of (T, Z, H, W) `frames` under `transforms`.

        The number of passes doubles in each round. If `tolerance` is not 0, a sample stops after the first pass if it
        has no foreground. It stops later if a round differs from the earlier ones, in total variation distance, by
        less than `tolerance` times its frame's mean foreground area per sample.
        """
        samples = self.make_samples(frames)
        mean, pass_count = self.predict_probabilities(samples, transforms[0]), 1
        indices = torch.arange(len(samples), device=samples.device)
        max_distances = torch.zeros(len(samples), device=samples.device)
        if tolerance and len(transforms) > 1:
            foreground = (1 - mean[:, 0]).flatten(1)
            areas = foreground.sum(dim=1).view(len(frames), -1)
            max_distances = tolerance * (areas.mean(dim=1) + _AREA_OFFSET).repeat_interleave(areas.shape[1])
            indices = indices[foreground.amax(dim=1) > NOISE_FLOOR]
        while len(indices) and (added := transforms[pass_count : 2 * pass_count]):
            selected = samples[indices]
            difference = self.predict_probabilities(selected, added[0])
            for transform in added[1:]:
                difference += self.predict_probabilities(selected, transform)
            difference.div_(len(added)).sub_(mean[indices])
            pass_count += len(added)
            mean.index_add_(0, indices, difference, alpha=len(added) / pass_count)
            indices = indices[difference.abs_().flatten(1).sum(dim=1) / 2 >= max_distances[indices]]
        return self.group_by_frame(mean, len(frames))
