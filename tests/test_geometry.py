"""Seeded property tests of resampling to the working grid and back, and of augmentation."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from sshnn_components import phantoms
from sshnn_components.anatomy import Anatomy
from sshnn_components.io.scan import LPS_TO_RAS, Scan
from sshnn_components.masks import compute_bounding_box
from sshnn_components.protocols import create_protocol
from sshnn_components.training.batch_sampler import get_epoch_indices
from sshnn_components.training.batches import BatchBuilder
from sshnn_components.training.pseudo_labels import find_non_basal_slices
from sshnn_components.training.samples import SampleSource
from sshnn_components.transforms import Grid, RandomIntensity, RandomWarp
from tests.commands import compute_dice

CPU = torch.device("cpu")


def map_to_grid(grid, voxels, affine):
    return create_protocol(grid, Anatomy.from_setting({"LV": 1})).geometry.compute_mapping(Scan(voxels, affine))


def permute_axes(array, affine, seed):
    rng = np.random.default_rng(seed)
    order = np.stack([rng.permutation(3), rng.choice([-1, 1], 3)], axis=1)
    return nib.apply_orientation(array, order), affine @ nib.orientations.inv_ornt_aff(order, array.shape)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("protocol", ["short_axis", "axial"])
def test_the_working_image_does_not_depend_on_storage_order(protocol, seed):
    image = phantoms.create_short_axis_phantom(seed)(0)[0][..., None]
    affine = np.diag([1.8, 1.7, 10, 1])
    affine[:3, :3] = nib.eulerangles.euler2mat(*np.random.default_rng(seed).uniform(-0.5, 0.5, 3)) @ affine[:3, :3]
    results = []
    for voxels, stored_affine in ((image, affine), permute_axes(image, affine, seed)):
        grid_mapping = map_to_grid(Grid(protocol), voxels, stored_affine)
        results.append(grid_mapping.resample_image(grid_mapping.reorient_voxels(voxels)[0]))
    assert torch.equal(*results)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("protocol", ["short_axis", "axial"])
def test_inverse_resampling_equals_trilinear_interpolation(protocol, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    voxels = np.zeros((*rng.integers(30, 60, 2), rng.integers(4, 12), 1), np.uint8)
    grid_mapping = map_to_grid(Grid(protocol), voxels, np.diag([*rng.uniform(0.8, 2.5, 2), rng.uniform(4, 6), 1]))
    _, height, width = grid_mapping.shape
    logits = F.interpolate(3 * torch.randn(1, 3, 3, 4, 4), grid_mapping.shape, mode="trilinear")[0]
    logits[0] += 1000
    logits[0, :, 4:-3, 5:-4] -= 1000
    probabilities, frame = logits.softmax(0), grid_mapping.reorient_voxels(voxels)[0]
    grid_mapping.write_native_classes(probabilities.transpose(0, 1)[:, :, 2 : height - 1, 3 : width - 2], (2, 3), frame)
    expected = F.interpolate(probabilities[None], frame.shape, mode="trilinear")[0].argmax(0).numpy()
    assert expected.any()
    assert (frame != expected).mean() < 1e-4


def test_a_box_with_foreground_at_its_edges_gives_the_mask_of_the_whole_grid():
    voxels = np.zeros((2, 40, 50, 3, 1), np.uint8)
    grid_mapping = map_to_grid(Grid("short_axis", spacing=1.7), voxels[0], np.diag([1.1, 1.1, 10, 1]))
    classes = torch.zeros(grid_mapping.shape, dtype=torch.long)
    classes[1:, 5:12, :9] = 1
    probabilities = F.one_hot(classes).movedim(-1, 1).float()
    whole, boxed = (grid_mapping.reorient_voxels(array)[0] for array in voxels)
    grid_mapping.write_native_classes(probabilities, (0, 0), whole)
    grid_mapping.write_native_classes(probabilities[:, :, 5:12, :9], (5, 0), boxed)
    expected = F.interpolate(probabilities, whole.shape[1:], mode="bilinear").argmax(1).numpy()
    assert np.array_equal(whole, expected)
    assert np.array_equal(boxed, expected)


@pytest.mark.parametrize("seed", range(4))
def test_labels_survive_the_round_trip(seed):
    labels, affine = permute_axes(
        phantoms.create_short_axis_phantom(seed)(0)[1][..., None], np.diag([1.8, 1.8, 10, 1]), seed
    )
    grid_mapping, restored = map_to_grid(Grid("short_axis", spacing=1.1), labels, affine), np.zeros_like(labels)
    working = grid_mapping.resample_labels(grid_mapping.reorient_voxels(labels)[0])
    grid_mapping.write_native_classes(
        F.one_hot(working.long()).movedim(-1, 1).float(), (0, 0), grid_mapping.reorient_voxels(restored)[0]
    )
    assert compute_dice(labels, restored) > 0.99


@pytest.mark.parametrize("reorient", [np.transpose, np.flip, lambda image: np.flip(image).T])
def test_an_echo_is_reoriented_regardless_of_its_header(reorient):
    image, grid, results = phantoms.create_echo_phantom(0)(0)[0], Grid("echo"), []
    for stored in (image, reorient(image)):
        grid_mapping = map_to_grid(grid, stored[..., None, None], LPS_TO_RAS)
        results.append(grid_mapping.resample_image(grid_mapping.reorient_voxels(stored[..., None, None])[0]))
    assert torch.equal(*results)


@pytest.mark.parametrize("seed", range(4))
def test_each_sample_gets_a_different_warp_that_also_applies_to_its_label(seed):
    torch.manual_seed(seed)
    labels = torch.tensor(phantoms.create_short_axis_phantom(seed)(0)[1][:, :96, 1]).expand(4, 1, 96, 96)
    warp = RandomWarp(degrees=180, zoom=0.3, stretch=0.1, shift=0.05, flip=True, elastic=3)
    grid = warp.sample_grid(4, 96, 64, CPU)
    cavity, warped = warp.apply_grid(labels == 3, grid) > 0.5, warp.apply_grid(labels, grid, "nearest")
    assert compute_dice(cavity.numpy(), (warped == 3).numpy()) > 0.97
    assert len({image.numpy().tobytes() for image in warped}) == 4


@pytest.mark.parametrize("factor", [0.02, 0.5, 1.4])
def test_cavity_scaling_preserves_myocardial_area(factor):
    torch.manual_seed(0)
    radius = torch.tensor(np.hypot(*np.ogrid[-44:52, -50:46]))
    labels = ((radius < 18).int() + (radius < 26).int()).expand(8, 1, 96, 96)
    warp = RandomWarp(cavity_scale_range=(factor, factor))
    warped = warp.apply_grid(labels, warp.scale_cavity(warp.sample_grid(8, 96, 96, CPU), labels[:, 0] == 2), "nearest")
    myocardium, cavity = ((warped == value).sum(dim=(1, 2, 3)).numpy() / np.pi for value in (1, 2))
    assert myocardium == pytest.approx(26**2 - 18**2, rel=0.04)
    is_scaled = np.isclose(cavity / 18**2, factor**2, atol=0.03)
    assert 0 < is_scaled.sum() < 8
    assert cavity[~is_scaled] == pytest.approx(18**2, rel=0.02)


def test_augmentation_at_zero_strength_is_a_central_crop():
    images = torch.rand(2, 1, 48, 48)
    cropped = RandomWarp.apply_grid(images, RandomWarp().sample_grid(2, 48, 32, CPU))
    torch.testing.assert_close(RandomIntensity()(cropped), images[..., 8:40, 8:40], atol=1e-4, rtol=0)


def test_an_epoch_samples_each_image_once():
    indices = get_epoch_indices(7, 0, 0, 5) + get_epoch_indices(7, 0, 5, 9)
    assert sorted(indices[:7]) == sorted(indices[7:]) == list(range(7))
    assert indices[:7] != indices[7:]


@pytest.mark.parametrize(("crop", "small_crop"), [(96, 64), (128, 96), (48, 32), (32, 32), (16, 16), (None, None)])
def test_crops_are_smaller_only_early_in_training(crop, small_crop):
    batches = BatchBuilder(1, 0, RandomWarp(), RandomIntensity(), crop, small_until=0.6)
    assert [batches.resolve_crop(progress).crop for progress in (0, 0.59, 0.6, 1)] == [
        small_crop,
        small_crop,
        crop,
        crop,
    ]


def create_label_stack(*areas):
    """Return a (Z, 1, 40) mask. `areas` has each structure's pixel count in each slice."""
    rows = [np.repeat([*range(1, len(row) + 1), 0], [*row, 40 - sum(row)]) for row in areas]
    return np.array(rows, np.uint8)[:, None]


@pytest.mark.parametrize(
    ("areas", "expected_indices"),
    [
        ([(0, 0), (0, 9), (9, 9), (8, 8), (5, 5), (2, 3), (0, 1), (0, 0)], [3, 4, 5, 6]),
        ([(9, 9, 0), (8, 8, 0), (6, 6, 0), (4, 4, 1), (2, 2, 0)], [1, 2, 3, 4]),  # a scar in one slice
        ([(9, 9), (8, 8)], [0, 1]),
        ([(0, 0)] * 4, []),
    ],
)
def test_basal_slices_are_excluded_in_either_slice_order(areas, expected_indices):
    assert find_non_basal_slices(create_label_stack(*areas)).tolist() == expected_indices
    assert find_non_basal_slices(create_label_stack(*areas[::-1])).tolist() == sorted(
        len(areas) - 1 - slice_index for slice_index in expected_indices
    )


def test_slices_that_lack_a_structure_are_oversampled():
    def measure_frequencies(*stacks):
        slices = SampleSource([SimpleNamespace(labels=stack, slice_count=len(stack)) for stack in stacks], CPU)
        batches = BatchBuilder(1, 0, RandomWarp(), RandomIntensity(), missing_class_sample_fraction=0.2)
        return np.bincount(batches.oversample_missing_classes(slices, [0, 1, 2, 3] * 2500)) / 10_000

    torch.manual_seed(0)
    assert measure_frequencies(create_label_stack((0, 0), (3, 3)), create_label_stack((3, 3), (0, 3))) == pytest.approx(
        [0.3, 0.2, 0.2, 0.3], abs=0.015
    )
    assert measure_frequencies(create_label_stack(*[(3, 3)] * 4)).tolist() == [0.25] * 4


@pytest.mark.parametrize("shape", [(9,), (6, 11), (4, 7, 5)])
def test_bounding_box_equals_scipys(shape):
    rng = np.random.default_rng(0)
    for fraction in [0, *rng.random(30) ** 4]:
        mask = rng.random(shape) < fraction
        for margin, dilated in enumerate([mask, ndimage.binary_dilation(mask)]):
            assert compute_bounding_box(mask, margin) == next(iter(ndimage.find_objects(dilated.view(np.uint8))), ())
