"""Stock transformers in each of its settings, taking turns with a running Foredraft server. Greedy decoding.

python benchmarks/transformers_peer.py PROMPTS.jsonl
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, logging
from transformers.generation.streamers import BaseStreamer

from foredraft.client import Client
from foredraft.tools.prompts import read_prompts


class Arrivals(BaseStreamer):
    def __init__(self) -> None:
        self.chunks: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.chunks.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        del self.chunks[0]  # The prompt.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--server", nargs="+", default=["127.0.0.1:9000"], help="one or more, with the same models")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--assisted", action=argparse.BooleanOptionalAction, default=True, help="with a drafter too")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    clients = [Client(address) for address in arguments.server]
    info = clients[0].info()
    sides = {}
    for dtype in arguments.dtype:
        target = AutoModelForCausalLM.from_pretrained(info.target, dtype=dtype)
        sides[dtype] = (target, None)
        if arguments.assisted:
            sides[f"{dtype}, assisted"] = (target, AutoModelForCausalLM.from_pretrained(info.drafter, dtype=dtype))

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def count(side: str, chunks: list[tuple[float, int]]) -> None:
        totals[side] += (sum(tokens for _, tokens in chunks[1:]), chunks[-1][0] - chunks[0][0])

    for prompt in read_prompts(arguments.prompts):
        ids = clients[0].tokenize([{"role": "user", "content": prompt.text}])
        for client in clients:
            stream = client.stream(ids, temperature=0, max_tokens=arguments.max_tokens)
            count(client.address, [(time.perf_counter(), len(reply.token_ids)) for reply in stream])
        for side, (target, drafter) in sides.items():
            arrivals = Arrivals()
            options = {"do_sample": False, "max_new_tokens": arguments.max_tokens, "assistant_model": drafter}
            target.generate(torch.tensor([ids]), streamer=arrivals, **options)
            count(side, arrivals.chunks)

    rates = {side: tokens / seconds for side, (tokens, seconds) in totals.items()}
    for side, rate in rates.items():
        ratios = " and ".join(f"{rates[address] / rate:.2f}" for address in arguments.server)
        print(f"{side:20} decodes {rate:5.2f} tokens/s; foredraft is {ratios} times that")


if __name__ == "__main__":
    main()
