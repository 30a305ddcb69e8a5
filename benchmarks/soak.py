"""A tiny model's server under three kinds of wear.

PYTHONPATH=tests python benchmarks/soak.py [mixed] [abandoned] [nuisances]

mixed:      requests of all kinds from many clients on both fronts, a third of them cancelled at random moments
abandoned:  500 long streams that are cancelled or time out, half with a reader that is behind
nuisances:  watches, half-sent bodies, huge requests and replies, and a refusal past each limit, beside a steady stream
"""

import argparse
import asyncio
import json
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import mixed_traffic
import nuisances
from watching import FRONTS, SteadyStream, costs, long_context_server, memory_capped

from support import tiny
from support.server import Server

EMPTY = {"open_requests": 0, "running": 0, "queued": 0, "target_pages_used": 0, "drafter_pages_used": 0}


def mixed(folder: str, arguments: argparse.Namespace) -> None:
    target, drafter = tiny.save(tiny.model(), f"{folder}/t"), tiny.save(tiny.blurred(tiny.model()), f"{folder}/d")
    # Too little KV for all clients, so that requests queue and are preempted.
    with Server("--target", target, "--drafter", drafter, "--kv-cache-tokens", 4096) as server:
        traffic = mixed_traffic.run(server, 60 * arguments.minutes, arguments.clients, arguments.fault_seconds)
        counts = asyncio.run(traffic)
        print(dict(counts))
        server.wait_for_load(**EMPTY)
        load, said = server.client.info().load, server.output
    print(f"pages and slots are back to zero; restarts: {load.target_restarts + load.drafter_restarts}")
    if counts["wrong"] or counts["hung"] or counts["failed"]:
        raise SystemExit(f"the soak failed. The server said:\n{said}")


def abandoned(folder: str, arguments: argparse.Namespace) -> None:
    """No stream could end by itself in the time, so one that ran on would show as a late pass in the timeline."""
    timeline = Path(folder, "timeline.json")
    with long_context_server(folder, "--timeline", timeline, "--drain-seconds", 1) as server:
        ways, last_left = asyncio.run(nuisances.abandon_streams(server, 500))
        time.sleep(3)
        load = server.client.info().load
        server.signal_group(signal.SIGTERM)
        server.wait()
    steps = [event for event in json.loads(timeline.read_text())["traceEvents"] if event["ph"] == "X"]
    lag = max(step["ts"] + step["dur"] for step in steps) / 1e6 - last_left
    left_over = {name: count for name in EMPTY if (count := getattr(load, name))}
    print(f"{dict(ways)}: the last step of either model ended {lag:.2f} s after the last; left over: {left_over}")
    if lag > 1 or left_over:
        raise SystemExit("work went on that nobody wanted")


def beside_a_steady_stream(folder: str, arguments: argparse.Namespace) -> None:
    def run(deeds: dict[str, Any]) -> None:
        for name, prepare in deeds.items():
            if not re.search(arguments.only, name):
                continue
            deed = prepare()
            with costs(server, FRONTS) as cost:
                steady.take_longest_pause()
                start = time.monotonic()
                outcome = deed(server)
                seconds = time.monotonic() - start
                time.sleep(0.3)
                pause = steady.take_longest_pause()
            print(f"| {name} | {seconds:.2f} | {pause:.2f} | {cost['megabytes']:.0f} | {outcome} |", flush=True)

    print("| request | seconds | longest pause | the fronts' MB | outcome |\n" + "|---" * 5 + "|")
    with long_context_server(folder) as server:
        with SteadyStream(server.grpc_address) as steady:
            with memory_capped(server, spare_megabytes=256):
                run(nuisances.refused())
            run(nuisances.legal())
        server.wait_for_load(**EMPTY)


PARTS = {"mixed": mixed, "abandoned": abandoned, "nuisances": beside_a_steady_stream}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=2, help="of the mixed part")
    parser.add_argument("--fault-seconds", type=float, help="suspend or kill a model this often in the mixed part")
    parser.add_argument("--clients", type=int, default=64, help="of the mixed part")
    parser.add_argument("--only", default="", help="run only the nuisances whose name matches this regex")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](folder, arguments)


if __name__ == "__main__":
    main()
