"""What other kernels, dtypes and weights do to an honest reply's audit. The default tolerance rests on this.

python benchmarks/audit_tolerance.py PROMPTS.jsonl --target M --other M

The target writes a reply to each prompt with its invariant kernels. Each variant computes the logits at the same
positions and picks there, under several settings and seeds, and the audit's own code examines those picks.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from record_traces import generate
from transformers import AutoModelForCausalLM

from foredraft.cluster.api.verdicts import MAX_ROUNDING_ERROR
from foredraft.decoding.batch import pages_for, whole_text
from foredraft.decoding.output import Doubt
from foredraft.decoding.request import Exact, Request, Sampling
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.runner import Runner, forward
from foredraft.models.sampling.replay import examine
from foredraft.models.sampling.sampler import Sampler
from foredraft.text.tokenizer import Tokenizer

SETTINGS = {
    "greedy": Sampling(temperature=0),
    "T 1": Sampling(),
    "T 0.2, top-p 0.9": Sampling(temperature=0.2, top_p=0.9),
    "T 0.7, top-p 0.9": Sampling(temperature=0.7, top_p=0.9),
    "T 1, top-k 20": Sampling(top_k=20),
    "T 2, min-p 0.05": Sampling(temperature=2, min_p=0.05),
}


Model = Callable[[list[int]], np.ndarray]  # From a text to the logits after each of its tokens.


def of_runner(runner: Runner) -> Model:
    def run(tokens: list[int]) -> np.ndarray:
        runner.reserve(pages_for(len(tokens)))
        return forward(runner, [whole_text(tokens, len(tokens))])

    return run


def of_transformers(name: str, dtype: str) -> Model:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].float().numpy()


def logits(model: Model, requests: list[Request], texts: list[list[int]]) -> list[np.ndarray]:
    return [model(text[:-1])[len(request.prompt) - 1 :] for request, text in zip(requests, texts, strict=True)]


def variants(target: str, other: str) -> Iterator[tuple[str, Model]]:
    for dtype in ("float32", "float16", "bfloat16"):
        yield f"transformers, {dtype}", of_transformers(target, dtype)
    yield "8-bit weights", of_runner(load_drafter(target))
    yield other, of_runner(load_target(other).runner)


def doubts(sampling: Sampling, seeds: int, ours: np.ndarray, theirs: np.ndarray) -> Iterator[Doubt | None]:
    for seed in range(seeds if sampling.temperature else 1):
        for row, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            request = Request("", (row,), 1, replace(sampling, seed=seed))
            whole = replace(request, sampling=Sampling(seed, sampling.temperature))
            token = Sampler(request).process(their, request.prompt, ()).pick()
            yield examine(Sampler(whole).process(our, request.prompt, ()), request.sampling, Exact(), token)


def summary(found: list[Doubt | None]) -> str:
    doubted = [doubt for doubt in found if doubt]
    errors, margins = np.array([0, *(d.error for d in doubted)]), np.array([0, *(d.margin for d in doubted)])
    return (
        f"{len(found):6} picks, {len(doubted) / len(found):6.2%} differ; margins {np.isinf(margins).sum():3} infinite, "
        f"others up to {margins[np.isfinite(margins)].max():5.2f}; errors: mean {errors.sum() / len(found):.5f}, up to "
        f"{errors.max():.4f}, {(errors > MAX_ROUNDING_ERROR).sum() / len(found):.2%} past the tolerance"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with the same tokenizer")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()

    tokenizer, requests = Tokenizer.load(arguments.target), []
    for line in arguments.prompts.read_text().splitlines():
        prompt = tokenizer.encode_chat([{"role": "user", "content": json.loads(line)["turns"][0][:300]}])
        requests.append(Request("", tuple(prompt), arguments.tokens, Sampling(1, 0.8), end_tokens=tokenizer.eos_ids))
    runner = load_target(arguments.target).runner
    texts = generate(runner, requests)
    ours = np.concatenate(logits(of_runner(runner), requests, texts))
    for name, model in variants(arguments.target, arguments.other):
        theirs = np.concatenate(logits(model, requests, texts))
        found = {label: list(doubts(each, arguments.seeds, ours, theirs)) for label, each in SETTINGS.items()}
        found["all"] = [doubt for some in found.values() for doubt in some]
        print(name)
        for label, some in found.items():
            print(f"  {label:17} {summary(some)}", flush=True)


if __name__ == "__main__":
    main()
