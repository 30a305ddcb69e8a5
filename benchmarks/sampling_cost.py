"""What a token costs under each mix of sampling options, against a greedy one, through a real server.

The model is tiny, so that sampling is as large a share as it can be, but it has Qwen's 152,000 tokens and peaked
logits. It also drafts for itself. Each reply follows a greedy one in the same mode, and the ratio is the median over
these pairs. It is given for the time on the clock, and for the CPU time of the two actors.

PYTHONPATH=tests python benchmarks/sampling_cost.py
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from support import tiny
from support.server import Server

VOCAB_SIZE = 152_000
LOGIT_SPREAD = 6  # The standard deviation of a row. The likeliest token then has about half of the probability.

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}
BIASES = {"logit_bias": dict.fromkeys(random.Random(0).sample(range(VOCAB_SIZE), 4096), -3.0)}
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
MIXES: dict[str, dict[str, Any]] = {
    "temperature 1": {},
    "Qwen's defaults": QWEN,
    "Gemma's defaults": {"top_k": 64, "top_p": 0.95},
    "top_p 0.95": {"top_p": 0.95},
    "top_p 0.95, temperature 2": {"top_p": 0.95, "temperature": 2},
    "min_p 0.05": {"min_p": 0.05},
    "top_k 100,000": {"top_k": 100_000},
    "top_k 100,000, top_p 0.9": {"top_k": 100_000, "top_p": 0.9},
    "penalties, 4,096 biases, min_tokens": PENALTIES | BIASES | {"min_tokens": 50},
    "greedy, 20 logprobs": {"temperature": 0, "logprobs": 20},
    "Qwen's defaults, 20 logprobs": QWEN | {"logprobs": 20},
    "all of these": QWEN | PENALTIES | BIASES | {"top_k": 100_000, "min_p": 0.01, "min_tokens": 50, "logprobs": 20},
}
RULES: dict[str, dict[str, Any]] = {
    "rule rejection": {"rule": "rejection"},
    "rule rejection, Qwen's defaults": QWEN | {"rule": "rejection"},
    "rule top_k 1,024": {"rule": "top_k", "k": 1024},
    "rule margin 1": {"rule": "margin", "delta": 1.0},
}


def save_model(folder: str) -> str:
    """Write the model with a tokenizer of its size, and say how peaked its logits are."""
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model, text = tiny.model(vocab_size=VOCAB_SIZE, **shape), list(range(2, 66))
    with torch.no_grad():
        model.lm_head.weight *= LOGIT_SPREAD / tiny.logits(model, text).std()
    highest = torch.from_numpy(tiny.logits(model, text)).softmax(1).amax(1)
    print(f"the likeliest token's probability has a median of {highest.median():.2f}")
    tiny.save(model, folder)
    path = Path(folder, "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"w{token}": token for token in range(len(vocabulary), VOCAB_SIZE)}
    path.write_text(json.dumps(tokenizer))
    return folder


def compare(server: Server, mode: str, mixes: dict[str, dict[str, Any]], tokens: int, pairs: int) -> None:
    actors = [server.actor("TargetActor"), server.actor("DrafterActor")]

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(sum(actor.cpu_times()[:2]) for actor in actors)])

    def cost(options: dict[str, Any], seed: int) -> np.ndarray:
        """Milliseconds for a token, by each clock."""
        prompt, start = random.Random(seed).choices(range(2, VOCAB_SIZE), k=32), clocks()
        reply = server.client.generate(prompt, **options, mode=mode, seed=seed, max_tokens=tokens, ignore_eos=True)
        return (clocks() - start) * 1000 / len(reply.token_ids)

    print(f"\n{f'mode {mode}':40}{'greedy, ms':>12}{'mix, ms':>10}{'ratio':>8}{'in CPU time':>13}")
    for name, options in mixes.items():
        costs = [(cost({"temperature": 0}, seed), cost(options, seed)) for seed in range(pairs)]
        greedy, mix = (median(pair[side][0] for pair in costs) for side in (0, 1))
        ratio, cpu_ratio = np.median([mixed / plain for plain, mixed in costs], axis=0)
        print(f"{name:40}{greedy:12.2f}{mix:10.2f}{ratio:8.2f}{cpu_ratio:13.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    parser.add_argument("--pairs", type=int, default=5, help="of replies, for each mix")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(folder)
        with Server("--target", model, "--drafter", model) as server:
            server.client.generate([2], mode="serial", max_tokens=50)
            compare(server, "off", MIXES, arguments.tokens, arguments.pairs)
            compare(server, "serial", MIXES | RULES, arguments.tokens, arguments.pairs)


if __name__ == "__main__":
    main()
