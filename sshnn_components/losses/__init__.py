"""Losses. Each unsupervised one takes the student's logits and the teacher's probabilities, both (N, C, *spatial)."""

from sshnn_components.losses.class_aware import ClassAwareLoss
from sshnn_components.losses.confidence import ClassConfidence, compute_class_indicators
from sshnn_components.losses.consistency import ConsistencyLoss, ThresholdLoss
from sshnn_components.losses.fuzzy import FuzzyFusion
from sshnn_components.losses.supervised import SupervisedLoss

__all__ = [
    "ClassAwareLoss",
    "ClassConfidence",
    "ConsistencyLoss",
    "FuzzyFusion",
    "SupervisedLoss",
    "ThresholdLoss",
    "compute_class_indicators",
]
