"""A head in the simulator, with toy models. At every step the host checks which features and tokens it has read."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from support import schedules, simulated_heads, toy
from support.simulated_heads import ToyHead, tapped
from support.simulator import CPU, Cost, World

MODEL = toy.target(vocab_size=50)


def simulate(drafter=MODEL, world=None, model=MODEL, context_length=4096):
    target = toy.ToyRunner(model)
    return simulated_heads.simulate(tapped(target), ToyHead(drafter, target.shape.vocab_size, context_length), world)


def request(name, length=60, mode=Mode.AUTO, size=5, **settings):
    tokens = tuple(np.random.default_rng(name).integers(50, size=size).tolist())
    return replace(Request(str(name), tokens, length, Sampling(temperature=0), Speculation(mode)), **settings)


def speed(simulation, requests):
    streams = simulation.run(requests)
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, asked) for asked in requests]
    return sum(len(stream.ids) for stream in streams) / max(stream.times[-1] for stream in streams)


def accepted(stream):
    return sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


@pytest.mark.parametrize("layers", ["attention", "hybrid", "sliding"])
def test_random_schedules_with_faults_change_no_token(layers, monkeypatch):
    def with_a_head(target, drafter, world, seed):
        head = ToyHead(drafter.model, target.shape.vocab_size, drafter.shape.context_length)
        return simulated_heads.simulate(tapped(target), head, world, seed)

    monkeypatch.setattr(schedules, "Simulation", with_a_head)
    seen = sum((schedules.run_schedule(seed, layers, wrap=lambda drafter: drafter) for seed in range(6)), Counter())
    assert all(seen[event] for event in ("own features", "accepted tokens", "drafter restarts", "cached tokens"))


@pytest.mark.parametrize("size", [1, 2, 16, 17, 18])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_perfect_head_has_every_window_accepted(size, temperature):
    asked = request(0, 61, Mode.SERIAL, size, sampling=Sampling(7, temperature))
    (stream,) = simulate().run([asked])
    assert stream.ids == toy.alone(MODEL, asked) and (stream.last.stats.target_passes, accepted(stream)) == (13, 48)


def test_a_cached_page_is_shared_only_if_the_first_token_and_the_one_after_the_page_agree():
    simulation, first = simulate(), request(0, 3, Mode.SERIAL, size=40)
    simulation.run([first])
    first_read = {}
    for changed in (39, 33, 32, 16, 0):
        prompt = tuple((token + (at == changed)) % 50 for at, token in enumerate(first.prompt))
        simulation.features_sent.clear()
        (stream,) = simulation.run([replace(first, id=f"at {changed}", prompt=prompt)])
        assert accepted(stream)
        first_read[changed] = 40 - simulation.features_sent[0][1]
    assert first_read == {39: 32, 33: 32, 32: 16, 16: 0, 0: 0}


def test_runners_up_are_verified_and_their_features_are_read():
    simulation = simulate(toy.blurred(MODEL, 1.0))
    speed(simulation, [request(0, 200)])
    forks = [job for _, jobs in simulation.passes for job in jobs if job.forks]
    assert any(job.sequence.tokens[fork.start] == token for job in forks for (_, token), fork in job.forks.items())


def test_a_head_with_a_full_pool_is_sent_no_features_until_it_has_room():
    simulation = simulate(world=World(drafter_pages=30))
    speed(simulation, [request(0, 60, Mode.SERIAL, 300), request(1, 150, Mode.SERIAL, 300)])
    assert sum(rows for _, rows in simulation.features_sent) < 1.5 * (360 + 450)
    assert accepted(simulation.streams["0"]) > 40 and accepted(simulation.streams["1"]) > 80


def test_drafting_just_stops_at_the_end_of_the_heads_context():
    simulation = simulate(context_length=32)
    assert speed(simulation, [request(0, 60, Mode.SERIAL)]) > 40  # No wait runs into its deadline.
    assert 15 < accepted(simulation.streams["0"]) < 32


@pytest.mark.parametrize("world", [CPU, World()], ids=["CPU", "GPUs"])
def test_a_useless_head_is_dropped(world):
    useless = speed(simulate(toy.right_with_chance(MODEL, 0), world), [request(0, 600)])
    assert useless > 0.95 * speed(simulate(world=world), [request(0, 600, Mode.OFF)])


def test_staggered_windows_are_short_enough_for_each_half_to_keep_its_turn():
    often_right = toy.right_with_chance(MODEL, 0.8)
    simulation = simulate(lambda text: 3 * often_right(text), World(Cost(0.006, 0.0001), Cost(0.0008, 0.00001)))
    speed(simulation, [request(name, 100) for name in range(8)])
    assert np.mean([len(jobs) for _, jobs in simulation.passes[5:35]]) > 3.8


def test_a_prediction_spares_the_head_its_steps():
    simulation, asked = simulate(toy.right_with_chance(MODEL, 0)), request(0, 200)
    speed(simulation, [replace(asked, prediction=tuple(toy.alone(MODEL, asked)))])
    assert len(simulation.passes) < 30 and simulation.seen["own features"] < 100


@pytest.mark.parametrize("rule", [Rejection(), TopK(3), Margin(1.0)], ids=str)
@pytest.mark.parametrize("size", [1, 5])
def test_the_other_rules_get_a_proposal_wherever_there_is_a_feature(rule, size):
    asked = request(0, size=size, sampling=Sampling(1), speculation=Speculation(rule=rule))
    (stream,) = simulate(toy.blurred(MODEL, 0.5)).run([asked])
    origins = Counter(token.origin for token in stream.tokens)
    assert origins[Origin.ALONE] == (size == 1) and origins[Origin.ACCEPTED] and stream.times[-1] < 2


def test_joint_outcomes_follow_the_target_under_rejection():
    small, count = toy.target(vocab_size=3, spread=0.7), 300
    requests = [Request(str(n), (1, 2), 3, Sampling(n), Speculation(rule=Rejection())) for n in range(count)]
    streams = simulate(toy.blurred(small, 1.0), World(max_running=1), model=small).run(requests)
    assert sum(map(accepted, streams)) > count / 4
    seen, outcomes = Counter(tuple(stream.ids) for stream in streams), list(product(range(3), repeat=3))
    chances = [np.prod([softmax(small([1, 2, *o[:i]]).astype(float))[o[i]] for i in range(3)]) for o in outcomes]
    assert chisquare([seen[outcome] for outcome in outcomes], np.array(chances) * count).pvalue > 0.01
