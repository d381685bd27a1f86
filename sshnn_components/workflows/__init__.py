"""What the bundles' configs run, and the Python interface."""

from sshnn_components.bundle.launch import get_bundle_root, initialize
from sshnn_components.workflows.api import Model, load_bundle, train_bundle
from sshnn_components.workflows.evaluation import evaluate
from sshnn_components.workflows.fine_tuning import FineTuning
from sshnn_components.workflows.result import Result
from sshnn_components.workflows.segmentation import segment
from sshnn_components.workflows.training import train

__all__ = [
    "FineTuning",
    "Model",
    "Result",
    "evaluate",
    "get_bundle_root",
    "initialize",
    "load_bundle",
    "segment",
    "train",
    "train_bundle",
]
