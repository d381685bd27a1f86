"""Experiments on CAMUS: few labels, and the shipped weights. Also few labels on Sunnybrook's whole cines."""

from scripts.experiments.experiment import EQUAL_BUDGET, THREE, Experiment

_SECOND_STAGE: dict[str, object] = {"max_steps": 3600, "optimiser::lr": 0.005, "optimiser::adamw_lr": 0.0013}
_SECOND_STAGE |= {"train::handlers::0::validation_count": 4, "fine_tuning": False}
_MILD: dict[str, object] = {
    "batches::warp::stretch": 0.06,
    "batches::warp::flip": False,
    "batches::intensity::gamma": 0.35,
}
_MILD |= {"batches::intensity::sector": 0, "batches::intensity::marks": 0, "train::trainer::bfloat16": False}
_TEN_MINUTES = EQUAL_BUDGET | {"train::trainer::max_cpu_minutes": 10}


def plan_echo(title: str, *overlays: str, seeds: tuple[int, ...] = (0,), **settings: object) -> Experiment:
    return Experiment(title, "camus_retrain", EQUAL_BUDGET | settings, overlays, seeds)


def plan_ablation(title: str, *overlays: str, seeds: tuple[int, ...] = (0,), **settings: object) -> Experiment:
    """Of the paper's own network and loss, with milder augmentation than the default."""
    return plan_echo(title, "paper_network", "mean_teacher", *overlays, seeds=seeds, **_MILD, **settings)


def _plan_few_echoes(title: str, *overlays: str, **settings: object) -> Experiment:
    return Experiment(title, "camus_retrain", _TEN_MINUTES | {"labelled": 5} | settings, overlays, THREE)


def _plan_few_cines(title: str, *overlays: str) -> Experiment:
    return Experiment(title, "acdc_ssl", _TEN_MINUTES | {"labelled": 1}, overlays, THREE, data_directory="sunnybrook")


GROUPS: dict[str, dict[str, Experiment]] = {
    "camus": {
        "camus_search": Experiment("The search's supernet", "camus_search", {"max_steps": 800}),
        "camus_varied": Experiment(
            "All labels, varied",
            "camus_retrain",
            {"max_steps": 14000, "train::handlers::0::validation_count": 2},
            ("supervised", "varied"),
        ),
        "camus_shipped": Experiment(
            "Then fine-tuned: shipped", "camus_retrain", _SECOND_STAGE, ("supervised",), start="camus_varied"
        ),
    },
    "few_echoes": {
        "camus5_class_aware": _plan_few_echoes("The default: class-aware, with CutMix"),
        "camus5_threshold": _plan_few_echoes("A threshold, with CutMix", "threshold"),
        "camus5_no_cutmix": _plan_few_echoes("Class-aware, without CutMix", **{"batches::cutmix": False}),
        "camus5_labels_only": _plan_few_echoes("Supervised only", "supervised"),
    },
    "few_cines": {
        "sunnybrook1": _plan_few_cines("The default"),
        "sunnybrook1_supervised": _plan_few_cines("Supervised only", "supervised"),
    },
    "mean_teacher": {
        "teacher_none": plan_ablation("Supervised only", "supervised", labelled=0.1),
        "teacher_ratio_2": plan_ablation("Mean Teacher, Nu/Nl = 2", "ratio_2", labelled=0.1),
        "teacher_ratio_10": plan_ablation("Mean Teacher, Nu/Nl = 10", "ratio_10", labelled=0.1),
    },
    "ten_folds": {
        "camus_folds": Experiment("Ten folds", "camus_retrain", {"max_steps": 4800}, folds=tuple(range(1, 11))),
    },
}
