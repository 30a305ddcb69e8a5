"""Time a step on a GPU, against the memory's floor and against stock transformers, on random weights of real shapes.

    python benchmarks/gpu_steps.py [--shapes llama-1b llama-8b] [--rows 1 5 16 64] [--context 1000]

A step runs `rows` tokens after `context` cached ones and samples each, from the host's call to its answer. The floor
is the bytes that it must read, over the speed of a copy on this card. Stock transformers only takes the argmax.
"""

import argparse
import statistics
import time
from itertools import repeat

import torch
from gpu_shapes import SHAPES, random_model

from foredraft.decoding.batch import Segment, pages_for
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.families import Shape
from foredraft.models.runner import Draw

DRAW = Draw(key=1, temperature=0.7, top_k=50, top_p=0.9, min_p=0)


def seconds(work, options):
    """The median, after one call to warm up. `work` must wait for the device."""
    samples = []
    for _ in range(1 + options.repeats):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def bandwidth(options):
    """Bytes a second, read and written."""
    source, target = torch.zeros(
        (2, 2**32 if options.device == "cuda" else 2**20), dtype=torch.uint8, device=options.device
    )
    return 2 * len(source) / seconds(lambda: target.copy_(source)[0].item(), options)


def bytes_read(model, context):
    embedding = model.get_input_embeddings().weight
    values = sum(p.numel() for p in model.parameters() if p is not embedding or p is model.lm_head.weight)
    return (values + Shape.of(model.config).values_per_page * pages_for(context)) * model.dtype.itemsize


def time_ours(model, options, **settings):
    runner, context = GpuRunner(model, options.device, **settings), options.context
    tokens = [index % runner.shape.vocab_size for index in range(context + max(options.rows))]
    pages = list(range(pages_for(len(tokens))))
    runner.reserve(len(pages))
    runner.forward([Segment(tokens[:context], 0, pages, 0)])
    steps = [[Segment(tokens[context : context + rows], context, pages, rows)] for rows in options.rows]
    return [seconds(lambda step=step: runner.rank(step, repeat(DRAW)), options) for step in steps]


@torch.no_grad()
def time_transformers(model, options):
    tokens = torch.arange(options.context + max(options.rows), device=options.device)[None] % model.config.vocab_size
    cache = model(tokens[:, : options.context], logits_to_keep=1).past_key_values

    def step(rows):
        model(tokens[:, options.context :][:, :rows], past_key_values=cache).logits.argmax(-1).tolist()
        cache.crop(-rows)

    return [seconds(lambda rows=rows: step(rows), options) for rows in options.rows]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # transformers cannot roll a full sliding window back, so Gemma is left out.
    shapes = [name for name, shape in SHAPES.items() if "sliding_window" not in shape]
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=["llama-1b", "llama-8b"])
    parser.add_argument("--layers", type=int, help="fewer layers: the card must hold the weights twice")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 5, 16, 64, 256])
    parser.add_argument("--context", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs TRITON_INTERPRET=1")
    options = parser.parse_args(arguments)

    on_card, speed = options.device == "cuda", bandwidth(options)
    print(f"{torch.cuda.get_device_name() if on_card else 'The interpreter'}: a copy moves {speed / 1e9:.0f} GB/s\n")
    print("| shape | rows | floor, ms | ours, ms | × floor | without graphs | vendor kernels | transformers |")
    print("|---" * 8 + "|")
    for shape in options.shapes:
        changes = {"num_hidden_layers": options.layers} if options.layers else {}
        model = random_model(shape, options.device, torch.bfloat16 if on_card else torch.float16, **changes)
        floor = bytes_read(model, options.context) / speed
        columns = [time_ours(model, options, **settings) for settings in ({}, {"use_graphs": False}, {"vendor": True})]
        for rows, ours, *others in zip(options.rows, *columns, time_transformers(model, options), strict=True):
            cells = [1e3 * floor, 1e3 * ours, ours / floor, *(1e3 * other for other in others)]
            print(f"| {shape} | {rows} | " + " | ".join(f"{cell:.2f}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    main()
