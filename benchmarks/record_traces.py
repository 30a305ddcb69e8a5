"""Record how a drafter ranks a target's tokens, for `emulate_gpus.py` to replay.

python benchmarks/record_traces.py PROMPTS.jsonl traces.json
"""

import argparse
import json
from pathlib import Path

from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.request import Request, Sampling
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.runner import Runner, forward
from foredraft.models.sampling.propose import CHILDREN
from foredraft.models.sampling.sampler import Sampler
from foredraft.text.tokenizer import Tokenizer


def generate(target: Runner, requests: list[Request]) -> list[list[int]]:
    span = pages_for(max(request.max_length for request in requests))
    target.reserve(span * len(requests))
    texts, samplers = [list(request.prompt) for request in requests], [Sampler(request) for request in requests]
    starts = dict.fromkeys(range(len(requests)), 0)
    while starts:
        segments = [Segment(texts[i][start:], start, range(i * span, (i + 1) * span), 1) for i, start in starts.items()]
        for i, raw in zip(list(starts), forward(target, segments), strict=True):
            starts[i] = len(texts[i])
            texts[i].append(samplers[i].process(raw, texts[i], ()).pick())
            if texts[i][-1] in requests[i].end_tokens or len(texts[i]) == requests[i].max_length:
                del starts[i]
    return texts


def rank(drafter: Runner, request: Request, text: list[int]) -> list[tuple[int, list[float]]]:
    """For each output token: its rank among the drafter's top tokens, or -1, and their scores."""
    drafter.reserve(pages_for(len(text)))
    rows = forward(drafter, [Segment(text[:-1], 0, range(pages_for(len(text))), len(text) - len(request.prompt))])
    sampler, trace = Sampler(request), []
    for position, raw in enumerate(rows, len(request.prompt)):
        tokens, scores = sampler.process(raw, text[:position], ()).top_tokens(CHILDREN)
        trace.append((tokens.index(text[position]) if text[position] in tokens else -1, scores))
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()

    tokenizer = Tokenizer.load(DEFAULT_TARGET)
    turns = [json.loads(line)["turns"][0] for line in arguments.prompts.read_text().splitlines()]
    prompts = [tuple(tokenizer.encode_chat([{"role": "user", "content": turn}], ())) for turn in turns]
    target = load_target(DEFAULT_TARGET, threads=usable_cores()).runner
    drafter = load_drafter(DEFAULT_DRAFTER, threads=usable_cores())
    traces = {}
    for temperature in (0, 1):
        requests = [
            Request(str(seed), prompt, arguments.max_tokens, Sampling(seed, temperature), end_tokens=tokenizer.eos_ids)
            for seed, prompt in enumerate(prompts)
        ]
        traces[temperature] = [rank(drafter, *pair) for pair in zip(requests, generate(target, requests), strict=True)]
        ranks = [place for trace in traces[temperature] for place, _ in trace]
        shares = [round(sum(0 <= place < top for place in ranks) / len(ranks), 3) for top in (1, 2, 4, 8)]
        print(f"temperature {temperature}: {len(ranks)} tokens, in the drafter's top 1, 2, 4, 8: {shares}")
    arguments.out.write_text(json.dumps(traces))


if __name__ == "__main__":
    main()
