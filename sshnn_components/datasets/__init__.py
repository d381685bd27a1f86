"""The MONAI datasets that configs name, with their labels, splits, provenance and cache."""

from sshnn_components.datasets.evaluation_dataset import EvaluationDataset
from sshnn_components.datasets.inference_dataset import InferenceDataset
from sshnn_components.datasets.training_dataset import TrainingDataset, ValidationDataset

__all__ = ["EvaluationDataset", "InferenceDataset", "TrainingDataset", "ValidationDataset"]
