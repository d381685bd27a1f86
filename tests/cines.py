"""Phantom frames and expected values for the tests of the output directory."""

import numpy as np
import pytest

from tests.sample_scans import CINE, SPACING

ED, ES = CINE[..., 0], CINE[..., 2]


def approximate_volume(mask):
    """Return the millilitres of a boolean `mask`, to the table's precision."""
    return pytest.approx(np.count_nonzero(mask) * np.prod(SPACING) / 1000, abs=0.01)


def get_flag_codes(row):
    return set(filter(None, row["flag_codes"].split("; ")))


def remove_largest_slices(frame):
    """Return an (X, Y, Z) mask without the two slices that have most of the LV."""
    largest = np.argsort(np.count_nonzero(frame == 3, axis=(0, 1)))[-2:]
    return frame * ~np.isin(np.arange(frame.shape[2]), largest)
