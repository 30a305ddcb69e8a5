"""The server's `Config` from flags, which are made from its fields, and from a YAML file."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from foredraft.cluster.config import ALIASES, Config
from foredraft.cluster.setting_errors import SettingError
from foredraft.decoding.errors import StartupError, first_line
from foredraft.tools.files import read_text
from foredraft.tools.terminal import note
from foredraft.tools.usage import UsageError, flag


def add_arguments(group: argparse._ActionsContainer, names: Iterable[str] = Config.model_fields) -> None:
    """A flag that is not given is None, so that it overrides nothing."""
    group.add_argument("--config", type=Path, metavar="FILE", help="these settings as YAML; flags override it")
    for name in names:
        field = Config.model_fields[name]
        shape: dict[str, Any] = {}
        if field.annotation is bool:
            shape["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is tuple:
            shape |= {"action": "append", "metavar": "LIST"}
        elif get_origin(field.annotation) is Literal:
            shape["metavar"] = "|".join(get_args(field.annotation))
        else:
            shape["metavar"] = name.upper() if field.annotation in (str, str | None) else "N"
        default = "" if field.default in (None, ()) else f" (default: {field.default})"
        group.add_argument(*_flags(name), help=f"{field.description}{default}".replace("%", "%%"), **shape)


def _flags(name: str) -> list[str]:
    return [flag(name), *(flag(alias) for alias, meant in ALIASES.items() if meant == name)]


def _setting(key: object) -> str:
    """The setting that a file's key stands for."""
    name = str(key).replace("-", "_")
    return ALIASES.get(name, name)


def given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in Config.model_fields if (value := getattr(arguments, name, None)) is not None}


def read(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> Config:
    from_file = _read_file(arguments.config) if arguments.config else {}
    with named_as_given(arguments):
        return Config.model_validate({**(defaults or {}), **from_file, **given(arguments)})


@contextlib.contextmanager
def named_as_given(arguments: argparse.Namespace) -> Iterator[None]:
    """Names a wrong setting by its flag, or with its file."""
    try:
        yield
    except SettingError as error:
        if error.name in given(arguments) or not arguments.config:
            raise UsageError(str(SettingError(" or ".join(_flags(error.name)), error.problem))) from None
        raise StartupError(f"{arguments.config}: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document, settings = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else f": {first_line(error)}"
        raise StartupError(f"{path} is not valid YAML{where}") from None
    if document is None or settings in (None, {}):
        note(f"warning: {path} holds no settings, so only the flags and the defaults apply")
        return {}
    if not isinstance(settings, dict):
        raise StartupError(f"{path} must hold lines of the form 'setting: value'")
    lines: dict[str, int] = {}
    for key, _ in document.value:  # PyYAML would let the later one win.
        name, line = _setting(key.value), key.start_mark.line + 1
        if name in lines:
            raise StartupError(f"{path} has {name!r} twice, on lines {lines[name]} and {line}")
        lines[name] = line
    return {_setting(name): value for name, value in settings.items()}
