"""Time passes of the default target's shape in each quantised format, in turns with a plain read of memory.

The codes are random, which changes no timing.

PYTHONPATH=tests python benchmarks/quantized_passes.py [FORMAT ...]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import median

import torch
from passes import SHORT, memory_reader, one_pass, time_in_turns

from foredraft.cluster.config import DEFAULT_TARGET
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import Segment, pages_for
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.program.operations import Linear
from foredraft.models.program.program import Program
from foredraft.models.runner import forward
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.matrix import QuantizedMatrix
from support.quantized import FORMATS

ROWS = (1, 2, 4, 6, 8, 64)
DRAWN_ROWS = 512  # A matrix is these again and again, each copy in memory of its own.


def in_format(program: Program, name: str) -> tuple[Program, int]:
    """The program with random matrices, and the bytes that a file would have of them."""
    draw, file_bytes = cache(lambda inputs: FORMATS[name](DRAWN_ROWS, inputs)), 0

    def substitute(op, inputs):
        nonlocal file_bytes
        if not isinstance(op, Linear):
            return [replace(op, inputs=inputs)]
        matrix = draw(op.inputs[0].width)
        file_bytes += op.width * row_bytes(matrix)
        return [replace(op, inputs=inputs, matrices=(matrix,) * (op.width // DRAWN_ROWS))]

    return program.rewrite(substitute), file_bytes


def row_bytes(matrix: QuantizedMatrix) -> int:
    """With small factors in whole bytes. GGUF's K types and zero points take up to 3% less."""
    row = matrix.rows(range(1)).read()
    factors = {factor.values.data_ptr(): factor.values.nbytes for factor in (*row.scales, *row.offsets)}
    return matrix.inputs * row.codebook.bits // 8 + sum(factors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    checkpoint = Checkpoint(DEFAULT_TARGET)
    original = build_program(read_config(checkpoint), checkpoint.tensors())

    print(f"{'median ms':14}", *(f"{rows:6}" for rows in ROWS), "  GB/s  1 row against reading it")
    with ThreadPoolExecutor(arguments.threads) as pool:
        read, read_bytes = memory_reader(pool, arguments.threads)
        for name in arguments.formats:
            program, file_bytes = in_format(original, name)
            runner = CpuRunner(program, arguments.threads, float16_cache=True)
            runner.reserve(pages_for(SHORT + max(ROWS)))
            forward(runner, [Segment([7] * SHORT, 0, range(pages_for(SHORT)), 0)])
            cases = {"read": read} | {rows: one_pass(runner, rows, SHORT) for rows in ROWS}
            seconds = {case: median(times) for case, times in time_in_turns(cases, arguments.repeats).items()}
            bandwidth = read_bytes / seconds["read"]
            floor = (file_bytes + pages_for(SHORT) * runner.page_bytes) / bandwidth
            times = (f"{seconds[rows] * 1e3:6.0f}" for rows in ROWS)
            print(f"{name:14}", *times, f"{bandwidth / 1e9:6.1f}  {seconds[1] / floor:.2f}", flush=True)


if __name__ == "__main__":
    main()
