"""Fine-tuning: a short run at a low learning rate, from another model's weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from sshnn_components.anatomy import IGNORE_INDEX
from sshnn_components.bundle.configs import limit_test_time_augmentation, open_bundle
from sshnn_components.bundle.trainer_builder import TrainerBuilder
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.cache import CachedVolume
from sshnn_components.datasets.label_checks import describe_frame, find_exchanged_labels, is_misplaced
from sshnn_components.datasets.label_permutation import refuse_label_permutation
from sshnn_components.datasets.splits import shuffle_patients
from sshnn_components.datasets.training_dataset import VolumePool
from sshnn_components.engines import Trainer
from sshnn_components.errors import raise_if_errors
from sshnn_components.inference import Segmenter
from sshnn_components.inference.prediction import Prediction
from sshnn_components.metrics.overlap import compute_confusion_matrix
from sshnn_components.training.anchors import count_added_basal_slices, create_anchor
from sshnn_components.training.pseudo_labels import predict_volume
from sshnn_components.transforms.grid import argmax_classes

_BASE_STEPS_MAX_PATIENTS, _FULL_RATE_MIN_PATIENTS = 5, 3


@dataclass(frozen=True)
class FineTuning:
    """The changes that `init_from` makes to a bundle's recipe.

    Args:
        steps: the default budget for up to five labelled patients. It grows with the square root of their number.
        rate: the factor on every learning rate for three or more labelled patients, and proportionally less for fewer.
        folds: the maximum number of cross-validation runs that give the held-out score.
        unlabelled: whether to use the unlabelled scans, as the bundle's method does.
        batches: arguments of the `batches` component that replace the bundle's. They may be nested, as for `warp`.
        anchor_cases: with `reviewed` short-axis stacks, the number of unreviewed cases that give anchor slices.
    """

    steps: int = 300
    rate: float = 0.15
    folds: int = 3
    unlabelled: bool = False
    batches: Mapping[str, Any] = field(default_factory=dict)
    anchor_cases: int = 0

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that do not depend on the data, by config id."""
        # The frozen normalisation statistics are those of full-size crops.
        overrides = {"method::frozen_statistics": True, "batches::small_until": 0}
        overrides |= _flatten_settings(self.batches, "batches")
        supervised = {"train::dataset::unlabelled_ratio": 0, "method::unsupervised": None}
        return overrides | ({} if self.unlabelled else supervised)


def _flatten_settings(settings: Any, config_id: str) -> dict[str, Any]:
    """Return the leaves of nested `settings` by their config ids below `config_id`."""
    if not isinstance(settings, Mapping):
        return {config_id: settings}
    children = (_flatten_settings(value, f"{config_id}::{name}") for name, value in settings.items())
    return {leaf_id: value for child in children for leaf_id, value in child.items()}


@dataclass
class FineTuningPlan:
    """Resolves `recipe` for a data set, and builds trainers from the result. It neither trains nor scores.

    Args:
        recipe: the `fine_tuning` setting.
        builder: has `init_from` and `recipe.get_overrides()`.
        dataset: the result of `builder.build_dataset()`.
        bundle_root: the bundle that is trained, whose inference config gives the inferer.
        labels_are_named: whether the user has named the label values. Otherwise they must be the starting model's.
    """

    recipe: FineTuning
    builder: TrainerBuilder
    dataset: TrainingDataset
    bundle_root: Path
    labels_are_named: bool

    def __post_init__(self) -> None:
        self._untrained = self.builder.add_overrides({"train::trainer::train_handlers": []}).build_trainer(self.dataset)

    @property
    def starting_network(self) -> nn.Module:
        """The network with the starting weights and the data set's classes."""
        return self._untrained.method.teacher

    @cached_property
    def folds(self) -> list[list[str]]:
        """The held-out patients of each cross-validation run. None of their labels trained the starting model."""
        labelled = self.dataset.split.labelled
        patients = shuffle_patients(set(labelled) - self.dataset.pretraining_patients)
        count = min(self.recipe.folds, len(patients)) if len(labelled) > 1 and not self.dataset.validation else 0
        return [patients[fold :: max(count, 2)] for fold in range(count)]

    @property
    def has_score(self) -> bool:
        """Whether any patient is held out."""
        return bool(self.folds or self.dataset.validation)

    def build_trainer(self, held_out: Collection[str] = ()) -> Trainer:
        """Build the run's trainer, or, given `held_out` patients, one without them and without handlers."""
        patient_count, budget = len(self.dataset.split.labelled), self._untrained.budget
        settings: dict[str, Any] = {
            "learning_rate_scale": self.recipe.rate * min(1, patient_count / _FULL_RATE_MIN_PATIENTS),
            "max_minutes": budget.max_minutes and budget.max_minutes / (1 + len(self.folds)),
            "max_cpu_minutes": budget.max_cpu_minutes and budget.max_cpu_minutes / (1 + len(self.folds)),
        }
        if not budget.is_set:
            settings["max_steps"] = round(self.recipe.steps * max(1, patient_count / _BASE_STEPS_MAX_PATIENTS) ** 0.5)
        if held_out:
            settings |= {"train_handlers": [], "compile": None}
        pool = self._completed_pool.select_patients(self._completed_pool.patients.difference(held_out))
        builder = self.builder.add_overrides({f"train::trainer::{name}": value for name, value in settings.items()})
        return builder.build_trainer(self.dataset.replace_pool(pool))

    def build_segmenter(self, network: nn.Module) -> Segmenter:
        """Wrap `network` as the run's inference config will."""
        parser = open_bundle(self.bundle_root, anatomy=self.dataset.anatomy)
        parser["inferer"] = limit_test_time_augmentation(parser["inferer"], self._untrained.batches.warp)
        inferer, root = parser.get_parsed_content("inferer"), self.builder.init_from or self.bundle_root
        return Segmenter(
            network, self.dataset.anatomy, self.dataset.grid, inferer, root, self._untrained.device
        ).use_current_weights()

    @cached_property
    def _completed_pool(self) -> VolumePool:
        """The pool with the starting model's predictions in unannotated voxels, so that no structure is forgotten.

        Raises if the labels contradict those predictions.
        """
        dataset, segmenter = self.dataset, self.build_segmenter(self.starting_network)
        scans = {scan.volumes[0].stem: scan for scan in dataset.prepared}
        confusion_matrix, completed, errors = np.zeros((dataset.anatomy.num_classes,) * 2, int), [], []
        predictions = dict[CachedVolume, np.ndarray]()
        for volume in dataset.pool.labelled:
            prediction = predict_volume(volume, segmenter.inferer, segmenter.model)
            classes = predictions[volume] = prediction.pad_to_grid(prediction.classes, volume.labels.shape)
            confusion_matrix += compute_confusion_matrix(volume.labels, classes, len(confusion_matrix))
            completed.append(_complete_label(volume, prediction, classes))
            if dataset.checks_labels and is_misplaced(volume, classes):
                name = describe_frame(scans[volume.stem], volume)
                errors.append(f"the label of {name} does not fit its image: is it mirrored, or another scan's?")
        if dataset.checks_labels:
            stems = {volume.stem for volume in predictions}
            errors += find_exchanged_labels(
                [scan for scan in dataset.prepared if scan.volumes[0].stem in stems], predictions
            )
        if not self.labels_are_named:
            refuse_label_permutation(confusion_matrix, dataset.anatomy)
        raise_if_errors(f"{dataset.data} can't be trained on:", errors)
        return VolumePool(completed + self._create_anchors(segmenter, predictions), dataset.pool.unlabelled)

    def _create_anchors(
        self, segmenter: Segmenter, predictions: Mapping[CachedVolume, np.ndarray]
    ) -> list[CachedVolume]:
        """Return the anchors of the unlabelled scans with a pinned ES, given the labelled volumes' `predictions`."""
        anatomy = self.dataset.anatomy
        scans = [scan for scan in self.dataset.prepared if scan.record.pinned_beats and not scan.record.label_path]
        if not scans:
            return []
        lv = anatomy.get_class_index("lv")
        skipped_count = count_added_basal_slices(
            (volume.labels == lv, predicted == lv) for volume, predicted in predictions.items()
        )
        anchors = []
        for scan in scans:
            volume = scan.volumes[scan.record.pinned_beats[0][1]]
            prediction = predict_volume(volume, segmenter.inferer, segmenter.model)
            predicted = prediction.pad_to_grid(prediction.classes, volume.images.shape)
            anchors.append(create_anchor(volume, predicted, anatomy, skipped_count))
        return [anchor for anchor in anchors if anchor]


def _complete_label(volume: CachedVolume, prediction: Prediction, classes: np.ndarray) -> CachedVolume:
    """Put the predicted (Z, H, W) `classes` in unknown voxels, and predicted unannotated classes in the background."""
    labels, candidates = volume.labels, np.array([0, *volume.unannotated_classes], np.uint8)
    unannotated = candidates[argmax_classes(prediction.probabilities[:, candidates.tolist()])]
    filled = np.select(
        [labels == IGNORE_INDEX, labels == 0], [classes, prediction.pad_to_grid(unannotated, labels.shape)], labels
    )
    return replace(volume, completed_labels=filled, unannotated_classes=())
