"""One tenant's time to first token, with the server idle and while another floods it with ten times its capacity.

printf 'flood: {key: f}\\nguest: {key: g}\\n' > keys.yaml
foredraft serve --api-keys-file keys.yaml --max-running 8 --max-queued 8 &
python benchmarks/flood.py
"""

import argparse
import asyncio
import contextlib
import statistics
import time
import uuid
from collections import Counter

from foredraft.client import AsyncClient, OverloadedError
from foredraft.tools.pair.prompts import DEFAULT_PROMPTS

CHATS = [[{"role": "user", "content": prompt.text}] for prompt in DEFAULT_PROMPTS]


async def keep_calling(client: AsyncClient, number: int, outcomes: Counter[str]) -> None:
    while True:
        try:
            await client.generate(CHATS[number % len(CHATS)], max_tokens=64, ignore_eos=True)
            outcomes["served"] += 1
        except OverloadedError:
            outcomes["refused"] += 1
            await asyncio.sleep(1)  # As Retry-After asks.


async def first_token_seconds(guest: AsyncClient, calls: int) -> list[float]:
    """A refusal raises."""
    seconds = []
    for chat in CHATS[:calls]:
        started = time.perf_counter()
        await guest.generate(chat, max_tokens=1, cache_salt=uuid.uuid4().hex)
        seconds.append(time.perf_counter() - started)
        await asyncio.sleep(0.37)  # So that the next does not come just as a pass begins.
    return seconds


async def measure(address: str, rounds: int, calls: int) -> None:
    idle, flooded, outcomes = list[float](), list[float](), Counter[str]()
    async with AsyncClient(address, api_key="f") as flood, AsyncClient(address, api_key="g") as guest:
        limits = (await guest.info()).limits
        for _ in range(rounds):
            idle += await first_token_seconds(guest, calls)
            callers = range(10 * (limits.max_running + limits.max_queued))
            flooding = asyncio.gather(*(keep_calling(flood, number, outcomes) for number in callers))
            await asyncio.sleep(5)
            flooded += await first_token_seconds(guest, calls)
            flooding.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await flooding
            await asyncio.sleep(2)
    for name, seconds in ("idle", idle), ("flooded", flooded):
        print(f"{name}: median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s")
    print(
        f"ratio of the medians {statistics.median(flooded) / statistics.median(idle):.2f}; the flood: {dict(outcomes)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default="127.0.0.1:9000")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--calls", type=int, default=8)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.server, arguments.rounds, arguments.calls))


if __name__ == "__main__":
    main()
