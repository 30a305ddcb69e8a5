"""The real engine, with the test in the place of its actors."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Service
from foredraft.cluster.config import Config
from foredraft.cluster.engine import engine
from foredraft.decoding.errors import GenerationError
from foredraft.decoding.output import Delta, Stats, Token
from support import vocabularies

TOKENIZER = vocabularies.byte_level()


def reply_to_tokens_and_then_a_failure(monkeypatch, stop):
    info = SimpleNamespace(vocab_size=TOKENIZER.size, context_length=99, fingerprint="", invariant=True)
    monkeypatch.setattr(engine, "Supervisor", lambda *_: Mock(info=info))
    real = engine.Engine(Config())

    def answer(submissions):
        request_id, tokens = submissions[0].request.id, tuple(map(Token, TOKENIZER.encode_output("ab.cd")))
        deltas = [Delta(request_id, tokens, Stats()), Delta(request_id, (), Stats(), error="a dead end")]
        asyncio.get_running_loop().call_soon(real.on_deltas, deltas)

    async def run():
        real._target.remote.submit = answer
        return await (await Service(Config(), TOKENIZER, real).open(Query("go", stop=stop))).collect()

    return asyncio.run(run())


def test_a_failure_after_a_stop_string_is_no_part_of_the_reply(monkeypatch):
    outcomes = []
    monkeypatch.setattr(
        "foredraft.cluster.telemetry.metrics.log_request", lambda _, outcome, now: outcomes.append(outcome.value)
    )
    assert reply_to_tokens_and_then_a_failure(monkeypatch, ["."])[0].text == "ab"
    with pytest.raises(GenerationError, match="a dead end"):
        reply_to_tokens_and_then_a_failure(monkeypatch, [])
    assert outcomes == ["completed", "failed"]
