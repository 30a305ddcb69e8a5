"""Time single passes of the default models, with no server around them, against what the hardware allows.

python benchmarks/passes.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import Segment, pages_for
from foredraft.models.backends.cpu.packing import allocate
from foredraft.models.jit import kernel
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.runner import Runner, forward
from foredraft.models.weights.checkpoint import Checkpoint

SHORT, LONG = 128, 4096


@kernel
def read_streams(words: np.ndarray) -> int:
    """Four streams a thread, which memory serves faster than one."""
    total, (a, b, c, d) = 0, (words[0], words[1], words[2], words[3])
    for i in range(a.size):
        total += a[i] ^ b[i] ^ c[i] ^ d[i]
    return total


def memory_reader(pool: ThreadPoolExecutor, threads: int) -> tuple[Callable[[], object], int]:
    """What reads 2 GiB on all threads, and exactly how many bytes that is."""
    words = allocate((threads, 4, (2 << 30) // threads // 32 + 520), np.int64)
    words[:] = 1
    return lambda: list(pool.map(read_streams, words)), words.nbytes


def time_in_turns(cases: dict[Any, Callable[[], object]], repeats: int) -> dict[Any, list[float]]:
    samples: dict[Any, list[float]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, run in cases.items():
            start = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - start)
    return samples


def one_pass(runner: Runner, rows: int, context: int) -> Callable[[], object]:
    return partial(forward, runner, [Segment([7] * rows, context, range(pages_for(context + rows)), min(rows, 16))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--kernels", default="invariant")
    arguments = parser.parse_args()
    threads = arguments.threads

    target, drafter = (
        load_target(DEFAULT_TARGET, threads=threads, kernels=arguments.kernels).runner,
        load_drafter(DEFAULT_DRAFTER, threads=threads),
    )
    weight_bytes = (Checkpoint(DEFAULT_TARGET).folder / "model.safetensors").stat().st_size
    for runner, context in ((target, LONG), (drafter, SHORT)):
        runner.reserve(pages_for(context) + 4)
        forward(runner, [Segment(range(16), 0, [0], 0)])
        # Untouched memory would all be read from one page of zeros.
        forward(runner, [Segment([7], 15, [page], 0, fork=0) for page in range(1, pages_for(context) + 4)])

    with ThreadPoolExecutor(threads) as pool:
        read, read_bytes = memory_reader(pool, threads)
        cases = {"read 2 GiB": read}
        cases |= {f"target, {rows} rows": one_pass(target, rows, SHORT) for rows in (1, 2, 3, 4, 5, 6, 8, 16, 64)}
        cases |= {f"target, 1 row after {LONG}": one_pass(target, 1, LONG)}
        cases |= {f"drafter, {rows} rows": one_pass(drafter, rows, SHORT) for rows in (1, 2, 4, 8, 64)}
        samples = time_in_turns(cases, arguments.repeats)

    seconds = {name: statistics.median(values) for name, values in samples.items()}
    for name, values in samples.items():
        print(f"{name:28} {seconds[name] * 1e3:8.1f} ms (fastest {min(values) * 1e3:.1f})")
    bandwidth = read_bytes / seconds["read 2 GiB"]
    print(f"5 rows cost {seconds['target, 5 rows'] / seconds['target, 1 rows']:.2f} times 1 row")
    print(f"memory gives {bandwidth / 1e9:.1f} GB/s")
    for name, context in (("target, 1 rows", SHORT), (f"target, 1 row after {LONG}", LONG)):
        floor = (weight_bytes + pages_for(context) * target.page_bytes) / bandwidth
        print(f"{name}: {seconds[name] / floor:.2f} times the time to read the weights and the KV once")


if __name__ == "__main__":
    main()
