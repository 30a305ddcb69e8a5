"""All that can befall a trained drafter at once, in the simulator and on the real kernels."""

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.families.registry import build_program
from foredraft.models.program.taps import tap
from foredraft.models.weights.tensors import Tensors
from support.simulator import Simulation, World


def check_rough_ride(target, drafter, taps=None):
    """A greedy and a sampled request to the quantised `target` meet a warm cache, preemption and a killed drafter."""
    (tensors := Tensors("a tiny model", target.state_dict(), target.dtype)).quantize("int8")
    program = build_program(target.config, tensors)
    runner = FeatureStore(CpuRunner(tap(program, taps), 1), taps.projection.outputs) if taps else CpuRunner(program, 1)
    simulation = Simulation(runner, drafter, World(target_pages=11))

    def run(mode):
        prompts = [(*range(100, 117), *[5 + temperature] * 17) for temperature in (0, 1)]
        return simulation.run(
            [Request(f"{mode}{t}", prompts[t], 100, Sampling(5, t), Speculation(mode)) for t in (0, 1)]
        )

    alone = run(Mode.OFF)
    simulation.seen.clear()
    simulation.after(0.08, lambda: simulation.kill_drafter(0.02))
    drafted = run(Mode.PIPELINED)
    assert [stream.ids for stream in drafted] == [stream.ids for stream in alone]
    assert simulation.seen["preemptions"] and simulation.seen["drafter restarts"]
    assert all(stream.last.stats.cached_tokens for stream in drafted)
    late = [sum(token.origin == Origin.ACCEPTED for token in stream.tokens[-40:]) for stream in drafted]
    assert min(late) > 15, late
    return drafted
