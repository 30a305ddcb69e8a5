"""The server's `Config` from flags, which are made from its fields, and from a YAML file."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import ValidationError

from foredraft.cluster.config import Config
from foredraft.decoding.errors import StartupError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(group: argparse._ActionsContainer, without: Collection[str] = ()) -> None:
    """A flag that is not given is None, so that it overrides nothing."""
    group.add_argument("--config", type=Path, metavar="FILE", help="these settings as YAML; flags override it")
    for name, field in Config.model_fields.items():
        if name in without:
            continue
        shape: dict[str, Any] = {}
        if field.annotation is bool:
            shape["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is Literal:
            shape["metavar"] = "|".join(get_args(field.annotation))
        else:
            shape["metavar"] = name.upper() if field.annotation is str else "N"
        default = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(flag(name), help=f"{field.description}{default}".replace("%", "%%"), **shape)


def given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in Config.model_fields if (value := getattr(arguments, name, None)) is not None}


def read(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> Config:
    from_file = _read_file(arguments.config) if arguments.config else {}
    from_flags = given(arguments)
    try:
        return Config.model_validate({**(defaults or {}), **from_file, **from_flags})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str(error["loc"][0]) if error["loc"] else "settings"
        if error["type"] == "extra_forbidden":
            raise StartupError(f"{arguments.config}: {name!r} is not a setting") from None
        where = f"{arguments.config}: {name}" if name in from_file.keys() - from_flags.keys() else flag(name)
        raise StartupError(f"{where} is {error['input']!r}, but {error['msg'].replace('Input', 'it')}") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise StartupError(f"{path} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(settings, dict | None):
        raise StartupError(f"{path} must hold lines of the form 'setting: value'")
    named = {str(name).replace("-", "_"): value for name, value in (settings or {}).items()}
    for name, value in named.items():  # Pydantic would take YAML's yes for 1.
        if isinstance(value, bool) and name in Config.model_fields and Config.model_fields[name].annotation is not bool:
            raise StartupError(f"{path}: {name} is {value}, but it is not a switch")
    return named
