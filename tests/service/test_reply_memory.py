"""Hints from earlier replies."""

import asyncio
from dataclasses import replace

import pytest

from foredraft.cluster.api import memory
from foredraft.cluster.api.memory import ReplyMemory
from foredraft.decoding.drafter.lookup import BOUNDARY, sources_for
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from support import toy, vocabularies
from support.scripted_engine import answer_of, query, scripted_service
from support.simulator import CPU, HINTS_ONLY, Simulation

ASKED = Request("", (1, 2, 3, 4), 99, cache_salt="ours")


@pytest.mark.parametrize(("first", "second", "shares"), [("a", "a", True), ("a", "b", False), ("", "", False)])
def test_a_request_recalls_only_the_replies_with_its_salt(first, second, shares):
    service = scripted_service(vocabularies.byte_level(), [7, 8, 9])
    for salt, mode in (first, Mode.OFF), (second, Mode.AUTO):
        asyncio.run(answer_of(service, query([5], cache_salt=salt, max_tokens=4, speculation=Speculation(mode))))
    assert service.engine.requests[1].memory == ((5, 7, 8, 9, 7, BOUNDARY) if shares else ())


def test_a_remembered_reply_is_drafted_after_others_have_made_drafting_stop():
    model, remembered = toy.target(vocab_size=500), ReplyMemory()
    request = Request("first", (1, 2), 80, Sampling(temperature=0), cache_salt="ours")
    remembered.remember("ours", request.prompt, toy.alone(model, request))
    simulation = Simulation(toy.ToyRunner(model), HINTS_ONLY, CPU)
    simulation.at(100, lambda: simulation.open(replace(request, id="second", memory=remembered.recall("ours"))))
    simulation.run([request])
    streams = [simulation.streams[name] for name in ("first", "second")]
    assert streams[0].ids == streams[1].ids
    first, second = (sum(token.origin == Origin.ACCEPTED for token in stream.tokens) for stream in streams)
    assert first < 5
    assert second > 60


def test_the_newest_reply_is_followed_and_found_again_after_a_difference():
    remembered = ReplyMemory()
    for output in [10, 20, 21, 22, 23], [11, 20, 21, 24]:
        remembered.remember("ours", ASKED.prompt, output)
    outputs = (), (12, 20), (12, 20, 21), (10, 20, 21), (11, 20, 21, 24)
    request = replace(ASKED, memory=remembered.recall("ours"))
    hints = [sources_for(request)[0].hint([*ASKED.prompt, *output], ()) for output in outputs]
    assert [hint and hint.token for hint in hints] == [11, 21, 24, 22, None]


def test_the_oldest_tokens_and_the_longest_unused_salts_are_forgotten(monkeypatch):
    monkeypatch.setattr(memory, "MAX_TOKENS_PER_SALT", 12)
    monkeypatch.setattr(memory, "MAX_SALTS", 2)
    remembered = ReplyMemory()
    for salt, token in ("ours", 10), ("a", 11), ("ours", 12), ("ours", 13), ("b", 14):
        remembered.remember(salt, ASKED.prompt, [token])
    assert remembered.recall("ours") == (1, 2, 3, 4, 13, BOUNDARY, 1, 2, 3, 4, 12, BOUNDARY)
    assert not remembered.recall("a")
