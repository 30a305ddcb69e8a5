"""A request past a limit is refused by name, and before the step whose cost would grow with it."""

import asyncio
import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import client
from foredraft.cluster import limits
from foredraft.cluster.api import json_reader
from foredraft.cluster.api.chat import Chat, Tool
from foredraft.cluster.api.checks import check_text_input
from foredraft.cluster.api.query import Query
from foredraft.cluster.grpc import messages, wire
from foredraft.cluster.grpc.receipts import read_audit
from foredraft.cluster.http import bodies
from foredraft.cluster.http.completions import queries
from foredraft.cluster.http.completions.bodies import ChatBody, CompletionBody
from foredraft.decoding.errors import InvalidRequestError
from foredraft.protos import decoder_pb2 as pb
from foredraft.text.encoder import Encoder
from support import tiny, vocabularies
from support.scripted_engine import answer_of, scripted_service
from support.scripted_front import scripted_front

TOKENIZER = vocabularies.byte_level(vocabularies.TAGGED_TOOLS)
USER = {"role": "user", "content": "hi"}
CONTEXT = 32 * 1024
JSON_TEXTS = st.text('[]{},:"\\ a', max_size=5)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | JSON_TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(JSON_TEXTS, inner),
    max_leaves=8,
)


@pytest.fixture
def spy(monkeypatch):
    """Wraps a module's function in a mock that records its calls."""

    def wrap(module, name):
        mock = Mock(wraps=getattr(module, name))
        monkeypatch.setattr(module, name, mock)
        return mock

    return wrap


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, encode = [], Encoder.encode

    def counting(encoder, text, **options):
        lengths.append(len(text))
        return encode(encoder, text, **options)

    monkeypatch.setattr(Encoder, "encode", counting)
    return lengths


def count_values(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count_values, inner))


def call(arguments=""):
    return {"id": "a", "function": {"name": "f", "arguments": arguments}}


def with_tool(parameters):
    return Chat([USER], [Tool("f", parameters=parameters)])


def chat_query(**fields):
    return queries.chat_query(ChatBody.parse(json.dumps({"messages": [USER]} | fields).encode()))


@given(JSON_VALUES, st.sampled_from([None, 1]))
def test_json_values_are_counted_exactly(value, indent):
    text = json.dumps(value, indent=indent).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_VALUES", count_values(value))
        assert json_reader.JsonReader("it").read(text) == value
        patch.setattr(limits, "MAX_JSON_VALUES", count_values(value) - 1)
        with pytest.raises(InvalidRequestError, match="too many JSON values"):
            json_reader.JsonReader("it").read(text)


@pytest.mark.parametrize(
    ("kind", "item", "limit"),
    [
        (ChatBody, b"1", limits.MAX_JSON_VALUES),
        (CompletionBody, b"[]", limits.MAX_JSON_VALUES),
        (CompletionBody, b'""', limits.MAX_JSON_VALUES),
        (CompletionBody, b"1", limits.MAX_TOKEN_IDS),
    ],
)
def test_a_body_with_too_many_values_is_not_parsed(spy, kind, item, limit):
    parser = spy(json_reader, "from_json")
    with pytest.raises(InvalidRequestError, match=f"the limit is {limit}"):
        kind.parse(b'{"prompt": [' + (item + b",") * limit + item + b"]}")
    parser.assert_not_called()


def test_token_ids_have_a_limit_of_their_own():
    ids = [5] * (limits.MAX_JSON_VALUES + 1)
    assert CompletionBody.parse(json.dumps({"prompt": ids}).encode()).prompts == [ids]


def test_the_json_within_strings_has_one_limit_for_all_of_them(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 100)
    arguments = json.dumps({"a": [1] * 60})
    with pytest.raises(InvalidRequestError, match="JSON values in the arguments"):
        chat_query(messages=[{"role": "assistant", "tool_calls": [call(arguments)] * 2}])
    chat = {"messages": [{"tool_calls": [{"arguments": arguments}]}], "tools": [{"parameters": arguments}]}
    with pytest.raises(InvalidRequestError, match="JSON values in the tools' parameters"):
        messages.read_tokenize_input(pb.TokenizeRequest(chat=chat).SerializeToString())


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"messages": [{}] * 8193}, "8193 messages; the limit is 8192"),
        ({"messages": [{"tool_calls": [{}] * 5000}] * 2}, "10000 tool calls; the limit is 8192"),
        ({"tools": [{}] * 513}, "513 tools; the limit is 512"),
        ({"logit_bias": dict.fromkeys(range(4097), "wrong")}, "4097 entries; the limit is 4096"),
        (dict.fromkeys(map(str, range(5000)), 1), "0: unknown or unsupported field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_many_wrong_items_cost_one_error(spy, fields, told):
    reporter = spy(bodies, "_first_fault")
    with pytest.raises(InvalidRequestError, match=told):
        chat_query(**fields)
    assert reporter.call_args.args[0].error_count() == 1


def test_a_schema_that_is_too_long_is_not_written_out(spy):
    body = {
        "prompt": "a",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [0.5] * 70_000}}},
    }
    parsed, writer = CompletionBody.parse(json.dumps(body).encode()), spy(json, "dumps")
    with pytest.raises(InvalidRequestError, match=r"json_schema has \d+ characters; the limit is 262144"):
        queries.completion_query(parsed)
    writer.assert_not_called()


@pytest.mark.parametrize(
    ("request_fields", "told"),
    [
        ({"chat": {"messages": [{"tool_calls": [{}] * 100}]}}, "too many fields; the limit is 100"),
        ({"stopping": {"stop": ["a"] * 100}}, "too many fields; the limit is 100"),
        ({"tokens": {"ids": [300] * 1001}}, "1001 token ids and origins; the limit is 1000"),
        ({"resume": {"choices": [{"token_ids": [5] * 300, "origins": [1] * 300}] * 2}}, "1200 token ids and origins"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grpc_request_with_too_much_in_it_is_not_parsed(spy, monkeypatch, request_fields, told):
    monkeypatch.setattr(limits, "MAX_GRPC_FIELDS", 100)
    monkeypatch.setattr(limits, "MAX_TOKEN_IDS", 1000)
    parser, request = spy(wire, "parse"), pb.GenerateRequest(**request_fields)
    for read, message in (messages.read_query, request), (read_audit, pb.AuditRequest(receipt={"request": request})):
        with pytest.raises(InvalidRequestError, match=told):
            read(message.SerializeToString())
    parser.assert_not_called()


def test_ids_that_are_not_packed_are_read_too():
    assert messages.read_query(b"\x12\x04\x08\x05\x08\x06")[1].input == (5, 6)


@pytest.mark.parametrize(
    "parameters",
    [
        {"enum": [10**4000] * 400},
        {"enum": [0.5] * 70_000},
        {"enum": json.loads("[" * 100 + "0," * 50_000 + "0" + "]" * 100)},
    ],
    ids=["digits", "floats", "indentation"],
)
def test_what_is_no_string_counts_toward_the_size_of_a_chat(parameters):
    with pytest.raises(InvalidRequestError, match=f"characters; the limit is {limits.MAX_PROMPT_CHARS}"):
        check_text_input(with_tool(parameters))


def test_an_agent_at_the_limits_of_messages_and_tools_is_within_the_others():
    properties = {f"option_{index}": {"type": "string", "description": "What it is for."} for index in range(20)}
    tools = with_tool({"type": "object", "properties": properties}).tools * limits.MAX_TOOLS
    turn = [
        {"role": "assistant", "content": "I will look.", "tool_calls": [call('{"path": "a.py", "lines": [1, 9]}')]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "print(1, [2])\n" * 20}]},
    ]
    defined = [tool.definition for tool in tools]
    history = chat_query(messages=turn * (limits.MAX_CHAT_MESSAGES // 2), tools=defined).input.messages
    assert check_text_input(Chat(history, tools)) < limits.MAX_PROMPT_CHARS


@pytest.mark.parametrize("place", ["prompt", "chat", "prediction"])
def test_a_text_that_cannot_fit_the_context_is_not_tokenised_to_its_end(tokenised, place):
    text = "ẞ" * 4 * CONTEXT  # Too short to be refused by its characters alone.
    query = {
        "prompt": Query(text),
        "chat": Query(Chat([USER | {"content": text}])),
        "prediction": Query("a", prediction=text),
    }
    with pytest.raises(InvalidRequestError, match=f"context holds,? {CONTEXT}"):
        asyncio.run(answer_of(scripted_service(TOKENIZER, [1], context_length=CONTEXT), query[place]))
    assert 0 < sum(tokenised) < CONTEXT


def test_an_audit_does_not_tokenise_an_input_that_cannot_fit(tokenised):
    with scripted_front(TOKENIZER, "yes") as front:
        receipt = front.client.generate("x", receipt=True).receipt
        receipt.request.prompt = "x" * 100_000
        with pytest.raises(client.InvalidRequestError, match="the prompt is too long"):
            front.client.audit(receipt)
    assert sum(tokenised) < 100


def test_a_long_prompt_that_just_fits_keeps_its_ids():
    text = tiny.CORPUS * 400
    ids = tiny.tokenizer().encode(text)
    with scripted_front(TOKENIZER, [1], context_length=len(ids) + 1) as front:
        assert list(front.client.generate(text, receipt=True).receipt.prompt_ids) == ids


def test_tokenize_goes_past_the_context_up_to_its_own_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKEN_IDS", 1000)
    service = scripted_service(TOKENIZER, [1], context_length=512)
    assert len(asyncio.run(service.tokenize("x" * 1000))) == 1000
    for length in 1001, 100_000:
        with pytest.raises(InvalidRequestError, match="too many tokens; the limit is 1000"):
            asyncio.run(service.tokenize("x" * length))


def test_the_docs_state_every_limit():
    table = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            stated = f"{value >> 20} MiB" if name.endswith("BYTES") else f"{value:,}"
            assert re.search(rf"(?<![\d,]){stated}(?!,?\d)", table), name
