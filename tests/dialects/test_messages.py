import json
from dataclasses import replace

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from foredraft.decoding.errors import GenerationError, OverloadedError

PATH = "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "time", "input_schema": {"type": "object"}}
USER = {"role": "user", "content": "Kraków?"}
CHAT = {"model": "tiny", "messages": [USER], "tools": [WEATHER, CLOCK]}
ASK = CHAT | {"max_tokens": 500}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Kraków"}}\n</tool_call>'
TURN = f"<think>Which city?</think>Wait.{CALL}"
EVENT = TypeAdapter(RawMessageStreamEvent)


def streamed(server, **body):
    with server.messages.stream(**body) as stream:
        return stream.get_final_message()


def turns(*said):
    return "".join(f"<|start|>{turn}<|end|>\n" for turn in said)


@pytest.mark.parametrize("size", [1, 2, 5, 500])
def test_a_stream_adds_up_to_the_whole_message(front, size):
    server = front(TURN)
    server.engine.sizes = (size,)
    for message in streamed(server, **ASK), Message.model_validate(server.http.post(PATH, json=ASK).json()):
        thought, text, call = message.content
        assert (thought.thinking, text.text) == ("Which city?", "Wait.")
        assert (call.name, call.input, message.stop_reason) == ("weather", {"city": "Kraków"}, "tool_use")
        usage = message.usage
        assert (usage.input_tokens, usage.output_tokens) == (len(server.request.prompt), len(server.engine.script))
        assert 0 < usage.output_tokens_details.thinking_tokens < usage.output_tokens
        assert message.guarantee == "SAME_TOKENS"


def test_the_events_come_in_order_and_no_block_is_empty(front):
    server = front(f"<think>\n\n</think>\n\n{CALL}\n{CALL}\n")
    events = [event for event in server.events(PATH, ASK) if event["type"] != "ping"]
    for event in events:
        EVENT.validate_python(event)
    outline = [(event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in (0, 1) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [event["content_block"]["type"] for event in events if "content_block" in event] == ["tool_use"] * 2
    assert events[0]["message"]["usage"]["input_tokens"] == len(server.request.prompt)


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Which city?"), ("omitted", "")])
def test_thinking_and_tool_use_go_back_for_a_second_turn(front, display, shown):
    server = front(TURN)
    content = streamed(server, **ASK, thinking={"type": "adaptive", "display": display}).content
    assert content[0].thinking == shown
    assert content[0].signature
    result = {"type": "tool_result", "tool_use_id": content[2].id, "content": "no such city", "is_error": True}
    answer = {"role": "user", "content": [{"type": "text", "text": "Well?"}, result]}
    server.messages.create(**ASK | {"messages": [USER, {"role": "assistant", "content": content}, answer]})
    assert turns(f"assistant\n{TURN}", "tool\nError: no such city", "user\nWell?") in server.prompt


def test_a_reply_that_is_cut_anywhere_can_be_sent_back(front):
    server = front(TURN)
    last_blocks = []
    for limit in range(1, len(server.engine.script), 4):
        for message in (
            streamed(server, **CHAT, max_tokens=limit),
            server.messages.create(**CHAT, max_tokens=limit),
        ):
            assert message.stop_reason == "max_tokens"
            history = [USER, {"role": "assistant", "content": message.content}, USER]
            server.messages.create(**CHAT | {"messages": history}, max_tokens=1)
        last_blocks += message.content[-1:]
    assert {block.type for block in last_blocks} == {"thinking", "text", "tool_use"}
    assert {json.dumps(block.input) for block in last_blocks if block.type == "tool_use"} <= {
        "{}",
        json.dumps({"city": "Kraków"}),
    }


def test_each_way_of_stopping_has_its_reason(front):
    server = front("One, two. Three.")
    assert streamed(server, **ASK).stop_reason == "end_turn"
    stopped = streamed(server, **ASK, stop_sequences=["?", "."])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", ".", "One, two")
    server.engine.info.context_length = len(server.request.prompt) + 2
    assert streamed(server, **ASK).stop_reason == "model_context_window_exceeded"


def test_cached_tokens_are_counted_apart(front, monkeypatch):
    server = front()
    deltas = server.engine._deltas
    monkeypatch.setattr(
        server.engine,
        "_deltas",
        lambda request: (replace(each, stats=replace(each.stats, cached_tokens=16)) for each in deltas(request)),
    )
    usage = streamed(server, **ASK).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (16, len(server.request.prompt) - 16)


def test_a_last_message_of_the_assistant_is_continued(front):
    server = front(" sunny.")
    message = server.messages.create(**ASK | {"messages": [USER, {"role": "assistant", "content": "It is"}]})
    assert server.prompt.endswith("<|start|>assistant\nIt is")
    assert message.content[0].text == " sunny."


def test_thinking_is_switched_and_bounded(front):
    server = front(TURN)
    server.messages.create(**ASK, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert server.prompt.endswith("<think></think>")
    server.messages.create(**ASK, thinking={"type": "adaptive"})
    assert (server.prompt.endswith("assistant\n"), server.request.grammar) == (True, None)
    server.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 123})
    assert "123" in server.request.grammar


def test_typed_output_and_a_named_tool_run_under_a_grammar(front):
    class Place(BaseModel):
        altitude: int

    server = front('{"altitude": 219}')
    assert server.messages.parse(**ASK, output_format=Place).parsed_output == Place(altitude=219)
    assert "altitude" in server.request.grammar
    server = front(CALL)
    assert server.messages.create(**ASK, tool_choice={"type": "tool", "name": "weather"}).stop_reason == "tool_use"
    assert ("weather" in server.request.grammar, "time" in server.request.grammar) == (True, False)


@pytest.mark.parametrize(
    "extra", [{}, {"tools": [WEATHER], "output_config": {"format": {"type": "json_schema", "schema": {}}}}]
)
def test_count_tokens_counts_the_prompt_that_a_message_would_have(front, extra):
    server = front()
    chat = CHAT | extra | {"system": "Be brief.", "thinking": {"type": "disabled"}}
    counted = server.messages.count_tokens(**chat).input_tokens
    assert server.engine.requests == []
    assert counted == server.messages.create(**chat, max_tokens=1).usage.input_tokens
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.messages.count_tokens(**chat | {"model": "another"})


def test_a_request_as_claude_code_makes_it_is_understood_in_full(front, caplog):
    def text(said):
        return {"type": "text", "text": said, "cache_control": {"type": "ephemeral"}}

    body = {
        "model": "tiny",
        "system": [text("x-anthropic-billing-header: cc_version=2;"), text("Code.")],
        "messages": [
            {"role": "user", "content": [text("Hi.")]},
            {"role": "system", "content": [text("It is Monday.")], "output_config": {"effort": "medium"}},
        ],
        "tools": [WEATHER, CLOCK | {"defer_loading": True}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    server = front()
    kinds = [event["type"] for event in server.events(f"{PATH}?beta=true", body)]
    assert (kinds[:2], kinds[-2:]) == (["message_start", "ping"], ["message_delta", "message_stop"])
    assert turns("system\nCode.", "user\nHi.", "system\nIt is Monday.") in server.prompt
    assert "ignoring" not in caplog.text


def test_a_deferred_tool_is_shown_once_the_conversation_has_it(front):
    server = front()

    def shown(*later, tools=()):
        body = ASK | {"tools": [WEATHER, CLOCK | {"defer_loading": True}, *tools], "messages": [USER, *later]}
        assert server.http.post(PATH, json=body).status_code == 200
        return [tool["function"]["name"] for tool in json.loads(server.prompt.split("\n")[1].removesuffix("<|end|>"))]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference"} | tool}]}

    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "time"}]}
    assert shown() == ["weather"]
    assert shown(search, {"role": "user", "content": [found]}) == ["weather", "time"]
    assert shown(change("tool_addition", name="time"), change("tool_removal", name="weather")) == ["time"]
    inline = change("tool_addition", type="tool_definition", definition=CLOCK | {"name": "date"})
    assert shown(inline) == ["weather", "date"]
    assert shown(tools=[{"type": "tool_search_tool_bm25_20251119", "name": "search"}]) == ["weather", "time"]


def test_what_the_caller_clears_is_left_out(front):
    def thinking(thought):
        blocks = [{"type": "thinking", "thinking": thought, "signature": "theirs"}, {"type": "text", "text": "So."}]
        return {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "theirs"}, *blocks]}

    def reminder(said):
        return {"role": "system", "content": said, "clear_at": "next_user_message"}

    server = front()
    messages = [USER, reminder("stale"), thinking("older"), USER, thinking("newer"), USER, reminder("fresh")]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    server.http.post(PATH, json=ASK | {"messages": messages, "context_management": {"edits": [edit]}})
    assert [word for word in ("stale", "older", "newer", "fresh") if word in server.prompt] == ["newer", "fresh"]


def test_failures_have_anthropics_shape(front):
    server = front(context_length=64)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):  # Claude Code looks for these words.
        streamed(server, **ASK)
    server = front()
    server.engine.failure = GenerationError("it broke")
    assert server.events(PATH, ASK)[-1] == {"type": "error", "error": {"type": "api_error", "message": "it broke"}}
    server.engine.refusal = OverloadedError("it is full")
    with pytest.raises(anthropic.RateLimitError) as refused:
        streamed(server, **ASK)
    assert refused.value.body == {"type": "error", "error": {"type": "rate_limit_error", "message": "it is full"}}
    assert refused.value.response.headers["retry-after"] == "1"
    assert server.http.get(PATH).json()["type"] == "error"


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "user"}]}, "messages.0: needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0: the type 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "the role 'user' takes only"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0: the type 'bash_20250124'"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: the type 'tool' needs a name"),
        ({"tools": [{"type": "web_search_20250305"}], "tool_choice": {"type": "any"}}, "no tools"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: "),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112' is not supported"),
        ({"output_config": {"effort": "immense"}}, "effort"),
        ({"response_format": {"type": "json_object"}}, "response_format: only /v1/chat/completions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(front, fields, told):
    response = front().http.post(PATH, json=ASK | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert told in error["message"]
