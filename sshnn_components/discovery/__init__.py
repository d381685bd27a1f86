"""Finding the scans in a directory or a CSV list, with their names, cases, patients and label files."""

from sshnn_components.discovery.dataset_json import choose_anatomy

__all__ = ["choose_anatomy"]
