"""Time a step on a GPU, against the memory's floor and against stock transformers, on random weights of real shapes.

    python benchmarks/gpu_steps.py [--shapes llama-8b llama-1b] [--steps 1x5@1000 32x4@1000] [--format Q4_K_M]

The step 32x4@1000 has 32 requests, each of which runs 4 rows after 1,000 cached tokens and samples them all. It is
timed from the host's call to its answer, with the sides taking turns. The floor is the bytes that it must read, over
the speed of a copy on this card. Stock transformers only takes the argmax.

With a format, our kernels read packed weights, and the floor is that of their bytes. The other two sides keep 16 bits.
"""

import argparse
import gc
import inspect
import re
import statistics
import time
from itertools import repeat
from typing import NamedTuple

import torch
from gpu_formats import MIXES, quantized_program
from gpu_shapes import SHAPES, program_of, random_model

from foredraft.decoding.batch import Segment, pages_for
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.program.operations import Linear
from foredraft.models.runner import Batch, RowSampling
from foredraft.models.selfcheck import probe_tokens

SAMPLING = RowSampling(key=1, temperature=0.7, top_k=50, top_p=0.9, min_p=0)
STEPS = ["1x5@1000", "1x1@1000", "1x16@1000", "1x64@1000", "1x256@1000", "1x5@8000", "32x4@1000"]


class Step(NamedTuple):
    requests: int
    rows: int
    context: int

    @classmethod
    def parse(cls, text):
        return cls(*map(int, re.split("[x@]", text)))

    @property
    def pages(self):
        """Of each request."""
        return pages_for(self.context + self.rows)


def median_seconds(sides, repeats):
    """Each side's, after one call to warm up. A side must wait for the device."""
    samples = [[] for _ in sides]
    for _ in range(1 + repeats):
        for side, own in zip(sides, samples, strict=True):
            start = time.perf_counter()
            side()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in samples]


def bandwidth(device, repeats):
    """Bytes a second, read and written."""
    source, target = torch.rand((2, 2**30 if device == "cuda" else 2**18), device=device)
    (seconds,) = median_seconds([lambda: target.copy_(source)[0].item()], repeats)
    return 2 * source.nbytes / seconds


def bytes_read(program, step):
    def row_bytes(matrix):
        (stack,) = Placement(torch.device("cpu")).stacks([matrix.rows(range(1))])
        return stack.values.nbytes

    matrices = [matrix for op in program.operations if isinstance(op, Linear) for matrix in op.matrices]
    cached = program.page_bytes * step.requests * pages_for(step.context)
    return sum(matrix.outputs * row_bytes(matrix) for matrix in matrices) + cached


def prepare_ours(runner, tokens, step):
    tables = [range(request * step.pages, (request + 1) * step.pages) for request in range(step.requests)]
    runner.run(Batch([Segment(tokens[: step.context], 0, pages, 0) for pages in tables]))
    segments = [Segment(tokens[step.context :], step.context, pages, step.rows) for pages in tables]
    return lambda: runner.run(Batch(segments, repeat(SAMPLING)))


def prepare_transformers(model, tokens, step):
    ids = torch.tensor([tokens], device=model.device)
    # transformers has renamed it since 5.17.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = model(ids[:, : step.context], logits_to_keep=1)[name]
    cache.batch_repeat_interleave(step.requests)

    def run():
        model(ids[:, step.context :].expand(step.requests, -1), **{name: cache}).logits.argmax(-1).tolist()
        cache.crop(-step.rows)

    return run


@torch.no_grad()
def time_shape(shape, speed, options):
    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    model = random_model(
        shape, options.device, torch.bfloat16 if options.device == "cuda" else torch.float16, **changes
    )
    dense = program_of(model)
    program = quantized_program(model, options.format) if options.format else dense
    runners = [GpuRunner(program, options.device), GpuRunner(dense, options.device, vendor=True)]
    for runner in runners:
        runner.reserve(max(step.requests * step.pages for step in options.steps))
    for step in options.steps:
        tokens = probe_tokens(program.shape.vocab_size, step.context + step.rows)
        sides = [*(prepare_ours(runner, tokens, step) for runner in runners), prepare_transformers(model, tokens, step)]
        floor, (ours, *others) = bytes_read(program, step) / speed, median_seconds(sides, options.repeats)
        figures = [1e3 * floor, 1e3 * ours, ours / floor, *(1e3 * other for other in others)]
        print("|", " | ".join([shape, *map(str, step), *(f"{figure:.2f}" for figure in figures)]), "|", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # transformers cannot roll a full sliding window back, so Gemma is left out.
    shapes = [name for name, shape in SHAPES.items() if "sliding_window" not in shape]
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=["llama-8b", "llama-1b"])
    parser.add_argument("--layers", type=int, help="fewer layers: the card must hold the weights three times")
    parser.add_argument("--steps", nargs="+", type=Step.parse, default=list(map(Step.parse, STEPS)))
    parser.add_argument("--format", choices=MIXES, help="quantised weights, for our kernels")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs TRITON_INTERPRET=1")
    options = parser.parse_args(arguments)

    speed = bandwidth(options.device, options.repeats)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "The interpreter"
    print(f"{card}: a copy moves {speed / 1e9:.0f} GB/s. Our weights are {options.format or 'dense'}.\n")
    print("| shape | requests | rows | context | floor, ms | ours, ms | × floor | vendor kernels | transformers |")
    print("|---" * 9 + "|")
    for shape in options.shapes:
        try:
            time_shape(shape, speed, options)
        except torch.OutOfMemoryError:
            print(f"| {shape} | does not fit this card: try --layers |", flush=True)
        gc.collect()  # A runner and its graphs refer to each other.


if __name__ == "__main__":
    main()
