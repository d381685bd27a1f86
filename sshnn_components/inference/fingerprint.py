"""Plain-data descriptions of a model's parts, for a fingerprint that is independent of this package's names."""

from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

_MAX_DEPTH = 16  # ends reference cycles


def describe_settings(value: Any, depth: int = 0) -> Any:
    """Return JSON data that changes with the behaviour of `value`, and is the same in every process.

    This package's objects list their settings under fixed keys, in `fingerprint_settings`. An object from another
    library or from the user is described by the class name that a config gives it, and by its attributes.
    """
    describe = partial(describe_settings, depth=depth + 1)
    if depth > _MAX_DEPTH:
        return None
    if hasattr(value, "fingerprint_settings"):
        return describe(value.fingerprint_settings)
    match value:
        case Enum():
            return describe(value.value)
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray() | np.generic() | torch.Tensor():
            return value.tolist()
        case PurePath() | slice() | np.dtype() | torch.dtype() | torch.device():
            return str(value)
        case Mapping():
            return {str(key): describe(item) for key, item in value.items()}
        case list() | tuple():
            return [describe(item) for item in value]
        case set() | frozenset():
            return sorted(map(describe, value), key=str)
        case partial():
            return describe([value.func, value.args, value.keywords])
        case FunctionType():
            return describe(
                [value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
            )
        case CodeType():
            return [value.co_code.hex(), value.co_names, describe(value.co_consts)]
    if name := getattr(value, "__name__", None):  # a class, a module or a built-in function
        return name
    return [type(value).__name__, describe(getattr(value, "__dict__", None))]


def describe_layers(network: nn.Module) -> list[Any]:
    """Return the type and hyperparameters of each of torch's layers in `network`, in order."""
    return [
        [
            type(layer).__name__,
            describe_settings([getattr(layer, name) for name in getattr(layer, "__constants__", ())]),
        ]
        for layer in network.modules()
        if type(layer).__module__.startswith("torch.nn.") and not list(layer.children())
    ]
