"""Renames the Python names in configs. To rename a component or one of its arguments, add it to a table here.

The tables apply to every config, of any format, so that users' overlays and `::` overrides keep working. A new name
must therefore never be an old name of the same table.
"""

from typing import Any

#: Earlier `_target_` to current.
TARGETS: dict[str, str] = {
    "sshnn_components.data.Batches": "sshnn_components.training.BatchBuilder",
    "sshnn_components.data.InferenceSet": "sshnn_components.datasets.InferenceDataset",
    "sshnn_components.data.ScoringSet": "sshnn_components.datasets.EvaluationDataset",
    "sshnn_components.data.TrainingSet": "sshnn_components.datasets.TrainingDataset",
    "sshnn_components.data.ValidationSet": "sshnn_components.datasets.ValidationDataset",
    "sshnn_components.data.choose_anatomy": "sshnn_components.discovery.choose_anatomy",
    "sshnn_components.engines.FolderSegmenter": "sshnn_components.engines.InferenceEngine",
    "sshnn_components.engines.Scorer": "sshnn_components.engines.EvaluationEngine",
    "sshnn_components.engines.Survey": "sshnn_components.engines.PseudoLabelHandler",
    "sshnn_components.methods.StudentTeacher": "sshnn_components.training.StudentTeacher",
    "sshnn_components.methods.TimeCost": "sshnn_components.training.TimeCost",
    "sshnn_components.methods.muon_with_adamw": "sshnn_components.training.build_muon_with_adamw",
    "sshnn_components.networks.random_genotype": "sshnn_components.networks.sample_genotype",
    "sshnn_components.schedules.gaussian_ramp": "sshnn_components.schedules.compute_gaussian_ramp",
    "sshnn_components.schedules.linear": "sshnn_components.schedules.compute_linear_ramp",
    "sshnn_components.schedules.trapezoid": "sshnn_components.schedules.compute_trapezoid",
}
#: For each current `_target_`: earlier argument name to current, or to None if the argument was removed.
ARGUMENTS: dict[str, dict[str, str | None]] = {
    "sshnn_components.training.BatchBuilder": {
        "labelled": "labelled_batch_size",
        "unlabelled": "unlabelled_batch_size",
        "incomplete": "missing_class_sample_fraction",
        "near_heart": "foreground_crop_fraction",
        "spread": "centre_jitter",
        "cavity": "cavity_class",
    },
    "sshnn_components.engines.Checkpointer": {"folder": "output_directory", "seconds": "interval_seconds"},
    "sshnn_components.engines.PseudoLabelHandler": {"effort": "pseudo_label_ratio", "keep": "keep_fraction_range"},
    "sshnn_components.engines.Validation": {"times": "validation_count"},
    "sshnn_components.inference.HeartInferer": {
        "focus": "min_roi_size",
        "settled": "tta_early_stop_tolerance",
        "either_side": "mirror_tta",
        "rv_ends": None,
    },
    "sshnn_components.losses.ClassAwareLoss": {"floor": "min_sampling_rate", "dice": "dice_weight"},
    "sshnn_components.losses.SupervisedLoss": {"dice": "dice_weight"},
    "sshnn_components.losses.ThresholdLoss": {"dice": "dice_weight"},
    "sshnn_components.training.StudentTeacher": {
        "few_patients": "full_weight_max_patients",
        "start": "unsupervised_start_progress",
        "momentum": "ema_decay",
    },
    "sshnn_components.transforms.RandomWarp": {"squeeze": "cavity_scale_range"},
}
#: Text in `$` expressions, earlier to current, such as ".class_of(". A replacement must not contain its original.
EXPRESSIONS: dict[str, str] = {
    ".class_of(": ".get_class_index(",
    "workflows.bundle_root()": "workflows.get_bundle_root()",
    ".random_genotype(": ".sample_genotype(",
}


def rename_components(config: Any) -> Any:
    """Return a copy of `config`, or of any part of one, with current names.

    If a component has an argument under both names, the later key takes precedence, since an override appends its key.
    """
    if isinstance(config, list):
        return [rename_components(entry) for entry in config]
    if isinstance(config, str) and config.startswith("$"):
        for earlier, current in EXPRESSIONS.items():
            config = config.replace(earlier, current)
    if not isinstance(config, dict):
        return config
    arguments: dict[str, str | None] = {}
    if isinstance(target := config.get("_target_"), str):
        config = config | {"_target_": TARGETS.get(target, target)}
        arguments = ARGUMENTS.get(config["_target_"], {})
    renamed = ((arguments.get(name, name), value) for name, value in config.items())
    return {name: rename_components(value) for name, value in renamed if name is not None}
