"""The inferer's region of interest, test-time augmentation and clean-up, with networks whose output is known."""

import numpy as np
import pytest
import torch

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.inference import HeartInferer
from sshnn_components.inference.components import find_spurious_components
from sshnn_components.inference.tta import DIHEDRAL_TRANSFORMS
from sshnn_components.transforms.blank_slices import find_blank_slices
from sshnn_components.transforms.grid import argmax_classes
from sshnn_components.workflows import load_bundle

BLOB = Anatomy.from_setting({"blob": 1})
CONNECTED_BLOB = Anatomy.from_setting([{"name": "blob", "value": 1, "one_piece": True}])


def threshold_images(images):
    return torch.cat([0.5 - images, images - 0.5], dim=1) * 50


def test_output_channels_are_ordered_by_frame_then_class():
    images = torch.zeros(2, 3, 2, 80, 90)
    for batch_index, frame_index in np.ndindex(2, 3):
        images[batch_index, frame_index, :, 10 + 30 * batch_index :][:, :9, 20 : 30 + frame_index] = 1
    output = HeartInferer(BLOB, min_roi_size=32)(images, threshold_images)
    torch.testing.assert_close(output[:, 1::2], images)
    torch.testing.assert_close(output[:, ::2], 1 - images)


@pytest.mark.parametrize("tta_count", [1, 8])
def test_roi_grows_when_the_heart_moves_out_of_it(tta_count):
    images = torch.zeros(2, 4, 150, 170)
    images[0, :, 20:40, 30:45] = 1
    images[1, :, 25:120, 35:160] = 1
    predictions = HeartInferer(BLOB, tta_count, min_roi_size=32).predict_frames(images, threshold_images)
    for image, prediction in zip(images, predictions, strict=True):
        assert np.array_equal(prediction.pad_to_grid(prediction.classes, image.shape), image.numpy())


@pytest.mark.parametrize(("anatomy", "expected_area"), [(CONNECTED_BLOB, 100), (BLOB, 104)])
def test_only_single_component_structures_lose_spurious_components(anatomy, expected_area):
    images = torch.zeros(1, 1, 32, 32)
    images[..., :10, :10] = images[..., 20:22, 20:22] = 1
    (prediction,) = HeartInferer(anatomy).predict_frames(images, threshold_images)
    assert prediction.classes.sum() == (prediction.probabilities[:, 1] > 0.5).sum() == expected_area


def test_component_in_contact_with_another_structure_outranks_a_larger_one():
    classes = np.zeros((2, 30, 30), np.uint8)
    classes[:, 2:8, 2:5], classes[:, 2:8, 5:8], classes[:, 15:, 15:] = 1, 2, 1
    spurious = find_spurious_components(classes == 1, classes, image=classes)
    assert np.array_equal(np.argwhere(spurious).min(axis=0), [0, 15, 15])


@pytest.mark.parametrize("min_roi_size", [None, 32])
@pytest.mark.parametrize(
    ("gap", "offset", "noise", "is_bridged"),
    [([3], 0, 0, True), ([3, 4], 0.3, 0, True), ([5], 0, 0.02, True), ([3], 0, 0.4, False)],
    ids=["zeros", "two constant slices", "noise", "tissue without the structure"],
)
def test_components_are_connected_only_across_blank_slices(gap, offset, noise, is_bridged, min_roi_size):
    texture = torch.rand(1, 9, 64, 64, generator=torch.Generator().manual_seed(0))
    images = 0.4 * texture
    images[..., 10:26, 10:26] = 1
    images[:, gap] = offset + noise * texture[:, gap]
    expected = (images[0] > 0.5).numpy()
    expected[: gap[0]] &= is_bridged
    images[:, 1, 28:30, 28:30] = 1  # spurious with or without a gap
    (prediction,) = HeartInferer(CONNECTED_BLOB, min_roi_size=min_roi_size).predict_frames(images, threshold_images)
    assert np.array_equal(prediction.pad_to_grid(prediction.classes, expected.shape), expected)


@pytest.mark.parametrize("frame_count", [1, 5])
def test_flips_and_quarter_turns_of_a_stack_do_not_change_its_probabilities(frame_count):
    segmenter, create_frame = load_bundle("acdc_ssl").segmenter, phantoms.create_short_axis_phantom(0, (171, 160, 6))
    images = torch.from_numpy(np.stack([create_frame(index / 5)[0].T for index in range(frame_count)]) / 400).float()
    expected = segmenter.inferer(images[None], segmenter.model)
    assert {2, 3} < set(expected[0, :4].argmax(dim=0).unique().tolist())
    for transform in DIHEDRAL_TRANSFORMS[1:4]:
        actual = segmenter.inferer(transform.apply_orientation(images[None]), segmenter.model)
        torch.testing.assert_close(transform.invert_orientation(actual), expected, atol=2e-3, rtol=0)


def test_blank_end_slices_are_padding():
    frame = np.random.default_rng(0).random((8, 16, 16))
    frame[[0, 1, 4, 7]] = 0
    assert find_blank_slices(frame).tolist() == [4]
    assert find_blank_slices(np.zeros((3, 16, 16))).tolist() == []


def test_blank_slice_leaves_the_other_slices_of_a_stack_segmented(mri_run):
    model, image = load_bundle(mri_run), phantoms.create_short_axis_phantom(100)(0)[0]
    expected_areas = (model.segment(image, (1.8, 1.8, 10)).mask == 3).sum(axis=(0, 1))
    assert expected_areas[:5].all()
    image[:, :, 2] = expected_areas[2] = 0
    areas = (model.segment(image, (1.8, 1.8, 10)).mask == 3).sum(axis=(0, 1))
    np.testing.assert_allclose(areas, expected_areas, rtol=0.05, atol=3)


def test_argmax_matches_numpy_with_ties():
    probabilities = torch.randint(3, (2, 9, 20, 30), generator=torch.Generator().manual_seed(0)) / 3
    assert (argmax_classes(probabilities) == probabilities.numpy().argmax(axis=1)).all()


def test_tta_continues_only_for_slices_whose_first_two_passes_differ():
    images, batch_sizes = torch.zeros(1, 2, 32, 32), []
    images[0, 0, 4:20, 2:12], images[0, 1, 4:20, 2:12] = 1, 0.5

    def predict_logits(batch):
        """Detect a bright region anywhere, and a dim one only in the left half."""
        batch_sizes.append(len(batch))
        foreground = (batch > 0.7) | ((batch > 0) & (torch.arange(32) < 16))
        return 9 * torch.cat([~foreground, foreground], dim=1).float()

    early_stopped = HeartInferer(BLOB, 4, tta_early_stop_tolerance=0.07)(images[None], predict_logits)
    assert batch_sizes == [2, 2, 1, 1]
    expected = HeartInferer(BLOB, 4)(images[None], predict_logits)
    assert batch_sizes[4:] == [2, 2, 2, 2]
    torch.testing.assert_close(early_stopped, expected)


@pytest.mark.parametrize("foreground_slice_count", [0, 1])
def test_slice_without_foreground_gets_one_tta_pass(foreground_slice_count):
    images, batch_sizes = torch.zeros(1, 3, 32, 32), []
    images[0, :foreground_slice_count, 4:20, 2:12] = 1

    def predict_logits(batch):
        batch_sizes.append(len(batch))
        return 9 * torch.cat([1 - batch, batch], dim=1)

    (prediction,) = HeartInferer(BLOB, 4, tta_early_stop_tolerance=0.07).predict_frames(images, predict_logits)
    assert batch_sizes == [3, 1][: 1 + foreground_slice_count]
    assert np.array_equal(prediction.classes, images[0])


def test_zoomed_tta_passes_are_resized_to_the_input_grid():
    images, areas = torch.zeros(1, 1, 64, 96), []
    images[..., 10:30, 50:80] = 1

    def predict_logits(batch):
        areas.append(int((batch > 0.5).sum()))
        return threshold_images(batch)

    (prediction,) = HeartInferer(BLOB, views=6, mirror_tta=True).predict_frames(images, predict_logits)
    assert np.array_equal(prediction.classes, images[0])
    assert sorted(areas) == pytest.approx(600 * np.repeat([0.8, 1, 1.2], 2) ** 2, rel=0.06)
