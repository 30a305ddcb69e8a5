"""A benchmark's settings, and the order of its requests."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from foredraft.tools.bench.records import Request, Round
from foredraft.tools.bench.sides import Side
from foredraft.tools.prompts import Prompt

# Long enough that a closed loop is mostly full; short enough that the sides meet the same drift of the machine.
_REQUESTS_PER_CLIENT = 4


@dataclass(frozen=True)
class Plan:
    sides: Sequence[Side]  # The first is the baseline.
    prompts: Sequence[Prompt]
    temperatures: Sequence[float]
    concurrencies: Sequence[int]
    repeats: int
    max_tokens: int
    seed: int
    ignore_eos: bool
    raw: bool
    cached_prompts: bool
    timeout: float

    def turns(self) -> list[tuple[Round, Side]]:
        """Every turn in order. Repeats are outermost, so that a run cut short has covered all that it could."""
        turns = []
        for repeat, temperature, clients in product(range(self.repeats), self.temperatures, self.concurrencies):
            for position, requests in enumerate(self._groups(clients)):
                first = (repeat + position) % len(self.sides)
                round = Round(temperature, clients, repeat, requests)
                turns += [(round, side) for side in (*self.sides[first:], *self.sides[:first])]
        return turns

    def request(self, number: int, temperature: float) -> Request:
        return Request(
            prompt=self.prompts[number % len(self.prompts)],
            raw=self.raw,
            temperature=temperature,
            seed=self.seed + number,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            cache_salt="" if self.cached_prompts else uuid.uuid4().hex,
        )

    def _groups(self, clients: int) -> list[tuple[int, ...]]:
        requests = max(len(self.prompts), clients)
        groups = requests if clients == 1 else max(1, requests // (clients * _REQUESTS_PER_CLIENT))
        return [tuple(range(start, requests, groups)) for start in range(groups)]
