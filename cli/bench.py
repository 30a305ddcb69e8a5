"""compare the speed of servers, or of one server's modes"""

import argparse
import asyncio
from pathlib import Path

from foredraft.cli.flags import distinct, host_and_port, listed, ranged
from foredraft.client.clients import DEFAULT_ADDRESS
from foredraft.tools.bench.plan import Plan
from foredraft.tools.bench.prompts import DEFAULT_PROMPTS
from foredraft.tools.bench.records import Batch
from foredraft.tools.bench.sides import HttpSide, Side, default_sides, parse_side
from foredraft.tools.files import check_outputs
from foredraft.tools.prompts import read_prompts, select
from foredraft.tools.usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = ranged(int, 1, 1_000_000)

    group = parser.add_argument_group("sides", "The servers must be running. The first side is the baseline.")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--side",
        action="append",
        metavar="NAME=ADDRESS[,option=value...]",
        help="repeatable. Our server's gRPC HOST:PORT, with mode and max_draft_tokens; or the URL of an "
        "OpenAI-compatible server, with api_key_env, cache_salt=fresh and any body field, such as model",
    )
    add(
        "--server",
        type=host_and_port,
        metavar="HOST:PORT",
        help=f"compare mode off with the default mode (default: {DEFAULT_ADDRESS})",
    )

    add = parser.add_argument_group("prompts").add_argument
    add("--prompts", type=Path, metavar="FILE", help="Spec-Bench JSONL, or a prompt a line (default: eight of ours)")
    add("--per-category", type=count, metavar="N", help="take the first N of each category")
    add("--max-prompt-chars", type=count, metavar="N", help="leave out longer prompts")
    add("--raw", action="store_true", help="send each as a plain prompt, with no chat template")
    add("--cached-prompts", action="store_true", help="put each in the side's prefix cache before it is timed")

    add = parser.add_argument_group("load", "A LIST is separated by commas or spaces.").add_argument
    for flag, parse, default in (("--temperature", ranged(float, 0, 100), 0), ("--concurrency", count, 1)):
        add(flag, type=listed(parse), nargs="+", action="extend", metavar="LIST", help=f"(default: {default})")
    add("--repeats", type=count, default=3, metavar="N", help="times that each request is sent (default: 3)")
    add("--max-tokens", type=count, default=128, metavar="N", help="the longest reply (default: 128)")
    add("--ignore-eos", action="store_true", help="go on to --max-tokens in every reply")
    add("--seed", type=ranged(int, 0, 2**30), default=1, metavar="N", help="of the first request (default: 1)")
    add("--timeout", type=ranged(float, 0.001, 86_400), default=600, metavar="S", help="for a reply (default: 600)")

    add = parser.add_argument_group("output", "A table goes to standard output in any case.").add_argument
    add("--json", type=Path, metavar="FILE", help="the settings, the figures and every sample")
    add("--plot", type=Path, metavar="FILE", help="a bar chart, as .png or .svg")


def run(arguments: argparse.Namespace) -> None:
    from foredraft.tools.bench.report import report
    from foredraft.tools.bench.runner import run_plan

    plan = _read_plan(arguments)
    check_outputs({"json": arguments.json, "plot": arguments.plot}, {"prompts": arguments.prompts})
    batches: list[Batch] = []
    try:
        asyncio.run(run_plan(plan, batches.append))
    finally:
        if batches:
            report(plan, batches, arguments.json, arguments.plot)


def _read_plan(arguments: argparse.Namespace) -> Plan:
    prompts = read_prompts(arguments.prompts) if arguments.prompts else DEFAULT_PROMPTS
    return Plan(
        sides=_read_sides(arguments),
        prompts=select(prompts, arguments.per_category, arguments.max_prompt_chars),
        temperatures=distinct(arguments.temperature or [[0.0]]),
        concurrencies=distinct(arguments.concurrency or [[1]]),
        repeats=arguments.repeats,
        max_tokens=arguments.max_tokens,
        seed=arguments.seed,
        ignore_eos=arguments.ignore_eos,
        raw=arguments.raw,
        cached_prompts=arguments.cached_prompts,
        timeout=arguments.timeout,
    )


def _read_sides(arguments: argparse.Namespace) -> list[Side]:
    if arguments.side is None:
        return default_sides(DEFAULT_ADDRESS if arguments.server is None else arguments.server)
    sides = [parse_side(text) for text in arguments.side]
    for side in sides:
        if sum(other.name == side.name for other in sides) > 1:
            raise UsageError(f"two sides are named {side.name}")
        uncached = isinstance(side, HttpSide) and (side.fresh_salts or side.body.get("cache_prompt") is False)
        if uncached and arguments.cached_prompts:
            raise UsageError(f"side {side.name} turns off the cache that --cached-prompts is to fill")
    return sides
