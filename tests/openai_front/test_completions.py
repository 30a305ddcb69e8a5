"""Both endpoints, through the official client."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from foredraft.cluster.api.query import Chunk, Logprob
from foredraft.cluster.http import large_json
from foredraft.cluster.http.completions.choices import TextChoice
from foredraft.decoding.errors import GenerationError, OverloadedError, UnavailableError
from foredraft.decoding.request import Margin, Mode, Sampling, Speculation
from foredraft.text.grammars.constraints import json_schema_grammar, regex_grammar

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}]}
TEXT = "the ✓ model\u2028guesses"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # All that the client says about /v1/completions.


def test_a_chat_completion(front):
    server = front(TEXT)
    reply = server.client.chat.completions.create(**CHAT, n=2, seed=7)
    ChatCompletion.model_validate(reply.to_dict())
    prompt, written = server.tokenizer.encode_chat(CHAT["messages"]), len(server.engine.script)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [(i, TEXT, "stop") for i in (0, 1)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 2 * written)
    assert (reply.seed, reply.system_fingerprint, reply.guarantee) == (7, "fp-scripted", "SAME_TOKENS")
    assert reply.speculation["accepted_tokens"] == 2 * (written - written // 3)


@pytest.mark.parametrize("sizes", [(1,), (2,), (5,)])
def test_a_chat_stream_adds_up_to_the_whole_reply(front, sizes):
    create = front(TEXT, sizes).client.chat.completions.create
    options = CHAT | {"n": 2, "stop": "guess", "logprobs": True, "top_logprobs": 2}
    whole = create(**options)
    *events, last = create(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage, events[-1].speculation) == ([], whole.usage, whole.speculation)
    assert len({(event.id, event.seed) for event in events}) == 1
    for choice in whole.choices:
        parts = [ChatCompletionChunk.model_validate(event.to_dict()).choices[0] for event in events]
        parts = [part for part in parts if part.index == choice.index]
        opening = parts.pop(0)
        assert (opening.delta.role, opening.delta.content, opening.logprobs) == ("assistant", "", None)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content == "the ✓ model\u2028"
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]


def test_the_stream_helper_counts_each_logprob_once(front):
    completions, options = front(TEXT).client.chat.completions, CHAT | {"n": 2, "logprobs": True}
    with completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    assert [choice.logprobs for choice in streamed] == [each.logprobs for each in completions.create(**options).choices]


def test_a_large_reply_is_encoded_and_sent_a_little_at_a_time(front, monkeypatch):
    server, encoded, pieces = front(TEXT), [], []
    encode, in_pieces = large_json._encode, large_json._in_pieces

    async def measured(parts):
        async for piece in in_pieces(parts):
            pieces.append(len(piece))
            yield piece

    monkeypatch.setattr(large_json, "_encode", lambda value: encoded.append(encode(value)) or encoded[-1])
    monkeypatch.setattr(large_json, "_in_pieces", measured)
    options = {"n": 4, "max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    response = server.http.post("/v1/chat/completions", json=CHAT | options)
    assert [len(choice["logprobs"]["content"]) for choice in response.json()["choices"]] == [200] * 4
    assert sum(pieces) == len(response.content) == int(response.headers["content-length"]) > 800_000
    assert max(map(len, encoded)) < 10_000 and max(pieces) < 140_000


def test_of_two_tokens_that_are_spelled_alike_the_likelier_stays(front):
    piece, byte = Logprob(1, b"a", -1.0), Logprob(2, b"a", -9.0)
    chunk = Chunk(0, "a", (2,), (), (Logprob(2, b"a", -9.0, top=(piece, byte)),))
    assert TextChoice(front().tokenizer, True).logprobs(chunk)["top_logprobs"] == [{"a": -1.0}]


def test_chat_logprobs_carry_each_tokens_bytes(front):
    reply = front("the✓").client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "the✓<|end|>"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.125, -1.125, -2.125]


def test_a_text_completion_whole_and_streamed(front):
    create = front("x✓y", sizes=(2,)).client.completions.create
    options = {"model": "tiny", "prompt": "hi", "max_tokens": 5, "logprobs": 0}
    (choice,) = Completion.model_validate(create(**options).to_dict()).choices
    assert (choice.text, choice.finish_reason) == ("x✓y", "length")
    assert choice.logprobs.tokens == ["x", "bytes:\\xe2", "bytes:\\x9c", "bytes:\\x93", "y"]
    assert choice.logprobs.text_offset == [0, 1, 1, 1, 2]
    assert choice.logprobs.top_logprobs[0] == {"x": -0.125}
    parts = [event.choices[0] for event in create(**options, stream=True)]
    assert [part.text for part in parts] == ["x", "✓", "y"]
    assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_every_form_of_one_prompt(front):
    server = front()
    ids = server.tokenizer.encode("hi there")
    for prompt in "hi there", ["hi there"], ids, [ids]:
        server.client.completions.create(model="tiny", prompt=prompt)
    assert {request.prompt for request in server.engine.requests} == {tuple(ids)}


def test_every_option_reaches_the_engine(front):
    server = front()
    server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}],
        **{"seed": 1, "temperature": 0.5, "top_p": 0.9, "presence_penalty": 0.3, "frequency_penalty": 0.4},
        **{"logit_bias": {"9": -5}, "max_completion_tokens": 6, "user": "someone", "store": False, "audio": None},
        extra_body={"top_k": 4, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2, "stop_token_ids": [8]}
        | {"ignore_eos": True, "cache_salt": "s"}
        | {"speculation": {"mode": "serial", "max_draft_tokens": 3, "rule": "margin", "delta": 0.5}},
    )
    (request,) = server.engine.requests
    assert server.tokenizer.decode(request.prompt) == "system\na\nb\nassistant\n"
    assert request.sampling == Sampling(1, 0.5, 4, 0.9, 0.1, 1.2, 0.3, 0.4, ((9, -5.0),))
    assert request.speculation == Speculation(Mode.SERIAL, 3, Margin(0.5))
    assert (request.max_tokens, request.min_tokens, request.end_tokens, request.cache_salt) == (6, 2, {8}, "s")


def test_response_formats_become_grammars(front):
    class Count(pydantic.BaseModel):
        count: int

    server = front('{"count": 12}')
    chat = server.client.chat.completions
    assert chat.parse(**CHAT, response_format=Count).choices[0].message.parsed == Count(count=12)
    for wanted in {"type": "json_object"}, {"type": "regex", "regex": ".+"}, {"type": "text"}:
        chat.create(**CHAT, response_format=wanted)
    schema, *others = (request.grammar for request in server.engine.requests)
    assert '"required":["count"]' in schema
    assert others == [json_schema_grammar('{"type": "object"}'), regex_grammar(".+"), None]


def test_models(front):
    models = front(target="some/model").client.models
    assert [model.id for model in models.list()] == [models.retrieve("some/model").id] == ["some/model"]
    with pytest.raises(openai.NotFoundError) as raised:
        models.retrieve("other")
    assert raised.value.code == "model_not_found"


def test_the_key_guards_every_route(front):
    assert front(key="sesame").client.models.list().data
    client = front(key="other").client
    for call in client.models.list, lambda: client.chat.completions.create(**CHAT), lambda: client.models.retrieve("x"):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            call()


@pytest.mark.parametrize(("refusal", "status"), [(OverloadedError("full"), 429), (UnavailableError("stopping"), 503)])
def test_a_refusal_has_its_status_even_for_a_stream(front, refusal, status):
    server = front()
    server.engine.refusal = refusal
    with pytest.raises(openai.APIStatusError, match=str(refusal)) as raised:
        server.client.chat.completions.create(**CHAT, stream=True)
    assert raised.value.status_code == status


def test_a_failure_in_mid_stream_is_raised_by_the_client(front):
    server = front(sizes=(1,))
    server.engine.failure = GenerationError("the target died")
    stream = server.client.chat.completions.create(**CHAT, stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "the"]
    with pytest.raises(openai.APIError, match="the target died"):
        next(stream)


def test_a_generated_schema_is_served_or_refused_by_name(front):
    class Berths(pydantic.BaseModel):
        ticket: pydantic.UUID4
        photo: bytes
        free: dict[Literal["fore", "aft"], int]

    def post(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "berths", "schema": schema}}
        return front().http.post("/v1/chat/completions", json=CHAT | {"response_format": wanted})

    assert post(Berths.model_json_schema()).status_code == 200
    assert "uniqueItems" in post(pydantic.TypeAdapter(set[str]).json_schema()).json()["error"]["message"]
