"""What `generate` and `chat` share: the flags of a request, and streaming its answer to the terminal."""

import argparse
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import cast

from foredraft.cli.colors import Painter, legend
from foredraft.client import Client, Input, InvalidRequestError, Options, Reply
from foredraft.client.request import generate_request
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.tools.files import read_text
from foredraft.tools.terminal import inert, note
from foredraft.tools.usage import UsageError, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Apart from the first two, each flag is one of the client's `Options`."""
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--color", action="store_true", help="colour each token by where it came from")

    add = parser.add_argument_group(
        "sampling", "What is not given falls to the model's generation config."
    ).add_argument
    for name, option in SAMPLING_OPTIONS.items():
        add(flag(name), type=option.type, metavar=option.metavar, help=option.help)
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="add X to a token's logit; repeatable")

    add = parser.add_argument_group("stopping").add_argument
    add("--max-tokens", type=int, metavar="N", help="the longest answer")
    add("--min-tokens", type=int, metavar="N", help="pick no EOS or stop token before this length")
    add("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    add("--stop-token-id", dest="stop_token_ids", type=int, action="append", metavar="ID", help="end with this token")
    add("--ignore-eos", action="store_true", help="go on past EOS tokens")

    add = parser.add_argument_group("speculation").add_argument
    add("--mode", choices=("auto", "off", "serial", "pipelined"), help="auto pipelines for as long as it pays")
    add("--max-draft-tokens", type=int, metavar="N", help="the longest window of proposals")
    add("--prediction", type=_file_text, metavar="FILE", help="a file that the answer will be much like")
    add("--rule", choices=("exact", "rejection", "top_k", "margin"), help="when a proposal is kept (default: exact)")
    add("--k", type=int, help="for the top_k rule: keep a proposal that is among the target's K best")
    add("--delta", type=float, help="for the margin rule: keep a proposal within DELTA of the target's best")

    add = parser.add_argument_group("constraint").add_argument
    add("--json-schema", metavar="JSON", help="answer with JSON that fits this schema")
    add("--regex", metavar="PATTERN", help="answer with text that matches")


def read_options(arguments: argparse.Namespace) -> Options:
    options = cast(Options, {name: value for name, value in vars(arguments).items() if name in Options.__annotations__})
    options["logit_bias"] = dict(arguments.logit_bias or ())
    if arguments.color:
        options["logprobs"] = 0  # They carry each token's own text.
    try:
        generate_request("", options)  # Options that contradict each other fail here, before any model is loaded.
    except InvalidRequestError as error:
        raise UsageError(str(error)) from None
    return options


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def stream(client: Client, input: Input, options: Options, color: bool) -> list[Reply]:
    """Print the answer to stdout as it comes and its statistics to stderr, and return its pieces."""
    painter = Painter()
    replies: list[Reply] = []
    times = [time.perf_counter()]
    try:
        with closing(client.stream(input, **options)) as call:
            for reply in call:
                replies.append(reply)
                times.append(time.perf_counter())
                print(painter.paint(reply) if color else inert(reply.text), end="", flush=True)
    finally:
        if replies:
            print(flush=True)
    if color:
        print(legend(), file=sys.stderr)
    note(statistics(replies[0], replies[-1], waited=times[1] - times[0], decoded=times[-1] - times[1]))
    return replies


def statistics(first: Reply, last: Reply, waited: float, decoded: float) -> str:
    """`waited` is the seconds until the first reply, and `decoded` those from it to the last."""
    tokens, counts = last.usage.completion_tokens, last.speculation
    parts = [f"{tokens} tokens ({last.finish_reason})", f"first after {waited:.2f} s"]
    if first is not last:
        parts.append(f"then {(tokens - len(first.token_ids)) / decoded:.1f} tokens/s")
    if counts.drafted_tokens:
        share = counts.accepted_tokens / counts.drafted_tokens
        drafts = f"acceptance {share:.0%} ({counts.accepted_tokens} of {counts.drafted_tokens} drafted)"
        drafts += f", {tokens / counts.target_passes:.2f} tokens per target pass"
        if counts.relaxed_tokens:
            drafts += f", {counts.relaxed_tokens} that the target would not have picked"
    else:
        drafts = "nothing drafted"
    return "\n".join([", ".join(parts), drafts, f"seed {first.seed}, guarantee {last.guarantee}"])


def _file_text(path: str) -> str:
    try:
        return read_text(Path(path))
    except ForedraftError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not ID=X, such as 42=-1.5") from None
