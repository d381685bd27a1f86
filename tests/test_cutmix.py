"""CutMix between unlabelled images, and the mixing of their targets."""

import pytest
import torch
from torch import nn

from sshnn_components.errors import InputError
from sshnn_components.losses import SupervisedLoss
from sshnn_components.training import Batch, BatchBuilder, RandomCutMix, StudentTeacher
from sshnn_components.transforms import RandomIntensity, RandomWarp
from tests.trainers import build_trainer


@pytest.mark.parametrize("spatial_size", [(40, 20), (10, 20, 30)])
def test_masks_are_boxes_with_the_configured_probability_and_sides(spatial_size):
    torch.manual_seed(0)
    masks = RandomCutMix(0.7, (0.2, 0.6)).sample_mask(torch.empty(400, 3, *spatial_size))
    assert masks.shape == (400, 1, *spatial_size)
    boxes = [mask[0].nonzero() for mask in masks if mask.any()]
    assert len(boxes) == pytest.approx(280, abs=30)
    sides = torch.stack([box.amax(0) - box.amin(0) + 1 for box in boxes])
    assert sides.prod(1).tolist() == [len(box) for box in boxes]
    fractions = sides / torch.tensor(spatial_size)
    assert (fractions.min().item(), fractions.max().item()) == pytest.approx((0.2, 0.6))
    assert masks.any(0).float().mean() > 0.9


@pytest.mark.parametrize("has_pseudo_labels", [False, True])
def test_the_teacher_labels_unmixed_images_and_each_target_pixel_matches_the_students_input(has_pseudo_labels):
    torch.manual_seed(0)
    classes = torch.arange(4).view(4, 1, 1, 1).expand(4, 1, 16, 16)  # sample i has the intensity and the class i
    images, teacher_inputs, loss_targets = classes.float(), [], []
    batch = Batch(images, images, *((classes, torch.full_like(images, 0.9)) if has_pseudo_labels else ()))
    mixed = BatchBuilder(4, 4, RandomWarp(), RandomIntensity(), cutmix=RandomCutMix(1.0)).apply_cutmix(batch)

    def record_targets(logits, targets):
        loss_targets.append(targets)
        return logits.sum()

    def classify_by_intensity(inputs, network):
        if network is method.teacher:
            teacher_inputs.append(inputs)
        return -(inputs - torch.arange(4).view(4, 1, 1)).abs()

    method = StudentTeacher(nn.Identity(), SupervisedLoss(), record_targets)
    method(Batch(images, images, classes), mixed, 0, 0.0, classify_by_intensity)
    assert [image.unique().tolist() for image in mixed.image] == [[0, 3], [0, 1], [1, 2], [2, 3]]
    assert torch.equal(loss_targets[0].argmax(1, keepdim=True), mixed.image.long())
    assert [torch.equal(inputs, images) for inputs in teacher_inputs] == ([] if has_pseudo_labels else [True])


def test_the_echo_default_mixes_only_unlabelled_images_and_the_seed_determines_the_boxes(camus):
    sampler = build_trainer("camus_retrain", camus, device="cpu").samplers[0]
    masks = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        labelled, unlabelled = sampler.sample_batches(3, 0.5)
        assert labelled.cutmix_mask is None
        masks.append(unlabelled.cutmix_mask)
    assert torch.equal(masks[0], masks[2])
    assert not torch.equal(masks[0], masks[1])


@pytest.mark.parametrize("settings", [{"probability": 70}, {"side_range": (0.7, 0.2)}, {"side_range": (16, 64)}])
def test_an_invalid_argument_is_named(settings):
    with pytest.raises(InputError, match=f"cutmix::{next(iter(settings))}"):
        RandomCutMix(**settings)
