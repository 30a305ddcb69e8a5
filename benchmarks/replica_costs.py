"""What a replica costs around its models: each process's memory, its CPU time when idle and for each streamed message,
and the size of its metrics. These are CPU seconds, not speeds.

    PYTHONPATH=tests python benchmarks/replica_costs.py --target M --drafter M
"""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support.server import Server

IDLE_SECONDS = 30
STREAMS, TOKENS = 16, 64
ROLES = {"ProxyActor": "proxy", "ServeReplica": "replica", "TargetActor": "target", "DrafterActor": "drafter"}


def by_role(server, measure):
    totals = Counter()
    for process in server.processes():
        title = process.cmdline()[0]
        totals[next((role for name, role in ROLES.items() if name in title), "the rest of Ray")] += measure(process)
    return totals


def cpu_seconds(server):
    return by_role(server, lambda process: sum(process.cpu_times()[:2]))


def stream_all(server):
    """Returns how many messages came. Without drafting there is nearly one a token, which is the most there can be."""

    def stream(seed):
        return sum(1 for _ in server.client.stream("Once", seed=seed, max_tokens=TOKENS, ignore_eos=True, mode="off"))

    with ThreadPoolExecutor(STREAMS) as pool:
        return sum(pool.map(stream, range(STREAMS)))


def report(server):
    server.client.generate("Once", max_tokens=32, ignore_eos=True, mode="serial")
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    rested, began = cpu_seconds(server), time.monotonic()
    messages = stream_all(server)
    after, seconds = cpu_seconds(server), time.monotonic() - began
    memory = by_role(server, lambda process: process.memory_full_info().pss)

    print(f"{'':16}{'MB':>6}{'idle cores':>12}{'CPU ms a message':>18}")
    for role in sorted(memory):
        idle = (rested[role] - before[role]) / IDLE_SECONDS
        work = after[role] - rested[role] - idle * seconds
        print(f"{role:16}{memory[role] / 1e6:6.0f}{idle:12.3f}{1000 * work / messages:18.2f}")
    series = [line for line in server.scrape().splitlines() if not line.startswith("#")]
    own = sum(line.startswith("ray_foredraft_") for line in series)
    print(f"{messages} messages; {len(series)} series in a scrape, of which {own} are Foredraft's")


if __name__ == "__main__":
    with Server(*sys.argv[1:], metrics=True) as running:
        report(running)
