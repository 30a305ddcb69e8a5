import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from foredraft.decoding.request import Request, Sampling
from foredraft.models.sampling import noise
from foredraft.models.sampling.sampler import DeadEndError, Sampler, logprobs


def process(raw, sampling, prompt=(1, 2, 3), output=(), path=(), **request):
    sampler = Sampler(Request("r", prompt, 99, sampling, **request))
    return sampler.process(np.asarray(raw, np.float32), [*prompt, *output], path)


def child(state, index):
    z = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def fold(values, state=0):
    for value in values:
        state = child(state, value)
    return state


def as_documented(raw, sampling, prompt, output, choice):
    """docs/sampler.md, followed literally and slowly."""
    logits = [float(np.float32(value)) for value in raw]
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    for token in {*prompt, *output}:
        penalty = sampling.repetition_penalty
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token in set(output):
        logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * output.count(token)
    logits = [(value - max(logits)) / (sampling.temperature or 1) for value in logits]
    ranked = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    if not sampling.temperature:
        return ranked[0]
    ranked = ranked[: sampling.top_k or None]
    weights = [math.exp(logits[token]) for token in ranked]
    if sampling.top_p < 1:
        ranked = [token for i, token in enumerate(ranked) if sum(weights[:i]) < sampling.top_p * sum(weights)]
    ranked = [token for token in ranked if math.exp(logits[token]) >= sampling.min_p]
    key = fold([sampling.seed, choice, 0, fold([*prompt, *output])])

    def score(token):
        return logits[token] - math.log(-math.log(((child(key, token) >> 12) + 0.5) / 2**52))

    return max(sorted(ranked), key=score)


SAMPLINGS = st.builds(
    Sampling,
    seed=st.integers(0, 2**64 - 1),
    temperature=st.sampled_from([0, 1e-12, 0.3, 1, 2, 100]),
    top_k=st.sampled_from([0, 1, 2, 7]),
    top_p=st.sampled_from([1, 0.93, 0.41, 1e-9]),
    min_p=st.sampled_from([0, 0.11, 1]),
    repetition_penalty=st.sampled_from([1, 1.3, 0.5]),
    presence_penalty=st.sampled_from([0, 0.6]),
    frequency_penalty=st.sampled_from([0, -0.4]),
    logit_bias=st.sampled_from([(), ((3, 2.5), (11, -100.0))]),
)
TEXTS = st.lists(st.integers(0, 39), min_size=1, max_size=20)


@given(st.integers(0, 999), st.booleans(), SAMPLINGS, TEXTS, TEXTS, st.integers(0, 20), st.integers(0, 3))
def test_it_is_the_documented_sampler(seed, tied, sampling, prompt, output, committed, choice):
    raw = np.random.default_rng(seed).normal(0, 2, 40).round(0 if tied else 6)
    picked = process(raw, sampling, tuple(prompt), output[:committed], output[committed:], choice=choice).pick()
    assert picked == as_documented(raw, sampling, prompt, output, choice)


def test_golden_vectors_of_version_1():
    assert noise.SAMPLER_VERSION == 1
    assert noise.fold(0, [0]) == 0xE220A8397B1DCDAF  # SplitMix64's well-known first output.
    history = noise.fold(0, [1, 2, 3])
    key = noise.make_key(42, 0, noise.Stream.PICK, history)
    assert (history, key) == (0x27D1DADE99DDF6A4, 0x0E31647AAE3EE97A)
    assert [noise.uniform(key, token) for token in range(3)] == [
        0.9563895844488878,
        0.09910672012790533,
        0.7153783198679432,
    ]
    raw = [(7 * token % 11) / 4 for token in range(32)]
    assert [process(raw, Sampling(seed, 0.8, top_p=0.9)).pick() for seed in range(10)] == [
        10,
        18,
        3,
        20,
        4,
        17,
        23,
        31,
        17,
        28,
    ]


def test_the_extreme_bits_give_finite_noise():
    assert 0 < noise._uniform(np.uint64(0)) < noise._uniform(np.uint64(2**64 - 1)) < 1
    assert -math.log(-math.log(noise._uniform(np.uint64(2**64 - 1)))) < 37


def test_skipping_hopeless_tokens_changes_no_top_token():
    for seed in range(5):
        found = process(np.random.default_rng(seed).normal(0, 1 + 3 * seed, 3000), Sampling(seed))
        scores = [found.score(token) for token in range(3000)]
        expected = sorted(range(3000), key=lambda token: -scores[token])[:8]
        assert found.top_tokens(8) == (expected, [scores[token] for token in expected])


RAW = np.random.default_rng(0).normal(0, 1, 20)


def p_value(sampling, chances, raw=RAW, draws=6000):
    """Half of the draws differ by their seed, and half by their text."""
    seen = Counter(process(raw, Sampling(seed=n, **sampling)).pick() for n in range(draws // 2))
    seen.update(process(raw, Sampling(**sampling), (n, 5)).pick() for n in range(draws // 2))
    assert all(chances[token] > 0 for token in seen)
    support = np.flatnonzero(chances)
    return chisquare([seen[token] for token in support], chances[support] / chances.sum() * draws).pvalue


def highest(count, temperature=1):
    return softmax(RAW / temperature) * (np.sort(RAW)[-count] <= RAW)


@pytest.mark.parametrize(
    ("sampling", "chances"),
    [
        ({"temperature": 1}, highest(20)),
        ({"temperature": 0.7}, highest(20, 0.7)),
        ({"temperature": 2, "top_k": 5}, highest(5, 2)),
        ({"top_p": 0.6}, highest(np.searchsorted(np.sort(softmax(RAW))[::-1].cumsum(), 0.6) + 1)),
        ({"min_p": 0.3}, highest((softmax(RAW) >= 0.3 * softmax(RAW).max()).sum())),
    ],
    ids=["1", "0.7", "top_k", "top_p", "min_p"],
)
def test_tokens_follow_the_distribution(sampling, chances):
    assert p_value(sampling, chances) > 0.01


def test_a_planted_bias_fails_that_test():
    assert p_value({}, highest(20), raw=RAW + 0.3 * (RAW.max() == RAW)) < 1e-6


def test_settings_that_forbid_everything_are_a_dead_end():
    with pytest.raises(DeadEndError, match="allow no token"):
        process([1, 2], Sampling(), (0,), end_tokens=frozenset([0, 1]), min_tokens=1)


def test_logprobs_come_from_the_raw_logits():
    found, expected = logprobs(RAW.astype(np.float32), 4, 2), log_softmax(RAW)
    assert found.chosen == pytest.approx(expected[4])
    assert found.top == tuple((token, pytest.approx(expected[token])) for token in np.argsort(-RAW)[:2])
    assert logprobs(RAW, 4, 0).top == ()
