"""stream one answer"""

import argparse
import sys
from pathlib import Path

from foredraft.cli import answer, servers
from foredraft.client import Input, save_receipt
from foredraft.decoding.errors import GenerationError, InvalidRequestError
from foredraft.tools.files import check_outputs, decode
from foredraft.tools.usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="what to ask; '-' reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it stands, with no chat template")
    parser.add_argument(
        "--receipt", dest="receipt_file", type=Path, metavar="FILE", help="save a record that foredraft audit can check"
    )
    answer.add_arguments(parser)
    servers.add_connection_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    input, options = _read_input(arguments), answer.read_options(arguments)
    if arguments.receipt_file is not None:
        check_outputs({"receipt": arguments.receipt_file})
        options["receipt"] = True
    with servers.connect(arguments) as client:
        if receipt := answer.stream(client, input, options, arguments.color)[-1].receipt:
            save_receipt(receipt, arguments.receipt_file)
        elif arguments.receipt_file is not None:
            raise GenerationError(f"the server sent no receipt, so {arguments.receipt_file} was not written")


def _read_input(arguments: argparse.Namespace) -> Input:
    if arguments.raw and arguments.system is not None:
        raise UsageError("--system cannot go with --raw, which uses no chat template")
    prompt = decode(sys.stdin.buffer.read(), "standard input") if arguments.prompt == "-" else arguments.prompt
    try:
        prompt.encode()
    except UnicodeError:
        raise InvalidRequestError("the prompt is not valid UTF-8") from None
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    return prompt if arguments.raw else [*answer.opening_messages(arguments), {"role": "user", "content": prompt}]
