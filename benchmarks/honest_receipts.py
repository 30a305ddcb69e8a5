"""Whether a running server's own receipts all pass its audit exactly, and how long an audit takes.

    foredraft serve --signing-key-file keys.pem &
    python benchmarks/honest_receipts.py --count 100

They cover every mode, both fronts, all four HTTP routes, and streams that are cut and resumed.
"""

import argparse
import itertools
import json
import random
import statistics
import time
import urllib.request
import uuid
from collections import Counter
from typing import Any

import grpc

from foredraft.client import Client
from foredraft.client.recovery import Bookmark
from foredraft.client.request import generate_request
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from foredraft.protos.receipts import from_json
from foredraft.tools.pair.prompts import DEFAULT_PROMPTS

WAYS = ("unary", "stream", "resumed", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
MODES = ("auto", "off", "serial", "pipelined")
SAMPLINGS = ({"temperature": 0}, {}, {"temperature": 0.8, "top_p": 0.9}, {"top_k": 20, "repetition_penalty": 1.2})
MAX_TOKENS = 24


def over_grpc(client: Client, way: str, chat: Any, options: Any) -> pb.Receipt:
    options = {"max_tokens": MAX_TOKENS, "receipt": True, **options}
    if way == "unary":
        return client.generate(chat, **options).receipt
    if way == "stream":
        return list(client.stream(chat, **options))[-1].receipt
    bookmark = Bookmark(generate_request(chat, options))
    with grpc.insecure_channel(client.address) as channel:
        while not bookmark.finished:
            call = DecoderStub(channel).GenerateStream(bookmark.next_request())
            for message in itertools.islice(call, 3):
                bookmark.advance(message)
            call.cancel()
    return message.receipt


def over_http(url: str, route: str, chat: Any, options: Any) -> pb.Receipt:
    inputs = {"/v1/completions": {"prompt": chat[0]["content"]}, "/v1/responses": {"input": chat}}
    length = "max_output_tokens" if route == "/v1/responses" else "max_tokens"
    body = {**options, "speculation": {"mode": options["mode"]}, length: MAX_TOKENS, "receipt": True}
    del body["mode"]
    with urllib.request.urlopen(url + route, json.dumps(body | inputs.get(route, {"messages": chat})).encode()) as sent:
        reply = json.load(sent)
    return from_json(reply.get("choices", [reply])[0]["receipt"])


def time_audit(client: Client, tokens: int, repeats: int) -> None:
    """Against reading the same tokens as a prompt. The two take turns, and neither finds anything in the cache."""
    receipt = client.generate("Once upon a time", max_tokens=tokens, ignore_eos=True, seed=1, receipt=True).receipt
    text, ratios = [*receipt.prompt_ids, *receipt.token_ids], []
    for _ in range(repeats):
        started = time.perf_counter()
        client.generate(text, max_tokens=1, mode="off", cache_salt=uuid.uuid4().hex)
        read = time.perf_counter()
        assert client.audit(receipt, cache_salt=uuid.uuid4().hex).verdict == "consistent"
        ratios.append((time.perf_counter() - read) / (read - started))
    print(
        f"an audit of {tokens} tokens takes {statistics.median(ratios):.2f}x their {read - started:.1f} s as a prompt"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default="127.0.0.1:9000")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--timed-tokens", type=int, default=1000, help="0 times nothing")
    arguments = parser.parse_args()
    choose, outcomes = random.Random(1).choice, Counter[tuple[str, str]]()
    with Client(arguments.server) as client:
        keys = client.info().public_keys
        for way, mode in itertools.islice(zip(itertools.cycle(WAYS), itertools.cycle(MODES)), arguments.count):
            chat, options = (
                [{"role": "user", "content": choose(DEFAULT_PROMPTS).text}],
                {"mode": mode, **choose(SAMPLINGS)},
            )
            is_http = way.startswith("/")
            receipt = over_http(arguments.url, way, chat, options) if is_http else over_grpc(client, way, chat, options)
            findings = client.audit(receipt, trusted_keys=keys)
            outcomes[findings.verdict, findings.signed] += 1
        print(dict(outcomes))
        if arguments.timed_tokens:
            time_audit(client, arguments.timed_tokens, repeats=3)


if __name__ == "__main__":
    main()
