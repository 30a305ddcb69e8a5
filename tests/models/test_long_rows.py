"""The shortcuts that the sampler takes on a real vocabulary, each against plain NumPy over the whole row."""

import math

import numpy as np
import pytest

from foredraft.decoding.protocol import Distribution, Guess
from foredraft.decoding.request import Rejection, Request, Sampling, TopK
from foredraft.models.sampling import exponentials, noise, truncation
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import Sampler, logprobs
from foredraft.models.sampling.truncation import Candidates

SIZE = 3 * exponentials.SHORT_ROW + 5
KINDS = ["peaked", "flat", "tied", "equal", "mostly forbidden"]


def row(kind, seed=0, size=SIZE):
    random = np.random.default_rng(seed)
    raw = random.normal(0, {"flat": 0.3, "equal": 0}.get(kind, 6), size)
    if kind == "tied":
        raw = (raw / 4).round()
    if kind == "mostly forbidden":
        raw[random.random(size) < 0.99] = -np.inf
    return raw.astype(np.float32)


def process(raw, **sampling):
    return Sampler(Request("r", (1,), 9, Sampling(**sampling))).process(raw, (1,), ())


def truncated_by_sorting(raw, temperature, top_k, top_p):
    logits = (raw.astype(np.float64) - raw.max()) / temperature
    ranking = np.argsort(-logits, kind="stable")
    logits[ranking[top_k or len(raw) :]] = -np.inf
    if top_p < 1:
        total = np.exp(logits[logits > -np.inf]).sum()
        logits[ranking[np.searchsorted(np.cumsum(np.exp(logits[ranking])), top_p * total) + 1 :]] = -np.inf
    return logits


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_keeps_what_sorting_keeps(kind):
    raw = row(kind)
    for temperature in (1e-12, 0.7, 2, 100):
        for top_k, top_p in [(1, 1), (20, 0.8), (SIZE // 2, 1), (SIZE - 1, 0.5), (0, 1e-15), (0, 0.95)]:
            found = process(raw, temperature=temperature, top_k=top_k, top_p=top_p)
            np.testing.assert_array_equal(found.logits, truncated_by_sorting(raw, temperature, top_k, top_p))


def test_a_top_p_within_rounding_of_a_cut_is_decided_by_the_exact_sums():
    raw = row("flat")
    weights = np.exp(raw.astype(np.float64) - raw.max())
    for share in np.cumsum(np.sort(weights)[::-1])[100::600] / weights.sum():
        for top_p in (np.nextafter(share, 0), share, np.nextafter(share, 1)):
            np.testing.assert_array_equal(process(raw, top_p=top_p).logits, truncated_by_sorting(raw, 1, 0, top_p))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.7, "top_k": 20, "top_p": 0.8}, {"top_p": 0.95}, {"top_k": 100_000, "top_p": 0.9}],
    ids=str,
)
def test_a_peaked_row_is_never_sorted_or_exponentiated_whole(sampling, monkeypatch):
    sizes = []

    def counting(function):
        return lambda values, *rest: sizes.append(len(values)) or function(values, *rest)

    for name in ("sort", "partition", "exp"):
        monkeypatch.setattr(np, name, counting(getattr(np, name)))
    raw = row("peaked", size=152_000)
    logprobs(raw, process(raw, **sampling).pick(), 20)
    assert 0 < sum(sizes) < len(raw) / 10


def test_estimates_are_well_within_their_stated_error():
    logits = -np.abs(np.random.default_rng(0).normal(0, [[1e-3], [1], [20], [150]], (4, 50_000))).ravel()
    logits = np.append(logits[logits > exponentials.LOWEST_ESTIMATED], 0)
    errors = exponentials.estimate_exp(logits) / np.exp(logits) - 1
    assert np.abs(errors).max() <= exponentials.RELATIVE_ERROR / 2


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_those_of_the_plain_formula(kind):
    for seed in range(20):
        raw = row(kind, seed) * (0.5 + seed / 20)
        values = raw.astype(np.float64) - raw.max()
        values -= math.log(np.exp(values).sum())
        top = np.argsort(-values, kind="stable")[:20].tolist()
        found = logprobs(raw, top[3], 20)
        assert [token for token, _ in found.top] == top
        np.testing.assert_allclose([found.chosen, *dict(found.top).values()], values[[top[3], *top]], 0, 1e-14)


def test_a_sum_that_its_bounds_leave_open_is_taken_exactly():
    """Here the estimated terms are most of the sum."""
    for seed in range(20):
        logits = np.random.default_rng(seed).uniform(-14, -12, SIZE)
        assert exponentials.sum_exp(logits) == np.exp(logits).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_top_k_rule_keeps_the_top_tokens_and_no_other(kind, temperature):
    processed = process(row(kind), temperature=temperature, top_k=9000)
    ranked, _ = processed.top_tokens(60)
    for k in (2, 50):
        kept = [token for token in ranked if decide(TopK(k), processed, Guess(token, 1), ranked[0]) == token]
        assert kept == ranked[:k]


@pytest.mark.parametrize("top_k", [0, 20, 9000])
def test_the_residual_is_drawn_as_if_from_the_whole_row(top_k):
    replacements = 0
    for seed in range(30):
        target = process(row("peaked", seed) / 2, seed=seed, top_k=top_k)
        p, q = target.probabilities(), np.zeros(SIZE)
        drafted = truncation.keep_highest(target.candidates, 10).tokens
        q[drafted] = np.random.default_rng(seed).dirichlet(np.ones(10))
        proposal = Guess(q.argmax(), 1, distribution=Distribution(tuple(drafted.tolist()), tuple(q[drafted])))
        expected = proposal.token
        if noise.uniform(target.key(Stream.COIN), 0) * q[expected] >= p[expected]:
            with np.errstate(divide="ignore"):
                residual = Candidates.of_row(np.log(np.maximum(p - q, 0)))
            (expected,), _ = noise.top_tokens(residual, target.key(Stream.RESIDUAL), 1)
            replacements += 1
        assert target.total_weight() == np.exp(target.logits).sum()
        assert decide(Rejection(), target, proposal, target.pick()) == expected
    assert replacements > 10
