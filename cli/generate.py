"""stream one answer"""

import argparse
import sys

from foredraft.cli import answer, servers
from foredraft.client import Input
from foredraft.decoding.errors import InvalidRequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="what to ask; '-' reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it stands, with no chat template")
    answer.add_arguments(parser)
    servers.add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    input, options = _read_input(arguments), answer.read_options(arguments)
    with servers.connect(arguments) as client:
        answer.stream(client, input, options, arguments.color)


def _read_input(arguments: argparse.Namespace) -> Input:
    try:
        prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
        prompt.encode()
    except UnicodeError:
        raise InvalidRequestError("the prompt is not valid UTF-8") from None
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    if not arguments.raw:
        return [*answer.opening_messages(arguments), {"role": "user", "content": prompt}]
    if arguments.system is not None:
        raise InvalidRequestError("--system cannot go with --raw, which uses no chat template")
    return prompt
