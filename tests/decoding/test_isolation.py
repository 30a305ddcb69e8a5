"""What goes wrong with one request, or is large in it, costs the others nothing."""

import random
import tracemalloc
from dataclasses import replace
from math import nan

import pytest

from foredraft.decoding.drafter.lookup import sources_for
from foredraft.decoding.drafter.ngrams import NGRAM_LENGTHS, FixedIndex
from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.output import Origin
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Distribution, DraftParams, Stamp, Sync, Update
from foredraft.decoding.request import Mode, Rejection, Request, Sampling, Speculation
from foredraft.models.sampling.sampler import Sampler
from support import toy
from support.simulator import Simulation

MODEL = toy.target()
GOOD, BAD = (Request(name, (3, 4, 5), 40, Sampling(seed)) for seed, name in enumerate(["good", "bad"]))


@pytest.fixture(params=[Mode.SERIAL, Mode.PIPELINED])
def pair(request):
    return [replace(each, speculation=Speculation(request.param)) for each in (GOOD, BAD)]


def accepted(stream):
    return sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


class BreaksLate(Sampler):
    def process(self, raw, text, path):
        if self._request.id == "bad" and len(text) > 10:
            raise RuntimeError("it broke")
        return super().process(raw, text, path)


def never_made(request):
    if request.id == "bad":
        raise RuntimeError("it broke")
    return Sampler(request)


@pytest.mark.parametrize("drafters_sampler", [never_made, BreaksLate])
def test_a_request_that_the_drafter_fails_at_goes_undrafted(pair, drafters_sampler):
    simulation, failed = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL), make_sampler=drafters_sampler), []
    simulation.make_sampler = Sampler  # The target's.
    simulation.drafter.planner.on_failure = lambda request, error: failed.append(request.id)
    good, bad = simulation.run(pair)
    assert [good.ids, bad.ids] == [toy.alone(MODEL, each) for each in pair]
    assert failed == ["bad"]
    assert accepted(good) > 25 > accepted(bad)
    assert bad.times[-1] < 1, "it waited for drafts that could not come"


def test_a_sampler_that_raises_in_the_target_fails_that_request_alone(pair):
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL))
    simulation.make_sampler = BreaksLate
    good, bad = simulation.run(pair)
    assert good.ids == toy.alone(MODEL, GOOD)
    assert bad.last.error == "sampling failed: it broke"


def spoil_drafts(simulation, spoil):
    """Have the drafter send what `spoil` makes of each draft for the request "bad"."""
    planner = simulation.drafter.planner
    honest = planner._draft
    planner._draft = lambda tree: spoil(honest(tree)) if tree.request.id == "bad" else honest(tree)


SPOILED = {
    "an id beyond the vocabulary": {"guesses": ((toy.VOCAB_SIZE, 0.9, (), None),)},
    "a negative id": {"guesses": ((-1, 0.9, (), None),)},
    "a runner-up beyond the vocabulary": {"guesses": ((1, 0.5, (), None), (10**9, 0.5, (), None))},
    "one token twice": {"guesses": ((1, 0.5, (), None), (1, 0.5, (), None))},
    "no confidence": {"guesses": ((1, nan, (), None),)},
    "an anchor beyond the text": {"anchor": 999},
}


@pytest.mark.parametrize("fields", SPOILED.values(), ids=SPOILED)
def test_an_invalid_draft_never_reaches_the_model(fields):
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL))
    spoil_drafts(simulation, lambda draft: replace(draft, **fields))
    good, bad = simulation.run([GOOD, BAD])
    assert [good.ids, bad.ids] == [toy.alone(MODEL, each) for each in (GOOD, BAD)]
    assert accepted(good) > 25
    assert bad.last.stats.drafted_tokens == 0


@pytest.mark.parametrize(
    "distribution", [None, Distribution((1, 99), (0.5, 0.5)), Distribution((2,), (1.0,)), Distribution((1,), (0.1,))]
)
def test_nor_does_a_distribution_that_the_proposal_cannot_be_from(distribution):
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL))
    spoil_drafts(simulation, lambda draft: replace(draft, guesses=((1, 0.9, (), distribution),)))
    (bad,) = simulation.run([replace(BAD, speculation=Speculation(Mode.SERIAL, rule=Rejection()))])
    assert bad.ids == toy.alone(MODEL, BAD)


def test_the_choices_of_a_call_share_the_indexes_of_prompt_and_prediction():
    def bytes_held(choices):
        tracemalloc.start()
        sources = [sources_for(replace(request, choice=choice)) for choice in range(choices)]
        hints = {source.hint(list(request.prompt), ()).token for each in sources for source in each[:1]}
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert hints == {request.prediction[0]}
        return held

    tokens = random.Random(0).choices(range(1000), k=30_000)
    request = Request("r", tuple(tokens[:15_000]), 9, prediction=tuple(tokens[15_000:]))
    assert bytes_held(64) < 1.2 * bytes_held(1)


def test_a_fixed_index_finds_what_a_scan_finds():
    text = random.Random(1).choices(range(4), k=600)
    index = FixedIndex(text)
    for length in NGRAM_LENGTHS:
        for near in (0, 7, 300, 599, 600):
            ngram = text[40 : 40 + length]
            followers = [at for at in range(length, len(text)) if text[at - length : at] == ngram]
            ahead, behind = [at for at in followers if at >= near], [at for at in followers if at < near]
            assert index.followers(ngram, near, 3) == ahead[:3] + behind[::-1][:3]


def test_the_drafter_keeps_one_copy_of_a_calls_prompt_though_each_choice_brings_its_own():
    planner = Planner(PagePool(0), None, 999, Sampler)
    choices = [replace(GOOD, prompt=tuple(range(9)), choice=choice) for choice in range(2)]
    planner.receive(Sync(Stamp(0, 1), {key: Update(each, 9, (), DraftParams()) for key, each in enumerate(choices)}))
    assert planner.trees[0].request.prompt is planner.trees[1].request.prompt


def test_many_long_prompts_are_admitted_over_several_steps(monkeypatch):
    monkeypatch.setattr("foredraft.decoding.target.admission.MAX_PAGES_PER_STEP", 5)
    scheduler = Simulation(toy.ToyRunner(MODEL)).target.scheduler
    for number in range(6):
        scheduler.submit(Request(str(number), (number,) * 40, 9), (), None)
    for expected in (2, 4, 6):
        scheduler.admission.admit()
        assert len(scheduler.admission.running) == expected
