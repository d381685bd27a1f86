"""Resolving `grid::kind` to a protocol."""

import pkgutil
from collections.abc import Callable

from sshnn_components.anatomy import Anatomy
from sshnn_components.errors import InputError
from sshnn_components.protocols.echo import ApicalEcho
from sshnn_components.protocols.protocol import ScanProtocol
from sshnn_components.protocols.short_axis import ShortAxisCine
from sshnn_components.protocols.whole_heart import WholeHeartVolume
from sshnn_components.transforms import Grid

ProtocolFactory = Callable[[Grid, Anatomy], ScanProtocol]

_BUILT_IN: dict[str, ProtocolFactory] = {"echo": ApicalEcho, "short_axis": ShortAxisCine, "axial": WholeHeartVolume}


def create_protocol(grid: Grid, anatomy: Anatomy) -> ScanProtocol:
    """Create the protocol that `grid.kind` names, for a model with this `grid` and `anatomy`.

    `grid.kind` is a built-in name, or the dotted path of a `ScanProtocol` subclass that takes `(grid, anatomy)`.
    """
    return (_BUILT_IN.get(grid.kind) or _import_protocol(grid.kind))(grid, anatomy)


def _import_protocol(dotted_path: str) -> ProtocolFactory:
    message = (
        f"grid::kind must be one of {', '.join(_BUILT_IN)}, or the dotted path of a {ScanProtocol.__name__} subclass, "
        f"got {dotted_path!r}"
    )
    try:
        protocol_class = pkgutil.resolve_name(dotted_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{message} ({error}).") from error
    if not (isinstance(protocol_class, type) and issubclass(protocol_class, ScanProtocol)):
        raise InputError(f"{message}.")
    return protocol_class  # type: ignore[return-value]  # subclasses take (grid, anatomy)
