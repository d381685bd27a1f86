"""A cine's frames, to be edited and saved as scanners export them."""

import copy
import shutil

import nibabel as nib
import numpy as np
import pytest
from pydicom.uid import MRImageStorage, generate_uid

from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.catalogue import ExplicitSeriesSelector
from sshnn_components.discovery.scans import discover_scans
from sshnn_components.io import read_scan
from sshnn_components.protocols import create_protocol
from sshnn_components.transforms import Grid
from tests.saving import LPS, save_dicom, save_nifti

#: A typical short-axis orientation: along a row, then down a column, in LPS.
OBLIQUE = (0.679, 0.734, 0.0, 0.301, -0.279, 0.912)


class CineExport:
    """An (X, Y, Z, T) cine. A frame is a dict of DICOM attributes, with `pixels`, `slice_index` and `phase_index`."""

    def __init__(self, cine, spacing, orientation=OBLIQUE, origin=(-60.0, -40.0, 15.0)):
        self.cine, self.spacing, self.origin = cine, spacing, np.array(origin)
        row, column = np.reshape(orientation, (2, 3))
        row = row / np.linalg.norm(row)
        column = column - (column @ row) * row
        self.axes = np.array([row, column / np.linalg.norm(column), np.cross(row, column / np.linalg.norm(column))])
        self.affine = LPS @ nib.affines.from_matvec(self.axes.T * spacing, origin)

    def create_frames(self, series_number, slice_indices=None, cine=None, beat_ms=800, **attributes):
        """Each slice has its own heart rate, as in a real examination."""
        cine, uid = self.cine if cine is None else cine, generate_uid()
        return [
            {
                "pixels": cine[:, :, slice_index, phase_index].T.astype(np.int16),
                "slice_index": slice_index,
                "phase_index": phase_index,
                "SOPClassUID": MRImageStorage,
                "Modality": "MR",
                "SeriesInstanceUID": uid,
                "SeriesNumber": series_number,
                "SeriesDescription": "cine sa",
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "InstanceNumber": slice_index * cine.shape[3] + phase_index + 1,
                "TriggerTime": round((phase_index + 0.5) * (beat_ms + 7 * slice_index) / cine.shape[3] / 2, 2),
                "ImageOrientationPatient": self.axes[:2].ravel().round(6).tolist(),
                "ImagePositionPatient": (self.origin + self.axes[2] * slice_index * self.spacing[2]).round(4).tolist(),
                "PixelSpacing": [round(float(side), 6) for side in self.spacing[1::-1]],
                "SliceThickness": 8,
            }
            | copy.deepcopy(attributes)
            for slice_index in (range(cine.shape[2]) if slice_indices is None else slice_indices)
            for phase_index in range(cine.shape[3])
        ]

    def save_nifti_part(self, path, slices=slice(None), phases=slice(None), cine=None):
        affine = self.affine @ nib.affines.from_matvec(np.eye(3), [0, 0, slices.start or 0])
        return save_nifti(path, (self.cine if cine is None else cine)[:, :, slices, phases], affine)


def save_frames(directory, *series):
    """Save lists of frames under `directory`, each in its `subdirectory` if it has one. Return the paths."""
    paths = []
    for frame in (frame for frames in series for frame in frames):
        attributes = {name: value for name, value in frame.items() if name[0].isupper()}
        path = directory / frame.get("subdirectory", "") / generate_uid()[-14:]
        paths.append(save_dicom(path, frame["pixels"], frame.get("photometric", "MONOCHROME2"), **attributes))
    return paths


def create_noise(seed, shape=(20, 24, 6, 5)):
    return np.random.default_rng(seed).integers(1, 900, shape).astype(np.int16)


FIRST_CINE, SECOND_CINE = create_noise(0), create_noise(1)
NOISE_EXPORT = CineExport(FIRST_CINE, (2.0, 2.5, 10.0))


def build_catalogue(directory, protocol="short_axis", series=None):
    selector = create_protocol(Grid(protocol), Anatomy.from_setting({"LV": 1})).series_selection
    return discover_scans(directory, selector if series is None else ExplicitSeriesSelector(selector, series))


def find_scans(directory, protocol="short_axis", series=None):
    catalogue = build_catalogue(directory, protocol, series)
    assert catalogue.errors == []
    return catalogue.scans


def assert_contains_cines(directory, *expected_cines, series=None):
    """Assert that `directory` has one case per expected cine, with NOISE_EXPORT's geometry. Return the records."""
    records = find_scans(directory, series=series)
    scans = [read_scan(record.source) for record in records]
    actual_bytes = sorted(scan.voxels.astype(np.int16).tobytes() for scan in scans)
    assert actual_bytes == sorted(cine.tobytes() for cine in expected_cines)
    np.testing.assert_allclose(scans[0].affine, NOISE_EXPORT.affine, atol=1e-3)
    assert len({record.case for record in records}) == len(expected_cines)
    return records


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on the PATH")
