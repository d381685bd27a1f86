"""Scan protocols. Each composes series selection, geometry, quality checks, measurements and display options."""

from sshnn_components.protocols.checks import QualityChecks
from sshnn_components.protocols.geometry import Geometry
from sshnn_components.protocols.measurements import Measurements, VolumeMeasurements
from sshnn_components.protocols.protocol import DisplayOptions, ScanProtocol, SeriesSelection
from sshnn_components.protocols.records import CaseMeasurements, FrameMeasurements, ScanResult
from sshnn_components.protocols.registry import create_protocol

__all__ = [
    "CaseMeasurements",
    "DisplayOptions",
    "FrameMeasurements",
    "Geometry",
    "Measurements",
    "QualityChecks",
    "ScanProtocol",
    "ScanResult",
    "SeriesSelection",
    "VolumeMeasurements",
    "create_protocol",
]
