"""What a request costs the server at a usual size and at ten times it, on a tiny model.

PYTHONPATH=tests python benchmarks/growth.py
"""

import random
import tempfile

from nuisances import HI, post, tools
from watching import FRONTS, MODELS, costs, long_context_server


def text(characters: int) -> str:
    return "".join(random.Random(characters).choices("abcdefghijklmnopqrstuvwxyz    ", k=characters))


LONG = {"ignore_eos": True, "seed": 1}
SIZES = {
    "prompt, characters": (2_000, lambda size: post(prompt=text(size))),
    "reply, tokens with 5 logprobs": (500, lambda size: post(prompt="x", max_tokens=size, logprobs=5, **LONG)),
    "tools": (12, lambda size: post(messages=HI, tools=tools(size), tool_choice="required", cache_salt=str(size))),
    "n, of 100 tokens each": (12, lambda size: post(prompt=text(200), n=size, max_tokens=100, **LONG)),
    "prediction for 16 choices, characters": (
        6_000,
        lambda size: post(prompt="x", n=16, max_tokens=20, speculation={"prediction": text(size)}, **LONG),
    ),
}


def main() -> None:
    print("| what | size | fronts, CPU s | MB | models, CPU s | MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, long_context_server(folder) as server:
        for name, (usual, request) in SIZES.items():
            request(usual // 2)(server)  # Whatever a first request of its kind sets up.
            for size in (usual, 10 * usual):
                send = request(size)
                with costs(server, FRONTS) as fronts, costs(server, MODELS) as models:
                    outcome = send(server)
                assert outcome.startswith("200"), outcome
                figures = " | ".join(f"{each['seconds']:.2f} | {each['megabytes']:.0f}" for each in (fronts, models))
                print(f"| {name} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
