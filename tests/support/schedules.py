"""Random schedules for the simulator.

In tests/, `python -m support.schedules FIRST COUNT [hybrid|sliding]` runs any seeds.
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

from foredraft.decoding.batch import PAGE_SIZE, StateSizes
from foredraft.decoding.output import Finish, Origin
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from support import toy
from support.simulator import CPU, HINTS_ONLY, Simulation, World


def _request(rng, number, stems, context):
    prompt = rng.choice(stems)[: rng.randint(0, 70)] + [rng.randrange(toy.VOCAB_SIZE) for _ in range(rng.randint(1, 9))]
    prompt = prompt[: context - 1]
    mode = rng.choice(list(Mode))
    rule = rng.choice([Exact()] * 6 + [Rejection(), TopK(2), Margin(0.5)]) if mode != Mode.OFF else Exact()
    return Request(
        id=str(number),
        prompt=tuple(prompt),
        max_tokens=min(rng.randint(1, 60), context - len(prompt)),
        sampling=Sampling(rng.randrange(3), rng.choice([0, 0.7, 1]), frequency_penalty=rng.choice([0, 0, 0.2])),
        speculation=Speculation(mode, rng.choice([None, 1, 2, 7, 16]), rule),
        end_tokens=frozenset(rng.choice([(), (), (0,)])),
        cache_salt=rng.choice(["", "", "salt"]),
    )


def run_schedule(seed, layers="attention", wrap=None):
    """Raises on any violation, and else returns counts of what happened. `layers` may be hybrid or sliding too.

    `wrap` makes another kind of drafter out of the toy one.
    """
    rng = random.Random(seed)
    world = replace(
        rng.choice([World(), CPU]),
        target_pages=rng.choice([4, 8, 12, 100]),
        drafter_pages=rng.choice([3, 12, 200, 200]),
        max_running=rng.choice([1, 3, 64, 64]),
        jitter=rng.choice([0, 0.005, 0.3]),
        loss=rng.choice([0, 0.05, 0.4]),
        duplication=rng.choice([0, 0.3]),
    )
    model = toy.target()
    target = make_drafter = toy.ToyRunner
    if layers == "sliding":  # The longest text has 9 pages, which a server gives as one chunk.
        target = partial(toy.SlidingToyRunner, window=rng.choice([1, 9, 17, 40]))
        world = replace(world, sliding_pages=rng.choice([9, 10, 14, 100]))
    if layers == "hybrid":
        target, make_drafter = toy.HybridToyRunner, rng.choice([toy.ToyRunner, *[toy.HybridToyRunner] * 3])
        sizes = [StateSizes(rng.choice([1, 2, 3, 30, 30]), rng.choice([0, 3, 20, 200, 200])) for _ in range(2)]
        world = replace(world, target_states=sizes[0], drafter_states=sizes[1])
    drafter = make_drafter(toy.blurred(model, rng.choice([0, 0.7, 0.7, 20])), rng.choice([40, 4096, 4096]))
    if wrap:
        simulation = Simulation(target(model), wrap(drafter), world, seed)
    elif (kind := rng.random()) < 0.3:
        blocks = toy.ToyBlocks(drafter.model, rng.choice([2, 6, 17]), drafter.shape.context_length)
        simulation = Simulation(toy.tapped(model, target), blocks, world, seed)
    else:
        simulation = Simulation(target(model), drafter if kind < 0.9 else HINTS_ONLY, world, seed)

    span = 40 * world.target_cost(1)
    stems = [[rng.randrange(toy.VOCAB_SIZE) for _ in range(70)] for _ in range(2)]
    requests = [_request(rng, n, stems, world.target_pages * PAGE_SIZE) for n in range(rng.randint(1, 8))]
    for n, request in enumerate(requests):
        if rng.random() < 0.25:  # Nearly what it will write.
            requests[n] = replace(
                request, prediction=tuple(t for t in toy.alone(model, request) if rng.random() < 0.95)
            )
    if wrap:  # The rejection rule needs the drafter's own distribution over the target's tokens.
        requests = [request for request in requests if request.speculation.rule != Rejection()]
    for request in requests:
        arrival = rng.choice([0, rng.uniform(0, span)])
        simulation.at(arrival, lambda request=request: simulation.open(request))
        if rng.random() < 0.2:
            simulation.at(arrival + rng.uniform(0, span / 2), lambda request=request: simulation.cancel(request.id))
    # A third crash of the target could convict the request that happens to be on trial.
    for fault in [simulation.kill_target] * rng.choice([0, 0, 1, 2]) + [simulation.kill_drafter] * rng.choice(
        [0, 1, 3]
    ):
        simulation.at(rng.uniform(0, 2 * span), lambda fault=fault: fault(rng.uniform(0, span / 2)))
    if rng.random() < 0.2:
        simulation.at(rng.uniform(0, span), lambda: setattr(simulation.drafter, "frozen_until", simulation.now + 8))
    simulation.run()

    for request in requests:
        _check(model, request, simulation.streams[request.id], simulation.seen)
    return simulation.seen


def _check(model, request, stream, seen):
    if not request.speculation.needs_proposals:
        expected = toy.alone(model, request)
        assert stream.ids == (expected[: len(stream.ids)] if stream.cancelled else expected), "the text changed"
    if not stream.cancelled:
        stopped = stream.ids[-1] in request.end_tokens
        assert stream.last.finish == (Finish.STOP if stopped else Finish.LENGTH)
        assert not request.end_tokens & set(stream.ids[:-1])
        assert len(stream.ids) == request.max_tokens or (stopped and len(stream.ids) < request.max_tokens)
        seen["cached tokens"] += stream.last.stats.cached_tokens
        seen["ready windows"] += stream.last.stats.ready_windows
    seen["requests"] += 1
    seen["accepted tokens"] += sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


def run_schedules(seeds, layers="attention"):
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_schedule(seed, layers)
        except Exception as error:
            error.add_note(f"replay in tests/ with: python -m support.schedules {seed} 1 {layers}")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    print(
        f"{count} schedules, no violation:",
        dict(run_schedules(range(first, first + count), *sys.argv[3:])),
    )
