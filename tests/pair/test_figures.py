"""The theory, the replay, the intervals and the parser, each against something that it does not share code with."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.output import Logprobs, Token
from foredraft.decoding.protocol import Distribution
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.models.sampling.sampler import Sampler
from foredraft.tools.engine import DRAFTER_COSTS, LocalEngine, RecordingSampler, cache_for
from foredraft.tools.pair import speed, theory
from foredraft.tools.pair.code import is_python
from foredraft.tools.pair.figures import summarize
from foredraft.tools.pair.intervals import Ratio, share_of_replies
from foredraft.tools.pair.plan import Plan, Setting
from foredraft.tools.pair.prompts import DEFAULT_PROMPTS
from foredraft.tools.pair.records import Costs, Mark, Reply, Results
from foredraft.tools.pair.writing import Writer
from support import toy

# Each forbids a token that the other allows, both forbid the last, and the first two have equal ratios.
P = np.array([0.4, 0.2, 0.1, 0.05, 0.25, 0, 0])
Q = np.array([0.2, 0.1, 0.25, 0.35, 0, 0.1, 0])
COSTS = Costs("made up", {1: 1.0, 17: 2.6}, {1: 0.1, 2: 0.1})


def reply(origins, rule="exact", prompt=0, **fields):
    return Reply(prompt, 1, Setting(0.0, 0, rule), [ord(mark) for mark in origins], origins, **fields)


@pytest.mark.parametrize("rule", [Exact(), Margin(0.7), Margin(5000.0), TopK(2), Rejection()], ids=str)
def test_the_theory_is_the_frequency_in_a_simulation(rule):
    random = np.random.default_rng(0)
    noise = random.gumbel(size=(40_000, len(P)))
    with np.errstate(divide="ignore"):
        scores, proposals = np.log(P) + noise, (np.log(Q) + noise).argmax(1)
    own = scores[np.arange(len(noise)), proposals]
    match rule:
        case Rejection():
            kept = random.random(len(noise)) * Q[proposals] < P[proposals]
        case TopK(k):
            kept = (scores > own[:, None]).sum(1) < k
        case _:
            kept = scores.max(1) - own <= getattr(rule, "delta", 0)
    odds = Distribution(tuple(range(len(Q))), tuple(Q))
    chances = [theory.chance_kept(rule, P, Q, odds, random) for _ in range(2000 if rule == TopK(2) else 1)]
    assert np.mean(chances) == pytest.approx(kept.mean(), abs=0.012)


def test_the_replay_gives_a_bonus_token_under_exact_alone():
    assert list(speed.passes(reply("====x=x==="), 2, 10)) == [(0, 1), (2, 3), (2, 3), (2, 3), (2, 3)]
    assert list(speed.passes(reply("=~==x=x===", "top_k=2"), 2, 10)) == [(2, 2)] * 5 + [(1, 1)]
    assert list(speed.passes(reply("..==.x"), 4, 9)) == [(0, 1), (0, 1), (4, 5), (3, 4)]
    seconds = 1 + 2 * (1.3 + 0.3 + COSTS.round_trip)
    assert speed.by_window([reply("=" * 9)], 9, COSTS)[3] == pytest.approx((3, 9 / seconds))


@pytest.mark.parametrize("rule", ["exact", "rejection", "top_k=2"])
def test_the_replay_has_the_passes_of_the_real_scheduler(rule, monkeypatch):
    # Under `exact`, calibration could put a runner-up before the model's own first choice.
    monkeypatch.setattr("foredraft.models.sampling.propose.CHILDREN", 1)

    def run(request):
        target, drafter = toy.ToyRunner(toy.target()), toy.ToyRunner(toy.blurred(toy.target(), 1))
        planner = Planner(cache_for(drafter, 20, 1), DRAFTER_COSTS, 4096, Sampler, make_sources=lambda _: [])
        engine = LocalEngine(target, 20, 1, planner, drafter)
        engine.submit(request, Sampler(request))
        while engine.busy:
            yield from engine.step()

    written = Reply(0, 1, Setting(1.0, 0, rule), [], "")
    request = Writer(SimpleNamespace(eos_ids=frozenset()), "", (5,), 60, written, fenced=False).request
    written.origins = "".join(Mark[token.origin.name] for _, delta in run(request) for token in delta.tokens)
    assert len(written.origins) == 60 and 5 < written.origins.count("x") < 40
    for window in (1, 2, 5, 16):
        serial = replace(request, speculation=Speculation(Mode.SERIAL, window, request.speculation.rule))
        passes = [(len(job.window.proposals), job.rows) for job, _ in run(serial)]
        assert list(speed.passes(written, window, 60)) == passes


def test_a_device_is_not_asked_to_sample_the_logits_that_are_to_be_recorded():
    class Device(toy.ToyRunner):
        def run(self, batch):
            asked.extend(batch.sampling)
            return super().run(batch)

    for make_sampler, samples_on_device in ((Sampler, True), (RecordingSampler, False)):
        asked, request = [], Request("", (5,), 3)
        engine = LocalEngine(Device(toy.target()), pages=1, max_running=1)
        engine.submit(request, make_sampler(request))
        while engine.busy:
            engine.step()
        assert [sampling is not None for sampling in asked] == [samples_on_device] * 3


def test_intervals_agree_with_scipy():
    random = np.random.default_rng(0)
    for prompts in (2, 6, 7, 18, 200):
        ours, theirs, ones = random.normal(size=prompts), random.normal(size=prompts), np.ones(prompts)
        change = Ratio.of(ours, ones).minus(Ratio.of(theirs, ones)).estimate()
        low, high = stats.ttest_rel(ours, theirs).confidence_interval()
        assert (change.low, change.high) == pytest.approx((low, high), abs=1e-12)
    for hits in (0, 7, 12):
        wilson = pytest.approx(tuple(stats.binomtest(hits, 12).proportion_ci(method="wilson")), abs=1e-4)
        for copies in (1, 5):  # As at temperature 0, where a repeat tells nothing new.
            share = share_of_replies((np.arange(12) < hits) * copies, np.full(12, copies))
            assert (share.low, share.high) == wilson
    varied = share_of_replies(np.array([2, 3] * 6), np.full(12, 5))
    assert (varied.low, varied.high) == pytest.approx(stats.binomtest(30, 60).proportion_ci(method="wilson"), abs=1e-4)


def test_losses_are_counted_against_the_lossless_baseline():
    plan = Plan("t", "d", DEFAULT_PROMPTS[:3], False, (0.0,), (0,), ("exact", "top_k=2"), 4, 1, 1)
    replies = [
        reply("====", prompt=0, text="x = 1", stopped=True, logprob=-1),
        reply("==x=", prompt=1, text="Prose, never parsed.", logprob=-2),
        reply("x===", prompt=2, text="x = 2", stopped=True, logprob=-3),
        reply("=~==", "top_k=2", 0, text="x = (", stopped=True, logprob=-4),
        reply("==x=", "top_k=2", 1, logprob=-2),
        reply("~~==", "top_k=2", 2, text="x = 2", logprob=-6),
    ]
    exact, lossy = summarize(Results(plan, "", COSTS, replies))
    assert (exact.python.valid, exact.python.replies, lossy.python.valid, lossy.python.cut_short) == (2, 2, 0, 1)
    assert (lossy.changed.value, lossy.kept_share.value, lossy.identical_replies) == (3 / 12, 11 / 12, 1)
    assert lossy.logprob_change.value == -0.5 and exact.logprob_change.low is None


def test_code_ends_at_its_fence_even_if_that_is_split_over_tokens(tiny_tokenizer):
    writer = Writer(tiny_tokenizer, "", (5,), 99, reply(""), fenced=True)
    for token in tiny_tokenizer.encode_output("x = 1\n```\nThat is all."):
        if not writer.done:
            writer.add(Token(token, logprobs=Logprobs(0.0, ())), proposal=None)
    assert writer.reply.text == "x = 1\n" and tiny_tokenizer.decode(writer.reply.token_ids) == "x = 1\n```"


def test_code_is_parsed_and_never_run(tmp_path):
    assert is_python(f"open({str(tmp_path / 'ran')!r}, 'w')") and not (tmp_path / "ran").exists()
    assert is_python("pattern = '\\d'")
    assert not any(map(is_python, ["", "# nothing", "def f(:", "x = '\0'", "-" * 100_000 + "1", "(" * 1000]))


def test_a_hybrid_drafter_has_a_proposal_for_each_of_the_replies_that_are_written_at_once():
    target, drafter = toy.HybridToyRunner(toy.target()), toy.HybridToyRunner(toy.blurred(toy.target(), 1))
    planner = Planner(cache_for(drafter, 40, 8), DRAFTER_COSTS, 4096, Sampler, make_sources=lambda _: [])
    engine = LocalEngine(target, 40, 8, planner, drafter)
    for number in range(8):
        speculation = Speculation(Mode.SERIAL, max_draft_tokens=1, rule=Rejection())
        request = Request(str(number), (number,) * 26, 4, Sampling(number), speculation)
        engine.submit(request, Sampler(request))
    while engine.busy:
        assert all(job.window.proposals for job, _ in engine.step())
