"""Tools, reasoning and template options: how a reply is read, when scripted, and how the server constrains one."""

import datetime
import json
from contextlib import ExitStack

import jsonschema
import pytest

from foredraft import client
from foredraft.client import recovery
from foredraft.cluster.api import intake, reply_plan
from foredraft.decoding.errors import UnavailableError
from support.formats import tokenizer_with
from support.scripted_front import scripted_front
from support.vocabularies import THINKING_TOOLS

CHAT = [{"role": "user", "content": "When is high tide?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["port", "days"],
    "additionalProperties": False,
}
TOOLS = [{"name": "tide", "parameters": PARAMETERS, "strict": True}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>'
SAID = f"<think>\nThe table.\n</think>\n\nWait.\n{CALL}{CALL}"


@pytest.fixture
def thinker():
    """Starts a front whose model has special tokens for its markers."""
    tokenizer = tokenizer_with(THINKING_TOOLS, special=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    with ExitStack() as stack:
        yield lambda said=SAID, **settings: stack.enter_context(
            scripted_front(tokenizer, said, **{"context_length": 20_000} | settings)
        )


def gathered(replies):
    calls = {}
    for part in (part for reply in replies for part in reply.tool_calls):
        calls[part.index] = calls.get(part.index, "") + part.name + part.arguments + "." * part.complete
    return "".join(each.reasoning_content for each in replies), "".join(each.content for each in replies), calls


@pytest.mark.parametrize("stream_tool_calls", [False, True])
def test_a_reply_has_the_same_parts_whole_streamed_and_resumed(thinker, monkeypatch, stream_tool_calls):
    front, options = thinker(), {"tools": TOOLS, "separate_reasoning": True, "stream_tool_calls": stream_tool_calls}
    call = 'tide{"port": "Brest", "days": 2}.'
    whole = front.client.generate(CHAT, **options)
    assert gathered([whole]) == ("The table.", "Wait.", {0: call, 1: call})
    assert [len(each.id) for each in whole.tool_calls] == [9, 9]
    assert whole.token_ids[whole.usage.reasoning_tokens - 1] == 321  # </think>

    monkeypatch.setattr(recovery, "FIRST_PAUSE_SECONDS", 0.001)
    front.engine.sizes, front.engine.failure = (4,), UnavailableError("it is stopping")
    with client.Client(front.address, api_key="") as patient:
        replies = list(patient.stream(CHAT, **options))
    assert gathered(replies) == gathered([whole])
    assert replies[-1].usage == whole.usage
    assert (sum(bool(reply.tool_calls) for reply in replies) > 2) == stream_tool_calls


def test_a_reply_goes_back_as_history(thinker):
    front = thinker()
    reply = front.client.generate(CHAT, tools=TOOLS, separate_reasoning=True, parallel_tool_calls=False)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "At noon."}
    ids = front.client.tokenize([*CHAT, reply.message, result], tools=TOOLS, add_generation_prompt=False)
    text = tokenizer_with(THINKING_TOOLS).decode(ids)
    assert "The table.Wait." in text
    assert text.endswith('{"port": "Brest", "days": 2}}\n\ntool\nAt noon.\n')


def test_a_stop_string_hides_the_markers_after_it(thinker):
    reply = thinker().client.generate(CHAT, tools=TOOLS, separate_reasoning=True, stop=".\n\n\nWa")
    assert gathered([reply]) == ("The table", "", {})


def test_the_server_may_separate_by_default_and_then_leaves_room_for_an_answer(thinker):
    front = thinker("<think>Hm.</think>Noon.", separate_reasoning=True)
    assert front.client.generate(CHAT).content == "Noon."
    assert front.client.generate(CHAT, separate_reasoning=False).content == "Hm.Noon."
    front.client.generate(CHAT, thinking_token_budget=100)
    front.client.generate(CHAT, reasoning_effort="low", max_tokens=5000)
    front.client.generate(CHAT, reasoning_effort="none")
    limits = [
        (request.max_tokens, request.grammar and json.loads(request.grammar)["budget"]["tokens"])
        for request in front.engine.requests
    ]
    thought = reply_plan.DEFAULT_THOUGHT_TOKENS
    assert limits == [(thought + 1024, thought), (1024, None), (1124, 100), (5000, 1024), (1024, None)]


def test_a_resumed_stream_keeps_its_date_past_midnight(thinker, monkeypatch):
    class Calendar(datetime.date):
        days = iter(range(1, 29))
        today = classmethod(lambda cls: cls(2024, 2, next(cls.days)))

    monkeypatch.setattr(intake.datetime, "date", Calendar)
    monkeypatch.setattr(recovery, "FIRST_PAUSE_SECONDS", 0.001)
    front = thinker("At noon, as on most days.")
    front.engine.failure = UnavailableError("it is stopping")
    with client.Client(front.address, api_key="") as patient:
        replies = list(patient.stream(CHAT, chat_template_kwargs={"dated": True}, receipt=True))
    assert len(front.engine.requests) > 1
    assert len({request.prompt for request in front.engine.requests}) == 1
    assert replies[0].date == replies[-1].receipt.date == "2024-02-01"


@pytest.mark.parametrize(
    ("options", "reason", "cause"),
    [
        ({"tool_choice": "any"}, "invalid_request", "tool_choice"),
        ({"tool_choice": "required"}, "invalid_request", "no tools"),
        ({"tools": TOOLS, "tool_name": "other"}, "invalid_request", "not among the tools"),
        ({"tools": TOOLS, "min_tokens": 2}, "invalid_request", "min_tokens cannot go with"),
        ({"reasoning_effort": "much"}, "invalid_request", "effort"),
        ({"thinking_token_budget": -2}, "invalid_request", "budget"),
        ({"date": "31.12."}, "invalid_request", "date"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "invalid_request", "new turn"),
        ({"model": "other"}, "model_not_found", "not served"),
        ({"tools": TOOLS * 3}, "context_length_exceeded", "too long"),
    ],
)
def test_a_refusal_names_its_cause_and_has_a_reason(thinker, options, reason, cause):
    with pytest.raises(client.InvalidRequestError, match=cause) as raised:
        thinker(context_length=400).client.generate(CHAT, **options)
    assert raised.value.reason == reason


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "options", [{"tools": TOOLS, "tool_name": "tide"}, {"json_schema": PARAMETERS}], ids=["call", "schema"]
)
def test_a_thought_ends_at_its_budget_and_the_grammar_follows_in_every_mode(server, options, temperature):
    options = options | {"separate_reasoning": True, "thinking_token_budget": 13, "temperature": temperature}
    alone, *drafted = (
        server.client.generate(CHAT, seed=5, mode=mode, receipt=True, **options)
        for mode in ("off", "serial", "pipelined")
    )
    assert [reply.token_ids for reply in drafted] == [alone.token_ids] * 2
    assert all(reply.speculation.accepted_tokens for reply in drafted)
    assert alone.reasoning_content
    assert alone.text.count("</think>") == 1
    answer = alone.tool_calls[0].arguments if "tools" in options else alone.content
    jsonschema.validate(json.loads(answer), PARAMETERS)
    assert server.client.audit(drafted[1].receipt).verdict == "consistent"


def test_a_receipt_records_the_date(server):
    receipt = server.client.generate(CHAT, chat_template_kwargs={"dated": True}, max_tokens=4, receipt=True).receipt
    assert server.client.audit(receipt).verdict == "consistent"
    receipt.date = "1999-12-31"
    assert server.client.audit(receipt).verdict != "consistent"


def test_a_reason_comes_through_serve(server):
    for call in server.client.generate, lambda ids: list(server.client.stream(ids)):
        with pytest.raises(client.InvalidRequestError) as raised:
            call([5] * 5000)
        assert raised.value.reason == "context_length_exceeded"


def test_a_receipt_for_the_served_name_is_not_from_another_model(thinker):
    front = thinker("Noon.", served_model_name="tides")
    assert front.client.audit(front.client.generate(CHAT, model="tides", receipt=True).receipt).verdict == "consistent"


def test_a_model_that_may_call_is_told_the_schema_of_its_answer(thinker):
    front, schema = thinker("{}"), {"title": "Zephyr"}
    for tool_choice in "auto", None, "none":
        reply = front.client.generate(CHAT, tools=TOOLS, tool_choice=tool_choice, json_schema=schema, receipt=True)
        assert front.client.audit(reply.receipt).verdict == "consistent"
    prompts = [tokenizer_with(THINKING_TOOLS).decode(request.prompt) for request in front.engine.requests[::2]]
    assert ["Zephyr" in prompt for prompt in prompts] == [True, False, False]


@pytest.mark.parametrize("stream_tool_calls", [False, True])
def test_a_call_that_the_text_does_not_make_is_not_consistent(thinker, stream_tool_calls):
    front, options = thinker(), {"separate_reasoning": True, "stream_tool_calls": stream_tool_calls, "receipt": True}
    receipt = list(front.client.stream(CHAT, tools=TOOLS, **options))[-1].receipt
    assert front.client.audit(receipt).verdict == "consistent"
    receipt.message.tool_calls[1].arguments = '{"port": "Oslo", "days": 2}'
    findings = front.client.audit(receipt)
    assert (findings.verdict, "tool_calls" in findings.reasons[0]) == ("inconclusive", True)
