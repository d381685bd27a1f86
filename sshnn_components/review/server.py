"""The `review` command."""

import gc
import logging
import secrets
import signal
import sys
import threading
import webbrowser
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import uvicorn
from filelock import Timeout

from sshnn_components.bundle.configs import read_metadata
from sshnn_components.bundle.installation import find_bundle
from sshnn_components.bundle.run_directory import refuse_run_directory
from sshnn_components.errors import InputError
from sshnn_components.outputs import OutputDirectory, open_output_directory
from sshnn_components.review.address import Address, open_listener, read_address
from sshnn_components.review.app import create_app
from sshnn_components.review.session import ReviewSession

logger = logging.getLogger(__name__)

#: A request waits this long for a background job to yield the interpreter lock, after each file access or NumPy call.
_SWITCH_INTERVAL_SECONDS = 0.0002


def serve_review(
    scans_path: Path,
    output_directory: Path,
    bundle: str | None = None,
    port: int | None = None,
    opens_browser: bool = True,
    training_settings: Mapping[str, int | float] | None = None,
) -> None:
    """Serve the review page until the process is interrupted. See `ReviewSession` and `open_listener`."""
    _check_paths(scans_path, output_directory, bundle)
    directory = open_output_directory(output_directory)
    try:
        lock = directory.lock_review().acquire(timeout=0)
    except Timeout:
        previous = read_address(output_directory)
        location = f"at {previous.url}" if previous else "by another user"
        raise InputError(f"{output_directory} is already being served {location}") from None
    with lock, suppress(KeyboardInterrupt):
        was_served = read_address(output_directory) is not None
        session = ReviewSession(scans_path, directory, bundle, training_settings, trusts_directory=was_served)
        listener, address = open_listener(output_directory, port)
        launch_code = secrets.token_hex(16) if opens_browser else None
        app = create_app(session, address.token, launch_code)
        config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False, server_header=False)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        gc.freeze()  # or each full collection would pause requests to traverse all that torch and MONAI imported
        logger.info(
            "Model: %s\nReview at %s\nEvery change is saved at once. Ctrl+C stops.", session.bundle, address.url
        )
        if launch_code:  # a text-mode browser blocks until it is closed
            launch_url = Address(port=address.port, token=launch_code).url
            threading.Thread(target=webbrowser.open, args=[launch_url], daemon=True).start()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again after its shutdown
        uvicorn.Server(config).run([listener])


def _check_paths(scans_path: Path, output_directory: Path, bundle: str | None) -> None:
    """Raise `InputError` before anything is written."""
    if not scans_path.exists():
        raise InputError(f"SCANS does not exist: {scans_path}")
    refuse_run_directory(output_directory)
    if bundle is not None:
        read_metadata(find_bundle(bundle))
    if not OutputDirectory(output_directory).state_directory.is_dir():
        if scans_path.resolve() == output_directory.resolve():
            raise InputError(f"MASKS must differ from SCANS, which is never written to. Both are {scans_path}.")
        if bundle is None:
            raise InputError(f"{output_directory} has no model yet. Give one, such as --bundle acdc_ssl.")
