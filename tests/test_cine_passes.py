"""The fast and the accurate pass over a cine, with a network whose output is known."""

import numpy as np
import pytest
import torch

from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import InputError
from sshnn_components.inference import HeartInferer

LV = Anatomy.from_setting({"LV": 1})
FRAME_COUNT, SIZE = 24, 128
ED_INDEX, ES_INDEX = 2, 14


def create_cine():
    """Return (T, 4, SIZE, SIZE) images whose first three slices have a contracting disc with a blurred edge."""
    radii = 28 + 4 * torch.cos(2 * torch.pi * (torch.arange(FRAME_COUNT) - ED_INDEX) / FRAME_COUNT)
    coordinates = torch.arange(SIZE) - 60.0
    images = torch.sigmoid((radii.view(-1, 1, 1, 1) - coordinates.hypot(coordinates[:, None])) / 4)
    return torch.cat([images.repeat(1, 3, 1, 1), torch.zeros_like(images)], dim=1)


def predict_volumes(fast_zoom, fast_threshold=0.5, key_frames=()):
    """Return each frame's voxel count, and the shapes of the network's inputs. It thresholds the image."""
    shapes = []

    def predict_logits(batch):
        shapes.append(batch.shape)
        threshold = 0.5 if batch.shape[-1] == SIZE else fast_threshold
        return 8 * torch.cat([threshold - batch, batch - threshold], dim=1)

    inferer = HeartInferer(LV, views=2, fast_zoom=fast_zoom)
    predictions = inferer.predict_frames(create_cine(), predict_logits, key_frames)
    return np.array([prediction.classes.sum() for prediction in predictions], float), shapes


@pytest.mark.parametrize("key_frames", [(), (8, FRAME_COUNT)])
def test_only_measured_frames_get_full_resolution_and_empty_slices_are_skipped(key_frames):
    (volumes, shapes), (expected, _) = predict_volumes(0.5, 0.6, key_frames), predict_volumes(None)
    measured_indices = [ED_INDEX, ES_INDEX, *key_frames[:1]]
    assert np.array_equal(volumes[measured_indices], expected[measured_indices])
    accurate_frame_count = sum(shape[0] for shape in shapes if shape[-1] == SIZE) / (2 * 4)
    assert len(measured_indices) <= accurate_frame_count <= len(measured_indices) + 4
    assert sum(shape[0] for shape in shapes if shape[-1] == SIZE // 2) == 3 * FRAME_COUNT + FRAME_COUNT // 4


@pytest.mark.parametrize("fast_threshold", [0.42, 0.58])
def test_bias_of_the_fast_pass_leaves_no_step_beside_the_measured_frames(fast_threshold):
    (volumes, _), (expected, _) = predict_volumes(0.5, fast_threshold), predict_volumes(None)
    biased = (create_cine() > fast_threshold).sum(dim=(1, 2, 3)).numpy()
    assert np.abs(biased / expected - 1).min() > 0.07
    neighbours = [index + offset for index in (ED_INDEX, ES_INDEX) for offset in (-2, -1, 1, 2)]
    np.testing.assert_allclose(volumes[neighbours], expected[neighbours], rtol=0.015)
    np.testing.assert_allclose(volumes, expected, rtol=0.06)


def test_es_is_measured_although_the_fast_pass_has_its_minimum_elsewhere():
    images, accurate_areas = create_cine(), []
    images[20, 0, :8, :8] = 0.3

    def predict_logits(batch):
        """At low resolution, miss the disc in the slice with the grey corner."""
        if batch.shape[-1] == SIZE:
            accurate_areas.extend((batch > 0.5).sum(dim=(1, 2, 3)).tolist())
        else:
            batch = batch * (batch[..., :1, :1] < 0.2)
        return 8 * torch.cat([0.5 - batch, batch - 0.5], dim=1)

    list(HeartInferer(LV, fast_zoom=0.5).predict_frames(images, predict_logits))
    areas = (images[:, 1] > 0.5).sum(dim=(1, 2)).tolist()
    assert areas[20] in accurate_areas[:8]
    assert min(filter(None, accurate_areas)) == pytest.approx(areas[ES_INDEX], rel=0.015)


def test_cine_without_a_heart_has_empty_masks():
    predictions = HeartInferer(LV, fast_zoom=0.5).predict_frames(
        torch.zeros(6, 2, 40, 40), lambda batch: 9 * torch.cat([1 - batch, batch], dim=1)
    )
    assert [prediction.classes.sum() for prediction in predictions] == [0] * 6


@pytest.mark.parametrize("fast_zoom", [0, 1.5])
def test_fast_zoom_out_of_range_is_rejected(fast_zoom):
    with pytest.raises(InputError, match="fast_zoom"):
        HeartInferer(LV, fast_zoom=fast_zoom)
