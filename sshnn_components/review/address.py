"""The server's port and token. A restart reuses them, so that open tabs can deliver their unsaved changes.

They are stored in the user's state directory, since an output directory is often shared or copied.
"""

import secrets
import socket
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path
from pydantic import BaseModel, ValidationError

from sshnn_components.errors import InputError
from sshnn_components.files import digest_values, write_atomically

HOST = "127.0.0.1"


class Address(BaseModel):
    """Where the server of one output directory listens."""

    port: int
    token: str

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/{self.token}"


def read_address(output_directory: Path) -> Address | None:
    """Return the address that this user last served `output_directory` on."""
    with suppress(FileNotFoundError, ValidationError):
        return Address.model_validate_json(_get_address_path(output_directory).read_bytes())
    return None


def open_listener(output_directory: Path, port: int | None) -> tuple[socket.socket, Address]:
    """Listen on the loopback interface, on `port`, or by default on the last one if that is free.

    Another port gets another token: open tabs send theirs to whichever program has taken the last port.
    """
    previous = read_address(output_directory)
    try:
        listener = socket.create_server((HOST, previous.port if previous and port is None else port or 0))
    except (OSError, OverflowError) as error:
        if port is not None:
            raise InputError(f"--port {port} can't be used: {error}") from None
        listener = socket.create_server((HOST, 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # asyncio sets it only on its own sockets
    port = listener.getsockname()[1]
    address = previous if previous and previous.port == port else Address(port=port, token=secrets.token_hex(16))
    with write_atomically(_get_address_path(output_directory)) as path:
        path.touch(mode=0o600)
        path.write_text(address.model_dump_json(), "utf-8")
    return listener, address


def _get_address_path(output_directory: Path) -> Path:
    return user_state_path("sshnn", appauthor=False) / f"review/{digest_values(str(output_directory.resolve()))}.json"
