"""What a recurrent state costs, and what the prefix cache saves of it. The hostile schedules check the text."""

from dataclasses import replace

import pytest

from foredraft.decoding.batch import PAGE_SIZE, StateSizes
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Claim, Exact, Mode, Request, Sampling, Speculation
from support import toy
from support.simulator import Simulation, World

MODEL = toy.target(vocab_size=100)
AMPLE = World()


def simulate(world=AMPLE, drafter=None):
    return Simulation(toy.HybridToyRunner(MODEL), drafter and toy.HybridToyRunner(drafter), world)


def text(seed, length):
    return tuple((seed + seed * i + 7 * i * i) % 97 for i in range(length))


def ask(simulation, prompt, max_tokens=40, mode=Mode.AUTO):
    """The checked reply, and how many rows of the prompt the target computed, in how many passes."""
    request = Request(str(len(simulation.streams)), prompt, max_tokens, Sampling(1), Speculation(mode))
    before = len(simulation.passes)
    (stream,) = simulation.run([request])
    assert stream.ids == toy.alone(MODEL, request)
    chunks = [job.rows for _, jobs in simulation.passes[before:] for job in jobs if job.prefill]
    assert sum(chunks) == len(prompt) - stream.last.stats.cached_tokens
    return stream, chunks


@pytest.mark.parametrize("drafter", [None, toy.blurred(MODEL, 0.3)], ids=["alone", "drafted"])
def test_a_second_turn_computes_little_but_its_new_tokens(drafter):
    simulation = simulate(drafter=drafter)
    first, chunks = ask(simulation, text(1, 300), max_tokens=200)
    assert chunks == [300]  # The snapshots take no pass of their own.
    _, chunks = ask(simulation, (*text(1, 300), *first.ids, *text(2, 30)))
    assert len(chunks) == 1 and chunks[0] < 30 + 2 * PAGE_SIZE


@pytest.mark.parametrize("length", range(160, 176))
def test_so_does_one_whose_history_lacks_the_thought_and_the_end_of_the_prompt(length):
    simulation = simulate()
    ask(simulation, text(1, length))
    _, (rows,) = ask(simulation, (*text(1, length - 4), *text(2, 30)))
    assert rows < 30 + 2 * PAGE_SIZE


def test_a_shared_system_prompt_gets_a_snapshot_once_two_texts_have_parted_there():
    simulation = simulate()
    computed = [sum(ask(simulation, (*text(1, 320), *text(seed, 100)))[1]) for seed in (2, 3, 4, 2)]
    assert computed[:3] == [420, 420, 100] and computed[3] < 2 * PAGE_SIZE


def test_a_long_reply_evicts_no_other_snapshot():
    simulation = simulate(replace(AMPLE, target_states=StateSizes(slots=5, entries=64)))
    ask(simulation, text(1, 100))
    ask(simulation, text(2, 100), max_tokens=500)
    assert sum(ask(simulation, text(1, 100))[1]) < 2 * PAGE_SIZE


def test_drafts_take_no_slot_in_either_model_which_still_run_ahead():
    one_slot = StateSizes(slots=1, entries=200)
    simulation = simulate(replace(AMPLE, target_states=one_slot, drafter_states=one_slot), toy.blurred(MODEL, 0.3))
    stream, _ = ask(simulation, text(1, 20), max_tokens=200, mode=Mode.PIPELINED)
    assert sum(token.origin is Origin.ACCEPTED for token in stream.tokens) > 100
    assert stream.last.stats.ready_windows > 10 and simulation.seen["forks"] > 10


def test_requests_wait_for_a_slot():
    simulation = simulate(replace(AMPLE, target_states=StateSizes(slots=3, entries=64)))
    requests = [Request(str(n), text(n, 50), 40, Sampling(1)) for n in range(7)]
    streams = simulation.run(requests)
    assert [stream.ids for stream in streams] == [toy.alone(MODEL, request) for request in requests]
    assert max(len(jobs) for _, jobs in simulation.passes) == 3


def test_an_audit_doubts_only_the_altered_token():
    simulation = simulate()
    written = ask(simulation, text(1, 45), max_tokens=150)[0].ids
    written[-1] = (written[-1] + 1) % 100
    audit = Request("audit", text(1, 45), 150, Sampling(1), claim=Claim(tuple(written), Sampling(1), Exact()))
    (stream,) = simulation.run([audit])
    assert [token.doubt is not None for token in stream.tokens] == [False] * 149 + [True]
