"""Fine-tuning on the accepted cases while the review goes on, and switching the session's model accordingly."""

import logging
import shutil
import threading
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sshnn_components.bundle.progress import read_progress
from sshnn_components.errors import InputError
from sshnn_components.outputs.directory import FINE_TUNING_DIRECTORY
from sshnn_components.review.fine_tuning_status import describe_round
from sshnn_components.review.state import FineTuningRound, Outcome
from sshnn_components.review.training_process import lower_priority, read_error_message, run_training_process
from sshnn_components.workflows.api import find_source_bundle

if TYPE_CHECKING:
    from sshnn_components.review.session import ReviewSession

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class FineTuningJob:
    """Runs one round at a time for `session`. `default_settings` are overrides of the training command."""

    def __init__(self, session: "ReviewSession", default_settings: Mapping[str, int | float]) -> None:
        self._session, self._state_file, self._default_settings = session, session.state_file, default_settings
        self._lock, self._stop_requested = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        rounds = self._state_file.state.rounds
        return bool(rounds) and rounds[-1].outcome is None

    def get_status(self) -> dict[str, Any]:
        """Return the `FineTuningStatus` of static/types.js."""
        return describe_round(self._state_file, self._session.bundle, self._session.segmentation_job)

    def start_round(self, settings: Mapping[str, int | float] | None = None) -> None:
        """Begin a round from the current model. `settings` are overrides of the training command."""
        with self._lock:
            if self.is_running:
                raise InputError("Fine-tuning is already running.")
            session = self._session
            for record in session.editor.list_cases():
                if record.verdict == "accepted":
                    session.editor.read_case(record.name)  # measures a mask that another program has changed
            records = [r for r in session.editor.list_cases() if r.protocol == session.segmenter.grid.kind]
            if not (accepted_count := sum(record.verdict == "accepted" for record in records)):
                raise InputError("No case is accepted. Correct and accept a few cases first.")
            new_round = FineTuningRound(
                run=self._state_file.encode_bundle(self._choose_run_directory()),
                starting_bundle=self._state_file.encode_bundle(session.bundle),
                settings={**self._default_settings, **(settings or {})},
                accepted_count=accepted_count,
                omitted_cases=[record.name for record in records if record.is_corrected and not record.verdict],
            )
            with self._state_file.edit_state() as state:
                state.rounds.append(new_round)
            session.cancel_segmentation()  # the new model will segment the rest
            self._start_thread()

    def resume_round(self) -> None:
        """Go on with the round that an earlier server left unfinished, if any."""
        with self._lock:
            if not self.is_running:
                return
            run, starting_bundle = self._get_bundles()
            if self._session.bundle in (run, starting_bundle):
                self._start_thread()
            else:
                self._finish_round("cancelled")

    def suspend_round(self) -> None:
        """Stop the training process, and leave its round for `resume_round`."""
        with self._lock:
            self._stop_thread()

    def cancel_round(self) -> None:
        """Stop the running round, if any, and return to the model that it started from."""
        with self._lock:
            self._stop_thread()
            if self.is_running:
                self._discard_round("cancelled")

    def undo_round(self) -> None:
        """Return to the model that the current one was fine-tuned from. The run stays on disk."""
        with self._lock:
            bundle = self._session.bundle
            if self.is_running or not (ancestors := self._state_file.list_ancestors(bundle)):
                raise InputError("There is no finished fine-tuning to undo.")
            self._session.switch_bundle(ancestors[0])
            with self._state_file.edit_state() as state:
                index = [entry.run for entry in state.rounds].index(self._state_file.encode_bundle(bundle))
                state.rounds.append(state.rounds.pop(index).model_copy(update={"outcome": "undone", "error": ""}))

    def _choose_run_directory(self) -> Path:
        used_paths = {self._state_file.decode_bundle(entry.run) for entry in self._state_file.state.rounds}
        paths = (self._session.directory.root.resolve() / FINE_TUNING_DIRECTORY / str(n) for n in count(1))
        return next(path for path in paths if path not in used_paths and not path.exists())

    def _get_bundles(self) -> tuple[Path, Path]:
        """Return the last round's run directory and starting bundle."""
        last_round = self._state_file.state.rounds[-1]
        return self._state_file.decode_bundle(last_round.run), self._state_file.decode_bundle(
            last_round.starting_bundle
        )

    def _start_thread(self) -> None:
        self._stop_requested.clear()
        self._thread = threading.Thread(target=self._run_round, name="fine-tuning", daemon=True)
        self._thread.start()

    def _stop_thread(self) -> None:
        self._stop_requested.set()
        if self._thread:
            self._thread.join()

    def _run_round(self) -> None:
        run, _ = self._get_bundles()
        try:
            if not self._supervise_training():
                return
            if read_progress(run).keeps_new_weights is False:
                self._discard_round("refused")
            else:
                self._apply_model(run)
                self._finish_round("kept")
                logger.info("The fine-tuned model is in %s.", run)
        except Exception as error:  # the page shows it
            logger.error("Fine-tuning failed: %s", error, exc_info=not isinstance(error, InputError | OSError))
            if self._session.bundle == run:  # it is usable, although it has no score
                self._finish_round("failed", str(error))
            else:
                self._discard_round("failed", str(error))

    def _supervise_training(self) -> bool:
        """Run the command, and use its model as soon as that is ready. Return False if a stop was requested."""
        session, (run, starting_bundle) = self._session, self._get_bundles()
        settings = {
            "config_file": find_source_bundle(starting_bundle) / "configs/train.json",
            "dataset_dir": session.scans_path,
            "reviewed": session.directory.root.resolve(),
            "output_dir": run,
            "init_from": starting_bundle,
            **self._state_file.state.rounds[-1].settings,
        }
        arguments = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
        log_path, lock_path = run.with_suffix(".log"), session.directory.get_lock_path("training")
        with run_training_process(arguments, log_path, lock_path) as process:
            is_applied = False
            while process.poll() is None:
                if self._stop_requested.wait(_POLL_SECONDS):
                    return False
                progress = read_progress(run)
                if not is_applied and progress.is_model_ready and progress.keeps_new_weights is not False:
                    is_applied = True
                    lower_priority(process)
                    self._apply_model(run)
        if process.returncode:
            raise InputError(read_error_message(log_path) or f"The command ended with status {process.returncode}.")
        return True

    def _apply_model(self, run: Path) -> None:
        if self._session.bundle != run:
            self._session.switch_bundle(run)

    def _discard_round(self, outcome: Outcome, error: str = "") -> None:
        run, starting_bundle = self._get_bundles()
        if self._session.bundle == run:
            self._session.switch_bundle(starting_bundle)
        elif self._session.segmentation_job.cancelled.is_set():
            self._session.restart_segmentation()
        self._delete_unfinished_run()
        self._finish_round(outcome, error)

    def _delete_unfinished_run(self) -> None:
        run, _ = self._get_bundles()
        is_own_run = run.parent == self._session.directory.root.resolve() / FINE_TUNING_DIRECTORY
        if is_own_run and run.is_dir() and not (run / "configs/metadata.json").exists():
            shutil.rmtree(run)

    def _finish_round(self, outcome: Outcome, error: str = "") -> None:
        with self._state_file.edit_state() as state:
            state.rounds[-1].outcome, state.rounds[-1].error = outcome, error
