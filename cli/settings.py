"""The server's `Config` from flags, which are made from its fields, and from a YAML file."""

import argparse
import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from foredraft.cluster.config import Config
from foredraft.cluster.setting_errors import SettingError, nearest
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
            shape["metavar"] = name.upper() if field.annotation in (str, str | None) else "N"
        default = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(flag(name), help=f"{field.description}{default}".replace("%", "%%"), **shape)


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
        by_flag = error.name in given(arguments) or not arguments.config
        where = flag(error.name) if by_flag else f"{arguments.config}: {error.name}"
        raise StartupError(f"{where} {error.problem}") from None


def suggest_flags(parser: argparse.ArgumentParser) -> None:
    """Makes a subcommand name the flag that is nearest to one that it does not know."""
    parse = parser.parse_known_args

    def parse_or_suggest(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        arguments, left_over = parse(*args, **kwargs)
        if unknown := next((word.partition("=")[0] for word in left_over if word.startswith("--")), None):
            parser.error(f"{unknown} is not a flag; the nearest is {nearest(unknown, parser._option_string_actions)}")
        return arguments, left_over

    parser.parse_known_args = parse_or_suggest  # type: ignore[method-assign,assignment]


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
    return {str(name).replace("-", "_"): value for name, value in (settings or {}).items()}
