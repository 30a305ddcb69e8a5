"""With random weights nothing is accepted, which would hide a slip by one position. These heads are trained.

The target is a hybrid. support/served_heads.py takes the same through the real server.
"""

from collections import Counter
from functools import cache

import pytest

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from support import heads
from support.simulated_heads import simulate
from support.simulator import World

PROMPTS = [(7, 80, 133, 21), tuple(range(100, 140))]
WINDOW = 3


@pytest.fixture(scope="module", params=["MTP", "EAGLE-3"])
def trained(request, tmp_path_factory):
    """The target, the reference's head, and their names."""
    target, head = heads.trained(request.param)
    return target, head, head.save(target, tmp_path_factory.mktemp("trained"))


@cache
def loaded(names, quantization):
    return heads.tapped(*names, quantization=quantization), heads.load(*names)


def start(trained, quantization=None, **world):
    simulation = simulate(*loaded(trained[2], quantization), World(**world))
    simulation.run()
    return simulation


def request(prompt, temperature=0, mode=Mode.SERIAL, length=60, name=""):
    speculation = Speculation(mode, max_draft_tokens=WINDOW)
    return Request(f"{prompt} {mode} {name}", prompt, length, Sampling(5, temperature), speculation)


def accepted(tokens):
    return sum(token.origin == Origin.ACCEPTED for token in tokens) / len(tokens)


@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_for_each_pass_equal_the_references(trained, temperature, monkeypatch):
    # The reference has neither lookup nor a track record, and either can put another token first.
    monkeypatch.setattr("foredraft.decoding.drafter.calibration.Calibration.learn", lambda *_: None)
    simulation, rounds = start(trained), []
    simulation.drafter.planner.make_sources = lambda request: []
    for prompt in PROMPTS:
        asked = request(prompt, temperature, length=30)
        stream, alone = simulation.run([asked, request(prompt, temperature, Mode.OFF, length=30)])
        assert stream.ids == alone.ids
        expected = heads.tokens_for_each_pass(*trained[:2], asked, alone.ids, WINDOW)
        assert list(Counter(stream.times).values()) == expected
        rounds += expected
    assert len(set(rounds)) > 2 and WINDOW + 1 in rounds, rounds


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("event", ["quantised target", "warm prefix cache", "preemption", "drafter killed"])
def test_the_tokens_stay_and_acceptance_comes_back(trained, event, temperature):
    quantization = "int8" if event == "quantised target" else None
    alone = start(trained, quantization).run([request(prompt, temperature, Mode.OFF) for prompt in PROMPTS])
    simulation = start(trained, quantization, target_pages=8 if event == "preemption" else 64)
    if event == "warm prefix cache":
        simulation.run([request(PROMPTS[1], length=2, name="before")])
    elif event == "drafter killed":
        simulation.after(0.1, lambda: simulation.kill_drafter(0.1))
    streams = simulation.run([request(prompt, temperature) for prompt in PROMPTS])
    assert [stream.ids for stream in streams] == [stream.ids for stream in alone]
    assert accepted(streams[0].tokens[-25:] + streams[1].tokens[-25:]) > 0.3
    assert bool(simulation.seen["preemptions"]) == (event == "preemption")
    assert simulation.seen["drafter restarts"] == (event == "drafter killed")
    assert streams[1].last.stats.cached_tokens == (32 if event == "warm prefix cache" else 0)
