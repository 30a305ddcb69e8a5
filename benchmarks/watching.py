"""A tiny server with a long context, and ways to see what a request costs it and its other users."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from foredraft.client import Client
from support import tiny, vocabularies
from support.server import Server

CONTEXT = 131_072
FRONTS, MODELS = ("ProxyActor", "ServeReplica"), ("TargetActor", "DrafterActor")


def long_context_server(folder: str, *flags: object) -> Server:
    model = tiny.model(max_position_embeddings=CONTEXT)
    pair = [tiny.save(model, f"{folder}/target"), tiny.save(tiny.blurred(model), f"{folder}/drafter")]
    Path(pair[0], "chat_template.jinja").write_text(vocabularies.TAGGED_TOOLS)
    return Server("--target", pair[0], "--drafter", pair[1], "--kv-cache-tokens", 4 * CONTEXT, *flags)


class SteadyStream:
    """One long stream, read by a process of its own so that nothing here can delay it."""

    def __init__(self, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._longest, self._last = context.Value("d", 0), context.Value("d", 0)
        self._reader = context.Process(target=_read_steadily, args=(address, self._longest, self._last), daemon=True)

    def __enter__(self) -> "SteadyStream":
        self._reader.start()
        while not self._last.value:
            time.sleep(0.05)
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.kill()
        self._reader.join()

    def take_longest_pause(self) -> float:
        """Since this was last called, a pause that still lasts included."""
        longest, self._longest.value = self._longest.value, 0
        return max(longest, time.monotonic() - self._last.value)


def _read_steadily(address: str, longest: Any, last: Any) -> None:
    with Client(address, retry_seconds=0) as client:
        while True:
            for number, _ in enumerate(client.stream("x", max_tokens=CONTEXT, ignore_eos=True)):
                now = time.monotonic()
                if number:  # Waiting for admission is no pause.
                    longest.value = max(longest.value, now - last.value)
                last.value = now


@contextmanager
def costs(server: Server, actors: tuple[str, ...]) -> Iterator[dict[str, float]]:
    """Fills in the CPU seconds that these actors took in the block, and how far their peak memory rose, in MB."""

    def totals() -> tuple[float, int]:
        return sum(sum(each.cpu_times()[:2]) for each in processes), sum(_kilobytes(p, "VmHWM") for p in processes)

    processes, found = [server.actor(name) for name in actors], {}
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # The peak starts again from the present size.
    seconds, peak = totals()
    yield found
    seconds_after, peak_after = totals()
    found |= {"seconds": seconds_after - seconds, "megabytes": (peak_after - peak) / 1024}


@contextmanager
def memory_capped(server: Server, spare_megabytes: int) -> Iterator[None]:
    """Let the proxy and the replica each allocate only so much more."""
    processes = [server.actor(name) for name in FRONTS]
    for process in processes:
        cap = (_kilobytes(process, "VmData") << 10) + (spare_megabytes << 20)
        process.rlimit(psutil.RLIMIT_DATA, (cap, psutil.RLIM_INFINITY))
    yield
    for process in processes:
        process.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))


def _kilobytes(process: psutil.Process, field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
