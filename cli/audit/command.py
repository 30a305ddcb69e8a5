"""The flags of `foredraft audit`, and which of its three kinds they ask for."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from foredraft.cli import servers
from foredraft.cli.audit import provider, replay
from foredraft.tools.audit.verdict import Verdict
from foredraft.tools.usage import UsageError, flag

_OF_THE_REFERENCE = {
    *("target", "revision", "lora", "chat_template"),
    *("dtype", "quantization", "kv_cache_dtype", "context_length", "device", "target_threads"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 consistent, 3 inconsistent, 4 inconclusive, 1 an error, 2 a wrong command line."
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("receipt", nargs="?", type=Path, metavar="FILE", help="a receipt from generate --receipt")
    add("--url", help="an OpenAI-compatible endpoint to test against --target")
    add("--samples", type=Path, metavar="FILE", help="what an earlier --url saved, to be scored again")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result as JSON too")
    replay.add_arguments(parser.add_argument_group("a receipt"))
    provider.add_collecting_arguments(parser.add_argument_group("with --url"))
    provider.add_testing_arguments(
        parser.add_argument_group(
            "with --url or --samples",
            "--target, --revision, --lora, --chat-template, --dtype, --quantization, --kv-cache-dtype, "
            "--context-length, --device and --target-threads load the reference in this process.",
        )
    )
    servers.add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> Verdict:
    of_receipts = _defaults(replay.add_arguments) | _defaults(servers.add_connection_arguments)
    of_collecting, of_testing = _defaults(provider.add_collecting_arguments), _defaults(provider.add_testing_arguments)
    if arguments.receipt is not None:
        _refuse(arguments, of_collecting | of_testing, "a receipt")
        return replay.run(arguments)
    foreign = {name: default for name, default in of_receipts.items() if name not in _OF_THE_REFERENCE}
    if arguments.url is None:
        _refuse(arguments, foreign | of_collecting, "--samples")
    else:
        _refuse(arguments, foreign, "--url")
    return provider.run(arguments)


def _defaults(add_arguments: Callable[[argparse.ArgumentParser], None]) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return vars(parser.parse_args([]))


def _refuse(arguments: argparse.Namespace, defaults: dict[str, Any], kind: str) -> None:
    for name, default in defaults.items():
        if getattr(arguments, name) != default:
            raise UsageError(f"{flag(name)} cannot go with {kind}")
