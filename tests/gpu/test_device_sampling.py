"""Which rows are left to a device, and with what tables. A toy stands in for it, so that rows are cheap."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.models.runner import RawSummary, Result, Summarized, TopTokens
from foredraft.models.sampling import noise
from foredraft.models.sampling.sampler import Sampler
from support import toy
from support.simulator import Cost, Simulation, World

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(1),
    Sampling(2, 0.8, top_k=5, top_p=0.9, min_p=0.05),
    Sampling(4, repetition_penalty=2),
    Sampling(5, presence_penalty=1),
    Sampling(6, frequency_penalty=1),
    Sampling(7, logit_bias=((3, 4.0),)),
    Sampling(9, 0.7, 5, 0.9, 0, 1.5, -0.5, 0.25, ((2, -1.0), (5, 2.0))),
]
PLAIN = Request("", (1, 2, 3), 20, Sampling(8))
ON_DEVICE = [
    *(replace(PLAIN, sampling=sampling) for sampling in SAMPLINGS),
    replace(PLAIN, choice=1, min_tokens=10, end_tokens=frozenset({4})),
    replace(PLAIN, logprobs=2),
    replace(PLAIN, logprobs=0, sampling=SAMPLINGS[-1]),
    replace(PLAIN, grammar="alternating"),
]
ON_HOST = [
    replace(PLAIN, sampling=Sampling(3, top_k=65)),
    *(replace(PLAIN, speculation=Speculation(Mode.SERIAL, rule=rule)) for rule in (Rejection(), TopK(3), Margin(1.0))),
]
WORLD = World(Cost(0.018, 0.00005), Cost(0.003, 0.0001), shares_device=True)  # Spare rows, and no branches to grow.


class Alternating:
    """A grammar: odd and even tokens take turns."""

    error, last = None, 0

    def advance(self, token):
        self.last = token

    def allowed(self, path):
        return np.arange(toy.VOCAB_SIZE) % 2 != [self.last, *path][-1] % 2


def make_sampler(request):
    return Sampler(request, Alternating() if request.grammar else None)


def edited(raw, edits):
    """A literal reading of `RowEdits`."""

    def members(bitmap):
        return np.unpackbits(np.frombuffer(bitmap.ljust(len(raw), b"\0"), np.uint8), None, len(raw), "little") == 1

    def add(table):
        addends = np.frombuffer(table, "<i4, <f4")
        logits[addends["f0"]] += addends["f1"]

    logits = np.where(members(edits.allowed), raw, -np.inf) if edits.allowed else raw.copy()
    add(edits.biases)
    add(edits.bans)
    for token in (*np.flatnonzero(members(edits.repeated)), *np.frombuffer(edits.path_repeated, "<i4")):
        logits[token] *= 1 / edits.repetition if logits[token] > 0 else edits.repetition
    add(edits.penalties)
    add(edits.path_penalties)
    return logits


class RankingRunner(toy.ToyRunner):
    def __init__(self, model):
        super().__init__(model)
        self.seen = Counter()

    def run(self, batch):
        rows = zip(self.forward(batch.segments), batch.sampling, strict=True)
        return Result([self._sample(row, sampling) for row, sampling in rows])

    def _sample(self, raw, sampling):
        self.seen["device" if sampling else "host"] += 1
        if not sampling:
            return raw
        logits = (edited(raw, sampling.edits) if sampling.edits else raw)[: sampling.vocab_size]
        processed = Sampler(Request("", (0,), 1, Sampling(0, *sampling[1:5]))).process(logits, (0,), ())
        top = TopTokens(*noise.top_tokens(processed.candidates, sampling.key if sampling.temperature else None, 8))
        output = raw if self.seen["device"] % 5 == 0 else top  # As if in doubt.
        if sampling.logprobs is None:
            return output
        peak, highest = float(raw.max()), [(t, float(raw[t])) for t in np.argsort(-raw)[: sampling.logprobs].tolist()]
        log_total = float(np.log(np.exp(raw - peak).sum()))
        return Summarized(output, RawSummary(peak, log_total, float(raw[top.tokens[0]]), highest))


def simulate(requests, target, drafter):
    simulation = Simulation(target, drafter, WORLD, make_sampler=make_sampler)
    return simulation, simulation.run([replace(request, id=str(index)) for index, request in enumerate(requests)])


def numbers(streams):
    reported = [token.logprobs for stream in streams for token in stream.tokens if token.logprobs]
    return [number for each in reported for number in (each.chosen, *np.ravel(each.top))]


@pytest.mark.parametrize("spare", [0, 3], ids=["one vocabulary", "a wider drafter"])
def test_the_sampling_path_changes_no_reply(spare):
    model = toy.target()

    def drafter(context):
        return np.append(toy.blurred(model, 0.8)(context), [9] * spare)

    _, expected = simulate(ON_DEVICE + ON_HOST, toy.ToyRunner(model), toy.ToyRunner(drafter))
    simulation, streams = simulate(ON_DEVICE + ON_HOST, target := RankingRunner(model), RankingRunner(drafter))
    for stream, reference in zip(streams, expected, strict=True):
        assert [(t.id, t.origin) for t in stream.tokens] == [(t.id, t.origin) for t in reference.tokens]
    assert numbers(streams) == pytest.approx(numbers(expected), abs=1e-5)
    assert target.seen["device"] and target.seen["host"] and simulation.seen["runners-up"]


def test_no_edit_sends_a_row_to_the_host_and_logprobs_are_equal_in_every_mode():
    model, reported = toy.target(), []
    for mode in (Mode.OFF, Mode.PIPELINED):
        runners = RankingRunner(model), RankingRunner(lambda context: np.append(toy.blurred(model, 0.8)(context), 9))
        _, streams = simulate([replace(request, speculation=Speculation(mode)) for request in ON_DEVICE], *runners)
        assert [runner.seen["host"] for runner in runners] == [0, 0]
        reported.append(numbers(streams))
    assert reported[0] == reported[1] != []


def test_a_row_takes_nothing_of_its_own_that_grows_with_the_text():
    sampling = Sampling(repetition_penalty=1.1, frequency_penalty=-0.5, logit_bias=((7, -3.0),))
    sampler = Sampler(Request("", tuple(range(50_000)), 999, sampling))
    text = [*range(50_000), *range(49_900, 50_100), 5, 5, 5]
    first, second = (sampler.row_sampling(text, path).edits for path in ([], [5, 60_000]))
    own = [table for table, other in zip(second.tables, first.tables, strict=True) if table is not other]
    assert sum(map(len, own)) == 4 + 2 * 8
    assert second.magnitude > 1.1 * 3 + 0.5 * 4


def test_a_sampler_that_raises_in_mid_pass_fails_that_request_alone():
    class Breaks(Sampler):
        def row_sampling(self, text, path):
            if self._request.id == "bad":
                raise RuntimeError("it broke")
            return super().row_sampling(text, path)

    simulation = Simulation(RankingRunner(toy.target()), RankingRunner(toy.target()), make_sampler=Breaks)
    good, bad = simulation.run([replace(PLAIN, id="good"), replace(PLAIN, id="bad")])
    assert good.ids == toy.alone(toy.target(), PLAIN) and not bad.ids and "it broke" in str(bad.last)


@pytest.mark.parametrize("edit", [{"repetition_penalty": 3}, {"logit_bias": ((3, 100.0),)}], ids=str)
def test_a_block_drafters_candidates_get_their_edits(edit):
    """Its logits are the target's at a block's first slot, so a proposal there is lost only if an edit is."""
    model = toy.target()
    request = replace(PLAIN, sampling=Sampling(temperature=0, **edit), speculation=Speculation(Mode.SERIAL, 1))
    (stream,) = Simulation(toy.tapped(model), toy.ToyBlocks(model)).run([request])
    origins = {token.origin for token in stream.tokens}
    assert Origin.ACCEPTED in origins and Origin.CORRECTED not in origins
