"""Experiments on HVSMR. Pretraining needs DATA/hvsmr_rendered, which `scripts.render_pretraining` writes."""

from dataclasses import replace

from scripts.experiments.experiment import EQUAL_BUDGET, FIVE, Experiment


def _plan_whole_heart(
    title: str, *overlays: str, minutes: float = 5, folds: tuple[int | None, ...] = (None,), **settings: object
) -> Experiment:
    budget = EQUAL_BUDGET | {"train::trainer::max_cpu_minutes": minutes}
    return Experiment(title, "mmwhs_ssl", budget | settings, overlays, folds=folds)


def _plan_from_pretraining(title: str, minutes: float, folds: tuple[int | None, ...] = (None,)) -> Experiment:
    settings = {"fine_tuning": False, "optimiser::lr": 0.005, "optimiser::adamw_lr": 0.0013}
    experiment = _plan_whole_heart(title, "supervised", minutes=minutes, folds=folds)
    return replace(experiment, settings=experiment.settings | settings, start="hvsmr_pretraining")


GROUPS: dict[str, dict[str, Experiment]] = {
    "whole_heart": {
        "hvsmr": _plan_whole_heart("All labels"),
        "hvsmr_long": _plan_whole_heart("All labels, long", minutes=15),
        "hvsmr_folds": _plan_whole_heart("All labels, five folds", folds=FIVE),
        "hvsmr6_folds": _plan_whole_heart("Six labelled, five folds", minutes=3, folds=FIVE, labelled=6),
        "hvsmr6_threshold_folds": _plan_whole_heart(
            "The same, threshold", "threshold", minutes=3, folds=FIVE, labelled=6
        ),
        "hvsmr6_supervised_folds": _plan_whole_heart(
            "The same, supervised only", "supervised", minutes=3, folds=FIVE, labelled=6
        ),
        "hvsmr_pretraining": replace(
            _plan_whole_heart("Pretraining, scored on rendered images", "supervised", minutes=26),
            data_directory="hvsmr_rendered",
        ),
        "hvsmr_shipped": _plan_from_pretraining("Pretrained, then all labels: the shipped weights", minutes=4),
        "hvsmr_pretrained_folds": _plan_from_pretraining("The same, five folds", minutes=3, folds=FIVE),
    },
}
