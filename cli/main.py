"""The `foredraft` command. Each subcommand is a module with a docstring, `add_arguments` and `run`.

A module imports Ray, torch and the hub's client only inside `run`, so that `--help` is quick.
`run` may return an exit status.
"""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from foredraft.cli import audit, batch, bench, chat, generate, pair, serve
from foredraft.client import ClientError
from foredraft.cluster.setting_errors import nearest
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.terminal import note
from foredraft.tools.usage import UsageError

COMMANDS = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "batch": batch,
    "bench": bench,
    "audit": audit,
    "pair": pair,
}


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, *args: Any, **kwargs: Any) -> tuple[Any, list[str]]:
        """Only here is it still known which command's flags a word could have been meant for."""
        arguments, left_over = super().parse_known_args(*args, **kwargs)
        if unknown := next((word.partition("=")[0] for word in left_over if word.startswith("--")), None):
            names = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
            near = nearest(unknown[2:], names)  # The dashes that all flags share would make any two look alike.
            self.error(f"{unknown} is not a flag" + (f"; the nearest is --{near}" if near else ""))
        return arguments, left_over

    def error(self, message: str) -> NoReturn:
        note(f"error: {message} (see {self.prog} --help)")
        sys.exit(2)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="foredraft",
        description="Speculative decoding that gives the very same tokens as the target model alone.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"foredraft {version('foredraft')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can say what the terminal's encoding cannot.
    logger = logging.getLogger("foredraft")
    logger.handlers = [_NoteHandler()]
    try:
        return int(arguments.run(arguments) or 0)
    except (ForedraftError, ClientError) as error:
        note(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Else the flush at exit fails too.
        return 128 + signal.SIGPIPE
