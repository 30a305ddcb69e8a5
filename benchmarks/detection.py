"""How many tokens the audit of a provider needs. Collect a pool of replies from each server, then make the table.

python benchmarks/detection.py collect POOLS/NAME.jsonl --url URL [--model NAME] [--extra-body JSON]
python benchmarks/detection.py table POOLS/*.jsonl --target M
"""

import argparse
import asyncio
import json
import pickle
import zlib
from datetime import UTC, datetime
from functools import cache
from math import log
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foredraft.cli.audit import provider
from foredraft.cluster.config import Config
from foredraft.tools.audit.collect import Plan, collect
from foredraft.tools.audit.samples import Header, Sample, read_samples, saving
from foredraft.tools.endpoints import base_url

if TYPE_CHECKING:
    from foredraft.tools.audit.evidence import Evidence

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
GROUP_SIZES = (4, 8, 16, 32, 64)  # In requests.
RESAMPLES, LONGEST_AUDIT = 1000, 320


def collect_pool(arguments: argparse.Namespace) -> None:
    """As `foredraft audit --url` does by default, but with no format checks and nothing scored."""
    plan = Plan(
        url=base_url(arguments.url),
        model=arguments.model,
        seed=zlib.crc32(arguments.pool.stem.encode()),
        requests=arguments.requests,
        format_checks=0,
        max_tokens=provider.MAX_TOKENS,
        temperatures=provider.TEMPERATURES,
        concurrency=arguments.concurrency,
        timeout=1800,
        extra_body=arguments.extra_body,
    )
    started = datetime.now(UTC).isoformat(timespec="seconds")
    with saving(arguments.pool, Header(url=plan.url, model=plan.model, started=started)) as keep:
        asyncio.run(collect(plan, None, keep))


def print_table(arguments: argparse.Namespace) -> None:
    from foredraft.tools.audit.causes import describe
    from foredraft.tools.audit.evidence import Evidence
    from foredraft.tools.audit.judge import judge
    from foredraft.tools.audit.reference import Reference

    reference = cache(lambda: Reference.load(Config(target=arguments.target, target_threads=arguments.threads)))
    print("pool", "tokens", *(f"{size} requests" for size in GROUP_SIZES), "95%", "95%, sampled alone", sep=" | ")
    for pool in arguments.pools:
        scored = pool.with_suffix(f".{zlib.crc32(arguments.target.encode() + pool.read_bytes()):x}.pickle")
        if not scored.exists():
            samples = [record for record in read_samples(pool)[1] if isinstance(record, Sample)]
            scored.write_bytes(pickle.dumps(reference().read(samples)))
        readings = pickle.loads(scored.read_bytes())
        evidence = Evidence.of(readings, provider.ROUNDING)
        tokens = np.array([reading.sample.completion_tokens for reading in readings])
        greedy, sampled = np.flatnonzero(evidence.greedy), np.flatnonzero(~evidence.greedy)
        cells = [accused_groups(evidence, size) for size in GROUP_SIZES]
        cells += [tokens_to_accuse(evidence, tokens, arms) for arms in ([greedy, sampled], [sampled])]
        finding = judge(readings, provider.LEVEL, provider.ROUNDING)
        print(pool.stem, tokens.sum(), *cells, sep=" | ")
        print(f"  whole pool: {finding.verdict.name.lower()}, p = {finding.p_value:.2g}", end="; ")
        print(f"{finding.unsure_replies} of {finding.replies} unsure;", finding.cause and describe(finding.cause))


def accused_groups(evidence: "Evidence", size: int) -> str:
    """Of the pool cut into disjoint groups, each an independent audit."""
    groups = np.arange(len(evidence.greedy) // size * size).reshape(-1, size)
    return f"{sum(evidence[group].log_p_value() <= log(provider.LEVEL) for group in groups)}/{len(groups)}"


def tokens_to_accuse(evidence: "Evidence", tokens: np.ndarray, arms: list[np.ndarray]) -> str:
    """By when 95% of audits have accused, each made of whole replies drawn with replacement from the `arms` in turn."""
    random, spent = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        replies = np.stack([random.choice(arm, LONGEST_AUDIT // len(arms)) for arm in arms], axis=1).ravel()
        accusing = np.flatnonzero(evidence[replies].log_wealth() >= -log(provider.LEVEL))
        spent.append(tokens[replies[: accusing[0] + 1]].sum() if len(accusing) else np.inf)
    needed = np.quantile(spent, 0.95, method="higher")
    return f"{needed:.0f}" if np.isfinite(needed) else f"over {LONGEST_AUDIT * tokens.mean():.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("collect")
    command.set_defaults(run=collect_pool)
    command.add_argument("pool", type=Path)
    command.add_argument("--url", required=True)
    command.add_argument("--model", default=TARGET)
    command.add_argument("--extra-body", type=json.loads, default={})
    command.add_argument("--requests", type=int, default=64)
    command.add_argument("--concurrency", type=int, default=16)
    command = commands.add_parser("table")
    command.set_defaults(run=print_table)
    command.add_argument("pools", type=Path, nargs="+", help="each is scored once, and its scores are kept beside it")
    command.add_argument("--target", default=TARGET)
    command.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
