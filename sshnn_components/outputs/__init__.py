"""The output directory of inference: masks, corrections, verdicts, and the records behind its tables."""

from sshnn_components.outputs.case_records import open_output_directory
from sshnn_components.outputs.directory import OutputDirectory
from sshnn_components.outputs.editor import CaseEditor, StaleRevisionError
from sshnn_components.outputs.processor import ScanProcessor
from sshnn_components.outputs.reviewed import AcceptedScan, read_accepted_scans

__all__ = [
    "AcceptedScan",
    "CaseEditor",
    "OutputDirectory",
    "ScanProcessor",
    "StaleRevisionError",
    "open_output_directory",
    "read_accepted_scans",
]
