"""The Ignite engines that train, validate, score and segment, and their handlers."""

from sshnn_components.engines.checkpoint import Checkpointer
from sshnn_components.engines.evaluators import EvaluationEngine, InferenceEngine
from sshnn_components.engines.history import History, ProgressBar, ProgressCallback
from sshnn_components.engines.pseudo_label_handler import PseudoLabelHandler
from sshnn_components.engines.search import SearchTrainer
from sshnn_components.engines.trainer import Trainer
from sshnn_components.engines.validation import Validation, Validator

__all__ = [
    "Checkpointer",
    "EvaluationEngine",
    "History",
    "InferenceEngine",
    "ProgressBar",
    "ProgressCallback",
    "PseudoLabelHandler",
    "SearchTrainer",
    "Trainer",
    "Validation",
    "Validator",
]
