"""The audit of a provider: collect its replies or read saved ones, score them, and test them."""

import argparse
import asyncio
import json
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from foredraft.cli import settings
from foredraft.cli.flags import distinct, listed, ranged
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.tools.audit.verdict import Verdict
from foredraft.tools.endpoints import base_url, read_key
from foredraft.tools.files import check_outputs
from foredraft.tools.prompts import read_prompts
from foredraft.tools.terminal import note
from foredraft.tools.usage import UsageError

REQUESTS, FORMAT_CHECKS, MAX_TOKENS, TEMPERATURES, CONCURRENCY, TIMEOUT = 100, 8, 32, (0.0, 1.0), 4, 120
LEVEL, ROUNDING = 0.01, 0.1
_SET_BY_THE_AUDIT = {"model", "prompt", "messages", "temperature", "max_tokens", "n", "stream", "echo", "api_key"}
# The reference knows nothing of `--extra-body`, so any other value of these would accuse an honest endpoint.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **{name: (option.default,) for name, option in SAMPLING_OPTIONS.items() if name not in _SET_BY_THE_AUDIT},
    "top_k": (0, -1),
    "repeat_penalty": (1,),  # llama.cpp's name for repetition_penalty.
    "logit_bias": ({},),
    "seed": (),
}


def add_collecting_arguments(group: argparse._ActionsContainer) -> None:
    """A flag that is not given is None, so that it can be refused where it does not apply."""
    add, count = group.add_argument, ranged(int, 1, 100_000)
    add("--model", metavar="NAME", help="the endpoint's name for the model (default: --target)")
    add("--api-key-env", metavar="NAME", help="the variable that holds the endpoint's key (default: none is sent)")
    add("--api", choices=("auto", "completions", "chat"), help="auto chats only if it must (default: auto)")
    add("--requests", type=count, metavar="N", help=f"the budget, second tries included (default: {REQUESTS})")
    add(
        "--format-checks",
        type=ranged(int, 0, 100_000),
        metavar="N",
        help=f"how many of them ask for JSON or a tool call (default: a tenth, up to {FORMAT_CHECKS})",
    )
    add("--max-tokens", type=count, metavar="N", help=f"the longest reply (default: {MAX_TOKENS})")
    add(
        "--temperature",
        type=listed(ranged(float, 0, 100)),
        nargs="+",
        action="extend",
        metavar="LIST",
        help="taken in turn (default: 0,1)",
    )
    add("--prompts", type=Path, metavar="FILE", help="Spec-Bench JSONL, or a prompt a line (default: 500 of ours)")
    add("--seed", type=ranged(int, 0, 2**63), metavar="N", help="picks the prompts and their seeds (default: drawn)")
    add("--extra-body", type=_json_object, metavar="JSON", help="fields for every request; a null takes one out")
    add("--concurrency", type=ranged(int, 1, 256), metavar="N", help=f"requests at once (default: {CONCURRENCY})")
    add("--timeout", type=ranged(float, 0.001, 86_400), metavar="S", help=f"for a reply (default: {TIMEOUT})")
    add("--save", type=Path, metavar="FILE", help="a new file for the samples (default: audit-DATE-TIME.jsonl)")


def add_testing_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--level", type=ranged(float, 1e-12, 0.2), metavar="P", help=f"of false accusations (default: {LEVEL})")
    add(
        "--rounding",
        type=ranged(float, 0.001, 0.25),
        metavar="NATS",
        help=f"the noise in the logits that is held to be honest (default: {ROUNDING}, enough for 16 bits)",
    )
    add("--trust-template", action="store_true", help="take it as known that the endpoint chats as --target does")


def run(arguments: argparse.Namespace) -> Verdict:
    from foredraft.text.hub import fetch_pair
    from foredraft.tools.audit.samples import Sample, read_samples

    if arguments.target is None:
        raise UsageError("name the reference weights with --target")
    config = settings.read(arguments).with_full_names()
    check_outputs({"json": arguments.json}, {name: vars(arguments)[name] for name in ("samples", "save", "prompts")})
    fetch_pair(config.target, None, {"chat_template": config.chat_template})  # Before any request is paid for.
    path = arguments.samples or _collect(arguments)
    header, records = read_samples(path)
    if not (samples := [record for record in records if isinstance(record, Sample)]):
        raise ForedraftError(f"{path} holds no reply to score")

    from foredraft.tools.audit.judge import judge
    from foredraft.tools.audit.reference import Reference
    from foredraft.tools.audit.report import report

    note(f"scoring {len(samples)} replies under {config.target}")
    readings = Reference.load(config).read(samples)
    finding = judge(readings, arguments.level or LEVEL, arguments.rounding or ROUNDING, arguments.trust_template)
    report(finding, header, records, config.target, arguments.json)
    return finding.verdict


def _collect(arguments: argparse.Namespace) -> Path:
    from foredraft.tools.audit.collect import Plan, collect
    from foredraft.tools.audit.samples import Header, saving

    requests = arguments.requests or REQUESTS
    checks = min(requests // 10, FORMAT_CHECKS) if arguments.format_checks is None else arguments.format_checks
    if checks >= requests:
        raise UsageError(f"--format-checks {checks} leaves none of the {requests} requests for the audit itself")
    plan = Plan(
        url=base_url(arguments.url),
        model=arguments.model or arguments.target,
        seed=secrets.randbits(63) if arguments.seed is None else arguments.seed,
        requests=requests,
        format_checks=checks,
        max_tokens=arguments.max_tokens or MAX_TOKENS,
        temperatures=distinct(arguments.temperature or [list(TEMPERATURES)]),
        concurrency=arguments.concurrency or CONCURRENCY,
        timeout=arguments.timeout or TIMEOUT,
        api=arguments.api or "auto",
        prompts=arguments.prompts and [prompt.text for prompt in read_prompts(arguments.prompts)],
        extra_body=arguments.extra_body or {},
    )
    key, now = read_key(arguments.api_key_env, "--api-key-env"), datetime.now(UTC)
    path = arguments.save or Path(f"audit-{now:%Y%m%d-%H%M%S}.jsonl")
    with saving(path, Header(url=plan.url, model=plan.model, started=now.isoformat(timespec="seconds"))) as keep:
        asyncio.run(collect(plan, key, keep))
    return path


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object, such as '{\"cache_prompt\": false}'")
    if taken := fields.keys() & _SET_BY_THE_AUDIT:
        raise argparse.ArgumentTypeError(f"{min(taken)} is not for it to set")
    if bent := [name for name, neutral in _NEUTRAL.items() if fields.get(name) not in (None, *neutral)]:
        raise argparse.ArgumentTypeError(f"that {bent[0]} would make an honest endpoint look like a cheat")
    return fields
