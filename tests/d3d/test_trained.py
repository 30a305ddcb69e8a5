"""With random weights nothing is accepted, which would hide a slip by one position. This D3D is trained."""

from collections import Counter

import pytest

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.families.registry import build_program
from foredraft.models.weights.tensors import Tensors
from support import d3d, tiny
from support.ahead import Hosted
from support.simulator import Simulation, World

pytestmark = pytest.mark.xdist_group("d3d")
PROMPTS = [(7, 80, 133, 21), (250, 3, 3, 99, 17, 64), tuple(range(100, 130))]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A hybrid target, the reference's drafter for it, and that drafter's checkpoint."""
    drafter = d3d.train(target := d3d.ring_target())
    return target, drafter, d3d.save(drafter, tmp_path_factory.mktemp("d3d"))


def accepted(tokens):
    return sum(token.origin == Origin.ACCEPTED for token in tokens)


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


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_quantised_hybrid_target_keeps_its_text_through_a_warm_cache_preemption_and_a_kill(trained, temperature):
    target, _, name = trained
    (tensors := Tensors("a tiny model", target.state_dict(), target.dtype)).quantize("int8")
    runner = CpuRunner(build_program(target.config, tensors), 1)
    simulation = Simulation(runner, Hosted(*d3d.load(name)), World(target_pages=12))

    def requests(mode):
        prompts = [(*range(100, 117), *[last] * 17) for last in (5, 6)]
        return [Request(f"{mode}{p[-1]}", p, 120, Sampling(5, temperature), Speculation(mode)) for p in prompts]

    alone = simulation.run(requests(Mode.OFF))
    simulation.seen.clear()
    simulation.after(0.15, lambda: simulation.kill_drafter(0.05))
    drafted = simulation.run(requests(Mode.PIPELINED))
    assert [stream.ids for stream in drafted] == [stream.ids for stream in alone]
    assert simulation.seen["preemptions"] and simulation.seen["drafter restarts"]
    assert all(stream.last.stats.cached_tokens and stream.last.stats.ready_windows for stream in drafted)
    assert sum(accepted(stream.tokens[-60:]) for stream in drafted) > 40
