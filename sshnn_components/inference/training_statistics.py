"""Statistics of a model's training images, for detecting distribution shift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from sshnn_components.transforms.sector import measure_taper

#: The lower bound of each feature's standard deviation, which a small training set underestimates.
_MIN_STANDARD_DEVIATION = np.array([0.06, 0.25, 0.3, 0.2, 0.08, 0.08, 0.08])
_MAX_DISTANCE = 6.0  # standard deviations from the training median
_UNCERTAINTY_MARGIN = 0.08  # above the training median
_MAX_UNCERTAINTY = 0.3


def compute_appearance_features(frame: Tensor) -> list[float]:
    """Return seven orientation-invariant features of the outline, brightness and texture of a (Z, H, W) `frame`."""
    images = frame[:: max(1, len(frame) // 4), None].float()
    pyramid = [F.avg_pool2d(images, size, ceil_mode=True) for size in (1, 2, 4, 8)]
    gradients = [[float(level.diff(dim=axis).abs().sum()) / level.numel() for axis in (2, 3)] for level in pyramid]
    log_gradients = np.log(np.mean(gradients, axis=1) + 1e-6)
    support = (images.amax(dim=(0, 1)) > 0.005).numpy()
    log_brightness, support_fraction = np.log(float(images.mean()) + 1e-6), support.mean() + 1e-6
    # An ultrasound sector widens along one axis only.
    taper = abs(abs(measure_taper(support)) - abs(measure_taper(support.T)))
    intensity_features = [log_brightness - np.log(support_fraction), log_gradients[2] - log_brightness]
    return np.array([taper, support_fraction, *intensity_features, *np.diff(log_gradients)]).tolist()


@dataclass(frozen=True)
class TrainingStatistics:
    """The distribution of the training images, as stored in `models/reference.json`.

    Args:
        feature_median: the median of each appearance feature.
        feature_std: the standard deviation of each appearance feature.
        median_uncertainty: the median uncertainty of the model's predictions.
    """

    feature_median: list[float]
    feature_std: list[float]
    median_uncertainty: float

    @classmethod
    def from_samples(cls, features: Sequence[Sequence[float]], uncertainties: Sequence[float]) -> "TrainingStatistics":
        """Compute the statistics from (N, 7) appearance `features` and a sample of `uncertainties`."""
        feature_std = np.maximum(np.std(features, axis=0), _MIN_STANDARD_DEVIATION)
        return cls(np.median(features, axis=0).tolist(), feature_std.tolist(), float(np.median(uncertainties)))

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "TrainingStatistics":
        """Parse `content`, the result of `to_dict`."""
        return cls(content["centre"], content["spread"], content["uncertainty"])

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `models/reference.json`. Its keys are part of the run format."""
        return {"centre": self.feature_median, "spread": self.feature_std, "uncertainty": self.median_uncertainty}

    def compute_distance(self, features: Sequence[float]) -> float:
        """Return the standardised Euclidean distance of `features` from the training median."""
        return float(np.linalg.norm(np.subtract(features, self.feature_median) / self.feature_std))

    def is_out_of_distribution(self, features: Sequence[float]) -> bool:
        """Return whether an image with these appearance `features` is out of distribution."""
        return self.compute_distance(features) > _MAX_DISTANCE

    def is_uncertain(self, uncertainty: float) -> bool:
        """Return whether `uncertainty` is well above the training median."""
        return uncertainty > min(_UNCERTAINTY_MARGIN + self.median_uncertainty, _MAX_UNCERTAINTY)
