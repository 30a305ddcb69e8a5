"""Audits in the scheduler, and what their doubts say."""

from dataclasses import replace
from math import inf, log

import numpy as np
import pytest

from foredraft.decoding.request import Claim, Exact, Margin, Mode, Rejection, Request, Sampling, Speculation, TopK
from foredraft.decoding.target.job import MAX_AUDITED_ROWS
from foredraft.models.sampling.replay import examine
from foredraft.models.sampling.sampler import Sampler
from support import toy
from support.simulator import CPU, Simulation, World

MODEL = toy.target()
SAMPLING = Sampling(seed=3, temperature=0.9, top_k=9, top_p=0.9, min_p=0.01, presence_penalty=0.3)
WRITTEN = Request("written", tuple(range(10)) * 4, 200, SAMPLING)


def audit(name, tokens):
    whole = replace(SAMPLING, top_k=0, top_p=1.0, min_p=0.0)
    claim = Claim(tuple(tokens), SAMPLING)
    return Request(name, WRITTEN.prompt, len(tokens), whole, Speculation(Mode.OFF), claim=claim)


def doubts(stream):
    return {position: token.doubt for position, token in enumerate(stream.tokens) if token.doubt}


def test_an_audit_finds_the_same_beside_others_with_few_pages_and_across_crashes():
    honest = toy.alone(MODEL, WRITTEN)
    altered = [*honest[:130], (honest[130] + 1) % toy.VOCAB_SIZE, *honest[131:]]
    audits = [audit("honest", honest), audit("altered", altered)]

    calm = Simulation(toy.ToyRunner(MODEL))
    calm.run([WRITTEN])  # Its pages, which cover the whole claim, must not spare any token its check.
    passed, failed = calm.run(audits)
    assert (passed.ids, failed.ids) == (honest, altered)
    assert not doubts(passed) and min(doubts(failed)) == 130 and doubts(failed)[130].pick == honest[130]
    assert passed.last.stats.cached_tokens == 32
    assert max(job.segment.outputs for _, jobs in calm.passes for job in jobs) == MAX_AUDITED_ROWS

    rough = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(toy.blurred(MODEL, 0.5)), World(target_pages=16))
    others = [replace(WRITTEN, id=f"other {n}", prompt=(n,) * 20, max_tokens=90) for n in range(2)]
    crashed = set()

    def crashes(job):  # Twice at one place, which puts the audit on trial.
        deep = job.sequence.request.id == "altered" and len(job.sequence.tokens) > 100
        return deep and len(crashed) < 2 and not crashed.add(rough.target.incarnation)

    rough.poisonous = crashes
    *written, passed_too, failed_too = rough.run([*others, *audits])
    assert rough.seen["preemptions"] and rough.seen["target restarts"] == 2
    assert (passed_too.tokens, failed_too.tokens) == (passed.tokens, failed.tokens)
    assert [stream.ids for stream in written] == [toy.alone(MODEL, request) for request in others]


def test_a_long_audit_does_not_hold_up_a_short_prompt():
    simulation = Simulation(toy.ToyRunner(MODEL), world=CPU)
    simulation.after(0.1, lambda: simulation.open(Request("short", (1, 2, 3), 1)))
    (audited,) = simulation.run([audit("long", [1] * 600)])
    assert simulation.streams["short"].times[0] < audited.times[300]


def doubt_of(token, probabilities, rule=Exact(), **settings):  # noqa: B008
    """Under the first seed whose noise puts token 2 ahead of all, were nothing cut."""
    raw = np.log(np.array(probabilities, np.float32))
    for seed in range(1000):
        whole = Sampler(Request("", (0,), 1, Sampling(seed))).process(raw, (0,), ())
        if whole.top_tokens(2)[0] == [2, 0] and whole.score(2) - whole.score(0) > 1:
            return examine(whole, Sampling(seed, **settings), rule, token)
    raise AssertionError("no such seed")


def test_at_the_cutoff_a_huge_margin_takes_only_a_small_error():
    shares = [0.6, 0.301, 0.06, 0.039]
    just_out = doubt_of(2, shares, top_p=0.9)
    assert just_out.margin == inf and just_out.error == pytest.approx(log(0.901 / 0.099 / 9), abs=1e-4)
    pick_just_in = doubt_of(0, shares, top_p=0.902)
    assert pick_just_in.margin > 1 and pick_just_in.error == pytest.approx(log(0.902 / 0.098 * 0.099 / 0.901), abs=1e-4)
    assert doubt_of(2, shares, top_k=2).error == pytest.approx(log(0.301 / 0.06), abs=1e-4)
    assert doubt_of(0, shares, top_k=3).error == pytest.approx(log(0.06 / 0.039), abs=1e-4)
    assert doubt_of(2, shares, min_p=0.11).error == pytest.approx(log(1.1), abs=1e-4)


def test_a_rule_excuses_only_what_it_would_keep():
    shares = [0.6, 0.3, 0.06, 0.04]
    margin = doubt_of(0, shares).margin
    assert doubt_of(0, shares).error == margin and doubt_of(2, shares) is None
    assert doubt_of(0, shares, TopK(2)).allowed and not doubt_of(1, shares, TopK(2)).allowed
    assert doubt_of(0, shares, Margin(margin + 0.1)).allowed
    assert doubt_of(0, shares, Margin(margin - 0.1)).error == pytest.approx(0.1)
    assert doubt_of(3, shares, Rejection()).allowed and not doubt_of(3, shares, Rejection(), top_k=3).allowed
