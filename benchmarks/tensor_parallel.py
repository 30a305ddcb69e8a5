"""Check a divided target on a real model, through the real server: against one rank, across the modes, and across
the death and the stall of a follower. It times nothing.

python benchmarks/tensor_parallel.py PROMPTS.jsonl
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from foredraft.client import Client, Reply
from foredraft.cluster.addresses import free_ports
from foredraft.cluster.config import DEFAULT_DRAFTER, Config
from foredraft.cluster.launch.embedded import EmbeddedServer
from foredraft.decoding.batch import pages_for, whole_text
from foredraft.models.loading import load_target
from foredraft.models.runner import forward
from foredraft.tools.prompts import read_prompts

ALTERNATIVES = 20
TOLERANCE = 1e-3  # Of a logprob, which differs from the logit by a constant of its row.


@contextlib.contextmanager
def serving(**settings: Any) -> Iterator[Client]:
    grpc_port, http_port = free_ports(2)
    config = Config(grpc_port=grpc_port, http_port=http_port, kv_cache_tokens=4096, **settings)
    with EmbeddedServer(config) as server, Client(server.grpc_address) as client:
        yield client


def ask(client: Client, prompts: list[list[int]], at_once: int, **options: Any) -> list[Reply]:
    def one(seed: int) -> Reply:
        return client.generate(prompts[seed], seed=seed, logprobs=ALTERNATIVES, ignore_eos=True, **options)

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(one, range(len(prompts))))


def compare_with_one_rank(target: str, answered: list[tuple[list[int], Reply]]) -> bool:
    runner, gaps = load_target(target).runner, []
    for prompt, reply in answered:
        tokens = prompt + reply.token_ids[:-1]
        runner.reserve(pages_for(len(tokens)))
        logits = forward(runner, [whole_text(tokens, len(reply.token_ids))])
        for row, served in zip(torch.tensor(logits).double().log_softmax(1), reply.logprobs, strict=True):
            gaps += [abs(row[each.token_id].item() - each.logprob) for each in served.top]
    print(f"against one rank: {len(gaps)} logprobs within {max(gaps):.2g}")
    return max(gaps) < TOLERANCE


def compare_modes(client: Client, prompts: list[list[int]], reference: list[Reply], **options: Any) -> bool:
    same = []
    for mode, at_once in (("serial", len(prompts)), ("pipelined", 2)):
        replies = ask(client, prompts, at_once, mode=mode, **options)
        equal = [
            (a.token_ids, a.logprobs) == (b.token_ids, b.logprobs) for a, b in zip(replies, reference, strict=True)
        ]
        accepted = sum(reply.speculation.accepted_tokens for reply in replies)
        print(
            f"{mode} against off: {sum(equal)} of {len(equal)} with equal ids and logprobs, {accepted} drafts accepted"
        )
        same += equal
    return all(same)


def survives(client: Client, prompt: list[int], fault: Callable[[psutil.Process], None]) -> bool:
    options: dict[str, Any] = {"seed": 0, "temperature": 1, "max_tokens": 12, "ignore_eos": True, "mode": "off"}
    expected, restarts = client.generate(prompt, **options).token_ids, client.info().load.target_restarts
    follower = next(each for each in psutil.Process().children(recursive=True) if each.name().startswith("ray::Foll"))
    stream = client.stream(prompt, **options)
    tokens = list(next(stream).token_ids)
    fault(follower)
    tokens += [token for reply in stream for token in reply.token_ids]
    restarts = client.info().load.target_restarts - restarts
    gone = not psutil.wait_procs([follower], timeout=30)[1]
    print(f"{fault.__name__} a follower: {restarts} restart, same text: {tokens == expected}, its process gone: {gone}")
    return tokens == expected and restarts == 1 and gone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default=DEFAULT_DRAFTER)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--count", type=int, default=4, help="how many of the prompts to use")
    parser.add_argument("--max-tokens", type=int, default=16)
    arguments = parser.parse_args()
    texts = [prompt.text for prompt in read_prompts(arguments.prompts)[: arguments.count]]

    passed, answered = [], []
    with serving(target=arguments.target, drafter=arguments.drafter, tensor_parallel=arguments.ranks) as client:
        prompts = [client.tokenize([{"role": "user", "content": text}]) for text in texts]
        for temperature in (0, 1):
            options = {"temperature": temperature, "max_tokens": arguments.max_tokens}
            replies = ask(client, prompts, len(prompts), mode="off", **options)
            print(f"temperature {temperature}, {replies[0].guarantee}")
            passed.append(compare_modes(client, prompts, replies, **options))
            answered += zip(prompts, replies, strict=True)
        passed.append(compare_with_one_rank(arguments.target, answered))
        passed += [survives(client, prompts[0], fault) for fault in (psutil.Process.suspend, psutil.Process.kill)]
    if not all(passed):
        raise SystemExit("a check failed")


if __name__ == "__main__":
    main()
