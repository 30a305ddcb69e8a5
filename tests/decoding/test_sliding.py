"""Sliding layers with pages of their own, for texts that are far longer than those could hold."""

from dataclasses import replace

import pytest

from foredraft.decoding.control.windows import MAX_ROW_BUDGET
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Claim, Request, Sampling
from foredraft.decoding.sliding import MAX_CHUNK, SlidingPool, most_pages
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


def test_long_prompts_wait_for_their_windows_rather_than_preempt_each_other():
    world = World(target_pages=2000, sliding_pages=2 * most_pages(1000) + 4)
    simulation = Simulation(toy.SlidingToyRunner(MODEL, 1000), world=world)
    simulation.run([request(str(n), text(n, 1800), max_tokens=5) for n in range(5)])
    assert sum(job.rows for _, jobs in simulation.passes for job in jobs) == 5 * (1800 + 4)


def test_an_audit_reads_its_claim_in_the_longest_chunks():
    assert MAX_CHUNK >= MAX_ROW_BUDGET
    prompt, greedy = text(1, 1010), Sampling(temperature=0)
    claim = Claim(tuple(toy.alone(MODEL, request("", prompt, 100))), greedy)
    simulation = Simulation(toy.SlidingToyRunner(MODEL, WINDOW), world=ROOM_FOR_ONE)
    (stream,) = simulation.run([replace(request("audit", prompt, 100), claim=claim)])
    assert [token.doubt for token in stream.tokens] == [None] * 100


def test_the_load_is_that_of_the_sliding_pages_if_they_are_scarcer():
    pool = SlidingPool(1000, sliding_size=20, window=WINDOW)
    assert pool.table(text(1, 160), salt="").reserve(160)
    assert (pool.used, pool.load) == (10, 500)
