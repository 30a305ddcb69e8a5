"""talk with a model"""

import argparse
import contextlib
import io
import sys
import uuid
from collections.abc import Iterator

from foredraft.cli import answer, servers
from foredraft.client import InvalidRequestError, OverloadedError
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    answer.add_arguments(parser)
    servers.add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options = answer.read_options(arguments)
    options["session_id"] = uuid.uuid4().hex  # Each turn goes to the replica that has the turns before it.
    history = answer.opening_messages(arguments)
    with servers.connect(arguments) as client:
        client.tokenize([{"role": "user", "content": "Hello"}])  # Fails at once with no server, key or chat template.
        note("/clear forgets the conversation, Ctrl-C stops an answer, Ctrl-D leaves")
        for line in _lines():
            if line == "/clear":
                history = answer.opening_messages(arguments)
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                text = "".join(reply.text for reply in answer.stream(client, asked, options, arguments.color))
            except KeyboardInterrupt:
                note("stopped; that turn is forgotten")
            except (InvalidRequestError, OverloadedError) as error:
                if not sys.stdin.isatty():  # A script cannot try again.
                    raise
                note(f"error: {error}")
            else:
                history = [*asked, {"role": "assistant", "content": text}]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    except EOFError:
        return
    except UnicodeDecodeError:
        raise ForedraftError("standard input is not UTF-8 text") from None
