"""The CPU time that scheduling and draft planning take for each token, with long prompts and with deep queues.

PYTHONPATH=tests python benchmarks/bookkeeping.py
"""

import random
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

from foredraft.cluster.engine.ledger import Ledger
from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.decoding.target.scheduler import Scheduler
from support import toy
from support.simulator import Simulation, World

TIMED = {Scheduler: ("receive", "plan", "sync", "record"), Planner: ("receive", "plan", "record", "report")}
TIMED |= {Ledger: ("absorb", "submissions")}
RUNNING, TOKENS = 4, 150
calls: list[tuple[float, float]] = []  # When in virtual time, and for how many real seconds.
simulation: Simulation


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        calls.append((simulation.now, time.perf_counter() - start))
        return result

    return wrapper


def microseconds_per_token(prompt_length: int, queued: int) -> float:
    """While the first requests decode. Reading a prompt is work for each token of the prompt, and is left out."""
    global simulation
    model, rng = toy.target(vocab_size=500), random.Random(0)
    world = World(target_pages=2000, drafter_pages=3000, max_running=RUNNING)
    simulation = Simulation(toy.ToyRunner(model), toy.ToyRunner(toy.blurred(model, 0.4)), world)
    requests = [
        Request(
            str(n), tuple(rng.choices(range(500), k=prompt_length)), TOKENS, Sampling(n), Speculation(Mode.PIPELINED)
        )
        for n in range(RUNNING + queued)
    ]
    absorb = simulation.absorb

    def absorb_until_one_ends(deltas: Any) -> None:
        absorb(deltas)
        for request in requests if any(delta.last for delta in deltas) else ():
            simulation.cancel(request.id)

    simulation.absorb = absorb_until_one_ends
    calls.clear()
    streams = simulation.run(requests)[:RUNNING]
    start, end = max(stream.times[10] for stream in streams), min(stream.times[-2] for stream in streams)
    tokens = sum(start < when <= end for stream in streams for when in stream.times)
    return 1e6 * sum(seconds for when, seconds in calls if start < when <= end) / tokens


if __name__ == "__main__":
    for owner, names in TIMED.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    cases = [(300, 100), (3000, 100), (300, 1000)]
    samples = [[microseconds_per_token(*case) for case in cases] for _ in range(5)]
    for (prompt_length, queued), times in zip(cases, zip(*samples, strict=True), strict=True):
        print(f"prompts of {prompt_length} tokens, {queued} queued: {min(times):.0f} µs a token")
