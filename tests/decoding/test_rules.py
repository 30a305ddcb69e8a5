"""The acceptance rules, through the real scheduler and planner."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.models.sampling import propose, rules
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.sampler import ProcessedLogits, Sampler
from support import toy
from support.simulator import CPU, Simulation, World

SMALL = toy.target(vocab_size=4, spread=0.7)
FAR = toy.blurred(SMALL, 1.5)
MODEL = toy.target(vocab_size=50)
NEAR = toy.blurred(MODEL, 0.8)
KEPT = (Origin.ACCEPTED, Origin.RELAXED)


def run(model, drafter, requests, world=None):
    return Simulation(toy.ToyRunner(model), toy.ToyRunner(drafter), world).run(requests)


def joint_p_value(rule, count=1200):
    """How well three tokens fit the target's joint distribution."""
    speculation = Speculation(Mode.PIPELINED, 3, rule)
    streams = run(SMALL, FAR, [Request(str(n), (1, 2), 3, Sampling(n), speculation) for n in range(count)])
    assert sum(token.origin in KEPT for stream in streams for token in stream.tokens) > count / 4
    seen, outcomes = Counter(tuple(stream.ids) for stream in streams), list(product(range(4), repeat=3))
    chances = np.array(
        [np.prod([softmax(SMALL([1, 2, *o[:i]]).astype(float))[o[i]] for i in range(3)]) for o in outcomes]
    )
    return chisquare([seen[outcome] for outcome in outcomes], chances * count).pvalue


@pytest.fixture
def truncating(monkeypatch):
    monkeypatch.setattr(propose, "DISTRIBUTION_TOKENS", 2)


@pytest.mark.parametrize("rule", [Exact(), Rejection()], ids=str)
def test_joint_outcomes_follow_the_target(rule, truncating):
    assert joint_p_value(rule) > 0.01


def test_odds_taken_before_truncation_fail_that_test(truncating, monkeypatch):
    def shrunk(processed, proposal, rejection=rules._rejection):
        odds = proposal.distribution._replace(probabilities=[0.7 * p for p in proposal.distribution.probabilities])
        return rejection(processed, proposal._replace(distribution=odds))

    monkeypatch.setattr(rules, "_rejection", shrunk)
    assert joint_p_value(Rejection()) < 1e-6


def test_noise_shared_with_the_residual_fails_that_test(monkeypatch):
    key = ProcessedLogits.key
    monkeypatch.setattr(ProcessedLogits, "key", lambda self, stream: key(self, Stream.PICK))
    assert joint_p_value(Rejection()) < 1e-6


def test_rejection_keeps_as_much_as_the_two_distributions_overlap():
    speculation = Speculation(Mode.PIPELINED, rule=Rejection())
    streams = run(MODEL, NEAR, [Request(str(n), (n,), 400, Sampling(n), speculation) for n in range(12)], CPU)
    contexts = [[n, *stream.ids[:i]] for n, stream in enumerate(streams) for i in range(400)]
    overlap = np.mean([np.minimum(softmax(MODEL(c)), softmax(NEAR(c))).sum() for c in contexts])
    kept = np.mean([token.origin in KEPT for stream in streams for token in stream.tokens])
    print(f"kept {kept:.3f}, sum of min(p, q) {overlap:.3f}")
    assert kept == pytest.approx(overlap, abs=0.02)


@pytest.mark.parametrize(("chance", "window", "expected"), [(0.6, 2, 1.96), (0.8, 5, 3.69), (0.9, 10, 6.86)])
def test_serial_tokens_per_pass_match_the_closed_form(chance, window, expected, monkeypatch):
    monkeypatch.setattr(propose, "CHILDREN", 1)
    speculation = Speculation(Mode.SERIAL, window)
    requests = [Request(str(n), (n,), 1000, Sampling(temperature=0), speculation) for n in range(10)]
    drafter = toy.ToyRunner(toy.right_with_chance(MODEL, chance))
    simulation = Simulation(toy.ToyRunner(MODEL), drafter, World(target_pages=700, drafter_pages=900))
    simulation.drafter.planner.make_sources = lambda request: []  # Hints are not independent.
    streams = simulation.run(requests)
    per_pass = 999 * len(streams) / sum(stream.last.stats.target_passes - 1 for stream in streams)
    print(f"{per_pass:.2f} tokens a pass")
    assert per_pass == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("rule", [TopK(1), Margin(0.0)], ids=str)
@pytest.mark.parametrize("temperature", [0, 0.5, 1, 2])
def test_the_strictest_lossy_settings_equal_exact(rule, temperature):
    def tied(context):
        return MODEL(context).round()

    request = Request("r", (1,), 200, Sampling(4, temperature), Speculation(Mode.PIPELINED, rule=rule))
    (stream,) = run(tied, NEAR, [request])
    assert stream.ids == toy.alone(tied, request)
    assert {token.origin for token in stream.tokens} == {Origin.ALONE, Origin.ACCEPTED, Origin.CORRECTED}


@pytest.mark.parametrize("rule", [Exact(), Rejection(), TopK(3), Margin(1.0)], ids=str)
@pytest.mark.parametrize("world", [CPU, World(jitter=0.02, loss=0.2, duplication=0.2)], ids=["shared", "lossy link"])
def test_pipelined_tokens_equal_serial_tokens(rule, world):
    def texts(mode, window):
        speculation = Speculation(mode, window, rule)
        requests = [Request(str(n), (n, 1), 50, Sampling(n, n % 2), speculation) for n in range(6)]
        return [stream.ids for stream in run(MODEL, NEAR, requests, world)]

    assert texts(Mode.SERIAL, 3) == texts(Mode.PIPELINED, 5) == texts(Mode.AUTO, None)


@pytest.mark.parametrize("rule", [Rejection(), TopK(2), TopK(10**9), Margin(0.8), Margin(1e9)], ids=str)
def test_relaxed_tokens_are_counted_and_stay_within_the_rule_and_the_filters(rule):
    request = Request("r", (1,), 300, Sampling(4, top_k=6), Speculation(Mode.PIPELINED, rule=rule))
    (stream,) = run(MODEL, toy.blurred(MODEL, 2), [request])
    sampler, text = Sampler(request), [1]
    for token in stream.tokens:
        processed = sampler.process(MODEL(text), text, ())
        assert processed.logits[token.id] > -np.inf
        if token.origin in KEPT:
            assert (token.origin == Origin.RELAXED) == (token.id != processed.pick())
        if isinstance(rule, TopK):
            assert sum(processed.score(other) > processed.score(token.id) for other in range(50)) < rule.k
        if isinstance(rule, Margin):
            assert processed.score(processed.pick()) - processed.score(token.id) <= rule.delta
        text.append(token.id)
    origins = Counter(token.origin for token in stream.tokens)
    assert origins[Origin.RELAXED] > 0 == origins[Origin.ALONE]
    assert stream.ids != toy.alone(MODEL, replace(request, speculation=Speculation()))
