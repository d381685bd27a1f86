"""Finding the settings of a config that nothing would read, which MONAI accepts in silence."""

import difflib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pydoc import locate
from typing import Any


def find_unknown_keys(config: dict[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each unreferenced key of `config` that `defaults` lacks, and each unknown argument."""
    referenced = set(re.findall(r"@(\w+)", json.dumps(config, default=str)))
    yield from _report_unknown_names(config, {*defaults, *referenced, "_meta_", "finalize", "save_execute_config"}, "")
    for name, value in config.items():
        if name != "_meta_":
            yield from _find_unknown_arguments(value, defaults.get(name), f"{name}::")


def _find_unknown_arguments(config: Any, defaults: Any, prefix: str) -> Iterator[str]:
    if isinstance(config, list):
        config, defaults = dict(enumerate(config)), None
    elif not isinstance(config, dict):
        return
    elif isinstance(target := config.get("_target_"), str):
        if callable(component := locate(target)):
            names = _get_argument_names(component)
            yield from (
                _report_unknown_names([key for key in config if not key.startswith("_")], names, prefix)
                if names
                else ()
            )
    elif prefix in ("train::", "validate::") and isinstance(defaults, dict):
        yield from _report_unknown_names(config, set(defaults), prefix)
    for name, value in config.items():
        yield from _find_unknown_arguments(value, None, f"{prefix}{name}::")


def _get_argument_names(component: Any) -> set[str]:
    """Empty if the component takes any name. A class's **keywords are taken to go to its base class."""
    parameters = inspect.signature(component).parameters
    names = {name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD}
    if len(names) == len(parameters):
        return names
    is_in_package = inspect.isclass(component) and component.__module__.startswith("sshnn_components")
    return names | _get_argument_names(component.__base__) if is_in_package else set()


def _report_unknown_names(names: Any, allowed: set[str], prefix: str) -> Iterator[str]:
    for name in names:
        if name not in allowed:
            close_matches = difflib.get_close_matches(name, sorted(allowed), n=1, cutoff=0.5)
            yield f"unknown setting {prefix}{name}." + (
                f" Did you mean {prefix}{close_matches[0]}?" if close_matches else ""
            )
