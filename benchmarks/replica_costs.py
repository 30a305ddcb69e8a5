"""What a replica costs around its models: each process's memory, its CPU time when idle, and the size of its metrics.

PYTHONPATH=tests python benchmarks/replica_costs.py --target M --drafter M
"""

import sys
import time
from collections import Counter

from support.server import Server

IDLE_SECONDS = 30
ROLES = {"ProxyActor": "proxy", "ServeReplica": "replica", "TargetActor": "target", "DrafterActor": "drafter"}


def by_role(server, measure):
    totals = Counter()
    for process in server.processes():
        title = process.cmdline()[0]
        totals[next((role for name, role in ROLES.items() if name in title), "the rest of Ray")] += measure(process)
    return totals


def cpu_seconds(server):
    return by_role(server, lambda process: sum(process.cpu_times()[:2]))


def report(server):
    server.client.generate("Once", max_tokens=32, ignore_eos=True, mode="serial")
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    rested = cpu_seconds(server)
    memory = by_role(server, lambda process: process.memory_full_info().pss)

    print(f"{'':16}{'MB':>6}{'idle cores':>12}")
    for role in sorted(memory):
        idle = (rested[role] - before[role]) / IDLE_SECONDS
        print(f"{role:16}{memory[role] / 1e6:6.0f}{idle:12.3f}")
    series = [line for line in server.scrape().splitlines() if not line.startswith("#")]
    own = sum(line.startswith("ray_foredraft_") for line in series)
    print(f"{len(series)} series in a scrape, of which {own} are Foredraft's")


if __name__ == "__main__":
    with Server(*sys.argv[1:], metrics=True) as running:
        report(running)
