"""Training and inference in 3D, and with neighbouring slices."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional as F

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets import TrainingDataset
from sshnn_components.files import read_json
from sshnn_components.inference import HeartInferer
from sshnn_components.training import BatchBuilder
from sshnn_components.training.samples import SampleSource
from sshnn_components.transforms import Grid, RandomIntensity, RandomWarp
from sshnn_components.workflows import load_bundle
from tests.commands import TINY_SETTINGS, compute_dice, read_table, run_bundle
from tests.sample_scans import CINE, MRI_ANATOMY

CPU = torch.device("cpu")
BLOB = Anatomy.from_setting({"blob": 1})


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_warp_without_an_elastic_field_is_a_rotation_and_a_zoom(dims, seed):
    torch.manual_seed(seed)
    grid = RandomWarp(degrees=40, zoom=0.3, flip=True).sample_grid(3, 24, 16, CPU, dims)
    unaugmented = F.affine_grid(torch.eye(dims, dims + 1)[None], [1, 1, *[16] * dims], align_corners=False).flatten(
        0, -2
    )
    unaugmented = unaugmented.double()  # in float32, the fit's rounding exceeds the tolerance
    for sample in grid.flatten(1, -2).double():
        matrix = torch.linalg.lstsq(unaugmented, sample).solution
        torch.testing.assert_close(unaugmented @ matrix, sample, atol=1e-5, rtol=0)
        scales = torch.linalg.svdvals(matrix) * 24 / 16
        assert np.exp(-0.3) <= scales.min() <= scales.max() <= min(np.exp(0.3), scales.min() + 1e-4)


def test_3d_warp_keeps_labels_aligned_and_identity_warp_is_a_crop(whole_hearts):
    anatomy = Anatomy.from_setting(dict(zip("abcdefg", phantoms.WHOLE_HEART_VALUES, strict=True)))
    volumes = TrainingDataset(whole_hearts, anatomy, Grid("axial", spacing=3.0)).pool.labelled
    torch.manual_seed(0)
    batch = BatchBuilder(2, 0, RandomWarp(20, 0.2, 0.1, elastic=2), RandomIntensity(), 32, 1).build_batch(
        SampleSource(volumes, CPU, 3), [0, 1]
    )
    assert batch.image.shape == batch.label.shape == (2, 1, 32, 32, 32)
    assert (batch.image[batch.label == 3] > 0.5).float().mean() > 0.9  # blood
    assert (batch.image[batch.label == 1] < 0.5).float().mean() > 0.9  # muscle
    unaugmented = BatchBuilder(1, 0, RandomWarp(), RandomIntensity(), 64, 1, centre_jitter=0).build_batch(
        SampleSource(volumes, CPU, 3), [0]
    )
    origin = np.argwhere(unaugmented.label[0, 0].numpy()).min(axis=0)
    (box,) = ndimage.find_objects(np.sign(volumes[0].labels))
    label_box = tuple(slice(start, start + span.stop - span.start) for start, span in zip(origin, box, strict=True))
    assert np.array_equal(unaugmented.label[0, 0][label_box], volumes[0].labels[box])
    np.testing.assert_allclose(unaugmented.image[0, 0][label_box], volumes[0].images[box], atol=1e-3)


def set_threshold_weights(convolution, channel=0):
    """Make `convolution` predict class 1 where input `channel` exceeds 0.5."""
    with torch.no_grad():
        convolution.weight.zero_()[1, channel] = 50
        convolution.bias.copy_(torch.tensor([25.0, 0]))
    return convolution


@pytest.mark.parametrize("settings", [{}, {"views": 8, "min_roi_size": 32}, {"mirror_tta": True, "views": 2}])
def test_3d_prediction_is_aligned_with_the_input(settings):
    images = (torch.rand(2, 9, 37, 50, generator=torch.Generator().manual_seed(0)) < torch.linspace(0, 1, 50)).float()
    predictions = HeartInferer(BLOB, **settings).predict_frames(images, set_threshold_weights(nn.Conv3d(1, 2, 1)))
    assert np.array_equal([prediction.classes for prediction in predictions], images)


def test_roi_located_at_a_smaller_zoom_is_centred_on_the_heart():
    images = torch.zeros(1, 12, 200, 180)
    images[:, 3:9, 140:170, 20:60] = 1
    inferer = HeartInferer(BLOB, views=6, min_roi_size=32, mirror_tta=True)
    (prediction,) = inferer.predict_frames(images, set_threshold_weights(nn.Conv3d(1, 2, 1)))
    assert [span.stop - span.start for span in prediction.roi] == [64, 64]
    assert [(span.start + span.stop) / 2 for span in prediction.roi] == pytest.approx([155, 40], abs=1.5)
    assert compute_dice(prediction.pad_to_grid(prediction.classes, images.shape[1:]), images[0].numpy()) > 0.98


def test_training_and_inference_use_the_same_context_slices(acdc):
    (volume, *_) = TrainingDataset(acdc, MRI_ANATOMY, Grid("short_axis")).pool.labelled
    samples = SampleSource([volume], CPU, context=1)
    network = set_threshold_weights(nn.Conv2d(3, 2, 1), channel=2)
    (prediction,) = HeartInferer(BLOB, bfloat16=False).predict_frames(torch.tensor(volume.images[None]), network)
    for slice_index, next_index in enumerate([1, 2, 3, 4, 5, 5]):
        assert np.array_equal(samples[slice_index].layers["image"][2], volume.images[next_index])
        assert np.array_equal(prediction.classes[slice_index], volume.images[next_index] > 0.5)


def test_training_reverses_context_slices_at_random(acdc):
    (volume, *_) = TrainingDataset(acdc, MRI_ANATOMY, Grid("short_axis")).pool.labelled
    torch.manual_seed(0)
    batch = BatchBuilder(1, 0, RandomWarp(), RandomIntensity(), crop=64).build_batch(
        SampleSource([volume], CPU, context=1), [0] * 20
    )
    previous_slice, sample, next_slice = batch.weak_image.unbind(dim=1)  # slice 0 is replicated as its own predecessor
    forwards, backwards = ((sample == other).flatten(1).all(dim=1) for other in (previous_slice, next_slice))
    assert (forwards ^ backwards).all()
    assert 4 < forwards.sum() < 16


def test_a_network_with_more_channels_trains_on_neighbouring_slices(acdc, tmp_path):
    run_bundle(
        "acdc_ssl",
        dataset_dir=acdc,
        output_dir=tmp_path,
        max_steps=60,
        labelled=1,
        **TINY_SETTINGS,
        **{"network_def::in_channels": 3},
    )
    assert float(read_table(tmp_path / "history.csv")[-1]["unsupervised"]) > 0
    assert read_json(tmp_path / "configs/metadata.json")["network_data_format"]["inputs"]["image"]["num_channels"] == 3


def test_the_whole_heart_bundle_learns_in_3d_from_labelled_and_unlabelled_volumes(whole_hearts, tmp_path):
    small = {
        "network_def::widths": [20, 32],
        "batches::crop": 32,
        "grid::spacing": 4.0,
        "train::trainer::bfloat16": False,
    }
    run_bundle("mmwhs_ssl", dataset_dir=whole_hearts, output_dir=tmp_path, max_steps=200, labelled=2, **small)
    assert float(read_table(tmp_path / "history.csv")[-1]["unsupervised"]) > 0
    image, labels = phantoms.create_whole_heart_phantom(7)
    assert compute_dice(load_bundle(tmp_path).segment(image, (2.2, 2.2, 2.8)).mask, labels) > 0.7


@pytest.mark.parametrize("kind", ["CT phantom", "short-axis stack"])
def test_the_whole_heart_weights_flag_scans_unlike_their_training_data(kind):
    volume = phantoms.create_whole_heart_phantom(0, (30, 28, 20))[0]
    image, spacing = {
        "CT phantom": (np.where(volume > volume.mean(), 300, -1000), (2.2, 2.2, 2.8)),
        "short-axis stack": (CINE[..., 0], (1.0, 1.0, 8.0)),
    }[kind]
    (row,) = load_bundle("mmwhs_ssl").segment(image, spacing).measurements
    assert {"distribution_shift", "high_uncertainty", "no_heart"} & set(row["flag_codes"].split("; "))


@pytest.mark.parametrize(
    ("warp", "tta_count", "mirror_tta"),
    [({}, 8, False), ({"flip": False}, 1, False), ({"degrees": 20}, 2, True), ({"flip": 0.1}, 1, False)],
)
def test_tta_is_limited_to_the_training_augmentations(acdc, tmp_path, warp, tta_count, mirror_tta):
    settings = {f"batches::warp::{name}": value for name, value in warp.items()}
    run_bundle("acdc_ssl", dataset_dir=acdc, output_dir=tmp_path, max_steps=1, **TINY_SETTINGS, **settings)
    inferer = load_bundle(tmp_path).segmenter.inferer
    assert (inferer.views, inferer.mirror_tta) == (tta_count, mirror_tta)
