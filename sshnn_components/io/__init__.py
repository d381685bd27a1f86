"""From files to voxels, geometry and timing, and back. Training, evaluation and inference all use `read_scan`."""

from sshnn_components.io.archive import create_source_path
from sshnn_components.io.nifti import write_nifti
from sshnn_components.io.reader import Source, digest_source, get_image_suffix, get_source_files, read_scan
from sshnn_components.io.scan import Scan
from sshnn_components.io.stack import Stack

__all__ = [
    "Scan",
    "Source",
    "Stack",
    "create_source_path",
    "digest_source",
    "get_image_suffix",
    "get_source_files",
    "read_scan",
    "write_nifti",
]
