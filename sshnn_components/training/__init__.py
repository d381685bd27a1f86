"""The training method: batches, the student and teacher, pseudo-labels, the optimiser and the budget."""

from sshnn_components.training.batches import Batch, BatchBuilder
from sshnn_components.training.cutmix import RandomCutMix
from sshnn_components.training.muon import build_muon_with_adamw
from sshnn_components.training.student_teacher import StudentTeacher
from sshnn_components.training.time_cost import TimeCost

__all__ = ["Batch", "BatchBuilder", "RandomCutMix", "StudentTeacher", "TimeCost", "build_muon_with_adamw"]
