from dataclasses import replace
from itertools import pairwise

import pytest

from foredraft.decoding.output import Delta, Finish, Origin, Outbox, Stats, Token
from foredraft.decoding.request import Mode, Request, Sampling, Speculation, TopK
from support import toy
from support.simulator import CPU, Simulation, World

MODEL = toy.target(vocab_size=100)


def simulate(world=None, drafter=MODEL):
    return Simulation(toy.ToyRunner(MODEL), drafter and toy.ToyRunner(drafter), world)


def request(name, prompt_length=5, max_tokens=30, mode=Mode.AUTO, **fields):
    prompt = tuple((sum(name.encode()) + 7 * i) % 97 for i in range(prompt_length))
    return Request(name, prompt, max_tokens, Sampling(1), Speculation(mode), **fields)


def test_a_huge_prompt_neither_stalls_a_stream_nor_delays_a_short_prompt():
    simulation = simulate(CPU, drafter=None)
    simulation.at(0.5, lambda: simulation.open(request("huge", 2000)))
    simulation.at(3.0, lambda: simulation.open(request("short")))
    (running,) = simulation.run([request("running", max_tokens=150)])
    assert max(later - earlier for earlier, later in pairwise(running.times)) < 0.5
    assert simulation.streams["short"].times[0] < 4.5
    assert simulation.streams["huge"].times[0] > 40


def test_a_prompt_that_must_wait_for_pages_is_overtaken_but_not_for_ever():
    simulation = simulate(World(target_pages=20), drafter=None)
    simulation.open(request("first"))
    simulation.at(0.01, lambda: simulation.open(request("large", 300, 5)))
    for n in range(100):
        simulation.at(0.1 + 0.2 * n, lambda n=n: simulation.open(request(f"small {n}")))
    simulation.run()
    started = {name: stream.times[0] for name, stream in simulation.streams.items()}
    assert started["small 0"] < started["large"] < started["small 40"]


def test_no_more_than_max_running_decode_at_once():
    simulation = simulate(World(max_running=3))
    simulation.run([request(str(n)) for n in range(8)])
    assert max(len(jobs) for _, jobs in simulation.passes) == 3


def test_the_prefix_cache_of_both_models_is_separated_by_salt():
    simulation = simulate()

    def turn(name, salt):
        steps = len(simulation.drafter.spans)
        wanted = replace(request("same", 3000, 6, Mode.SERIAL), id=name, cache_salt=salt)
        (stream,) = simulation.run([wanted])
        drafter_seconds = sum(end - start for start, end in simulation.drafter.spans[steps:])
        return stream.last.stats.cached_tokens, drafter_seconds

    (cold, cold_work), (warm, warm_work), (salted, salted_work) = turn("a", "x"), turn("b", "x"), turn("c", "y")
    assert (cold, warm, salted) == (0, 2992, 0)
    assert warm_work < cold_work / 4 and salted_work == pytest.approx(cold_work, rel=0.1)


def test_the_choices_of_one_call_share_their_prefill():
    simulation = simulate(CPU, drafter=None)
    streams = simulation.run([replace(request("same", 400), id=str(n), choice=n) for n in range(4)])
    assert sum(len(job.segment.tokens) for _, jobs in simulation.passes for job in jobs) < 700
    assert len({tuple(stream.ids) for stream in streams}) == 4


@pytest.mark.parametrize("mode", [Mode.SERIAL, Mode.PIPELINED])
def test_only_the_pipelined_drafter_works_during_the_targets_passes(mode):
    simulation = simulate(drafter=toy.blurred(MODEL, 0.5))
    (stream,) = simulation.run([request("r", max_tokens=200, mode=mode)])
    passes = simulation.target.spans[1:]
    overlapping = sum(any(a < start and end < b for a, b in passes) for start, end in simulation.drafter.spans)
    stats = stream.last.stats
    if mode == Mode.SERIAL:
        assert overlapping == stats.ready_windows == 0
    else:
        assert overlapping > 3 * len(passes)
        assert stats.ready_windows > 0.6 * stats.target_passes


def test_a_window_is_ready_after_a_correction_that_the_drafter_ranked_second():
    def second_best(context):
        logits = MODEL(context).copy()
        if len(context) % 3 == 0:
            logits[logits.argmin()] = logits.max() + 0.1
        return logits

    wanted = replace(request("r", max_tokens=90, mode=Mode.PIPELINED), sampling=Sampling(temperature=0))
    (stream,) = simulate(drafter=second_best).run([wanted])
    corrections = sum(token.origin == Origin.CORRECTED for token in stream.tokens)
    assert corrections > 10
    assert stream.last.stats.ready_windows >= 0.8 * stream.last.stats.target_passes


@pytest.mark.parametrize("mode", [Mode.AUTO, Mode.SERIAL, Mode.PIPELINED])
@pytest.mark.parametrize("fault", ["killed", "stalled"])
def test_streams_go_on_without_the_drafter_and_speed_comes_back(mode, fault):
    simulation, wanted = simulate(), request("r", max_tokens=1200, mode=mode)
    if fault == "killed":
        simulation.at(1, lambda: simulation.kill_drafter(downtime=4))
    else:
        simulation.at(1, lambda: setattr(simulation.drafter, "frozen_until", 5))
    (stream,) = simulation.run([wanted])
    assert stream.ids == toy.alone(MODEL, wanted)

    def origins(start, end):
        return [token.origin for token, when in zip(stream.tokens, stream.times, strict=True) if start < when < end]

    assert set(origins(2.2, 5)) == {Origin.ALONE}
    assert len(origins(2.2, 5)) > 140  # Nearly a token for every pass that fits.
    assert origins(5.5, 99).count(Origin.ACCEPTED) > 0.7 * len(origins(5.5, 99)) > 0


def test_a_rule_that_wants_proposals_goes_on_alone_after_its_deadline():
    simulation = simulate()
    simulation.at(0.2, lambda: setattr(simulation.drafter, "frozen_until", 60))
    (stream,) = simulation.run(
        [replace(request("r", max_tokens=200), speculation=Speculation(Mode.SERIAL, 4, TopK(3)))]
    )
    alone = [when for token, when in zip(stream.tokens, stream.times, strict=True) if token.origin == Origin.ALONE]
    assert 5 < alone[0] < alone[-1] < 10


@pytest.mark.parametrize("fatal_length", [5, 25])
def test_a_request_that_keeps_crashing_the_target_fails_alone(fatal_length):
    simulation = simulate()
    simulation.poisonous = lambda job: job.sequence.request.id == "bad" and len(job.sequence.tokens) >= fatal_length
    requests = [request(name, max_tokens=150) for name in ("a", "b", "bad", "c")]
    for wanted, stream in zip(requests, simulation.run(requests), strict=True):
        if wanted.id == "bad":
            assert stream.last.error == "this request crashed the target model repeatedly"
        else:
            assert (stream.ids, stream.last.finish) == (toy.alone(MODEL, wanted), Finish.LENGTH)
    assert simulation.seen["target restarts"] == 3


def test_replays_end_even_if_no_request_is_to_blame_alone():
    simulation = simulate(drafter=None)
    simulation.poisonous = lambda job: len(simulation.target.scheduler.admission.running) > 1
    streams = simulation.run([request(name, max_tokens=900) for name in "ab"])
    assert [stream.last.error for stream in streams] == ["the target model crashed 6 times during this request"] * 2


def test_a_resumed_request_keeps_its_prompt_apart_from_its_output():
    wanted = replace(
        request("r", 40, 80, min_tokens=30), sampling=Sampling(2, presence_penalty=2), end_tokens=frozenset(range(9))
    )
    simulation = simulate()
    simulation.at(0.06, simulation.kill_target)
    (stream,) = simulation.run([wanted])
    assert stream.times[0] < 0.06 < 0.5 < stream.times[-1]
    assert stream.ids == toy.alone(MODEL, wanted)


def test_deltas_that_wait_are_joined():
    outbox = Outbox()
    outbox.add([Delta("a", (Token(1),), Stats(target_passes=1)), Delta("b", (Token(9),), Stats())])
    outbox.add([Delta("a", (Token(2), Token(3)), Stats(target_passes=2), Finish.STOP)])
    assert outbox.take() == (
        Delta("a", (Token(1), Token(2), Token(3)), Stats(target_passes=2), Finish.STOP),
        Delta("b", (Token(9),), Stats()),
    )
    assert not outbox


def longest_gap(stream):
    return max(later - earlier for earlier, later in pairwise(stream.times))


@pytest.mark.parametrize(("count", "gap"), [(8, 6), (40, 12)])
def test_two_unrelated_crashes_put_only_the_head_of_the_queue_on_trial(count, gap):
    simulation = simulate(replace(CPU, max_running=8), drafter=None)
    for when in (3, 12):
        simulation.at(when, simulation.kill_target)
    streams = simulation.run([request(str(n), max_tokens=100) for n in range(count)])
    assert longest_gap(streams[0]) < gap
    assert all(stream.last.finish == Finish.LENGTH for stream in streams)


def test_long_fixed_windows_cannot_hold_a_neighbour_up():
    greedy = [replace(request(str(n), max_tokens=60), speculation=Speculation(Mode.PIPELINED, 16)) for n in range(20)]
    neighbour, *_ = simulate(CPU).run([request("neighbour", max_tokens=20), *greedy])
    assert longest_gap(neighbour) < 2.5


def test_a_prompt_is_admitted_as_soon_as_its_prefix_is_cached():
    simulation = simulate(replace(CPU, target_pages=110), drafter=None)
    streams = simulation.run([replace(request("same", 1000, 100), id=str(n), choice=n) for n in range(3)])
    assert max(stream.times[0] for stream in streams) < streams[0].times[10]
