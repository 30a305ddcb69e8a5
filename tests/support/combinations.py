"""Drawn combinations of a family, a weight format, a drafter, a mode, sampling options and a fault.

Each runs on the real kernels, scheduler and planners in the simulator, and must give the tokens and the logprobs that
the target gives to each request alone. In tests/, `python -m support.combinations FIRST COUNT` runs any seeds.
"""

import gc
import logging
import random
import sys
import traceback
from collections import Counter
from dataclasses import replace
from itertools import groupby
from tempfile import TemporaryDirectory

import transformers
from llguidance import LLMatcher

from foredraft.decoding.batch import StateSizes
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Exact, Margin, Mode, Request, Sampling, Speculation, TopK
from foredraft.models.sampling.sampler import Sampler
from foredraft.text.grammars.matchers import Grammars
from foredraft.tools.engine import LocalEngine
from support import tiny
from support.drawn_pairs import DRAFTERS, Pair
from support.simulator import CPU, HINTS_ONLY, Simulation, World

SEEDS_FOR_A_PAIR = 8  # Loading a pair costs more than a run.
FAULTS = ("none", "target killed", "drafter killed", "drafter frozen", "bad network", "little memory", "cancellation")
_RING = range(10, 34)
_LONGEST = 80  # Of a prompt and its reply: five pages.
_GRAMMAR = LLMatcher.grammar_from_regex(r"([(-9]+[a-z]?){4,}")  # It forbids a quarter of the ring.


class ChangedTextError(AssertionError):
    """A request's tokens or logprobs are not those of the target alone."""


def pair_of(seed):
    """The kinds of drafter take turns, so that a few seeds reach them all."""
    number = seed // SEEDS_FOR_A_PAIR
    return Pair.drawn(random.Random(f"pair {number}"), DRAFTERS[number % len(DRAFTERS)])


def _sampling(rng):
    choices = {
        "temperature": [0, 0, 0.7, 1, 3],
        "top_k": [0, 0, 2, 40],
        "top_p": [1, 1, 0.5, 0.95],
        "min_p": [0, 0, 0.1],
        "repetition_penalty": [1, 1, 1, 1.3],
        "presence_penalty": [0, 0, 0, -1, 2],
        "frequency_penalty": [0, 0, 0, 1.5],
        "logit_bias": [(), (), ((rng.choice(_RING), -100),), ((rng.choice(_RING), 14),)],
    }
    return Sampling(rng.randrange(2**64), **{name: rng.choice(values) for name, values in choices.items()})


def _request(rng, number, stem, mode):
    prompt = (*stem[: rng.choice([0, 16, 35])], *rng.choices(range(2, tiny.VOCAB_SIZE), k=rng.randint(0, 9)))
    prompt += (rng.choice(_RING),)
    grammar = _GRAMMAR if rng.random() < 0.15 else None
    return Request(
        id=str(number),
        prompt=prompt,
        max_tokens=min(rng.randint(12, 48), _LONGEST - len(prompt)),
        sampling=_sampling(rng),
        speculation=Speculation(mode, rng.choice([None, None, 1, 3, 16]), rng.choice([Exact(), TopK(1), Margin(0.0)])),
        choice=rng.randrange(2),
        end_tokens=frozenset([1] * bool(grammar) + [rng.choice(_RING)] * (rng.random() < 0.25)),
        min_tokens=rng.choice([0, 10]),
        logprobs=rng.choice([None, 0, 0, 3]),  # They show a slip in the cache that is too small to change a token.
        grammar=grammar,
    )


def _world(rng, fault):
    world = replace(rng.choice([World(), World(), CPU]), target_pages=24, drafter_pages=64)
    world = replace(world, target_states=StateSizes(12, 128), drafter_states=StateSizes(12, 256))
    if fault == "bad network":
        return replace(world, jitter=rng.choice([0.005, 0.1]), loss=0.2, duplication=0.3)
    if fault == "little memory":
        world = replace(world, target_pages=rng.choice([5, 7]), drafter_pages=rng.choice([4, 12, 64]))
        return replace(world, target_states=StateSizes(rng.choice([2, 12]), 48))
    return world


def _plant(simulation, fault, request, when):
    """Has the fault strike at that time, unless it is one of the world's."""
    downtime = 2 * simulation.world.target_cost(1)
    actions = {
        "target killed": lambda: simulation.kill_target(downtime),
        "drafter killed": lambda: simulation.kill_drafter(downtime),
        "drafter frozen": lambda: setattr(simulation.drafter, "frozen_until", simulation.now + 5 * downtime),
        "cancellation": lambda: simulation.cancel(request.id),
    }
    if fault in actions:
        simulation.at(when, actions[fault])


class LoadedPair:
    def __init__(self, pair, folder):
        self.pair = pair
        name, self.target, self.drafter = pair.load(folder)
        self.grammars = Grammars(name, tiny.VOCAB_SIZE)

    def sampler(self, request):
        return Sampler(request, request.grammar and self.grammars.matcher(request.grammar).fresh())

    def alone(self, request):
        """The request's tokens with no drafter, no batch-mate and an empty cache."""
        request = replace(request, speculation=Speculation(Mode.OFF))
        engine, tokens = LocalEngine(self.target, pages=8, max_running=1), []
        engine.submit(request, self.sampler(request))
        while engine.busy:
            tokens += [token for progress in engine.step() for token in progress.delta.tokens]
        return tokens

    def run(self, seed):
        """Raises on any violation, and else returns counts of what happened.

        A count under two words, such as ("family", "llama"), is of accepted tokens.
        """
        rng = random.Random(seed)
        mode, fault = rng.choices(list(Mode), [3, 1, 3, 3])[0], rng.choice(FAULTS)
        stem, world = rng.choices(range(2, tiny.VOCAB_SIZE), k=35), _world(rng, fault)
        requests = [_request(rng, number, stem, mode) for number in range(rng.randint(1, 3))]
        expected = [self.alone(request) for request in requests]
        if self.target.sliding.page_bytes and rng.random() < 0.5:
            world = replace(world, sliding_pages=rng.choice([9, 24]))

        simulation = Simulation(self.target, self.drafter, world, seed, self.sampler)
        # Lookup soon learns the ring. Without it, an accepted token is known to be the model's own guess.
        has_lookup = self.drafter == HINTS_ONLY or fault == "drafter killed" or rng.random() < 0.4
        if not has_lookup:
            simulation.drafter.planner.make_sources = lambda request: []
        elif rng.random() < 0.5:
            requests[0] = replace(requests[0], prediction=tuple(t.id for t in expected[0] if rng.random() < 0.9))
        span = 8 * world.target_cost(1)
        for request in requests:
            simulation.at(rng.choice([0, rng.uniform(0, span)]), lambda request=request: simulation.open(request))
        _plant(simulation, fault, requests[-1], rng.uniform(span / 4, span))
        simulation.run()

        seen = Counter(simulation.seen)
        for request, tokens in zip(requests, expected, strict=True):
            stream = simulation.streams[request.id]
            _compare(stream.tokens, tokens[: len(stream.tokens)] if stream.cancelled else tokens)
            accepted = sum(token.origin == Origin.ACCEPTED for token in stream.tokens)
            seen.update({"requests": 1, "tokens": len(stream.tokens), "accepted": accepted})
            seen["corrected"] += sum(token.origin == Origin.CORRECTED for token in stream.tokens)
            seen["cached tokens"] += stream.last.stats.cached_tokens if stream.last else 0
            seen["family", self.pair.family] += accepted
            seen["format", self.pair.format] += accepted
            seen["fault", fault] += accepted
            seen["drafter", self.pair.drafter] += accepted if self.drafter == HINTS_ONLY or not has_lookup else 0
        return seen


def _compare(tokens, expected):
    if [token.id for token in tokens] != [token.id for token in expected]:
        raise ChangedTextError(f"the tokens are {[t.id for t in tokens]}, and alone {[t.id for t in expected]}")
    if [token.logprobs for token in tokens] != [token.logprobs for token in expected]:
        raise ChangedTextError("the tokens are the same, but their logprobs are not")


def _run_seeds(pair, seeds, seen):
    """Runs seeds that share a pair, and says how to replay the first that fails."""
    seed = seeds[0]
    try:
        with TemporaryDirectory() as folder:
            loaded = LoadedPair(pair, folder)
            for seed in seeds:
                seen.update(loaded.run(seed))
                seen["passed"] += 1
    except Exception:
        traceback.print_exc()
        print(f"{pair} failed; replay in tests/ with: python -m support.combinations {seed} 1", flush=True)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    gc.freeze()  # Each load collects garbage.
    seen = Counter()
    for pair, seeds in groupby(range(first, first + count), pair_of):
        _run_seeds(pair, list(seeds), seen)
    gc.unfreeze()  # Else Triton reports at exit that its objects leaked.
    print(f"{seen['passed']} of {count} combinations passed:", {key: seen[key] for key in seen if isinstance(key, str)})
    for axis in ("family", "format", "drafter", "fault"):
        print(f"accepted tokens by {axis}:", {key[1]: seen[key] for key in sorted(seen, key=str) if key[0] == axis})
    sys.exit(seen["passed"] < count)
