"""The verdicts on simulated providers of a tiny model."""

from functools import partial

import numpy as np
import pytest

from foredraft.decoding.errors import ForedraftError
from foredraft.models.loading import load_target
from foredraft.models.runner import Result, Wrapper, forward
from foredraft.tools.audit import evidence
from foredraft.tools.audit.cheats import Cheat
from foredraft.tools.audit.choices import Choices
from foredraft.tools.audit.judge import judge
from foredraft.tools.audit.reference import Reference
from foredraft.tools.audit.verdict import Verdict
from support import babbler, tiny
from support.babbler import honest, provide

decide = partial(judge, level=0.01, rounding=0.1)


def audit_of(model, pick=honest, count=40, runner=None, **options):
    return decide(model.reference.read(provide(runner or model.runner, model.tokenizer, count, 32, 0, pick, **options)))


def keeping(kept):
    return lambda logits, temperatures, noise: honest(np.where(kept(logits), logits, -np.inf), temperatures, noise)


def top_k(k):
    return keeping(lambda logits: logits >= np.sort(logits)[:, [-k]])


def in_the_nucleus(logits):
    odds = np.exp(np.sort(logits)[:, ::-1])
    size = (np.cumsum(odds, 1) < 0.8 * odds.sum(1, keepdims=True)).sum(1, keepdims=True)
    return np.exp(logits) >= np.take_along_axis(odds, size, 1)


def relaxed(logits, temperatures, noise):
    scores = logits + temperatures * noise
    drafts = (scores + np.roll(noise, 1, axis=1)).argmax(1)
    kept = (scores > scores[range(len(scores)), drafts][:, None]).sum(1) < 2
    return np.where(kept, drafts, scores.argmax(1))


@pytest.fixture(scope="module")
def honest_samples(model):
    return provide(model.runner, model.tokenizer, 92, 32)


def test_an_honest_provider_is_consistent_only_once_every_stated_cheat_is_ruled_out(model, honest_samples):
    readings = model.reference.read(honest_samples)
    whole, few = decide(readings), decide(readings[:4])
    assert (whole.verdict, whole.cause, set(whole.ruled_out)) == (Verdict.CONSISTENT, None, set(evidence.STATED))
    greedy, sampled = whole.effects
    assert greedy.off_top < 0.01 and abs(sampled.excess) < 3 * sampled.excess_error < 0.2
    assert few.verdict == Verdict.INCONCLUSIVE and "too few words" in few.doubt


@pytest.mark.parametrize(
    ("pick", "kind", "size"),
    [
        (top_k(20), "top_k", 20),
        (keeping(in_the_nucleus), "top_p", 0.8),
        (keeping(lambda logits: logits >= logits.max(1, keepdims=True) - 3), "min_p", 0.05),
        (lambda logits, temperatures, noise: honest(logits, 0.7 * temperatures, noise), "temperature", 0.7),
        (lambda logits, temperatures, noise: honest(logits, 1.4 * temperatures, noise), "temperature", 1.4),
    ],
)
def test_a_hidden_setting_is_found_and_measured(model, pick, kind, size):
    finding = audit_of(model, pick)
    assert (finding.verdict, finding.cause.kind) == (Verdict.INCONSISTENT, kind)
    assert finding.cause.size == pytest.approx(size, rel=0.1)


def test_relaxed_acceptance_is_told_from_other_weights(model, tmp_path):
    loose = audit_of(model, relaxed, count=20)
    assert (loose.verdict, loose.cause.kind, loose.cause.rank) == (Verdict.INCONSISTENT, "relaxed", 2)
    other = load_target(babbler.save(tiny.blurred(babbler.model(), 0.03), tmp_path)).runner
    swapped = audit_of(model, runner=other, count=20)
    assert (swapped.verdict, swapped.cause.kind) == (Verdict.INCONSISTENT, "weights")


def test_a_cheat_that_is_not_caught_is_not_called_consistent(model):
    finding = audit_of(model, top_k(50), count=30, temperatures=[0.7])
    assert finding.verdict == Verdict.INCONCLUSIVE and not finding.ruled_out[Cheat("top_k", 50)]


def test_false_alarms_in_200_honest_runs_keep_to_the_level(model):
    def accused(pick, runs):
        samples = provide(model.runner, model.tokenizer, 6 * runs, 16, 1, pick, [1, 1, 0], list(map(str, range(9999))))
        every = evidence.Evidence.of(model.reference.read(samples), 0.1)
        return sum(every[run].log_p_value() <= np.log(0.01) for run in np.arange(6 * runs).reshape(runs, 6))

    assert accused(honest, 200) <= 6  # The 99.5th percentile of a true rate of 1%.
    assert accused(top_k(5), 20) >= 19  # So runs of this size can accuse.


@pytest.mark.parametrize("cheat", [Cheat("top_k", 5), Cheat("temperature", 1.3), Cheat("weights", 0.5)])
def test_no_bet_is_expected_to_win_even_against_the_worst_honest_provider(cheat):
    random = np.random.default_rng(0)
    rows = [spread * random.normal(size=500) for spread in np.geomspace(0.1, 10, 40)]
    choices = Choices.join([Choices.of(logits, np.ones(500, bool), 0, 1) for logits in rows])
    if cheat.greedy:
        pay = evidence._pay(cheat.odds(choices), Cheat("weights", 0.1).odds(choices), 0)
        providers = [Cheat("weights", noise).odds(choices) for noise in (0.001, 0.05, 0.1)]
    else:
        pay = evidence._pay(cheat.odds(choices), choices.odds, 0.03)
        leaning = choices.odds * np.exp(0.015 * np.sign(pay - np.vecdot(choices.odds, pay)[:, None]))
        providers = [choices.odds, leaning / leaning.sum(1, keepdims=True)]
    for odds in providers:
        assert ((1 - evidence.STRAY) * np.vecdot(odds, pay) + evidence.STRAY * pay.max(1)).max() <= 1 + 1e-12
    assert np.vecdot(cheat.odds(choices), np.log(pay)).mean() > 0.02


class Speller(Wrapper):
    """The model, but it spells about one word in twenty in two tokens, and starts it with a rare one."""

    def run(self, batch):
        segments = batch.segments
        logits = 3 * forward(self.inner, segments)
        stems, vowels = ([babbler.IDS[piece] for piece in pieces] for pieces in (babbler.STEMS, babbler.VOWELS))
        logits[:, stems] = np.logaddexp.reduce(logits, axis=1, keepdims=True) + np.log(0.05 / len(stems))
        previous = [token for segment in segments for token in segment.tokens[len(segment.tokens) - segment.outputs :]]
        logits[np.ix_(np.isin(previous, stems), vowels)] += 60
        return Result(logits)


def test_text_that_retokenises_differently_is_no_accusation_though_dropping_it_would_be(model):
    speller = Speller(model.runner)
    samples = provide(speller, model.tokenizer, 200, 16, temperatures=[1])
    readings = Reference(model.tokenizer, speller).read(samples)
    assert 0.3 < np.mean([reading.sure for reading in readings]) < 0.7
    assert decide(readings).p_value > 0.1
    assert decide([reading for reading in readings if reading.sure]).verdict == Verdict.INCONSISTENT


def test_trimmed_whitespace_is_put_back(model, honest_samples):
    trimmed = [sample.model_copy(update={"text": sample.text.strip()}) for sample in honest_samples]
    assert sum(sample.text.startswith(" ") for sample in honest_samples) > 70
    assert decide(model.reference.read(trimmed)).verdict == Verdict.CONSISTENT
    # One reply with its space shows that the endpoint trims none, and then the rest are read as they stand.
    assert decide(model.reference.read([*trimmed, honest_samples[0]])).effects[0].off_top > 0.05


def test_an_end_token_that_never_comes_or_is_not_counted_is_no_accusation(model, honest_samples):
    class Eager(Speller):
        def run(self, batch):
            return Result(forward(self.inner, batch.segments) + 14 * end)

    end, eager = np.arange(len(babbler.PIECES)) == babbler.IDS["<|end|>"], Eager(model.runner)
    reference = Reference(model.tokenizer, eager)
    ended = provide(eager, model.tokenizer, 40, 32)
    assert sum(sample.finish_reason == "stop" for sample in ended) > 30
    uncounted = [sample.model_copy(update={"completion_tokens": sample.completion_tokens - 1}) for sample in ended]
    assert decide(reference.read(uncounted)).p_value > 0.1
    endless = provide(eager, model.tokenizer, 20, 32, pick=keeping(lambda logits: ~end))
    assert decide(reference.read(endless)).p_value > 0.1


def test_16_bit_arithmetic_is_no_accusation(model):
    narrow = load_target(model.folder, dtype="bfloat16", kernels="vendor").runner
    finding = audit_of(model, runner=narrow, count=30)
    assert finding.effects[0].off_top > 0 and finding.p_value > 0.1


def test_with_no_usage_or_unknown_bytes_nothing_is_proved(model):
    samples = provide(model.runner, model.tokenizer, 20, 32, pick=top_k(2))
    assert decide(model.reference.read(samples)).verdict == Verdict.INCONSISTENT
    bare = [sample.model_copy(update={"prompt_tokens": None, "completion_tokens": None}) for sample in samples]
    broken = [sample.model_copy(update={"text": sample.text[:-3] + "\ufffd"}) for sample in samples]
    for changed, doubt in ((bare, "no usage"), (broken, "20 of 20 replies")):
        finding = decide(model.reference.read(changed))
        assert (finding.verdict, finding.p_value) == (Verdict.INCONCLUSIVE, 1) and doubt in finding.doubt


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_reference_whose_logits_are_not_finite_scores_nothing(model, honest_samples, value):
    class Overflowing(Speller):
        def run(self, batch):
            logits = forward(self.inner, batch.segments).copy()
            logits[:, 5] = value
            return Result(logits)

    with pytest.raises(ForedraftError, match="not finite"):
        Reference(model.tokenizer, Overflowing(model.runner)).read(honest_samples[:1])


def test_a_long_reply_is_scored_in_pieces(model, monkeypatch):
    samples = provide(model.runner, model.tokenizer, 2, 100)
    whole = model.reference.read(samples)
    monkeypatch.setattr("foredraft.decoding.target.job.MAX_AUDITED_ROWS", 7)
    for first, second in zip(whole, model.reference.read(samples), strict=True):
        assert np.array_equal(first.choices.odds, second.choices.odds)
    assert len(whole[0].choices) > 64 and whole[0].choices.rank.max() == 1


def test_all_replies_are_read_in_one_cache(model, honest_samples, monkeypatch):
    """A GPU records its graphs anew for each cache."""
    samples = [*honest_samples[:3], *provide(model.runner, model.tokenizer, 1, 100), honest_samples[0]]
    alone = [model.reference.read([sample, honest_samples[0]])[0] for sample in samples]
    caches, reserve = [], model.runner.reserve
    monkeypatch.setattr(model.runner, "reserve", lambda *size: caches.append(reserve(*size)))
    for first, second in zip(alone, model.reference.read(samples), strict=True):
        assert np.array_equal(first.choices.odds, second.choices.odds)
    assert len(caches) == 1
