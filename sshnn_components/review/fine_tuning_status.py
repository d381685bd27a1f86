"""The last fine-tuning round as the page shows it."""

from pathlib import Path
from typing import Any

from sshnn_components.bundle.progress import ComparisonRow, RunProgress, read_progress
from sshnn_components.review.segmentation_job import SegmentationJob
from sshnn_components.review.state import FineTuningRound, ReviewStateFile

_STATES = {"kept": "finished", "refused": "finished", "cancelled": "cancelled", "failed": "failed", "undone": "idle"}
_MAX_LISTED_CASE_COUNT = 5


def describe_round(state_file: ReviewStateFile, bundle: Path, segmentation_job: SegmentationJob) -> dict[str, Any]:
    """Return the `FineTuningStatus` of static/types.js, where `bundle` is the model in use."""
    if not state_file.state.rounds:
        return {
            "state": "idle",
            "progress": None,
            "message": "",
            "comparison": [],
            "canUndo": False,
            "canCancel": False,
        }
    last_round = state_file.state.rounds[-1]
    run = state_file.decode_bundle(last_round.run)
    progress, is_running = read_progress(run), last_round.outcome is None
    segmentation = segmentation_job.get_status()
    fraction: float | None = None
    if is_running and bundle != run:
        state, fraction = "training", progress.fraction if progress.stage == "training" else None
    elif state_file.state.pending_bundle and (
        segmentation_job.cancelled.is_set() or not segmentation_job.finished.is_set()
    ):
        state, fraction = "segmenting", segmentation["doneCount"] / max(segmentation["totalCount"], 1)
    elif last_round.outcome is None:
        state, fraction = "scoring", progress.fraction if progress.stage == "scoring" else None
    else:
        state = _STATES[last_round.outcome]
    has_comparison = last_round.outcome in ("kept", "refused")
    return {
        "state": state,
        "progress": fraction,
        "message": "\n".join(filter(None, _list_sentences(last_round, progress, run, bundle))),
        "comparison": [_format_row(row) for row in progress.rows if has_comparison and row.patient is None],
        "canUndo": not is_running and bool(state_file.list_ancestors(bundle)),
        "canCancel": is_running,
    }


def _list_sentences(last_round: FineTuningRound, progress: RunProgress, run: Path, bundle: Path) -> list[str]:
    cases = f"{last_round.accepted_count} accepted {'case' if last_round.accepted_count == 1 else 'cases'}"
    names = last_round.omitted_cases
    listed_names = ", ".join(names[:_MAX_LISTED_CASE_COUNT]) + ", …" * (len(names) > _MAX_LISTED_CASE_COUNT)
    omission = f"Corrected but not accepted, so not used: {listed_names}." if names else ""
    location, log = f"Model in use: {bundle}", f"Log: {run.with_suffix('.log')}"
    match last_round.outcome:
        case None if bundle != run:
            return [f"Training on {cases}. You can go on reviewing.", omission]
        case None:
            return ["The unreviewed cases get the new model's masks. Its score on held-out cases follows.", omission]
        case "kept":
            return [f"Trained on {cases}. {progress.reason}", omission, location]
        case "refused":
            return [progress.reason, f"Details: {run / 'report.html'}", location]
        case "failed" if bundle == run:
            return [f"The new model is in use, but could not be scored: {last_round.error}", log, location]
        case "failed":
            return [last_round.error, log]
        case "undone":
            return [f"Undone. That model stays in {run}.", location]
    return [location]


def _format_row(row: ComparisonRow) -> dict[str, str]:
    decimal_count = 3 if row.is_higher_better else 1  # Dice, or an error
    return {"label": row.metric, "before": f"{row.before:.{decimal_count}f}", "after": f"{row.after:.{decimal_count}f}"}
