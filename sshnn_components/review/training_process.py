"""The training command as a child process that ends with its parent, even if that is killed."""

import os
import re
import runpy
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_NICENESS = 5  # a third of the usual CPU time, so that it still ends on a busy machine


@contextmanager
def run_training_process(arguments: Sequence[str], log_path: Path, lock_path: Path) -> Iterator[subprocess.Popen]:
    """Start `python -m monai.bundle run` with `arguments`, and kill it on exit from the context.

    Args:
        arguments: the command's flags and values.
        log_path: receives its output.
        lock_path: this process locks it, and the child exits as soon as it can acquire it.
    """
    command = [sys.executable, "-m", __name__, str(lock_path), "run", *arguments]
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(lock_path),
        log_path.open("wb") as log,
        # Its own process group keeps the terminal's Ctrl+C from it, which would look like a failure.
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def lower_priority(process: subprocess.Popen) -> None:
    """Lower the scheduling priority of all threads of `process`, unless it has ended or has a lower one already."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.setpriority(os.PRIO_PGRP, process.pid, _NICENESS)


def read_error_message(log_path: Path) -> str:
    """Return the message at the end of a failed command's log, or else a traceback's root cause, if it has one."""
    log = "\n" + log_path.read_text("utf-8", errors="replace").strip()
    _, separator, message = log.rpartition("\nError: ")
    return message if separator else next(iter(re.findall(r"^[\w.]+Error: .*", log, re.MULTILINE)), "")


def _exit_with_parent(lock_path: str) -> None:
    with FileLock(lock_path):
        os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[sys.argv.pop(1)], daemon=True).start()
    runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
