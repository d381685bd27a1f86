"""Everything that inspects MONAI's running workflow or the raw command line.

MONAI gives a config no way to name its directory, accepts misspelled overrides, and lets Fire and its config syntax
rewrite paths such as `2024_01` and `scans#2`.
"""

import gc
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import monai
import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv
from monai.utils import ensure_tuple

from sshnn_components import __version__, distributed
from sshnn_components.bundle.config_validation import find_unknown_keys
from sshnn_components.bundle.configs import check_format, read_config_file
from sshnn_components.bundle.run_directory import read_run_record
from sshnn_components.bundle.starting_model import adopt_grid, adopt_network, adopt_structures
from sshnn_components.console import configure_logging
from sshnn_components.errors import InputError, find_cause, raise_if_errors
from sshnn_components.migrations.config_names import rename_components
from sshnn_components.migrations.run import FORMAT, is_outdated, upgrade_config
from sshnn_components.networks import digest_genotype, read_genotype

logger = logging.getLogger(__name__)

#: The id under which the parser keeps the command's config files and overrides, for `--fold all`.
COMMAND = "_meta_::command"
_PATH_SETTINGS = ("bundle_root", "dataset_dir", "output_dir", "genotype", "init_from", "reviewed")
#: (id, value) pairs of the overlays and then the command line, in order. Ids use `::`.
Overrides = Sequence[tuple[str, Any]]


def _iterate_monai_frames() -> Iterator[dict[str, Any]]:
    """Yield the local variables of the `monai.bundle` functions on the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("monai.bundle"):
            yield dict(frame.f_locals)  # f_locals is only a proxy


def get_running_workflow() -> ConfigWorkflow:
    """Return the `ConfigWorkflow` that is evaluating the caller's config expression."""
    for variables in _iterate_monai_frames():
        if isinstance(workflow := variables.get("self"), ConfigWorkflow):
            return workflow
    raise _create_version_error("its running workflow")


def _create_version_error(missing: str) -> InputError:
    return InputError(
        f"MONAI {monai.__version__} doesn't show {missing} where sshnn-components {__version__} looks for it. Run "
        "configs through monai.bundle, with the version of MONAI that the bundle's metadata names."
    )


def get_bundle_root() -> Path:
    """Return the directory of the bundle whose config `run`, `ckpt_export` or another MONAI command is reading."""
    for variables in _iterate_monai_frames():
        if isinstance(workflow := variables.get("self"), ConfigWorkflow):
            directory = workflow.config_root_path.resolve()
        elif "config_file_" in variables:
            directory = Path(ensure_tuple(variables["config_file_"])[0]).parent.resolve()
        else:
            continue
        return directory.parent if directory.name == "configs" else directory
    raise _create_version_error("the config that it is reading")


def initialize() -> None:
    """Upgrade, validate and resolve the running workflow's settings, before any component is instantiated."""
    configure_logging()
    parser = get_running_workflow().parser
    call = next((variables for variables in _iterate_monai_frames() if "workflow_class" in variables), {})
    is_command_line = getattr(getattr(sys.modules["__main__"], "__spec__", None), "parent", None) == "monai.bundle"
    if is_command_line:
        sys.excepthook = _show_error
        if not {"config_file", "_args"} <= call.keys():  # the variables of `create_workflow`
            raise _create_version_error("the command's configs and overrides")
        gc.freeze()  # or every collection, and the exit, would traverse all that MONAI imported
    files, arguments = ensure_tuple(call["config_file"]) if call else (), call.get("_args", {})
    overrides = _list_overrides(files[1:], arguments)

    check_format(parser["_meta_"])
    defaults = upgrade_config(read_config_file(files[0]) if files else parser.get(), parser["_meta_"])
    known_keys = rename_components(defaults)  # a copy, since overrides modify the config in place
    if is_outdated(parser["_meta_"]):
        parser.set(defaults | {"_meta_": parser["_meta_"] | {"sshnn_format": FORMAT}})
        _apply_overrides(parser, overrides)
    parser.set(rename_components(parser.get()))
    raise_if_errors("Nothing was started:", find_unknown_keys(parser.get(), known_keys))

    _restore_paths(parser, known_keys | dict(overrides), parse_path_arguments(sys.argv) if is_command_line else {})
    if parser.get("fold") == "all":
        parser[COMMAND] = (
            files,
            {name: parser[name] if name in _PATH_SETTINGS else arguments[name] for name in arguments},
        )
    distributed.initialize_process_group()
    if "train" in parser:
        _drop_superseded_batch_settings(parser, known_keys)
        _resolve_training_settings(parser, overrides, can_resume=bool(files))
    elif "segmenter" in parser and "bundle_root" in dict(overrides):
        _adopt_grid_of_weights(parser, overrides)
    parser.parse(reset=True)
    if "seed" in parser:
        seed = parser.get_parsed_content("seed")
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise InputError(f"seed must be a whole number from 0, not {seed!r}.")
        torch.manual_seed(seed)


def _list_overrides(overlays: Sequence[str], arguments: Mapping[str, Any]) -> Overrides:
    workflow_parameters = inspect.signature(ConfigWorkflow).parameters
    pairs = [pair for path in overlays for pair in read_config_file(path).items()]
    pairs += [(name, value) for name, value in arguments.items() if name not in workflow_parameters]
    return [(name.replace("#", "::"), value) for name, value in pairs]


def _apply_overrides(parser: ConfigParser, overrides: Overrides) -> None:
    for name, value in overrides:
        merge_kv(parser, name, rename_components(value))
    parser.set(rename_components(parser.get()))


def _replay_overrides(parser: ConfigParser, overrides: Overrides, sections: Sequence[str]) -> None:
    """Apply the `overrides` of `sections` again, after those were replaced. A `+` list would be appended twice."""
    pairs = [(name, value) for name, value in overrides if not (name.startswith("+") and isinstance(value, list))]
    _apply_overrides(parser, [(name, value) for name, value in pairs if name.lstrip("+").split("::")[0] in sections])


def _restore_paths(parser: ConfigParser, unparsed: Mapping[str, Any], typed: Mapping[str, str]) -> None:
    """Make each path setting a `Path`, which MONAI leaves unchanged, from its `typed` or else `unparsed` value."""
    for name in _PATH_SETTINGS:
        value = unparsed.get(name, parser.get(name))
        value = value if isinstance(value, Path) else typed.get(name, value)  # `--fold all` passes a Path
        is_syntax = isinstance(value, str) and value.startswith(("$", "@")) and not Path(value).exists()
        if name in parser and isinstance(value, str | int | Path) and not is_syntax:
            if value == "" or isinstance(value, bool):
                raise InputError(f"{name} needs a path.")
            parser[name] = Path(str(value)).expanduser()


def _drop_superseded_batch_settings(parser: ConfigParser, defaults: Mapping[str, Any]) -> None:
    """Remove each key of `fine_tuning::batches` that the user has changed in `batches`, so that their value is used."""
    if isinstance(recipe := parser.get("fine_tuning"), dict) and "batches" in recipe:
        recipe["batches"] = {
            name: value
            for name, value in recipe["batches"].items()
            if parser["batches"].get(name) == defaults["batches"].get(name)
        }


def _resolve_training_settings(parser: ConfigParser, overrides: Overrides, can_resume: bool) -> None:
    """Apply, in ascending precedence, the settings of the starting model, of a resumed run, and of the user."""
    parser.parse(reset=True)
    init_from = parser.get_parsed_content("init_from")
    if init_from is not None:
        adopt_network(parser, Path(init_from), [name for name, _ in overrides])
        if adopt_grid(parser, Path(init_from)):
            _replay_overrides(parser, overrides, ["grid"])
    if can_resume and (sections := _read_original_sections(parser)):
        parser.update(sections)
        _replay_overrides(parser, overrides, list(sections))
        logger.info("An earlier version began this run, so it keeps the defaults that it began with.")
    if init_from is not None and parser["fine_tuning"]:
        parser.parse(reset=True)
        adopt_structures(parser, Path(init_from))


def _adopt_grid_of_weights(parser: ConfigParser, overrides: Overrides) -> None:
    """Use the grid that the weights in `bundle_root` were trained on: on another, they would run without an error."""
    parser.parse(reset=True)
    root = Path(parser.get_parsed_content("bundle_root"))
    if (root / "configs/inference.json").is_file() and adopt_grid(parser, root):
        _replay_overrides(parser, overrides, ["grid"])


def _read_original_sections(parser: ConfigParser) -> dict[str, Any]:
    """Return the component configs of the run in `output_dir`, if another version of the package began it.

    A bundle's defaults change between versions, and a checkpoint fits only the recipe that made it. Plain settings,
    such as the budget and the seed, are not included: the user must repeat them.
    """
    parser.parse(reset=True)
    record = read_run_record(Path(parser.get_parsed_content("output_dir")))
    if not record or record["version"] == __version__:
        return {}
    settings = record["settings"]
    sections = {name: value for name, value in settings.items() if isinstance(value, dict) or name == "fine_tuning"}
    for path in Path(parser.get_parsed_content("bundle_root")).glob("models/*genotype.json"):
        if digest_genotype(read_genotype(path)) == settings.get("genotype"):  # perhaps a former default
            sections["genotype"] = path
    return sections


def parse_path_arguments(arguments: list[str]) -> dict[str, str]:
    """Return the path settings in the command line `arguments` as typed, before Fire evaluates them as Python."""
    paths = {}
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        flag, equals, value = argument.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        value = value if equals else "" if following.startswith("--") else following
        is_literal = re.fullmatch(r"""None|'.*'|".*"|\{.*\}""", value)
        if flag.startswith("-") and name in _PATH_SETTINGS and not is_literal:
            paths[name] = value
    return paths


def _show_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """An excepthook that prints an `InputError` or `OSError` that MONAI has wrapped, without the traceback."""
    cause = find_cause(error, lambda cause: isinstance(cause, InputError | OSError | KeyboardInterrupt))
    if cause is None:
        sys.__excepthook__(error_type, error, traceback)
    elif isinstance(cause, KeyboardInterrupt):
        sys.stderr.write("\nStopped. The same command goes on from here.\n")
    else:
        sys.stderr.write(f"\nError: {cause}\n")
