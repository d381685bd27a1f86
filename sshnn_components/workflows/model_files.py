"""Saving a trained model with its genotype, provenance and training statistics."""

from pathlib import Path

import torch

from sshnn_components import devices, distributed
from sshnn_components.bundle import configs
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.provenance import SPLIT, Provenance, merge_uses
from sshnn_components.datasets.training_dataset import sample_volumes
from sshnn_components.engines import History, Trainer, Validation
from sshnn_components.engines.checkpoint import save_tensors
from sshnn_components.engines.validation import copy_weights_to_cpu
from sshnn_components.files import write_json
from sshnn_components.inference import HeartInferer
from sshnn_components.inference.segmenter import TRAINING_STATISTICS_PATH, WEIGHTS_PATH
from sshnn_components.inference.training_statistics import TrainingStatistics, compute_appearance_features
from sshnn_components.networks import Genotype
from sshnn_components.outputs.reports import TrainingOutcome
from sshnn_components.training.pseudo_labels import predict_volume

_MAX_REFERENCE_SLICES = 400


def save_model(trainer: Trainer, directory: Path, source: Path, is_demo: bool, genotype: Genotype | None) -> None:
    """Write the teacher's weights and the files that belong with them into `directory`.

    `source` is the bundle that was trained, whose inferer computes the training statistics.
    """
    dataset = trainer.dataset
    save_tensors(directory / WEIGHTS_PATH, copy_weights_to_cpu(trainer.method.teacher))
    patients = set() if is_demo else dataset.pool.patients
    if genotype:
        genotype.setdefault("searched_on", sorted(patients.union(dataset.pretraining.trained_on)))
        write_json(directory / configs.GENOTYPE, genotype)
    provenance = _build_provenance(dataset, patients, set(genotype["searched_on"] if genotype else ()))
    write_json(directory / SPLIT, provenance.to_dict())
    inferer = configs.open_bundle(source, anatomy=dataset.anatomy).get_parsed_content("inferer")
    write_json(
        directory / TRAINING_STATISTICS_PATH,
        _fit_reference(trainer, HeartInferer.from_inferer(inferer, dataset.anatomy)).to_dict(),
    )


def _build_provenance(dataset: TrainingDataset, patients: set[str], search_patients: set[str]) -> Provenance:
    """Combine the run's `patients` with those of the starting model and of the search, which has only names."""
    split, inherited = dataset.split, dataset.pretraining
    trained_on = patients.union(inherited.trained_on)
    return Provenance(
        data_set=split.data_set,
        patients=split.patients,
        labelled=split.labelled,
        modality=split.modality,
        trained_on=sorted(trained_on | search_patients),
        validated_on=sorted({*split.patients["validation"], *inherited.validated_on}),
        scans=merge_uses(inherited.scans.items(), dataset.get_scan_uses().items()),
        matched_by_name=sorted((search_patients - trained_on).union(inherited.matched_by_name)),
    )


def summarise_run(
    trainer: Trainer, is_demo: bool, genotype: Genotype | None, starting_model: dict[str, str] | None
) -> TrainingOutcome:
    """Collect what the report and the model card show of a finished `trainer`."""
    dataset, teacher, world_size = trainer.dataset, trainer.method.teacher, distributed.get_world_size()
    validation, history = trainer.get_handler(Validation), trainer.get_handler(History)
    return TrainingOutcome(
        data=dataset.format_summary(),
        anatomy=dataset.anatomy,
        network=type(teacher).__name__,
        parameters=sum(parameter.numel() for parameter in teacher.parameters()),
        steps=trainer.counters.steps,
        minutes=trainer.counters.seconds / 60,
        hardware=devices.describe_device(trainer.device)
        + (f", in each of {world_size} processes" if world_size > 1 else ""),
        seed=dataset.seed,
        dice=validation.best_dice if validation else None,
        history=history.rows if history else [],
        genotype=genotype,
        demo=is_demo,
        is_fine_tuned=trainer.method.frozen_statistics,
        starting_model=starting_model,
    )


def _fit_reference(trainer: Trainer, inferer: HeartInferer) -> TrainingStatistics:
    pool = trainer.dataset.pool
    sample = sample_volumes(pool.labelled + pool.unlabelled, 0, seed=0, min_count=100)
    segmented = sample_volumes(sample, min(_MAX_REFERENCE_SLICES, trainer.counters.steps), seed=0, min_count=1)
    predictions = (predict_volume(volume, inferer, trainer.method.teacher) for volume in segmented)
    return TrainingStatistics.from_samples(
        [compute_appearance_features(torch.tensor(volume.images)) for volume in sample],
        [prediction.uncertainty for prediction in predictions],
    )
