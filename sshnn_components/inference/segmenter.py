"""A trained model with its pre- and postprocessing, which segments scans and flags unreliable results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from torch import nn

from sshnn_components.anatomy import Anatomy
from sshnn_components.devices import select_device, tune_cpu
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError, find_cause
from sshnn_components.files import digest_files, digest_values, read_json
from sshnn_components.flags import Flag
from sshnn_components.inference.fingerprint import describe_layers, describe_settings
from sshnn_components.inference.inferer import HeartInferer
from sshnn_components.inference.mask_assessment import MaskAssessment
from sshnn_components.inference.metadata import (
    FileGeometry,
    attach_metadata,
    get_record,
    strip_metadata,
    to_channel_last,
)
from sshnn_components.inference.postprocessing import (
    RETURN_PROBABILITIES,
    ToFileGridd,
    ToLabelValuesd,
    accepts_prediction,
    convert_to_classes,
)
from sshnn_components.inference.prediction import Prediction
from sshnn_components.inference.preprocessing import LoadScand, ToWorkingGridd
from sshnn_components.inference.training_statistics import TrainingStatistics, compute_appearance_features
from sshnn_components.io import Scan
from sshnn_components.networks.folding import optimize_for_inference
from sshnn_components.protocols import ScanProtocol, ScanResult, create_protocol, flags
from sshnn_components.protocols.records import SliceUncertainties
from sshnn_components.transforms import Grid, GridMapping

DictionaryTransform = Callable[[dict[str, Any]], dict[str, Any]]

WEIGHTS_PATH = Path("models/model.pt")
TRAINING_STATISTICS_PATH = Path("models/reference.json")


def read_weights(bundle_root: Path) -> dict[str, torch.Tensor]:
    """Return the state dict under `bundle_root`, on the CPU. Raises `InputError` if it is missing or corrupt."""
    path = bundle_root / WEIGHTS_PATH
    if not path.is_file():
        raise InputError(
            f"There are no weights at {path}. Train some with\n"
            f"  python -m monai.bundle run --config_file {bundle_root / 'configs/train.json'} --dataset_dir DATA "
            "--output_dir runs/mine\nand then use the configs in runs/mine/configs."
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises several exception types for a corrupt file
        raise InputError(f"{path} is corrupt, or is not a plain state dict ({type(error).__name__}).") from error


@dataclass(frozen=True)
class Segmentation:
    """A scan's mask and flags.

    Args:
        classes: (X, Y, Z, T) class indices on the file's grid.
        grid_mapping: the mapping between the file's grid and the working grid.
        uncertainty: the mean of the frames' `Prediction.uncertainty`. None for a manually corrected mask.
        image_flags: the flags that depend only on the image.
        mask_flags: the flags that depend on the mask.
        view: an echo's view, as classified from the image.
        probabilities: (C, X, Y, Z, T) float32 class probabilities on the file's grid, if they were requested.
        slice_uncertainties: for each frame, the uncertainty of the ventricles' volumes in each slice.
    """

    classes: np.ndarray
    grid_mapping: GridMapping
    uncertainty: float | None
    image_flags: list[Flag]
    mask_flags: list[Flag]
    view: str | None = None
    probabilities: np.ndarray | None = None
    slice_uncertainties: list[SliceUncertainties] = field(default_factory=list)

    @property
    def flags(self) -> list[Flag]:
        return [*self.mask_flags, *self.image_flags]


@dataclass
class Segmenter:
    """Runs a bundle's `preprocessing`, `inferer` and `postprocessing` on one scan at a time.

    Frames are postprocessed one by one, so a clip's probabilities are never all in memory. It keeps no state between
    scans, and several threads may call it.

    Args:
        network: the architecture. Its weights are loaded on first use.
        anatomy: the structures that it segments.
        grid: the working grid.
        inferer: a `HeartInferer`. Any other MONAI inferer becomes the `runner` of one.
        bundle_root: the directory that has `models/model.pt`.
        device: default: CUDA if it is available.
        preprocessing: maps {"image": scan} to a (T, Z, H, W) "image". Default: `LoadScand` and `ToWorkingGridd`.
        postprocessing: maps a frame's (C, Z, H, W) "pred" to label values on the file's grid. Default: `ToFileGridd`
            and `ToLabelValuesd`.
    """

    network: nn.Module
    anatomy: Anatomy
    grid: Grid
    inferer: HeartInferer
    bundle_root: str | Path
    device: str | torch.device | None = None
    preprocessing: DictionaryTransform | None = None
    postprocessing: DictionaryTransform | None = None

    def __post_init__(self) -> None:
        self.inferer = HeartInferer.from_inferer(self.inferer, self.anatomy)
        if self.preprocessing is None:
            self.preprocessing = Compose(
                [LoadScand("image", self.grid, self.anatomy), ToWorkingGridd("image", self.grid, self.anatomy)]
            )
        if self.postprocessing is None:
            self.postprocessing = Compose([ToFileGridd("pred"), ToLabelValuesd("pred", self.anatomy)])

    def load_model(self) -> None:
        """Read the bundle now, so that its errors are raised before any scan is read, and only one thread reads it."""
        _ = self.protocol, self.model, self.fingerprint

    @cached_property
    def protocol(self) -> ScanProtocol:
        """The protocol of the scans that this model segments."""
        return create_protocol(self.grid, self.anatomy)

    @cached_property
    def model(self) -> nn.Module:
        """A copy of `network` with the bundle's weights, on `device` and optimised for inference."""
        try:
            self.network.load_state_dict(read_weights(Path(self.bundle_root)))
        except RuntimeError as error:
            raise InputError(f"{self.bundle_root / WEIGHTS_PATH} is not for the network in network_def.") from error
        return self._prepare_network()

    def use_current_weights(self) -> "Segmenter":
        """Use the current weights of `network` instead of the bundle's, and return this segmenter."""
        self.model = self._prepare_network()
        return self

    def _prepare_network(self) -> nn.Module:
        tune_cpu()
        return optimize_for_inference(self.network).to(select_device(self.device))

    @cached_property
    def training_statistics(self) -> TrainingStatistics | None:
        """The statistics of the training data, if the bundle has them."""
        path = self.bundle_root / TRAINING_STATISTICS_PATH
        return TrainingStatistics.from_dict(read_json(path)) if path.is_file() else None

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights and of every setting that a mask or its flags depend on."""
        structures = [
            (structure.name, structure.value, structure.single_component) for structure in self.anatomy.structures
        ]
        return digest_values(
            digest_files([self.bundle_root / WEIGHTS_PATH]),
            describe_layers(self.model),
            structures,
            describe_settings([self.grid, self.preprocessing, self.inferer, self.postprocessing]),
            self.training_statistics and self.training_statistics.to_dict(),
        )

    def __call__(
        self, scan: Scan, return_probabilities: bool = False, phase_frames: Mapping[str, int] | None = None
    ) -> Segmentation:
        """Segment `scan`, whose declared ED and ES, if any, are at the frame indices in `phase_frames`.

        With `return_probabilities`, the result has `probabilities`: 4·C bytes per voxel.
        """
        image = _apply_transform(self.preprocessing, {"image": scan})["image"]
        mapping, frames = get_record(image, FileGeometry, "ToWorkingGridd").mapping, strip_metadata(image)
        classes, probabilities = np.zeros(scan.voxels.shape, np.uint8, order="F"), None
        if return_probabilities:
            probabilities = np.zeros((self.anatomy.num_classes, *classes.shape), np.float32)
            probabilities[0] = 1
        image_flags, view = self.protocol.checks.check_image(scan, mapping, frames)
        if not any(frame.any() for frame in frames):
            return Segmentation(classes, mapping, 1.0, image_flags, [], None, probabilities)

        assessment = MaskAssessment(self.protocol, mapping, classes.shape[mapping.axes[1]])
        device, key_frames = next(self.model.parameters()).device, list((phase_frames or {}).values())
        predictions = self.inferer.predict_frames(frames.to(device), self.model, key_frames)
        for frame_index, prediction in enumerate(predictions):
            item = self._postprocess_frame(image, frame_index, prediction, return_probabilities)
            frame_box = (*[slice(None)] * mapping.axes[0], slice(frame_index, frame_index + 1))
            classes[frame_box] = self._read_classes(item["pred"], classes[frame_box].shape)
            if probabilities is not None:
                probabilities[:, *frame_box] = np.moveaxis(to_channel_last(item["pred_probabilities"]), 3, 0)[..., None]
            assessment.add_prediction(prediction)
        uncertainty, mask_flags = assessment.uncertainty, assessment.list_flags()
        if (
            self.training_statistics
            and self.protocol.checks.check_distribution_shift
            and self.training_statistics.is_out_of_distribution(compute_appearance_features(frames[0]))
        ):
            image_flags.append(flags.DISTRIBUTION_SHIFT())
        if self.training_statistics and self.training_statistics.is_uncertain(uncertainty):
            mask_flags.append(flags.HIGH_UNCERTAINTY(assessment.most_uncertain_location))
        return Segmentation(
            classes, mapping, uncertainty, image_flags, mask_flags, view, probabilities, assessment.slice_uncertainties
        )

    def check_mask(self, classes: np.ndarray, grid_mapping: GridMapping) -> list[Flag]:
        """Return the mask flags of manually corrected (X, Y, Z, T) `classes`, for a scan with `grid_mapping`."""
        assessment = MaskAssessment(self.protocol, grid_mapping, classes.shape[grid_mapping.axes[1]])
        for frame in grid_mapping.reorient_voxels(classes):
            assessment.add_classes(grid_mapping.resample_labels(frame).numpy())
        return assessment.list_flags()

    def measure_scan(self, segmentation: Segmentation, scan: Scan, record: ScanRecord) -> ScanResult:
        """Measure the `segmentation` of `scan` at the phases of `record`, and return the result with all flags."""
        mapping = segmentation.grid_mapping
        measurements = self.protocol.measurements.measure_scan(
            mapping.reorient_voxels(segmentation.classes), mapping, scan, record
        )
        measurements.slice_uncertainties = segmentation.slice_uncertainties
        training_uncertainty = self.training_statistics.median_uncertainty if self.training_statistics else None
        measurement_flags = self.protocol.checks.check_measurements(
            measurements, segmentation.uncertainty, training_uncertainty
        )
        return ScanResult(
            measurements, segmentation.uncertainty, segmentation.flags + measurement_flags, segmentation.view
        )

    def _postprocess_frame(
        self, image: MetaTensor, frame_index: int, prediction: Prediction, return_probabilities: bool
    ) -> dict[str, Any]:
        """Run `postprocessing` on the item that `inferer` would give for a scan of this one frame."""
        frame = strip_metadata(image)[frame_index : frame_index + 1]
        item = {
            "image": attach_metadata(frame, image, {}),
            "pred": prediction,
            RETURN_PROBABILITIES: return_probabilities,
        }
        if not accepts_prediction(self.postprocessing, "pred"):
            item["pred"] = attach_metadata(prediction.pad_probabilities(frame.shape[1:]), image, {})
        return _apply_transform(self.postprocessing, item)

    def _read_classes(self, mask: torch.Tensor, expected_shape: tuple[int, ...]) -> np.ndarray:
        """Convert one frame's postprocessed `mask` to class indices of the (X, Y, Z, T) `expected_shape`."""
        if mask.ndim not in (3, 4) or (values := to_channel_last(mask)).shape != expected_shape:
            raise InputError(
                f"postprocessing must give one channel on the file's grid {expected_shape[:3]}, got {tuple(mask.shape)}"
            )
        return convert_to_classes(values, self.anatomy)


def _apply_transform(transform: DictionaryTransform | None, item: dict[str, Any]) -> dict[str, Any]:
    """Call `transform`, and raise a failure's original exception instead of the `RuntimeError` of `Compose`."""
    assert transform is not None
    try:
        return transform(item)
    except RuntimeError as error:
        cause = find_cause(error, lambda cause: not str(cause).startswith("applying transform")) or error
        raise cause from cause.__cause__
