"""Experiments on ACDC."""

from scripts.commands import get_config_paths
from scripts.experiments.experiment import EQUAL_BUDGET, THREE, Experiment
from sshnn_components.files import read_json

#: The paper's λ and β, with whole crops throughout.
_UNTUNED: dict[str, object] = {"unsupervised_loss::sampling_power": 2.5, "unsupervised_loss::stability_power": 1.5}
_UNTUNED |= {"batches::small_until": 0}
_SEVEN_SHORT: dict[str, object] = {"labelled": 7, "max_steps": 5200, "train::trainer::bfloat16": False}
_FINE_STAGE: dict[str, object] = {
    "max_steps": 12000,
    "fine_tuning": False,
    "grid::spacing": 1.2,
    "optimiser::lr": 0.008,
    "optimiser::adamw_lr": 0.002,
    "train::handlers::0::validation_count": 1,
}


def _plan_mri(title: str, labelled: int, minutes: float, *overlays: str, seeds: tuple[int, ...] = (0,)) -> Experiment:
    budget = EQUAL_BUDGET | {"train::trainer::max_cpu_minutes": minutes}
    return Experiment(title, "acdc_ssl", {"labelled": labelled, **budget}, overlays, seeds)


def _plan_untuned(title: str, *overlays: str, seeds: tuple[int, ...] = (0,), **settings: object) -> Experiment:
    """With coarse.json. What another overlay sets stands."""
    overlaid = [name for path in get_config_paths("acdc_ssl", *overlays)[1:] for name in read_json(path)]
    untuned = {name: value for name, value in _UNTUNED.items() if not name.startswith(tuple(overlaid))}
    return Experiment(title, "acdc_ssl", untuned | settings, ("coarse", *overlays), seeds)


def _plan_loss(title: str, *overlays: str, seeds: tuple[int, ...] = (0,), **arguments: object) -> Experiment:
    """`arguments` are those of the class-aware loss."""
    changed = {f"unsupervised_loss::{name}": value for name, value in arguments.items()}
    return _plan_untuned(title, *overlays, seeds=seeds, labelled=1, **EQUAL_BUDGET, **changed)


GROUPS: dict[str, dict[str, Experiment]] = {
    "acdc": {
        "acdc1": _plan_mri("1 labelled patient", 1, 5, "coarse", seeds=THREE),
        "acdc1_threshold": _plan_mri("1, threshold", 1, 5, "coarse", "threshold", seeds=THREE),
        "acdc3": _plan_untuned("3, untuned", labelled=3, max_steps=11000),
        "acdc7": _plan_untuned("7, untuned", labelled=7, max_steps=11000),
        "acdc7_short": Experiment("7, short", "acdc_ssl", _SEVEN_SHORT, ("coarse",), THREE),
        "acdc7_short_supervised": Experiment(
            "7, short, supervised only", "acdc_ssl", _SEVEN_SHORT, ("coarse", "supervised")
        ),
        "acdc7_default": _plan_mri("7, the default recipe", 7, 20, seeds=THREE),
        "acdc_first_stage": _plan_untuned("All 70, first stage", "plain_ends", max_steps=18000),
        "acdc_shipped": Experiment(
            "All 70, second stage: shipped", "acdc_ssl", _FINE_STAGE, ("supervised", "mild"), start="acdc_first_stage"
        ),
    },
    "class_aware": {
        "loss_class_aware": _plan_loss("Class-aware", seeds=THREE),
        "loss_threshold": _plan_loss("Confidence threshold", "threshold", seeds=THREE),
        "loss_supervised": _plan_loss("Supervised only", "supervised", seeds=THREE),
        "loss_no_sampling": _plan_loss("No sampling", "no_sampling"),
        "loss_no_stabilisation": _plan_loss("No stabilisation", "no_stabilisation"),
        "loss_neither": _plan_loss("Neither", "no_sampling", "no_stabilisation"),
        "loss_average_fusion": _plan_loss("Average fusion", "average_fusion"),
        "loss_paper": _plan_loss("paper.json", "paper"),
        "loss_paper_supervised": _plan_loss("paper.json, supervised only", "paper", "supervised"),
        "loss_literal": _plan_loss(
            "The literal loss in our recipe", min_sampling_rate=0, prior_correction=False, per_image=True, dice_weight=0
        ),
        "loss_no_dice": _plan_loss("No Dice term", dice_weight=0),
        "loss_no_dice_neither": _plan_loss(
            "No Dice term, sampling or stabilisation", "no_sampling", "no_stabilisation", dice_weight=0
        ),
        "loss_plain_ends": _plan_loss("Class-aware, plain ends", "plain_ends"),
    },
}
