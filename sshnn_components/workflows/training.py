"""The train step: validate, train or resume, and write a bundle."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from sshnn_components import distributed
from sshnn_components.bundle import configs
from sshnn_components.bundle.launch import COMMAND, get_running_workflow
from sshnn_components.bundle.progress import RunProgress, write_progress
from sshnn_components.bundle.run_directory import RunRecord, lock_output_directory, read_run_record
from sshnn_components.bundle.starting_model import LABELS_ARE_NAMED, describe_starting_model, list_new_structures
from sshnn_components.bundle.trainer_builder import TrainerBuilder
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.engines import Checkpointer, ProgressCallback, Trainer, Validation
from sshnn_components.errors import InputError
from sshnn_components.networks import SSHNN, Genotype, digest_genotype
from sshnn_components.outputs.comparison import DICE
from sshnn_components.outputs.reports import TrainingOutcome, write_model_card, write_training_report
from sshnn_components.workflows import demo
from sshnn_components.workflows.cross_validation import cross_validate
from sshnn_components.workflows.fine_tuning import FineTuningPlan
from sshnn_components.workflows.fine_tuning_folds import HELD_OUT_SCORES, compare_with_starting_model
from sshnn_components.workflows.model_files import save_model, summarise_run
from sshnn_components.workflows.next_steps import list_next_steps
from sshnn_components.workflows.reviewed_labels import ReviewedLabels

logger = logging.getLogger(__name__)


def train(trainer: Trainer, bundle_root: Path, output_dir: str | Path, init_from: Path | None, demo_steps: int) -> None:
    """Run the training config of the current MONAI workflow.

    Args:
        trainer: `train::trainer`. A demo or a run with `init_from` builds another from the resolved settings.
        bundle_root: the bundle that is trained.
        output_dir: the run directory, which becomes a bundle.
        init_from: the bundle whose weights to start from.
        demo_steps: the default budget of a run without `dataset_dir`, which trains on phantoms.
    """
    parser, directory, is_demo = get_running_workflow().parser, Path(output_dir), trainer.dataset.data is None
    reviewed = _open_reviewed_labels(parser, trainer.dataset, directory)
    if trainer.dataset.fold == "all":
        cross_validate(trainer.dataset, directory, *parser[COMMAND])
        return
    configs.read_metadata(bundle_root)
    init_from = init_from and Path(init_from)
    config = {name: value for name, value in parser.get().items() if name != "_meta_"}
    builder = TrainerBuilder(config, init_from, _resolve_demo_settings(trainer, demo_steps) if is_demo else {})
    if reviewed:
        builder = builder.add_overrides({"train::dataset::list_scans": reviewed.list_scans})
    dataset, plan, get_trainer = _resolve_run(trainer, builder, parser, bundle_root)

    if not distributed.is_rank_zero():
        dataset.pool  # noqa: B018 (every rank prepares the data at the same time)
        if not distributed.broadcast_from_rank_zero(False):  # whether the run is finished
            fit_trainer(trainer := get_trainer())
            if plan:
                compare_with_starting_model(plan, trainer.method.teacher, directory, lambda _: None)
        return

    config = configs.build_portable_config(config, bundle_root, dataset.anatomy)
    starting_model, network = describe_starting_model(init_from) if init_from else None, trainer.method.student
    genotype = network.decode_genotype() if config.get("genotype") and isinstance(network, SSHNN) else None
    settings = json.loads(json.dumps(config)) | {
        "genotype": genotype and digest_genotype(genotype),
        "init_from": starting_model and starting_model["weights_digest"],
    }
    RunRecord(directory, settings)  # validates the directory before the data is prepared
    logger.info("\n".join([*dataset.format_summary(), *dataset.notes]))

    with lock_output_directory(directory):
        record = RunRecord(directory, settings)
        record.claim_directory(dataset.describe_content())
        if distributed.broadcast_from_rank_zero(record.finished):
            logger.info("This run is already done. Its model is in %s.", directory)
            return
        is_model_ready = record.stored.get("is_model_ready", False)
        if reviewed:
            cases = {"accepted": reviewed.case_names, "anchors": reviewed.anchor_case_names}
            record.add_entries({"reviewed_cases": cases})
        if not is_model_ready:
            (directory / HELD_OUT_SCORES).unlink(missing_ok=True)
            write_progress(directory, RunProgress())
        trainer = get_trainer()
        ProgressCallback(
            lambda fraction: write_progress(directory, RunProgress(stage="training", fraction=fraction))
        ).attach(trainer)
        genotype = fit_trainer(trainer)
        outcome = summarise_run(trainer, is_demo, genotype, starting_model)
        if not is_model_ready:
            save_model(trainer, directory, bundle_root, is_demo, genotype)
            configs.write_configs(directory, bundle_root, config, trainer, is_demo, starting_model)
        logger.info("Trained for %d steps in %.1f minutes.", outcome.steps, outcome.minutes)
        if plan and plan.has_score:
            outcome = _score_ready_model(plan, trainer, replace(outcome, is_score_pending=True), record)
            if outcome.comparison and outcome.comparison.harm:
                trainer.method.teacher.load_state_dict(plan.starting_network.state_dict())
                save_model(trainer, directory, bundle_root, is_demo, genotype)
                outcome = replace(outcome, dice=None)
        if is_demo:
            demo.write_demo_preview(directory, dataset, trainer.device)
        _finish_run(outcome, trainer, record)
    logger.info("\n".join(list_next_steps(trainer, bundle_root, directory, is_demo)))


def _open_reviewed_labels(parser: ConfigParser, dataset: TrainingDataset, directory: Path) -> ReviewedLabels | None:
    """Resolve the `reviewed` setting. An unfinished run in `directory` keeps its cases, as the review may go on."""
    if "reviewed" not in parser or (root := parser.get_parsed_content("reviewed")) is None:
        return None
    if dataset.data is None or dataset.fold is not None:
        raise InputError("reviewed needs dataset_dir, the scans that were reviewed, and can't be combined with fold.")
    recipe = parser.get_parsed_content("init_from") and parser.get_parsed_content("fine_tuning")
    reviewed = ReviewedLabels.from_path(Path(root), dataset.grid.kind, recipe.anchor_cases if recipe else 0)
    stored = distributed.broadcast_from_rank_zero(read_run_record(directory))
    if not (cases := stored.get("reviewed_cases")):
        return reviewed
    case_names = reviewed.case_names if stored["finished"] else cases["accepted"]
    return replace(reviewed, case_names=case_names, anchor_case_names=cases["anchors"])


def _resolve_demo_settings(trainer: Trainer, demo_steps: int) -> dict[str, Any]:
    logger.info("DEMO: no dataset_dir was given, so this trains briefly on generated phantoms.")
    has_budget = trainer.budget.max_minutes or trainer.budget.max_steps
    budget = {} if has_budget else {"train::trainer::max_steps": demo_steps}
    return {"train::dataset::data": demo.write_demo_phantoms(trainer.dataset), **budget}


def _resolve_run(
    trainer: Trainer, builder: TrainerBuilder, parser: ConfigParser, bundle_root: Path
) -> tuple[TrainingDataset, FineTuningPlan | None, Callable[[], Trainer]]:
    """Return the data set, the fine-tuning plan if there is one, and a function that gives the trainer.

    No scan is read before that function is called.
    """
    if not (builder.init_from or builder.overrides):
        return trainer.dataset, None, lambda: trainer
    recipe = None
    if root := builder.init_from:
        new_names = ", ".join(list_new_structures(root, trainer.dataset.anatomy))
        logger.info("Starting from %s.%s", root, new_names and f" New structures: {new_names}.")
        builder = builder.add_overrides({"train::dataset::pretraining": Provenance.read_from_bundle(root)})
        if recipe := parser.get_parsed_content("fine_tuning"):
            builder = builder.add_overrides(recipe.get_overrides())
    dataset = builder.build_dataset()
    if not recipe:
        resolved = builder.build_trainer(dataset)
        return dataset, None, lambda: resolved
    plan = FineTuningPlan(recipe, builder, dataset, bundle_root, parser[LABELS_ARE_NAMED])
    return dataset, plan, plan.build_trainer


def fit_trainer(trainer: Trainer) -> Genotype | None:
    """Train or resume, and load the best weights into the teacher. Returns the genotype at the last step."""
    trainer.set_up()
    if (checkpointer := trainer.get_handler(Checkpointer)) and checkpointer.resume(trainer):
        logger.info("Resuming from step %d.", trainer.counters.steps)
    trainer.fit()
    teacher, validation = trainer.method.teacher, trainer.get_handler(Validation)
    genotype = teacher.decode_genotype() if isinstance(teacher, SSHNN) else None
    if validation and validation.best_weights:
        teacher.load_state_dict(validation.best_weights)
    return genotype


def _score_ready_model(
    plan: FineTuningPlan, trainer: Trainer, outcome: TrainingOutcome, record: RunRecord
) -> TrainingOutcome:
    """Declare the saved bundle ready for use, and return `outcome` with the held-out comparison."""
    directory = record.path.parent

    def report_progress(fraction: float) -> None:
        write_progress(directory, RunProgress(stage="scoring", fraction=fraction, is_model_ready=True))

    write_model_card(directory / "docs/README.md", outcome)
    record.add_entries({"is_model_ready": True})
    report_progress(0.0)
    logger.info("The model in %s is ready for use. Its score follows.", directory)
    comparison = compare_with_starting_model(plan, trainer.method.teacher, directory, report_progress)
    return replace(outcome, comparison=comparison, is_score_pending=False)


def _finish_run(outcome: TrainingOutcome, trainer: Trainer, record: RunRecord) -> None:
    """Write the model card, the report, the final progress, and the results in run.json."""
    directory, comparison = record.path.parent, outcome.comparison
    write_model_card(directory / "docs/README.md", outcome)
    write_training_report(directory / "report.html", outcome)
    logger.info(outcome.score_text)
    means = comparison.mean_rows if comparison else {}
    progress = RunProgress(
        stage="finished",
        fraction=1.0,
        is_model_ready=True,
        keeps_new_weights=not (comparison and comparison.harm),
        reason=outcome.score_text,
        rows=[*means.values(), *comparison.patient_rows] if comparison else [],
    )
    write_progress(directory, progress)
    results = {
        "steps": outcome.steps,
        "minutes": outcome.minutes,
        "cpu_minutes": trainer.counters.cpu_seconds / 60,
        "hardware": outcome.hardware,
        "validation_dice": outcome.dice,
        "held_out_dice": [means[DICE].before, means[DICE].after] if DICE in means else None,
        "kept_starting_weights": not progress.keeps_new_weights,
    }
    record.mark_finished(results)
