"""To the working grid and back, and batched augmentation on the training device."""

from sshnn_components.transforms.augment import RandomIntensity, RandomWarp
from sshnn_components.transforms.grid import Grid, GridMapping

__all__ = ["Grid", "GridMapping", "RandomIntensity", "RandomWarp"]
