"""Generated cines and masks, and measuring masks without a network."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sshnn_components import phantoms
from sshnn_components.discovery.scan_record import InfoDirectory, build_scan_record
from sshnn_components.io.scan import LPS_TO_RAS, Scan
from sshnn_components.protocols import ScanResult, create_protocol
from sshnn_components.transforms import Grid
from tests.sample_scans import ECHO_ANATOMY, MRI_ANATOMY, make_cine

MRI_PROTOCOL = create_protocol(Grid("short_axis"), MRI_ANATOMY)
ECHO_PROTOCOL = create_protocol(Grid("echo"), ECHO_ANATOMY)


def measure_mask(protocol, scan, record, classes):
    """Return the `FrameMeasurements` of `classes`, a mask of `scan` in the file's axis order."""
    mapping = protocol.geometry.compute_mapping(scan)
    frames = mapping.reorient_voxels(classes.reshape(scan.voxels.shape))
    return protocol.measurements.measure_scan(frames, mapping, scan, record)


def measure_member(protocol, directory, name, classes, spacing, **record_fields):
    """Return the record and the result of a scan called `name` whose mask is `classes`."""
    scan = Scan(np.random.default_rng(0).integers(50, 200, classes.shape), LPS_TO_RAS @ np.diag([*spacing, 1]))
    record = replace(build_scan_record(Path(name), name, "", InfoDirectory(directory)), **record_fields)
    return record, ScanResult(measure_mask(protocol, scan, record, classes), 0.0, [])


def get_codes(flags):
    return [flag.code for flag in flags]


def generate_contractions(*beats):
    """For each (strength, frame_count) of `beats`: systole over a third of the frames, then filling with diastasis."""
    curves = []
    for strength, frame_count in beats:
        knots = np.interp(np.arange(frame_count) / frame_count, [0, 0.36, 0.62, 0.8, 1], [0, 1, 0.3, 0.27, 0])
        curves.append(strength * np.sin(knots * np.pi / 2) ** 2)
    return np.concatenate(curves)


def render_clip(contractions, chambers=4):
    return make_cine(phantoms.create_echo_phantom(1000, chambers=chambers), contractions)[0]


def render_parasternal_clip(contractions):
    """Return a short-axis phantom with dark blood, in a sector."""
    slices = make_cine(phantoms.create_short_axis_phantom(3, (144, 120, 3), (0.9, 0.9, 10)), contractions)[0][:, :, 0]
    return ((420 - slices).clip(5) * 0.5 * (render_clip([0]) > 0)).astype(np.uint8)
