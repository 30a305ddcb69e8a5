"""A block drafter that runs ahead, in the simulator, with toy models."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from support import toy
from support.ahead import ToyAhead
from support.schedules import run_schedule
from support.simulator import CPU, Cost, Simulation, World

MODEL = toy.target(vocab_size=50, spread=4)
GREEDY = Sampling(temperature=0)
GPUS = World(target_cost=Cost(0.006, 0.00005), drafter_cost=Cost(0.003, 0.00002))


def simulate(drafter=MODEL, world=GPUS, size=16, model=MODEL):
    simulation = Simulation(toy.ToyRunner(model), ToyAhead(drafter, size), world)
    simulation.run()
    return simulation


def request(name, length=60, mode=Mode.AUTO, prompt=5, **settings):
    tokens = tuple(np.random.default_rng(name).integers(50, size=prompt).tolist())
    return replace(Request(str(name), tokens, length, GREEDY, Speculation(mode)), **settings)


def speed(simulation, requests):
    streams = simulation.run(requests)
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, asked) for asked in requests]
    return sum(len(stream.ids) for stream in streams) / max(stream.times[-1] for stream in streams)


def accepted(stream):
    return sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


def test_random_schedules_change_no_token_and_leak_no_page():
    seen = Counter()
    for seed, layers, size in zip(range(24), ["attention", "hybrid", "sliding"] * 8, [2, 6, 16, 17] * 6, strict=True):
        seen += run_schedule(seed, layers, lambda toy, size=size: ToyAhead(toy.model, size, toy.shape.context_length))
    assert seen["accepted tokens"] and seen["ready windows"] and seen["drafter restarts"]


def test_a_perfect_drafter_never_keeps_the_target_waiting():
    sure = toy.target(vocab_size=50, spread=1000)
    simulation = simulate(sure, replace(GPUS, drafter_cost=Cost(0.003, 0.00001)), model=sure)
    (stream,) = simulation.run([request(0, 200)])
    stats = stream.last.stats
    assert stats.target_passes <= 15 and stats.ready_windows >= stats.target_passes - 2
    assert simulation.seen["steps"] <= stats.target_passes + 1


def test_running_ahead_beats_taking_turns():
    drafter = toy.blurred(MODEL, 1.0)
    turns, ahead = (speed(simulate(drafter), [request(0, 200, mode)]) for mode in (Mode.SERIAL, Mode.PIPELINED))
    assert ahead > 1.2 * turns


def test_a_step_has_as_many_blocks_as_fit_into_a_pass():
    blocks = []
    for seconds in (0.0035, 0.007, 0.02):
        world = replace(GPUS, target_cost=Cost(seconds, 0.00005), drafter_cost=Cost(0.003, 0.00006))
        speed(simulation := simulate(toy.blurred(MODEL, 2.0), world), [request(0, 60)])
        blocks.append(simulation.seen["blocks"] / simulation.seen["steps"])
    assert blocks[0] < blocks[1] < blocks[2] and blocks[2] > 2 * blocks[0]


@pytest.mark.parametrize("world", [GPUS, CPU], ids=["its own device", "shared cores"])
def test_a_useless_drafter_is_dropped(world):
    useless = simulate(toy.right_with_chance(MODEL, 0), world)
    assert speed(useless, [request(0, 500)]) > 0.95 * speed(simulate(world=world), [request(0, 500, Mode.OFF)])


def test_a_long_prompt_is_read_in_chunks_and_found_again_in_the_prefix_cache():
    simulation, steps = simulate(), []
    for name in ("cold", "warm"):
        (stream,) = simulation.run([request(0, 17, Mode.SERIAL, prompt=1200, id=name)])
        assert accepted(stream) == 15
        steps.append(simulation.seen.pop("steps"))
    assert steps[0] > 3 >= steps[1]


@pytest.mark.parametrize("widths", [(50, 40), (40, 50)], ids=["narrower", "wider"])
def test_the_two_may_pad_their_vocabulary_differently(widths):
    def padded(width):
        """The last ten tokens are seldom the best, and read as token 0."""
        return lambda text: (MODEL([token * (token < 40) for token in text]) - 3 * (np.arange(50) >= 40))[:width]

    target, drafter = map(padded, widths)
    (stream,) = simulate(drafter, model=target).run([asked := Request("", (1, 2), 60, GREEDY)])
    assert stream.ids == toy.alone(target, asked) and accepted(stream) > 30


def test_a_request_with_a_bias_has_its_guesses_sampled_as_the_target_will():
    asked = request(0, 80, sampling=Sampling(temperature=0, logit_bias=((3, 2.0),)))
    (stream,) = simulate().run([asked])
    assert stream.ids == toy.alone(MODEL, asked) and accepted(stream) > 55


@pytest.mark.parametrize("rule", [Rejection(), TopK(3), Margin(1.0)], ids=str)
def test_the_other_rules_get_a_proposal_at_every_position(rule):
    (stream,) = simulate(toy.blurred(MODEL, 0.5)).run(
        [request(0, sampling=Sampling(1), speculation=Speculation(rule=rule))]
    )
    origins = Counter(token.origin for token in stream.tokens)
    assert not origins[Origin.ALONE] and origins[Origin.ACCEPTED] and origins[Origin.CORRECTED]


def test_joint_outcomes_follow_the_target_under_rejection():
    small, count = toy.target(vocab_size=4, spread=0.7), 500
    requests = [Request(str(n), (1, 2), 3, Sampling(n), Speculation(rule=Rejection())) for n in range(count)]
    streams = simulate(toy.blurred(small, 1.0), replace(GPUS, max_running=1), model=small).run(requests)
    assert sum(map(accepted, streams)) > count / 4
    seen, outcomes = Counter(tuple(stream.ids) for stream in streams), list(product(range(4), repeat=3))
    chances = [np.prod([softmax(small([1, 2, *o[:i]]).astype(float))[o[i]] for i in range(3)]) for o in outcomes]
    assert chisquare([seen[outcome] for outcome in outcomes], np.array(chances) * count).pvalue > 0.01
