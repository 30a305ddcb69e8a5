"""How many tokens the audit of a provider needs. Collect a pool of replies from each server, then make the table.

python benchmarks/detection.py collect POOLS/NAME.jsonl --url URL [--model NAME] [--extra-body JSON]
python benchmarks/detection.py table POOLS/*.jsonl --target M
"""

import argparse
import asyncio
import json
import zlib
from datetime import UTC, datetime
from pathlib import Path

from foredraft.cli.audit import provider
from foredraft.cli.audit.collect import Plan, collect
from foredraft.cli.audit.endpoint import base_url
from foredraft.cli.audit.samples import Header, saving

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("collect")
    command.set_defaults(run=collect_pool)
    command.add_argument("pool", type=Path)
    command.add_argument("--url", required=True)
    command.add_argument("--model", default=TARGET)
    command.add_argument("--extra-body", type=json.loads, default={})
    command.add_argument("--requests", type=int, default=128)
    command.add_argument("--concurrency", type=int, default=16)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
