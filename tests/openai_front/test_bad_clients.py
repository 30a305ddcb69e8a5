import asyncio
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cluster.http.completions.bodies import ChatBody, CompletionBody
from foredraft.cluster.limits import MAX_MESSAGE_BYTES
from support.vocabularies import TAGGED_TOOLS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LEAST = {CHAT: {"messages": [{"role": "user", "content": "hi"}]}, TEXT: {"prompt": "hi"}}


def error_of(response, status):
    assert response.status_code == status
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": "0"}, "temperature"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "messages.0.tool_call_id"),
        (CHAT, {"speculation": {"rule": "top_k"}}, "speculation.k"),
        (CHAT, {"speculation": {"delta": 1}}, "speculation.delta"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"priority": 1}, "priority"),
        (CHAT, {"date": "17 May"}, "date"),
        (CHAT, {"thinking_token_budget": 1, "thinking_budget": 2}, "thinking_budget"),
        (CHAT, {"messages": [{"role": "user", "content": "", "reasoning": "hm"}]}, "messages.0.reasoning_content"),
        (TEXT, {"skip_special_tokens": False}, "skip_special_tokens"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": ["a", 1]}, "prompt"),
        (TEXT, {"prompt": [1, True]}, "prompt"),
    ],
)
def test_a_field_is_refused_by_name(front, path, fields, param):
    assert error_of(front().http.post(path, json=LEAST[path] | fields), 400)["param"] == param


def test_an_image_is_refused_by_name(front):
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    error = error_of(
        front().http.post(CHAT, json=LEAST[CHAT] | {"messages": [{"role": "user", "content": content}]}), 400
    )
    assert "messages.0.content.1.type: 'image_url' is not supported" in error["message"]


def test_a_body_may_open_with_a_byte_order_mark(front):
    http = front().http
    for path, body in LEAST.items():
        assert http.post(path, content=json.dumps(body).encode("utf-8-sig")).status_code == 200


def test_every_failure_has_openais_shape(front):
    http = front().http
    for body in b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}':
        error_of(http.post(TEXT, content=body), 400)
    for path in "/v1/embeddings", "/docs", "/openapi.json":
        error_of(http.get(path), 404)
    error_of(http.get(CHAT), 405)
    assert str(MAX_MESSAGE_BYTES) in error_of(http.post(TEXT, content=b" " * (MAX_MESSAGE_BYTES + 1)), 413)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])  # Under 2.4, Starlette does not listen for a disconnect.
def test_a_client_that_leaves_cancels_its_call(front, stream, spec_version):
    server = front(sizes=(1,))
    server.engine.hangs = True
    scope = {"type": "http", "asgi": {"spec_version": spec_version}, "method": "POST", "path": TEXT}
    messages = [{"type": "http.request", "body": json.dumps({"prompt": "hi", "n": 2, "stream": stream}).encode()}]

    async def receive():
        if messages:
            return messages.pop()
        while not server.engine.live:
            await asyncio.sleep(0)
        return {"type": "http.disconnect"}

    async def send(message):
        if message.get("more_body"):
            await asyncio.Event().wait()  # The client had stopped reading, too.

    async def run():
        await server.app(scope | {"headers": [], "query_string": b""}, receive, send)
        assert (len(server.engine.cancelled), server.engine.live) == (2, set())

    asyncio.run(run())


CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RICH = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "me"},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "ok"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "speculation": {"mode": "serial", "rule": "top_k", "k": 2, "max_draft_tokens": 2},
        "logprobs": True,
        "reasoning": {"effort": "low"},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    TEXT: {
        "prompt": [[5, 6], "hi"],
        "echo": True,
        "logprobs": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "string"}}},
        "speculation": {"rule": "margin", "delta": 1},
        "logit_bias": {"5": 1},
        "stop": ["x"],
        "stream": True,
        "stream_options": {"include_usage": True},
    },
}
TEXTS = st.text(st.characters(), max_size=6) | st.sampled_from(["<|end|>", "\ud800", "auto", "[]", "1", "a\nb"])
SCALARS = st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.just(10**400) | st.floats() | TEXTS
VALUES = SCALARS | st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(TEXTS, v), max_leaves=4)


def slots(value):
    """Every (container, key) in a body."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatBody), (TEXT, CompletionBody)])
def test_no_body_gives_a_500(front, path, kind):
    http = front(template=TAGGED_TOOLS, default_max_tokens=8).http
    statuses = []

    @settings(max_examples=400)
    @given(st.data())
    def post_a_damaged_body(data):
        body = copy.deepcopy(
            dict.fromkeys(field.alias or name for name, field in kind.model_fields.items()) | RICH[path]
        )
        places = list(slots(body))
        for index in data.draw(st.lists(st.integers(0, len(places) - 1), min_size=1, max_size=2)):
            container, key = places[index]
            container[key] = data.draw(VALUES)
        response = http.post(path, content=json.dumps(body))
        statuses.append(response.status_code)
        if response.status_code != 200:
            error_of(
                response, {"model_not_found": 404, "changed_model": 412}.get(response.json()["error"]["code"], 400)
            )

    post_a_damaged_body()
    assert {200, 400} <= set(statuses)
