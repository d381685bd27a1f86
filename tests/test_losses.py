"""Losses, class confidence and schedules, against worked examples and reference implementations."""

import math

import pytest
import torch
from monai.losses import DiceCELoss
from torch.nn import functional as F

from sshnn_components import schedules
from sshnn_components.losses import (
    ClassAwareLoss,
    ClassConfidence,
    ConsistencyLoss,
    FuzzyFusion,
    SupervisedLoss,
    ThresholdLoss,
    compute_class_indicators,
)
from sshnn_components.losses.confidence import compute_indicator_scores
from sshnn_components.losses.fuzzy import CURVES, compute_fuzzy_rank
from sshnn_components.losses.labels import marginalize_unannotated_logits
from sshnn_components.training.muon import orthogonalize_matrices

INDICATORS = torch.tensor([[0.04, 0.005, 0.99], [0.55, 0.20, 0.70], [0.45, 0.12, 0.78], [0.18, 0.03, 0.94]])
CONFIDENCE = [0.996991, 0.895971, 0.932736, 0.983140]
PAPER_SETTINGS = {"min_sampling_rate": 0, "prior_correction": False, "per_image": True, "dice_weight": 0}


def approximate_values(values):
    return pytest.approx(values, abs=1e-5)


def make_class_aware_loss(confidence, **settings):
    tracker = ClassConfidence(len(confidence))
    tracker.load_state_dict(
        {"running": torch.tensor(confidence), "seen": torch.ones(len(confidence), dtype=torch.bool)}
    )
    return ClassAwareLoss(tracker, **settings)


def make_random_batch(seed, classes=4):
    torch.manual_seed(seed)
    return 3 * torch.randn(3, classes, 6, 5), torch.randint(classes - 1, (3, 6, 5))


def test_worked_example_of_fusion_and_sampling():
    scores, fusion = compute_indicator_scores(INDICATORS), FuzzyFusion()
    complement, rank_sum = fusion.compute_factors(scores)
    assert complement.tolist() == approximate_values([0.014618, 0.298914, 0.221535, 0.073281])
    assert rank_sum.tolist() == approximate_values([0.390297, 0.659982, 0.575790, 0.436308])
    assert fusion(scores).tolist() == approximate_values(CONFIDENCE)
    assert make_class_aware_loss(
        fusion(scores).tolist(), min_sampling_rate=0
    ).compute_sampling_rates().tolist() == approximate_values([0.000142, 1, 0.336181, 0.010575])


def test_worked_example_of_the_indicators():
    logits = torch.tensor([[0.1, 0.6, 0.2, 0.1], [0.5, 0.3, 0.1, 0.1]]).log().T.reshape(1, 4, 1, 2)
    indicators, present = compute_class_indicators(logits, torch.ones(1, 1, 2, dtype=torch.long))
    assert indicators[1].tolist() == approximate_values([1.128591, 0.1, 0.45])
    assert present.tolist() == [False, True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_indicators_average_over_pixels_and_then_over_images(seed):
    logits, labels = make_random_batch(seed)
    labels[0][labels[0] == 1] = 0
    indicators, _ = compute_class_indicators(logits, labels)
    for index in range(3):
        images = [p[:, label == index] for p, label in zip(logits.softmax(1), labels, strict=True) if index in label]
        means = [torch.stack([-(p * p.log()).sum(0), p.amax(0) - p[index], p[index]]).mean(1) for p in images]
        torch.testing.assert_close(indicators[index], torch.stack(means).mean(0))


@pytest.mark.parametrize("curve", CURVES)
def test_every_curve_falls_between_the_gompertz_end_points(curve):
    ranks = compute_fuzzy_rank(torch.linspace(0, 1, 50), curve)
    assert [ranks[0].item(), ranks[-1].item()] == approximate_values([1 - 1 / math.e, 1 - math.exp(-math.exp(-2))])
    assert (ranks.diff() < 0).all()


def test_top_m_penalises_the_classes_outside_it():
    scores = compute_indicator_scores(INDICATORS)
    assert FuzzyFusion(top_m=4)(scores).tolist() == approximate_values(CONFIDENCE)
    assert FuzzyFusion(top_m=3)(scores).tolist() == approximate_values([CONFIDENCE[0], 0, *CONFIDENCE[2:]])


def test_average_fusion_of_one_indicator_is_the_identity():
    logits, labels = make_random_batch(0)
    tracker = ClassConfidence(4, FuzzyFusion("average"), ["confidence"])
    tracker.update(logits, labels)
    torch.testing.assert_close(tracker.running[:3], compute_class_indicators(logits, labels)[0][:3, 2])


def test_running_confidence_starts_at_the_first_observation_and_ignores_absent_classes():
    tracker, fresh = ClassConfidence(4, momentum=0.9), ClassConfidence(4)
    tracker.update(*make_random_batch(0))
    first = tracker.running.clone()
    logits, labels = make_random_batch(1)
    labels[labels == 1] = 3
    tracker.update(logits, labels)
    fresh.update(logits, labels)
    expected = 0.9 * first + 0.1 * fresh.running
    expected[1], expected[3] = first[1], fresh.running[3]
    torch.testing.assert_close(tracker.running, expected)


def test_literal_loss_weights_each_image_and_skips_those_with_no_sample():
    logits, teacher = make_random_batch(0)[0], make_random_batch(1)[0].softmax(1)
    teacher[2] = torch.tensor([0.7, 0.1, 0.1, 0.1]).view(4, 1, 1)
    teacher_confidence, labels = teacher.max(1)
    weights = (labels != 0) * teacher_confidence**1.5  # the background is never sampled, and the others always
    errors = F.cross_entropy(logits, labels, reduction="none")
    expected = sum((weights[i] * errors[i]).sum() / weights[i].sum() for i in (0, 1)) / 2
    torch.testing.assert_close(make_class_aware_loss([1.0, 0.5, 0.5, 0.5], **PAPER_SETTINGS)(logits, teacher), expected)


@pytest.mark.parametrize(("corrected", "expected"), [(True, 0.2), (False, 0.2 / (0.2 + 0.8 * 0.5**2.5))])
def test_prior_correction_removes_the_sampling_bias(corrected, expected):
    """A constant student converges to the class prior that the loss implies. The true prior is 0.2."""
    torch.manual_seed(0)
    teacher = F.one_hot((torch.arange(200_000) % 5 == 0).long()).T.reshape(1, 2, 400, 500).float()
    bias = torch.tensor([1 - expected, expected]).log().requires_grad_()
    loss = make_class_aware_loss([0.9, 0.8], min_sampling_rate=0, prior_correction=corrected, dice_weight=0)
    loss(bias.view(1, 2, 1, 1).expand_as(teacher), teacher).backward()
    assert bias.grad.abs().max() < 0.005


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("settings", [{}, PAPER_SETTINGS])
def test_class_aware_gradient_is_finite_and_does_not_reach_the_teacher(seed, settings):
    logits, labels = make_random_batch(seed)
    logits = (logits * 10 ** (seed % 4)).requires_grad_()
    teacher = make_random_batch(seed + 1)[0].requires_grad_()
    loss = ClassAwareLoss(ClassConfidence(4), **settings)
    if seed:
        loss.confidence.update(1000 * F.one_hot(labels, 4).movedim(-1, 1).float() if seed % 2 else logits, labels)
    loss(logits, teacher.softmax(1)).backward()
    assert logits.grad.isfinite().all()
    assert teacher.grad is None


@pytest.mark.parametrize("seed", range(3))
def test_supervised_loss_equals_monais(seed):
    logits, labels = make_random_batch(seed)
    monai_loss = DiceCELoss(
        include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1
    )
    torch.testing.assert_close(SupervisedLoss()(logits, labels), monai_loss(logits, labels[:, None]))


def test_consistency_and_threshold_losses_match_worked_examples():
    logits = torch.tensor([[0.5, 0.2], [0.5, 0.8]]).log().view(1, 2, 1, 2)
    teacher = torch.tensor([[0.6, 0.05], [0.4, 0.95]]).view(1, 2, 1, 2)
    assert ConsistencyLoss()(logits, teacher).item() == approximate_values((0.1**2 + 0.15**2) / 2)
    assert ThresholdLoss(0.9)(logits, teacher).item() == approximate_values(-math.log(0.8) / 2)


def test_ramp_follows_the_paper():
    assert [schedules.compute_gaussian_ramp(t, 0.2, 0.6) for t in (0, 0.4, 0.6, 1)] == approximate_values(
        [math.exp(-5), math.exp(-1.25), 1, 1]
    )


@pytest.mark.parametrize("steps", [500, 8000, 50_000])
def test_rescaled_momentum_decays_equally_per_fraction_of_any_run(steps):
    momentum = schedules.scale_momentum(0.99, 8000, step=steps // 2, progress=0.5)
    assert momentum ** (steps / 100) == pytest.approx(0.99**80)


@pytest.mark.parametrize("shape", [(20, 90), (90, 20)])
def test_muons_update_is_nearly_the_gradients_orthogonal_factor(shape):
    torch.manual_seed(0)
    gradient = torch.randn(1, *shape)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrices(gradient) - left @ right, 2) < 0.35


@pytest.mark.parametrize("label_shape", [(2, 6, 6), (2, 1, 6, 6)])
def test_confidence_with_a_stride_measures_only_that_subgrid(label_shape):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 6, 6), torch.randint(3, label_shape)
    strided, expected = ClassConfidence(3, stride=3), ClassConfidence(3)
    strided.update(logits, labels)
    expected.update(logits[..., ::3, ::3], labels[..., ::3, ::3])
    torch.testing.assert_close(strided.state_dict(), expected.state_dict())


@pytest.mark.parametrize("spatial", [(6, 8), (4, 6, 2)])
def test_losses_accept_monai_labels_and_ignore_the_spatial_shape(spatial):
    torch.manual_seed(0)
    logits, teacher = torch.randn(2, 2, 3, *spatial)
    labels, results = torch.randint(3, (2, *spatial)), []
    for predicted, teacher_logits, classes in (
        (logits, teacher, labels[:, None].float()),
        (logits.view(2, 3, 48, 1), teacher.view(2, 3, 48, 1), labels.view(2, 48, 1)),
    ):
        class_aware = ClassAwareLoss(ClassConfidence(3))
        class_aware.confidence.update(predicted, classes)
        torch.manual_seed(1)
        unsupervised = (
            loss(predicted, teacher_logits.softmax(1))
            for loss in (class_aware, ThresholdLoss(0.5, 1), ConsistencyLoss())
        )
        results.append([SupervisedLoss()(predicted, classes), class_aware.confidence.running, *unsupervised])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed", range(3))
def test_unannotated_classes_are_marginalized_in_the_background(seed):
    torch.manual_seed(seed)
    logits, label = torch.randn(2, 4, 5, 6), torch.randint(2, (2, 1, 5, 6))
    p = logits.softmax(dim=1)
    expected = torch.where(label[:, 0] == 1, p[:, 1], torch.stack([p[0, 0] + p[0, 2] + p[0, 3], p[1, 0]]))
    loss = SupervisedLoss(dice_weight=0)(marginalize_unannotated_logits(logits, label, [(2, 3), ()]), label)
    torch.testing.assert_close(loss, -expected.log().mean())
