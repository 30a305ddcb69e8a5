"""Faults that other engines have shipped. The reference is always the target alone."""

from dataclasses import replace

import numpy as np
import pytest

from foredraft.decoding.output import Finish, Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.sampling.sampler import logprobs
from support import toy
from support.simulator import Simulation, World

WINDOW = 4
MODEL = toy.target(vocab_size=400)
PROMPT = tuple(range(20, 33))
BASE = Request("r", PROMPT, 24, Sampling(seed=5, temperature=0.8))
EVERY_POSITION = range(2 * WINDOW + 2)


def always_wrong(context):
    return -10 * MODEL(context)


def wrong_at(position):
    return lambda context: always_wrong(context) if len(context) == len(PROMPT) + position else MODEL(context)


DRAFTERS = {"perfect": MODEL, "always wrong": always_wrong} | {f"wrong at {n}": wrong_at(n) for n in range(1, 7)}


@pytest.fixture(params=[Mode.SERIAL, Mode.PIPELINED])
def mode(request):
    return request.param


@pytest.fixture(params=DRAFTERS)
def run(request, mode):
    def run(wanted, model=MODEL, target_context=4096, drafter_context=4096):
        drafter = toy.ToyRunner(DRAFTERS[request.param], drafter_context)
        simulation = Simulation(toy.ToyRunner(model, target_context), drafter)
        (stream,) = simulation.run([replace(wanted, speculation=Speculation(mode, WINDOW))])
        if request.param != "always wrong" and len(stream.ids) > 8:
            assert accepted(stream) >= 3
        return stream

    return run


def accepted(stream):
    return sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


def test_the_first_of_several_end_tokens_ends_it_wherever_it_falls(run):
    text = toy.alone(MODEL, BASE)
    for position in EVERY_POSITION:
        ends = frozenset(text[position : position + 2])
        stream = run(replace(BASE, end_tokens=ends))
        assert stream.ids == text[: min(map(text.index, ends)) + 1]
        assert stream.last.finish == Finish.STOP


def test_an_end_token_and_max_tokens_in_one_window(run):
    text = toy.alone(MODEL, BASE)
    for most in range(3, 10):
        stream = run(replace(BASE, max_tokens=most, end_tokens=frozenset([text[5]])))
        assert stream.ids == text[: min(most, 6)]
        assert stream.last.finish == (Finish.STOP if most >= 6 else Finish.LENGTH)


def test_min_tokens_holds_at_every_position(run):
    for least in EVERY_POSITION:
        request = replace(
            BASE, sampling=Sampling(logit_bias=((7, 100.0),)), end_tokens=frozenset([7]), min_tokens=least
        )
        stream = run(request)
        assert stream.ids == toy.alone(MODEL, request)
        assert stream.ids.index(7) == least


@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"min_p": 0.3},
        {"top_k": 3},
        {"top_p": 0.5},
    ],
    ids=str,
)
def test_each_position_sees_the_tokens_before_it(run, option):
    plain = replace(BASE, sampling=Sampling(3, logit_bias=((1, 6.0), (2, 6.0), (3, 5.0))))
    request = replace(plain, sampling=replace(plain.sampling, **option))
    assert run(request).ids == toy.alone(MODEL, request) != toy.alone(MODEL, plain)


def test_logprobs_are_the_targets_for_every_token(run):
    stream = run(replace(BASE, logprobs=3))
    for position, token in enumerate(stream.tokens):
        assert token.logprobs == logprobs(MODEL([*PROMPT, *stream.ids[:position]]), token.id, 3)


def test_looking_ahead_stops_at_either_context_limit(run):
    text = toy.alone(MODEL, BASE)
    for room in range(9, 16):
        stream = run(replace(BASE, max_tokens=room), target_context=len(PROMPT) + room)
        assert (stream.ids, stream.last.finish) == (text[:room], Finish.LENGTH)
        stream = run(BASE, drafter_context=len(PROMPT) + room)
        assert stream.ids == text
        assert stream.times[-1] < 0.9, "it waited for a drafter that had stopped"


@pytest.mark.parametrize("width", [380, 420])
def test_embeddings_padded_differently(mode, width):
    drafter = toy.ToyRunner(lambda context: np.resize(MODEL(context), width))
    request = replace(BASE, max_tokens=120, speculation=Speculation(mode))
    (stream,) = Simulation(toy.ToyRunner(MODEL), drafter).run([request])
    assert stream.ids == toy.alone(MODEL, request)
    assert max(stream.ids) >= 380
    assert accepted(stream) > 3


def test_text_is_the_same_for_any_window_and_any_batch_mates(mode):
    requests = [
        replace(BASE, id=str(window), sampling=Sampling(window % 3, window % 2), speculation=Speculation(mode, window))
        for window in range(1, 17)
    ]
    streams = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(toy.blurred(MODEL, 0.3))).run(requests)
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, request) for request in requests]
    assert all(map(accepted, streams))


def test_no_stale_draft_after_preemption(mode):
    requests = [Request(str(n), PROMPT, 60, Sampling(n), Speculation(mode)) for n in range(4)]
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL), World(target_pages=9))
    streams = simulation.run(requests)
    assert simulation.seen["preemptions"]
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, request) for request in requests]
    assert all(accepted(stream) > 30 for stream in streams)


def test_the_prefix_cache_hits_as_often_with_a_drafter(mode):
    def conversation(mode):
        simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(toy.blurred(MODEL, 0.3)))
        prompt, hits = tuple(range(40)), []
        for turn in range(3):
            request = Request(str(turn), prompt, 30, Sampling(turn), Speculation(mode))
            (stream,) = simulation.run([request])
            assert stream.ids == toy.alone(MODEL, request)
            prompt, hits = (*prompt, *stream.ids, 1, 2, 3), [*hits, stream.last.stats.cached_tokens]
        return hits

    assert conversation(mode) == conversation(Mode.OFF) == [0, 64, 96]


@pytest.mark.parametrize("prompt", [(3,), PROMPT])
@pytest.mark.parametrize("mode", list(Mode))
def test_the_first_token_waits_for_nothing(mode, prompt):
    world = World()
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(MODEL), world)
    (stream,) = simulation.run([Request("r", prompt, 9, speculation=Speculation(mode))])
    assert stream.times[0] == pytest.approx(world.target_cost(len(prompt)) + 2 * world.delay)


def test_logits_that_are_not_finite_fail_that_request_alone(mode):
    def model(context):
        return MODEL(context) * (np.nan if context[0] == 99 and len(context) == 7 else 1)

    requests = [replace(BASE, speculation=Speculation(mode)), Request("bad", (99,), 20, speculation=Speculation(mode))]
    good, bad = Simulation(toy.ToyRunner(model), toy.ToyRunner(MODEL)).run(requests)
    assert good.ids == toy.alone(MODEL, BASE)
    assert (len(bad.ids), bad.last.error) == (6, "the logits are not finite")
