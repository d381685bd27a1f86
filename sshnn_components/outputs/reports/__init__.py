"""The self-contained HTML pages, and the model card."""

from sshnn_components.outputs.reports.evaluation import write_evaluation_report
from sshnn_components.outputs.reports.inference import write_inference_report
from sshnn_components.outputs.reports.training import TrainingOutcome, write_model_card, write_training_report

__all__ = [
    "TrainingOutcome",
    "write_evaluation_report",
    "write_inference_report",
    "write_model_card",
    "write_training_report",
]
