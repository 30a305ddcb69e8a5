"""Check on a running server that speculation changes no token, and that greedy text is stock transformers' own.

python benchmarks/identity.py PROMPTS.jsonl
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from foredraft.client import Client, Reply
from foredraft.tools.prompts import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--server", default="127.0.0.1:9000")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--near-tie", type=float, default=1e-3, help="how far below its best a greedy token may be")
    arguments = parser.parse_args()
    client = Client(arguments.server)
    prompts = [client.tokenize([{"role": "user", "content": p.text}]) for p in read_prompts(arguments.prompts)]

    def ask(temperature: float, mode: str, at_once: int, logprobs: int | None) -> list[Reply]:
        options = {"temperature": temperature, "mode": mode, "max_tokens": arguments.max_tokens, "logprobs": logprobs}
        with ThreadPoolExecutor(at_once) as pool:
            return list(
                pool.map(lambda seed: client.generate(prompts[seed], seed=seed, **options), range(len(prompts)))
            )

    differing, references = 0, {}
    for temperature in (0, 0.7, 1):
        for mode in ("off", "serial", "pipelined", "auto"):
            # A GPU samples a row itself only if no logprobs are wanted.
            for at_once, logprobs in product((1, len(prompts)), (0, None)):
                replies = ask(temperature, mode, at_once, logprobs)
                pairs = zip(replies, references.setdefault(temperature, replies), strict=True)
                same = sum(
                    a.token_ids == b.token_ids and (logprobs is None or a.logprobs == b.logprobs) for a, b in pairs
                )
                differing += len(replies) - same
                accepted = sum(reply.speculation.accepted_tokens for reply in replies)
                tokens = sum(len(reply.token_ids) for reply in replies)
                setting = f"temperature {temperature}, {mode}, {at_once} at once, logprobs {logprobs}"
                print(f"{setting}: {same} of {len(replies)} equal, {accepted}/{tokens} accepted")

    stock = AutoModelForCausalLM.from_pretrained(client.info().target, dtype=torch.float32)
    margins = []  # How far below transformers' best logit each of our greedy tokens is.
    for prompt, reply in zip(prompts, references[0], strict=True):
        with torch.no_grad():
            logits = stock(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
        margins += (logits.amax(1) - logits[range(len(logits)), reply.token_ids]).tolist()
    print(
        f"greedy: {margins.count(0)} of {len(margins)} tokens are transformers' picks; worst margin {max(margins):.2g}"
    )
    if differing or max(margins) > arguments.near_tie:
        raise SystemExit("the texts differ")


if __name__ == "__main__":
    main()
