"""Sliding layers with pages of their own, for texts that are far longer than those could hold."""

from dataclasses import replace

import pytest

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Request, Sampling
from foredraft.decoding.sliding import most_pages
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from support import tiny, toy
from support.simulator import Simulation, World

MODEL, WINDOW = toy.target(vocab_size=100), 40
ROOM_FOR_ONE = World(sliding_pages=most_pages(WINDOW))


def request(name, prompt, max_tokens=60):
    return Request(name, tuple(prompt), max_tokens, Sampling(temperature=0))


def text(seed, length):
    return [(seed + seed * i + 7 * i * i) % 97 for i in range(length)]


def test_long_texts_share_the_pages_of_one_window_and_a_next_turn_finds_its_own():
    simulation = Simulation(toy.SlidingToyRunner(MODEL, WINDOW), toy.ToyRunner(toy.blurred(MODEL, 0.5)), ROOM_FOR_ONE)
    requests = [request(str(n), text(n, 1100 + 7 * n)) for n in range(3)]
    streams = simulation.run(requests)
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, each) for each in requests]
    (turn,) = simulation.run([request("next", [*requests[2].prompt, *streams[2].ids, 1, 2, 3])])
    assert turn.last.stats.cached_tokens > len(requests[2].prompt) + 40
    (again,) = simulation.run([replace(requests[0], id="again")])  # Its window has been evicted.
    assert (again.ids, again.last.stats.cached_tokens) == (streams[0].ids, 0)


@pytest.mark.parametrize("make_runner", [lambda program: CpuRunner(program, 1), TorchRunner], ids=["cpu", "torch"])
def test_a_real_model_writes_the_same_as_with_all_of_its_pages(make_runner):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    model = tiny.model("gemma3_text", max_position_embeddings=1024, **layers)
    target, drafter = make_runner(tiny.program(model)), CpuRunner(tiny.program(tiny.blurred(model)), 1)
    wanted = request("long", text(1, 900))
    (alone,) = Simulation(target).run([wanted])
    simulation = Simulation(target, drafter, ROOM_FOR_ONE)
    (stream,) = simulation.run([wanted])
    assert stream.ids == alone.ids and len(set(alone.ids)) > 10
    assert simulation.seen["runners-up"] and any(token.origin is Origin.ACCEPTED for token in stream.tokens)
