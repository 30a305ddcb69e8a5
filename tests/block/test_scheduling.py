"""A block drafter in the simulator, with toy models. tests/support/schedules.py adds the random faults."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.decoding.target.channel import MAX_FEATURES_PER_REQUEST, MAX_UNANSWERED
from foredraft.models.sampling.sampler import Sampler, rank_candidates
from support import toy
from support.simulator import CPU, Cost, Simulation, World

MODEL = toy.target(vocab_size=50)
GREEDY = Sampling(temperature=0)
# The target's rows are dear, and drafting takes about as long as verifying.
BALANCED = World(target_cost=Cost(0.004, 0.0005), drafter_cost=Cost(0.002, 0.0004))


def simulate(drafter=MODEL, world=None, size=6, model=MODEL):
    return Simulation(toy.tapped(model), toy.ToyBlocks(drafter, size), world)


def request(name, length=60, mode=Mode.AUTO, prompt=5, **settings):
    tokens = tuple(np.random.default_rng(name).integers(50, size=prompt).tolist())
    return replace(Request(str(name), tokens, length, GREEDY, Speculation(mode)), **settings)


def speed(simulation, requests):
    streams = simulation.run(requests)
    for asked, stream in zip(requests, streams, strict=True):
        assert stream.ids == toy.alone(MODEL, asked)
    return sum(len(stream.ids) for stream in streams) / max(stream.times[-1] for stream in streams)


def accepted(stream):
    return sum(token.origin == Origin.ACCEPTED for token in stream.tokens)


@pytest.mark.parametrize("mode", [Mode.AUTO, Mode.SERIAL, Mode.PIPELINED])
def test_a_perfect_block_is_accepted_whole(mode):
    simulation = simulate()
    simulation.run()
    (stream,) = simulation.run([request(0, 61, mode)])
    assert stream.last.stats.target_passes == 11 and accepted(stream) == 50


def test_features_of_a_long_prompt_come_in_bounded_stretches_also_from_the_prefix_cache():
    simulation = simulate()
    simulation.run([request(0, 2, Mode.OFF, prompt=1500)])
    assert not simulation.features_sent
    (stream,) = simulation.run([request(0, 30, Mode.SERIAL, prompt=1500, id="again")])
    assert stream.last.stats.cached_tokens == 1488 and accepted(stream) >= 20
    assert max(rows for _, rows in simulation.features_sent) == MAX_FEATURES_PER_REQUEST


def test_features_that_the_drafter_has_cached_are_not_sent_again():
    simulation = simulate()
    simulation.run([request(0, 10, Mode.SERIAL, prompt=300)])
    simulation.features_sent.clear()
    (stream,) = simulation.run([request(0, 10, Mode.SERIAL, prompt=300, id="again")])
    assert accepted(stream) and sum(rows for _, rows in simulation.features_sent) < 60


def test_a_stalled_drafter_is_sent_only_a_few_messages_with_features():
    simulation = simulate()
    simulation.at(0.1, lambda: setattr(simulation.drafter, "frozen_until", 2.0))
    (stream,) = simulation.run([request(0, 400)])
    assert 0 < sum(0.1 < when < 2 for when, _ in simulation.features_sent) <= MAX_UNANSWERED
    assert any(token.origin == Origin.ACCEPTED for token in stream.tokens[-30:])


def test_a_drafter_with_a_full_pool_is_sent_no_features_until_it_has_room():
    simulation = simulate(world=World(drafter_pages=30))
    first, second = request(0, 60, prompt=300), request(1, 150, prompt=300)
    streams = simulation.run([first, second])
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, first), toy.alone(MODEL, second)]
    assert sum(rows for _, rows in simulation.features_sent) < 1.5 * (360 + 450)
    assert accepted(streams[0]) > 40 and accepted(streams[1]) > 80


def test_a_restarted_drafter_is_sent_all_features_and_drafts_again():
    simulation = simulate()
    simulation.at(0.1, lambda: simulation.kill_drafter(0.1))
    (stream,) = simulation.run([asked := request(0, 200, prompt=100)])
    assert stream.ids == toy.alone(MODEL, asked)
    assert sum(token.origin == Origin.ACCEPTED for token in stream.tokens[-60:]) > 40


def test_a_preempted_request_is_drafted_for_again():
    simulation = simulate(world=World(target_pages=12))
    streams = simulation.run([request(name, 120, Mode.SERIAL) for name in range(2)])
    assert simulation.seen["preemptions"] and all(accepted(stream) > 85 for stream in streams)


def test_one_group_is_drafted_for_while_the_other_is_verified():
    rates = {}
    for mode in (Mode.SERIAL, Mode.PIPELINED, Mode.AUTO):
        simulation = simulate(world=BALANCED)
        simulation.run()
        rates[mode] = speed(simulation, [request(name, 150, mode) for name in range(8)])
    assert min(rates[Mode.PIPELINED], rates[Mode.AUTO]) > 1.25 * rates[Mode.SERIAL]


def test_the_batch_stays_whole_where_a_second_pass_costs_more_than_drafting():
    simulation = simulate()
    speed(simulation, [request(name) for name in range(8)])
    assert np.median([len(jobs) for _, jobs in simulation.passes]) == 8


def test_a_block_is_cut_to_the_length_that_pays():
    lengths = {}
    for name, world in {"free rows": World(), "dear rows": CPU}.items():
        simulation = simulate(toy.right_with_chance(MODEL, 0.8), world, size=16)
        speed(simulation, [request(0, 300)])
        lengths[name] = np.mean([len(job.window.proposals) for _, jobs in simulation.passes[20:] for job in jobs])
    assert 2 < lengths["dear rows"] < 5 < 8 < lengths["free rows"]


def test_a_useless_block_drafter_is_dropped():
    useless = simulate(toy.right_with_chance(MODEL, 0), CPU, size=16)
    assert speed(useless, [request(0, 600)]) > 0.93 * speed(simulate(world=CPU), [request(0, 600, Mode.OFF)])


def test_a_prediction_carries_the_window_past_the_blocks_end():
    simulation, asked = simulate(size=3), request(0, 100)
    speed(simulation, [replace(asked, prediction=tuple(toy.alone(MODEL, asked)))])
    assert len(simulation.passes) < 15


@pytest.mark.parametrize("rule", [Rejection(), TopK(3), Margin(1.0)], ids=str)
def test_the_other_rules_get_a_proposal_at_every_position(rule):
    asked = request(0, sampling=Sampling(1), speculation=Speculation(rule=rule))
    (stream,) = simulate(toy.blurred(MODEL, 0.5)).run([asked])
    origins = Counter(token.origin for token in stream.tokens)
    assert not origins[Origin.ALONE] and origins[Origin.RELAXED] and origins[Origin.CORRECTED]


@pytest.mark.parametrize("rule", [Exact(), Rejection()], ids=str)
def test_joint_outcomes_follow_the_target_under_the_controller(rule):
    small, count = toy.target(vocab_size=4, spread=0.7), 800
    requests = [Request(str(n), (1, 2), 3, Sampling(n), Speculation(rule=rule)) for n in range(count)]
    streams = simulate(toy.blurred(small, 1.0), World(max_running=1), model=small).run(requests)
    assert sum(map(accepted, streams)) > count / 4
    seen, outcomes = Counter(tuple(stream.ids) for stream in streams), list(product(range(4), repeat=3))
    chances = [np.prod([softmax(small([1, 2, *o[:i]]).astype(float))[o[i]] for i in range(3)]) for o in outcomes]
    assert chisquare([seen[outcome] for outcome in outcomes], np.array(chances) * count).pvalue > 0.01


def test_under_rejection_every_drawn_proposal_is_verified():
    """Otherwise whether a draw counts would depend on the draws themselves."""
    simulation = simulate(toy.blurred(MODEL, 0.3), CPU)
    drawn, record = [], simulation.drafter.planner.record

    def watch(step, results):
        record(step, results)
        for tree in (expansion.tree for expansion in step.expansions if expansion.segment.outputs):
            node, length = tree.root, 0
            while node.children:
                node, length = node.children[0], length + 1
            drawn.append(length)

    simulation.drafter.planner.record = watch
    simulation.run([request(0, 200, sampling=Sampling(1, 0.5), speculation=Speculation(rule=Rejection()))])
    verified = [len(job.window.proposals) for _, jobs in simulation.passes for job in jobs if job.window.proposals]
    assert verified == drawn and any(a != b for a, b in pairwise(drawn))


@pytest.mark.parametrize(
    "sampling", [GREEDY, Sampling(3), Sampling(4, 2.0, top_k=5), Sampling(5, 0.5, top_p=0.8)], ids=str
)
def test_ranking_a_few_candidates_is_the_samplers_own_ranking(sampling):
    rng, sampler = np.random.default_rng(0), Sampler(Request("", (1, 2), 9, sampling))
    tokens, scores = rng.permutation(5000)[:64], rng.normal(size=64).astype(np.float32)
    raw = np.full(5000, -np.inf, np.float32)
    raw[tokens] = scores
    found = rank_candidates(tokens, scores, sampler.row_sampling((1, 2), [7]))
    expected_tokens, expected_scores = sampler.process(raw, (1, 2), [7]).top_tokens(8)
    assert found.tokens == expected_tokens and found.scores == pytest.approx(expected_scores)
