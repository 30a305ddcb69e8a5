"""An emulation, not a measurement of any GPU: the real actors, protocol and controller on Ray, with runners that
replay recorded traces and take as long as a GPU would.

    python benchmarks/emulate_gpus.py traces.json --pass-ms 6 --step-ms 0.8 [--streams 1 8 64]
    python benchmarks/emulate_gpus.py traces.json --pass-ms 6 --step-ms 2.5 --d3d
    PYTHONPATH=tests python benchmarks/emulate_gpus.py traces.json --round-trip-ms 2

Alone, one request at a time goes to the engine, and rows are free. With --streams, that many clients call the real
gRPC front at once, and a pass grows dearer with its rows as on an H100. With --d3d the drafter fills blocks
(see emulated_blocks.py), and rows are never free. With --round-trip-ms the drafter is on another host, made of
namespaces as for `make test-hosts`. The delay is in whole milliseconds and the cable adds its own, so the round trip is
measured and printed.
"""

import argparse
import asyncio
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
from emulation import GROWTH_OF_1B, GROWTH_OF_8B, NO_GROWTH, Emulation, Pace, Trace, serve_replays, use_replays

from foredraft.client import AsyncClient
from foredraft.cluster import loopback
from foredraft.cluster.addresses import free_ports
from foredraft.cluster.config import Config
from foredraft.cluster.engine.engine import Engine
from foredraft.cluster.engine.launcher import RayLauncher
from foredraft.cluster.launch import head
from foredraft.decoding.request import Mode, Request, Sampling, Speculation

SERIAL_WINDOWS, SERIAL_WINDOWS_OF_D3D = (2, 3, 4, 5, 6), (7, 11, 15)
SERIAL_WINDOWS_OVER_A_LINK = (4, 5, 6, 8)  # A dearer wait is spread over more proposals.
SETTINGS: dict[str, Any] = {"target_threads": 1, "drafter_threads": 1}  # So each model counts as having a device.
TWO_HOSTS: dict[str, Any] = {"target_gpu_type": "target", "drafter_gpu_type": "drafter"}  # A type is a host's name.
ON_THE_HOST = "FOREDRAFT_EMULATION_HOST"  # Set to the address of the target's host, in the run that is there.
REPLIES_PER_STREAM, LEAST_REPLIES, REPLY_TOKENS = 6, 16, 128


def sides_for(arguments: argparse.Namespace) -> dict[str, Speculation]:
    windows: tuple[int, ...] = SERIAL_WINDOWS if arguments.round_trip_ms is None else SERIAL_WINDOWS_OVER_A_LINK
    if arguments.d3d:
        windows = SERIAL_WINDOWS_OF_D3D
    sides = {f"serial, {window}": Speculation(Mode.SERIAL, window) for window in windows}
    sides |= {"off": Speculation(Mode.OFF), f"pipelined, {windows[-1]}": Speculation(Mode.PIPELINED, windows[-1])}
    sides["default"] = Speculation()
    return {side: speculation for side, speculation in sides.items() if re.search(arguments.only, side)}


def emulation_for(traces: list[Trace], arguments: argparse.Namespace) -> Emulation:
    rows_cost = arguments.streams or arguments.d3d
    target_growth, drafter_growth = (GROWTH_OF_8B, GROWTH_OF_1B) if rows_cost else (NO_GROWTH, NO_GROWTH)
    paces = Pace(arguments.pass_ms / 1000, target_growth), Pace(arguments.step_ms / 1000, drafter_growth)
    return Emulation(traces, *paces, arguments.d3d)


async def one_at_a_time(temperatures: list[str], traces: list[Trace], arguments: argparse.Namespace) -> None:
    """`temperatures` has that of each trace."""
    use_replays(emulation_for(traces, arguments))
    config = Config(**SETTINGS, **({} if arguments.round_trip_ms is None else TWO_HOSTS))
    engine = Engine(config, RayLauncher(config))
    await engine.start()
    totals: dict[str, dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(4)))
    for number in [*range(len(traces))] * arguments.repeats:
        texts = set()
        for side, speculation in sides_for(arguments).items():
            request = Request(uuid.uuid4().hex, (number,), len(traces[number]), Sampling(temperature=0), speculation)
            deltas = [(time.perf_counter(), delta) async for delta in engine.generate([request])]
            text, stats = tuple(token.id for _, delta in deltas for token in delta.tokens), deltas[-1][1].stats
            texts.add(text)
            seconds, tokens = deltas[-1][0] - deltas[0][0], len(text) - len(deltas[0][1].tokens)
            totals[temperatures[number]][side] += (tokens, seconds, stats.target_passes - 1, stats.ready_windows)
        assert len(texts) == 1, "the texts differ"
    if arguments.timeline:
        arguments.timeline.write_text(json.dumps(await engine.timeline()))
    await engine.close()

    for temperature, sides in totals.items():
        serial = [tokens / seconds for side, (tokens, seconds, _, _) in sides.items() if side.startswith("serial")]
        best = max(serial, default=np.nan)
        print(f"emulation, traces at temperature {temperature}; the texts were identical")
        for side, (tokens, seconds, passes, ready) in sides.items():
            rate = tokens / seconds
            print(
                f"  {side:14} {rate:6.1f} tokens/s, {rate * arguments.pass_ms / 1000:.2f} for each "
                f"{arguments.pass_ms:g} ms, {rate / best:.2f} of the best serial, "
                f"{tokens / passes:.2f} tokens a pass, {ready / passes:.0%} ready"
            )


async def through_the_front(address: str, streams: int, repeats: int) -> None:
    async def read(mode: str, prompts: Iterator[int]) -> None:
        """One of the clients, which share the prompts, so that all are busy until near the end."""
        options = {"temperature": 0, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "mode": mode}
        for prompt in prompts:
            stream = client.stream([prompt], cache_salt=uuid.uuid4().hex, **options)
            texts[prompt].add(tuple([token async for reply in stream for token in reply.token_ids]))

    seconds, texts, replies = defaultdict(float), defaultdict(set), max(streams * REPLIES_PER_STREAM, LEAST_REPLIES)
    async with AsyncClient(address, retry_seconds=0) as client:
        for mode in ["off", "auto"] * repeats:
            began, prompts = time.perf_counter(), iter(range(replies))
            await asyncio.gather(*(read(mode, prompts) for _ in range(streams)))
            seconds[mode] += time.perf_counter() - began
    assert all(len(each) == 1 for each in texts.values()), "the texts differ"
    off, default = (replies * REPLY_TOKENS * repeats / seconds[mode] for mode in ("off", "auto"))
    print(f"  {streams:3} streams: off {off:.0f} tokens/s, default {default:.0f} tokens/s, {default / off:.2f}×")


def many_streams(traces: list[Trace], arguments: argparse.Namespace) -> None:
    grpc_port, http_port = free_ports(2)
    serve_replays(emulation_for(traces, arguments), Config(grpc_port=grpc_port, http_port=http_port, **SETTINGS))
    print("emulation through the gRPC front, with the traces of both temperatures; the texts must be identical")
    for streams in arguments.streams:
        asyncio.run(through_the_front(f"127.0.0.1:{grpc_port}", streams, arguments.repeats))


def rerun_privately() -> int:
    """Run this script again in an embedded server's environment, and return its exit status."""
    with tempfile.TemporaryDirectory(prefix="foredraft-", dir="/tmp") as home:
        os.mkfifo(Path(home, head.LOG_PIPE))
        environment = loopback.private_environment(Path(home), "127.0.0.1")
        child = subprocess.Popen([sys.executable, *sys.argv], env=environment, start_new_session=True)
        try:
            return child.wait()
        finally:
            head.kill_session(child.pid)


def rerun_across_hosts(round_trip_ms: float) -> int:
    """Run this script again on the target's host of a cluster, and return its exit status."""
    from support import network
    from support.hosts import Hosts

    if not network.is_isolated():
        network.rerun_isolated([sys.executable, *sys.argv])
    with Hosts(shared=["/tmp"]) as hosts:  # The traces and the timeline may be there.
        target = hosts.add_node("target", gpu_type="target").host
        drafter = hosts.add_node("drafter", gpu_type="drafter", round_trip_ms=round_trip_ms).host
        print(f"the round trip to the drafter's host is {hosts.network.round_trip_ms(drafter):.2f} ms", flush=True)
        command = [*target.prefix, "env", f"--chdir={Path.cwd()}", sys.executable, *sys.argv]
        environment = hosts.environment | {"RAY_ADDRESS": hosts.address, ON_THE_HOST: target.address}
        return subprocess.run(command, env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, help="from record_traces.py")
    parser.add_argument("--pass-ms", type=float, default=18, help="of the target, from the host's call to its answer")
    parser.add_argument("--step-ms", type=float, default=1.5, help="the same of the drafter")
    parser.add_argument("--d3d", action="store_true", help="replay the traces as the slots of D3D's blocks")
    apart = parser.add_mutually_exclusive_group()
    apart.add_argument("--streams", type=int, nargs="+")
    apart.add_argument("--round-trip-ms", type=float, help="between the target's host and the drafter's")
    parser.add_argument("--only", default="", help="run only the sides whose name matches this regex")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--timeline", type=Path)
    arguments = parser.parse_args()
    if address := os.environ.get(ON_THE_HOST):
        ray.init(os.environ["RAY_ADDRESS"], _node_ip_address=address, log_to_driver=False, logging_level=logging.ERROR)
    elif arguments.round_trip_ms is not None:
        sys.exit(rerun_across_hosts(arguments.round_trip_ms))
    elif loopback.is_embedded():
        head.start_ray()
    else:
        sys.exit(rerun_privately())

    recorded = json.loads(arguments.traces.read_text())
    traces = [trace for group in recorded.values() for trace in group]
    logging.getLogger("ray.serve.foredraft").setLevel(logging.WARNING)  # It has a line for each request.
    if arguments.streams:
        many_streams(traces, arguments)
    else:
        asyncio.run(one_at_a_time([name for name, group in recorded.items() for _ in group], traces, arguments))


if __name__ == "__main__":
    main()
