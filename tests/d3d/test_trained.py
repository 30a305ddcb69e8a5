"""With random weights nothing is accepted, which would hide a slip by one position. This D3D is trained."""

from collections import Counter

import pytest

from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.backends.cpu.runner import CpuRunner
from support import d3d, tiny
from support.ahead import Hosted
from support.rough_ride import check_rough_ride
from support.simulator import Simulation

pytestmark = pytest.mark.xdist_group("d3d")
PROMPTS = [(7, 80, 133, 21), (250, 3, 3, 99, 17, 64), tuple(range(100, 130))]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A hybrid target, the reference's drafter for it, and that drafter's checkpoint."""
    drafter = d3d.train(target := d3d.ring_target())
    return target, drafter, d3d.save(drafter, tmp_path_factory.mktemp("d3d"))


def test_each_pass_gives_as_many_tokens_as_the_references(trained, monkeypatch):
    # The reference has neither lookup nor a track record, and either can put another token first.
    monkeypatch.setattr("foredraft.decoding.drafter.calibration.Calibration.learn", lambda *_: None)
    target, drafter, name = trained
    simulation = Simulation(CpuRunner(tiny.program(target), 1), Hosted(*d3d.load(name)))
    simulation.drafter.planner.make_sources = lambda request: []
    simulation.run()
    rounds = []
    for number, prompt in enumerate(PROMPTS):
        (stream,) = simulation.run(
            [Request(str(number), prompt, 60, Sampling(temperature=0), Speculation(Mode.SERIAL))]
        )
        theirs = d3d.tokens_by_pass(drafter, [*prompt, *stream.ids], len(prompt))
        assert list(Counter(stream.times).values())[1:] == theirs
        rounds += theirs
    assert sum(rounds) / len(rounds) > 3 and len(set(rounds)) > 3, rounds


def test_a_quantised_hybrid_target_keeps_its_text_through_a_warm_cache_preemption_and_a_kill(trained):
    target, _, name = trained
    assert all(stream.last.stats.ready_windows for stream in check_rough_ride(target, Hosted(*d3d.load(name))))
