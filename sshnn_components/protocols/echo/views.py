"""Classifying an echo clip's view and laterality from its images."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from sshnn_components.networks.view_classifier import VIEWS, ViewClassifier

WEIGHTS_PATH = Path(__file__).with_name("views.pt")
_SAMPLED_FRAME_COUNT = 8


@cache
def _load_classifier() -> ViewClassifier:
    network = ViewClassifier()
    network.load_state_dict(torch.load(WEIGHTS_PATH, weights_only=True))
    return network.eval()


def sample_frame_indices(frame_count: int) -> range:
    """Return up to eight evenly spaced indices below `frame_count`."""
    return range(0, frame_count, -(-frame_count // _SAMPLED_FRAME_COUNT))


@torch.no_grad()
def _compute_logits(frames: Tensor) -> Tensor:
    """Return (2, N, 4): the logits of N samples of the (T, H, W) `frames`, and of their mirror images."""
    samples = frames[list(sample_frame_indices(len(frames))), None].float()
    return _load_classifier()(torch.cat([samples, samples.flip(3)])).unflatten(0, (2, -1))


def classify_view(frames: Tensor) -> str | None:
    """Return "4CH" or "2CH" for (T, H, W) `frames` on the working grid, or None if they are not an apical view."""
    view = VIEWS[int(_compute_logits(frames)[..., : len(VIEWS)].softmax(dim=2).mean(dim=(0, 1)).argmax())]
    return None if view == "other" else view


def is_mirrored(frames: Tensor) -> bool:
    """Return whether (T, H, W) `frames` show the LV on the left. A clip and its mirror image get opposite results."""
    original_logit, mirrored_logit = _compute_logits(frames)[..., -1].mean(dim=1)
    return bool(original_logit > mirrored_logit)
