"""The bundles' MONAI inferer, for 2D and 3D networks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer
from torch import Tensor, nn

from sshnn_components.anatomy import Anatomy
from sshnn_components.devices import has_bfloat16
from sshnn_components.errors import InputError, check_choice
from sshnn_components.inference.cine import CineRefiner
from sshnn_components.inference.metadata import attach_metadata, strip_metadata
from sshnn_components.inference.prediction import Prediction, clean_prediction
from sshnn_components.inference.roi import RoiLocator
from sshnn_components.inference.tta import (
    DIHEDRAL_TRANSFORMS,
    MAX_BATCH_VOXELS,
    MIRROR_TRANSFORMS,
    Network,
    TTAPredictor,
    TTATransform,
    find_canonical_orientation,
)
from sshnn_components.networks.folding import optimize_for_inference

_MIN_CINE_FRAME_COUNT = 5  # with fewer frames, a fast pass saves too little


@dataclass(eq=False)
class HeartInferer(Inferer):
    """Locates the heart once per scan, and segments every frame in a region of interest (ROI) around it.

    It averages test-time augmentations (TTA), and removes the spurious components of single-component structures.
    The ROI is enlarged whenever a structure reaches its border. TTA starts from a canonical orientation of the scan,
    so that its flips and quarter turns get the same mask. With `mirror_tta`, that holds for its mirror image only.

    Args:
        anatomy: the structures that the network segments.
        views: the number of TTA passes. More than 1 needs a network that was trained with the same transforms.
        min_roi_size: the ROI's minimum height and width in pixels. None or 0 segments whole images.
        tta_early_stop_tolerance: stop TTA of a slice after 2 or 4 passes if the total variation distance between their
            two halves is below this fraction of the mean foreground area per slice. Stop after one pass if no pixel's
            foreground probability exceeds 0.02. 0 disables early stopping.
        mirror_tta: use mirroring and zoom for TTA, and no rotation.
        runner: calls the network in each pass, such as MONAI's `SlidingWindowInferer`. Default: `SimpleInferer`.
        bfloat16: run the network under bfloat16 autocast. Default: if the device supports it natively.
        fast_zoom: for a 2D network, the scale at which the heart is located, and at which a cine's frames get one pass.
            Only its measured frames then get full resolution and TTA: see `CineRefiner`. None treats all frames alike.
    """

    anatomy: Anatomy
    views: int = 1
    min_roi_size: int | None = None
    tta_early_stop_tolerance: float = 0.0
    mirror_tta: bool = False
    runner: Inferer | None = None
    bfloat16: bool | None = None
    fast_zoom: float | None = None

    def __post_init__(self) -> None:
        check_choice("views", self.views, range(1, 1 + len(self._available_transforms)))
        if self.fast_zoom is not None and not 0 < self.fast_zoom <= 1:
            raise InputError(f"inferer::fast_zoom must be above 0 and at most 1, got {self.fast_zoom}.")

    @classmethod
    def from_inferer(cls, inferer: Inferer, anatomy: Anatomy) -> "HeartInferer":
        """Return `inferer` if it is a `HeartInferer`, and otherwise one that has it as its `runner`."""
        return inferer if isinstance(inferer, cls) else cls(anatomy, runner=inferer)

    @property
    def fingerprint_settings(self) -> dict[str, object]:
        return {
            "tta_count": self.views,
            "min_roi_size": self.min_roi_size,
            "tta_early_stop_tolerance": self.tta_early_stop_tolerance,
            "mirror_tta": self.mirror_tta,
            "runner": self.runner,
            "bfloat16": self.bfloat16,
            "fast_zoom": self.fast_zoom,
        }

    @property
    def _available_transforms(self) -> list[TTATransform]:
        return MIRROR_TRANSFORMS if self.mirror_tta else DIHEDRAL_TRANSFORMS

    @property
    def _transforms(self) -> list[TTATransform]:
        return self._available_transforms[: self.views]

    def __call__(self, inputs: Tensor, network: Network) -> Tensor:  # type: ignore[override]
        """Return class probabilities, with the metadata of `inputs` if that is a `MetaTensor`.

        Args:
            inputs: (B, T, Z, H, W) images on the working grid, with one channel per frame.
            network: maps slices or volumes to logits. A module is not modified: a copy in evaluation mode is run.

        Returns:
            (B, T·C, Z, H, W), where channel t·C + c is class c of frame t.
        """
        if inputs.ndim != 5:
            raise InputError(f"inputs must have shape (batch, frames, Z, H, W), got {tuple(inputs.shape)}.")
        if isinstance(network, nn.Module):
            network = optimize_for_inference(network)
        batch_size, frame_count, *spatial_size = inputs.shape
        output = torch.empty(batch_size, frame_count, self.anatomy.num_classes, *spatial_size, device=inputs.device)
        for batch_index, frames in enumerate(strip_metadata(inputs)):
            for frame_index, prediction in enumerate(self.predict_frames(frames, network)):
                prediction.write_probabilities(output[batch_index, frame_index])
        output = output.flatten(1, 2)
        return attach_metadata(output, inputs, {}) if isinstance(inputs, MetaTensor) else output

    def predict_frames(
        self, frames: Tensor, network: Network, key_frames: Collection[int] = ()
    ) -> Iterator[Prediction]:
        """Yield a `Prediction` for each of one scan's (T, Z, H, W) `frames`.

        `key_frames` are the indices of frames that will be measured, besides those of extreme volume. Without
        `fast_zoom`, memory is independent of T.
        """
        orientation = (
            find_canonical_orientation(frames[0], self.mirror_tta)
            if self.views > 1 or self.mirror_tta
            else TTATransform()
        )
        bfloat16 = has_bfloat16(frames.device) if self.bfloat16 is None else self.bfloat16
        predictor = TTAPredictor(network, self.runner or SimpleInferer(), orientation, bfloat16)
        fast_zoom = self.fast_zoom if predictor.spatial_dims == 2 else None
        roi = tuple(slice(0, size) for size in frames.shape[2:])
        locator = RoiLocator(predictor, roi, self.min_roi_size or 0)
        # Localisation costs a 3D network one full pass, which saves time only with TTA on a large image.
        if self.min_roi_size and (
            predictor.spatial_dims == 2 or (self.views > 1 and frames[0, 0].numel() > 3 * self.min_roi_size**2)
        ):
            zoom = fast_zoom or min(transform.zoom for transform in self._transforms)
            roi = locator.locate_heart(frames[0], zoom, self.anatomy)
        average_passes = partial(
            predictor.average_passes, transforms=self._transforms, tolerance=self.tta_early_stop_tolerance
        )
        if fast_zoom and len(frames) >= _MIN_CINE_FRAME_COUNT:
            refiner = CineRefiner(predictor, locator, self.anatomy, fast_zoom, average_passes)
            yield from refiner.predict_frames(frames, roi, [index for index in key_frames if index < len(frames)])
            return
        for chunk in frames.split(max(1, MAX_BATCH_VOXELS // frames[0, :, roi[0], roi[1]].numel())):
            while True:
                cropped = chunk[:, :, *roi]
                predictions = [
                    clean_prediction(probabilities, frame, roi, self.anatomy)
                    for probabilities, frame in zip(average_passes(cropped), cropped, strict=True)
                ]
                if (enlarged_roi := locator.enlarge_if_cropping(roi, predictions)) == roi:
                    break
                roi = enlarged_roi
            yield from predictions
