"""Time CPU passes of a model with experts or recurrent layers, as a verify window makes them.

    python benchmarks/layer_passes.py                   # Qwen3.5-2B's shape, with random weights
    python benchmarks/layer_passes.py --target M

A pass of n rows replays n - 1 accepted drafts, and logs as many new ones. Its tokens differ, and so do their experts.
"""

import argparse
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from gpu_shapes import random_model
from passes import SHORT, memory_reader, time_in_turns

from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import Segment, StateSizes, StateUse, pages_for, whole_text
from foredraft.decoding.request import Request, Sampling
from foredraft.models.loading import load_target
from foredraft.models.runner import Runner, forward
from foredraft.models.sampling.sampler import Sampler
from foredraft.tools.engine import LocalEngine

ROWS = (1, 2, 3, 5, 8, 64)
QWEN_2B = {"num_hidden_layers": 24, "layer_types": ([*["linear_attention"] * 3, "full_attention"]) * 6}
_random = random.Random(0)


def some_tokens(runner: Runner, count: int) -> list[int]:
    return _random.choices(range(runner.shape.vocab_size), k=count)


def window_pass(runner: Runner, rows: int) -> None:
    drafts = rows - 1
    state = StateUse(0, range(drafts), 0, SHORT + 1, range(drafts, 2 * drafts))
    forward(
        runner, [Segment(some_tokens(runner, rows), SHORT, range(pages_for(SHORT + rows)), min(rows, 8), None, state)]
    )


def two_turns(runner: Runner, prompt: int = 300, reply: int = 40, question: int = 30) -> None:
    engine, text = LocalEngine(runner, pages=64, max_running=3), some_tokens(runner, prompt)
    for turn in ("first", "second"):
        request = Request(turn, tuple(text), reply, Sampling(temperature=0))
        engine.submit(request, Sampler(request))
        while engine.busy:
            for _, delta in engine.step():
                text += [token.id for token in delta.tokens]
        computed = len(request.prompt) - delta.stats.cached_tokens
        print(f"the {turn} turn computed {computed} of its prompt's {len(request.prompt)} tokens")
        text += some_tokens(runner, question)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.target:
            random_model("qwen3.5-2b", "cpu", tie_word_embeddings=True, **QWEN_2B).save_pretrained(folder)
        target = load_target(options.target or folder, threads=options.threads, quantization=options.quantization)
    runner = target.runner
    print("kernels {}; a slot has {:,} bytes, and an entry {:,}".format(runner.kernels, *runner.state_bytes))

    runner.reserve(pages_for(SHORT + max(ROWS)), StateSizes(slots=1, entries=2 * max(ROWS)))
    forward(runner, [whole_text(some_tokens(runner, SHORT), 0)])
    with ThreadPoolExecutor(options.threads) as pool:
        read, read_bytes = memory_reader(pool, options.threads)
        cases = {rows: lambda rows=rows: window_pass(runner, rows) for rows in ROWS}
        samples = time_in_turns({"read": read} | cases, options.repeats)
    seconds = {name: statistics.median(values) for name, values in samples.items()}
    print(f"memory gives {read_bytes / seconds['read'] / 1e9:.1f} GB/s")
    for rows in ROWS:
        print(f"{rows:3} rows {seconds[rows] * 1e3:8.1f} ms, {seconds[rows] / seconds[1]:.2f} times one row")
    two_turns(runner)


if __name__ == "__main__":
    main()
