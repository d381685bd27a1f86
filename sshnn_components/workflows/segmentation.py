"""The inference step: masks, measurements and a report for a directory of scans."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from sshnn_components import distributed
from sshnn_components.bundle.configs import is_demo
from sshnn_components.bundle.run_directory import refuse_run_directory
from sshnn_components.datasets import InferenceDataset
from sshnn_components.datasets.provenance import Provenance
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.engines import InferenceEngine
from sshnn_components.errors import InputError, raise_if_errors
from sshnn_components.outputs import OutputDirectory, ScanProcessor, open_output_directory, review_files
from sshnn_components.outputs.case_records import get_entry_protocol, update_all_cases
from sshnn_components.outputs.cases import Case
from sshnn_components.outputs.derived_files import write_colour_tables
from sshnn_components.outputs.dicom_seg import DICOM_SEG_DIRECTORY
from sshnn_components.outputs.directory import ARCHIVE_DIRECTORY, FINE_TUNING_DIRECTORY, TABLE_NAME, UPLOAD_DIRECTORY
from sshnn_components.outputs.paths import strip_directories
from sshnn_components.outputs.registration import SEGMENTATION_FAILED, record_failure, register_scans, remove_cases
from sshnn_components.outputs.reports import write_inference_report
from sshnn_components.outputs.slicer import SLICER_DIRECTORY
from sshnn_components.outputs.table import back_up_table, write_archived_table, write_detail_tables, write_measurements
from sshnn_components.outputs.verdicts import import_csv_edits
from sshnn_components.protocols import ScanProtocol
from sshnn_components.workflows.bundle_references import encode_bundle_path

logger = logging.getLogger(__name__)

Series = int | str | Sequence[int] | None
_OUTPUT_SUBDIRECTORIES = (
    ARCHIVE_DIRECTORY,
    DICOM_SEG_DIRECTORY,
    FINE_TUNING_DIRECTORY,
    review_files.REVIEW_DIRECTORY,
    SLICER_DIRECTORY,
    UPLOAD_DIRECTORY,
)


class RunSummary(NamedTuple):
    """All `cases` of the directory, `messages` for the user, and the `errors` of the scans that failed."""

    cases: list[Case]
    messages: list[str]
    errors: Sequence[str] = ()

    def raise_if_failed(self) -> None:
        raise_if_errors("These were not segmented:", self.errors)


def segment(evaluator: InferenceEngine, dataset: InferenceDataset) -> None:
    """Segment `dataset` into the directory of `evaluator`. Scans that fail are listed in an error at the end."""
    if not distributed.is_rank_zero():
        evaluator.segmenter.load_model()
        evaluator.process_across_ranks([])
        return
    catalogue = discover_inputs(dataset, evaluator.segmenter.protocol, evaluator.processor.directory.root)
    for note in catalogue.notes:
        logger.info(note)
    segment_catalogue(evaluator, catalogue, dataset.base_directory, across_ranks=True, series=dataset.series)


def discover_inputs(dataset: InferenceDataset, protocol: ScanProtocol, output_directory: Path) -> Catalogue:
    """Discover the scans of `dataset` that fit `protocol`. Nothing in `output_directory` is taken for one."""
    skipped_paths = [output_directory / name for name in ("", *_OUTPUT_SUBDIRECTORIES)]
    return dataset.discover_scans(protocol.series_selection, skip=skipped_paths)


def segment_catalogue(
    engine: InferenceEngine, catalogue: Catalogue, base: Path, across_ranks: bool = False, series: Series = None
) -> None:
    """Call `write_results`, log its messages, and raise `InputError` if any scan failed."""
    summary = write_results(engine, catalogue, base, across_ranks, series)
    for message in summary.messages:
        logger.info(message)
    summary.raise_if_failed()


def write_results(
    engine: InferenceEngine, catalogue: Catalogue, base: Path, across_ranks: bool = False, series: Series = None
) -> RunSummary:
    """Call `update_directory` as a batch command, and store the `series` that selected the scans of `catalogue`."""
    root = engine.processor.directory.root
    engine.segmenter.load_model()  # missing weights must stop the command, and not fail scan by scan
    refuse_run_directory(root)
    with engine.processor.directory.lock_run():
        directory = open_output_directory(root)
        state = directory.read_state()
        state.series = series if isinstance(series, int | str | None) else list(series)
        directory.write_state(state)
        return update_directory(engine, catalogue, base, across_ranks)


def update_directory(
    engine: InferenceEngine,
    catalogue: Catalogue,
    base: Path,
    across_ranks: bool = False,
    before_case: Callable[[], None] = lambda: None,
) -> RunSummary:
    """Segment the scans of `catalogue`, and write the tables and reports. The caller holds `lock_segmentation`.

    Args:
        engine: has the model and the output directory, in which a `CaseEditor` may work meanwhile.
        catalogue: the scans.
        base: the input directory, from which they are named.
        across_ranks: whether the other processes of a `torchrun` take part.
        before_case: see `write_summaries`.
    """
    segmenter, processor, root = engine.segmenter, engine.processor, engine.processor.directory.root
    directory = _start_run(processor)
    scan_records = register_scans(directory, catalogue, base, segmenter.protocol)
    (engine.process_across_ranks if across_ranks else engine.process_all)(scan_records)
    for scan_record in scan_records:
        if scan_record.name in engine.errors and scan_record.name not in processor.was_reused:
            reason = strip_directories(engine.errors[scan_record.name], base, root)
            record_failure(directory, scan_record, SEGMENTATION_FAILED(reason=reason))
    for entry in directory.scans.read_all_records():
        if entry.is_stale and entry.name not in engine.errors:
            processor.refresh_scan(entry)
    write_colour_tables(directory, segmenter.anatomy)
    errors = [*catalogue.errors, *engine.error_messages]
    cases, messages, _ = write_summaries(
        directory,
        segmenter.protocol,
        set(Provenance.read_from_bundle(Path(segmenter.bundle_root)).labelled),
        [strip_directories(error, base, root) for error in errors],
        [strip_directories(note, base) for note in catalogue.notes],
        before_case,
    )
    if processor.dicom_seg:
        messages.append(
            f"The files in {root / DICOM_SEG_DIRECTORY} identify their patients."
            if (root / DICOM_SEG_DIRECTORY).exists()
            else "No DICOM SEG was written, since no DICOM scan was segmented."
        )
    flagged_count = sum(bool(case.warnings) for case in cases)
    messages.append(
        f"{len(processor.was_reused)} masks ({sum(processor.was_reused.values())} were already there), {TABLE_NAME} "
        f"and report.html are in {root}. {flagged_count} of {len(cases)} cases are flagged."
    )
    return RunSummary(cases, messages, errors)


def write_summaries(
    directory: OutputDirectory,
    protocol: ScanProtocol,
    labelled_patients: Collection[str] | None = None,
    errors: Sequence[str] = (),
    notes: Sequence[str] = (),
    before_case: Callable[[], None] = lambda: None,
) -> RunSummary:
    """Import typed edits, and write the tables, report.html and review.html from the stored records.

    Args:
        directory: the output directory.
        protocol: the protocol whose columns come first.
        labelled_patients: they rank last in `label_next_rank`. With None the stored ranks stay.
        errors: for the report, the scans that failed.
        notes: for the report, what was skipped.
        before_case: called before each row is built. The review server gives way to its requests there.
    """
    with directory.lock_tables():
        cases = update_all_cases(directory, labelled_patients, before_case)
        imported = import_csv_edits(directory)
        messages = list(imported.messages)
        if imported.needs_backup:
            messages.append(f"{TABLE_NAME} has edits that can't be kept. It is saved as {back_up_table(directory)}.")
        if imported.has_changes:
            cases = update_all_cases(directory)
        table_path = write_measurements(directory, cases, protocol)
        write_detail_tables(directory, cases)
        archived = write_archived_table(directory, protocol)
        write_inference_report(
            directory.root / "report.html",
            cases,
            protocol,
            lambda record: directory.read_preview(record.name),
            errors,
            [*notes, *archived, *messages],
            directory.read_state().is_demo,
        )
    if archived:
        archive_path = directory.root / ARCHIVE_DIRECTORY
        messages.append(f"{len(archived)} earlier results are kept in {archive_path}. The report names them.")
    if table_path != directory.table_path:
        messages.append(
            f"{TABLE_NAME} is open in another program, and is out of date. The table is in {table_path.name}."
        )
    return RunSummary(cases, messages)


def remove_from_output(root: Path, case_names: Collection[str]) -> None:
    """Remove the cases `case_names` from the output directory `root`, and write its tables and reports again."""
    if not OutputDirectory(root).state_directory.is_dir():
        raise InputError(f"{root} is not an output directory of inference: it has no .sshnn directory.")
    directory = open_output_directory(root)
    with directory.lock_run():
        entries = directory.scans.read_all_records()
        for path in remove_cases(directory, case_names):
            logger.info("A file that was edited by hand is kept as %s.", root / path)
        for message in write_summaries(directory, get_entry_protocol(entries[0])).messages:
            logger.info(message)
    logger.info("Removed from %s: %s.", root, ", ".join(case_names))


def _start_run(processor: ScanProcessor) -> OutputDirectory:
    """Open the directory, and bind typed verdicts to the masks that their authors saw, before any is replaced."""
    directory = processor.directory = open_output_directory(processor.directory.root)
    processor.was_reused, segmenter = {}, processor.segmenter
    for entry in directory.scans.read_all_records():
        if entry.model and entry.model.model_id != processor.model_id and directory.has_unmeasured_changes(entry):
            processor.refresh_scan(entry)
    with directory.lock_tables():
        import_csv_edits(directory)
        state = directory.read_state()
        if processor.replacement != "none" or state.bundle is None:
            state.model_ids[segmenter.grid.kind] = processor.model_id
            state.bundle = encode_bundle_path(Path(segmenter.bundle_root), directory.root)
            state.is_demo, state.dicom_seg = is_demo(Path(segmenter.bundle_root)), processor.dicom_seg
        directory.write_state(state)
    return directory
