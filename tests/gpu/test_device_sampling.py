"""Which rows are left to a device, and with what key. A toy stands in for it, so that thousands of rows are cheap."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from foredraft.decoding.request import Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.models.runner import Result, TopTokens
from foredraft.models.sampling import noise
from foredraft.models.sampling.sampler import Sampler
from support import toy
from support.simulator import Cost, Simulation, World

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(1),
    Sampling(2, 0.8, top_k=5, top_p=0.9, min_p=0.05),
    Sampling(3, top_k=65),
    Sampling(4, repetition_penalty=2),
    Sampling(5, presence_penalty=1),
    Sampling(6, frequency_penalty=1),
    Sampling(7, logit_bias=((3, 4.0),)),
]
PLAIN = Request("", (1, 2, 3), 20, Sampling(8))
REQUESTS = [
    *(replace(PLAIN, sampling=sampling) for sampling in SAMPLINGS),
    *(replace(PLAIN, speculation=Speculation(Mode.SERIAL, rule=rule)) for rule in (Rejection(), TopK(3), Margin(1.0))),
    replace(PLAIN, choice=1, min_tokens=10, end_tokens=frozenset({4})),
    replace(PLAIN, logprobs=2),
]
WORLD = World(Cost(0.018, 0.00005), Cost(0.003, 0.0001), shares_device=True)  # Spare rows, and no branches to grow.


class RankingRunner(toy.ToyRunner):
    def __init__(self, model):
        super().__init__(model)
        self.seen = Counter()

    def run(self, batch):
        rows = zip(self.forward(batch.segments), batch.sampling, strict=True)
        return Result([self._sample(row, sampling) for row, sampling in rows])

    def _sample(self, row, sampling):
        self.seen["device" if sampling else "host"] += 1
        if not sampling:
            return row
        processed = Sampler(Request("", (0,), 1, Sampling(0, *sampling[1:]))).process(row, (0,), ())
        return TopTokens(*noise.top_tokens(processed.candidates, sampling.key if sampling.temperature else None, 8))


@pytest.mark.parametrize("spare", [0, 3], ids=["one vocabulary", "a wider drafter"])
def test_the_sampling_path_changes_no_reply(spare):
    model = toy.target()

    def drafter(context):
        return np.append(toy.blurred(model, 0.8)(context), [9] * spare)

    requests = [replace(request, id=str(index)) for index, request in enumerate(REQUESTS)]
    expected = Simulation(toy.ToyRunner(model), toy.ToyRunner(drafter), WORLD).run(requests)
    simulation = Simulation(target := RankingRunner(model), RankingRunner(drafter), WORLD)
    assert [stream.tokens for stream in simulation.run(requests)] == [stream.tokens for stream in expected]
    assert target.seen["device"] and target.seen["host"] and simulation.seen["runners-up"]
