"""An emulation, not a measurement of any GPU: the real actors, protocol and controller on Ray, with runners that
replay recorded traces and sleep for as long as a GPU would compute.

python benchmarks/emulate_gpus.py traces.json
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from replay import ReplayRunner, Trace

from foredraft.cluster import loopback
from foredraft.cluster.config import Config
from foredraft.cluster.launch import head
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.runner import Batch, Result

PASS_SECONDS, STEP_SECONDS = 0.018, 0.0015
SIDES = {f"serial, {window}": Speculation(Mode.SERIAL, window) for window in (3, 4, 5, 6)}
SIDES |= {"off": Speculation(Mode.OFF), "pipelined, 6": Speculation(Mode.PIPELINED, 6), "default": Speculation()}


class PacedRunner(ReplayRunner):
    def run(self, batch: Batch) -> Result:
        end = time.perf_counter() + (STEP_SECONDS if self._drafter else PASS_SECONDS)
        result = super().run(batch)
        time.sleep(max(end - time.perf_counter(), 0))
        return result


def use_replays(traces: list[Trace]) -> None:
    """Make the supervisor start actors whose models are replays."""
    import ray

    from foredraft.actors import remote
    from foredraft.cluster.engine import launcher

    class Target(remote.Host):
        def __init__(self, incarnation: int) -> None:
            from foredraft.actors import target
            from foredraft.models import loading

            target.load_target = lambda **_: loading.Target(PacedRunner(traces, False), "", True, "replay", None)
            super().__init__(target.Target(incarnation))

    class Drafter(remote.Host):
        def __init__(self, incarnation: int) -> None:
            from foredraft.actors import drafter
            from foredraft.models.drafters import kinds

            kinds.load_drafter = lambda *_: PacedRunner(traces, True)
            super().__init__(drafter.Drafter(incarnation))

    launcher.TargetActor, launcher.DrafterActor = (ray.remote(**remote.OPTIONS)(c) for c in (Target, Drafter))


async def measure(traces: dict[str, list[Trace]], repeats: int, timeline: Path | None) -> None:
    from foredraft.cluster.engine.engine import Engine
    from foredraft.cluster.engine.launcher import RayLauncher

    flat = [(temperature, trace) for temperature, group in traces.items() for trace in group]
    use_replays([trace for _, trace in flat])
    config = Config(target_threads=1, drafter_threads=1)
    engine = Engine(config, RayLauncher(config))
    await engine.start()
    totals: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for _ in range(repeats):
        for number, (temperature, trace) in enumerate(flat):
            texts = set()
            for side, speculation in SIDES.items():
                request = Request(uuid.uuid4().hex, (number,), len(trace), Sampling(temperature=0), speculation)
                deltas = [(time.perf_counter(), delta) async for delta in engine.generate([request])]
                text, stats = tuple(token.id for _, delta in deltas for token in delta.tokens), deltas[-1][1].stats
                texts.add(text)
                seconds, tokens = deltas[-1][0] - deltas[0][0], len(text) - len(deltas[0][1].tokens)
                totals[temperature, side] += (tokens, seconds, stats.target_passes - 1, stats.ready_windows)
            assert len(texts) == 1, "the texts differ"
    if timeline:
        timeline.write_text(json.dumps(await engine.timeline()))
    await engine.close()

    for temperature in traces:
        rates = {side: totals[temperature, side][0] / totals[temperature, side][1] for side in SIDES}
        best = max(rate for side, rate in rates.items() if side.startswith("serial"))
        print(f"emulation, traces at temperature {temperature}; the texts were identical")
        for side, rate in rates.items():
            tokens, _, passes, ready = totals[temperature, side]
            details = f"{tokens / passes:.2f} tokens a pass, {ready / passes:.0%} ready"
            print(f"  {side:14} {rate:6.1f} tokens/s, {rate / best:.2f} of the best serial, {details}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--timeline", type=Path)
    arguments = parser.parse_args()

    if loopback.HOST_VARIABLE not in os.environ:  # Start again in the embedded server's private environment.
        with tempfile.TemporaryDirectory(prefix="foredraft-", dir="/tmp") as home:
            os.mkfifo(Path(home, head.LOG_PIPE))
            environment = loopback.private_environment(Path(home), "127.0.0.1")
            child = subprocess.Popen([sys.executable, *sys.argv], env=environment, start_new_session=True)
            try:
                sys.exit(child.wait())
            finally:
                head.kill_session(child.pid)
    head.start_ray()
    asyncio.run(measure(json.loads(arguments.traces.read_text()), arguments.repeats, arguments.timeline))


if __name__ == "__main__":
    main()
