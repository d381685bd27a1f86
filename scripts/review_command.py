"""The `review` command as a child process, for the tests, the benchmark and the screenshot."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.commands import REPOSITORY


@contextmanager
def run_review_command(state_directory: Path, *arguments: object) -> Iterator[tuple[subprocess.Popen, str]]:
    """Yield the process of the command with `arguments`, and its URL. Its token is stored in `state_directory`."""
    command = [sys.executable, "-m", "sshnn_components", "review", "--no-browser", *map(str, arguments)]
    environment = os.environ | {"XDG_STATE_HOME": str(state_directory)}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=REPOSITORY)
    try:
        url = next((match[0] for line in process.stdout if (match := re.search(r"http://\S+", line))), None)
        if url is None:
            raise RuntimeError(f"The review command exited with status {process.wait()}.")
        threading.Thread(target=process.stdout.read, daemon=True).start()  # a full pipe would block the server
        yield process, url
    finally:
        process.terminate()
        process.wait()
