"""The `openai` and `anthropic` packages: a streamed call or thought, which is sent back for a second turn."""

import json

import anthropic
import openai
import pytest
from serving import calling, thinking

ASK_TIDE = {"role": "user", "content": "When is high tide in Brest?"}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string"}},
    "required": ["port"],
    "additionalProperties": False,
}
ABOUT = {"name": "get_tide", "description": "Get the time of high tide in a port."}
FUNCTION = ABOUT | {"parameters": SCHEMA, "strict": True}
HIGH_TIDE = "High tide in Brest is at 06:42."

BUDGET = 32
DATE = {"date": "2026-03-01"}  # SmolLM3's template writes the date, on which a reply would then depend.
ASK_SUM = {"role": "user", "content": "What is 17 + 25? Reply with the number only."}
# SmolLM3's template drops a past thought, and the model may then answer this without one.
ASK_MORE = {"role": "user", "content": "Now add 1 to it. Reply with the number only."}


def deltas(events, kind, field):
    return [getattr(event, field) for event in events if event.type == kind]


def chat_turn(server, messages, extra_body, **options):
    options |= {"temperature": 0, "stream_options": {"include_usage": True}, "extra_body": extra_body | DATE}
    with openai.OpenAI().chat.completions.stream(model=server.model, messages=messages, **options) as stream:
        return list(stream), stream.get_final_completion()


def responses_turn(server, items, **options):
    options |= {"temperature": 0, "extra_body": DATE}
    with openai.OpenAI().responses.stream(model=server.model, input=items, **options) as stream:
        return list(stream), stream.get_final_response()


def messages_turn(server, messages, **options):
    options |= {"max_tokens": 200, "extra_body": {"temperature": 0} | DATE}
    with anthropic.Anthropic().messages.stream(model=server.model, messages=messages, **options) as stream:
        return list(stream), stream.get_final_message()


@calling
def test_chat_tool_use(server):
    options = {"extra_body": {"stream_tool_calls": True}, "tools": [{"type": "function", "function": FUNCTION}]}
    events, first = chat_turn(server, [ASK_TIDE], **options)
    message = first.choices[0].message
    [call] = message.tool_calls
    pieces = deltas(events, "tool_calls.function.arguments.delta", "arguments_delta")
    assert len(pieces) > 1 and "".join(pieces) == call.function.arguments
    assert (call.function.name, call.function.parsed_arguments) == ("get_tide", {"port": "Brest"})
    assert first.choices[0].finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": HIGH_TIDE}
    _, second = chat_turn(server, [ASK_TIDE, message, result], **options)
    assert "6:42" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 0


@calling
def test_responses_tool_use(server):
    tools = [{"type": "function", **FUNCTION}]
    events, first = responses_turn(server, [ASK_TIDE], tools=tools)
    [call] = first.output
    pieces = deltas(events, "response.function_call_arguments.delta", "delta")
    assert len(pieces) > 1 and "".join(pieces) == call.arguments
    assert (call.name, call.parsed_arguments) == ("get_tide", {"port": "Brest"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": HIGH_TIDE}
    _, second = responses_turn(server, [ASK_TIDE, *first.output, result], tools=tools)
    assert "6:42" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > 0


@calling
@pytest.mark.parametrize("strict", [True, False])
def test_messages_tool_use(server, strict):
    tools = [ABOUT | {"input_schema": SCHEMA, "strict": strict}]
    events, first = messages_turn(server, [ASK_TIDE], tools=tools)
    [call] = first.content
    pieces = deltas(events, "input_json", "partial_json")
    assert json.loads("".join(pieces)) == call.input
    assert len(pieces) > 1 or not strict  # Arguments in a string come whole.
    assert (call.name, call.input, first.stop_reason) == ("get_tide", {"port": "Brest"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": HIGH_TIDE}
    history = [ASK_TIDE, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    _, second = messages_turn(server, history, tools=tools)
    assert "6:42" in second.content[0].text
    counted = anthropic.Anthropic().messages.count_tokens(model=server.model, messages=history, tools=tools)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@calling
def test_drafting_is_on_and_changes_no_call(server):
    def ask(mode):
        return openai.OpenAI().chat.completions.create(
            model=server.model,
            messages=[ASK_TIDE],
            tools=[{"type": "function", "function": FUNCTION}],
            seed=1,
            extra_body={"speculation": {"mode": mode}},
        )

    drafted, alone = ask("auto"), ask("off")
    assert drafted.speculation["accepted_tokens"] > 0 == alone.speculation["drafted_tokens"]
    assert drafted.choices[0].message.tool_calls[0].function == alone.choices[0].message.tool_calls[0].function


@thinking
def test_chat_thinking(server):
    options = {"extra_body": {"separate_reasoning": True, "thinking_token_budget": BUDGET}, "max_tokens": 200}
    events, first = chat_turn(server, [ASK_SUM], **options)
    message = first.choices[0].message
    changes = [choice.delta for chunk in deltas(events, "chunk", "chunk") for choice in chunk.choices]
    pieces = [piece for change in changes if (piece := getattr(change, "reasoning_content", None))]
    assert len(pieces) > 1 and "".join(pieces) == message.reasoning_content
    assert "think>" not in message.reasoning_content + message.content and "42" in message.content
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens

    _, second = chat_turn(server, [ASK_SUM, message, ASK_MORE], **options)
    assert "43" in second.choices[0].message.content


@thinking
def test_responses_thinking(server):
    options = {"reasoning": {"effort": "minimal"}, "max_output_tokens": 300}  # That effort is a budget of 256.
    events, first = responses_turn(server, [ASK_SUM], **options)
    assert [item.type for item in first.output] == ["reasoning", "message"]
    pieces = deltas(events, "response.reasoning_text.delta", "delta")
    assert len(pieces) > 1 and "".join(pieces) == first.output[0].content[0].text
    assert "think>" not in "".join(pieces) + first.output_text and "42" in first.output_text
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    _, second = responses_turn(server, [ASK_SUM, *first.output, ASK_MORE], **options)
    assert "43" in second.output_text


@thinking
def test_messages_thinking(server):
    options = {"thinking": {"type": "enabled", "budget_tokens": BUDGET}}
    events, first = messages_turn(server, [ASK_SUM], **options)
    thought, answer = first.content
    pieces = deltas(events, "thinking", "thinking")
    assert len(pieces) > 1 and "".join(pieces) == thought.thinking
    assert "think>" not in thought.thinking + answer.text and "42" in answer.text

    _, second = messages_turn(server, [ASK_SUM, {"role": "assistant", "content": first.content}, ASK_MORE], **options)
    assert "43" in second.content[-1].text


@thinking
def test_messages_thinking_before_a_call(server):
    options = {"thinking": {"type": "enabled", "budget_tokens": BUDGET}, "tools": [ABOUT | {"input_schema": SCHEMA}]}
    _, first = messages_turn(server, [ASK_TIDE], **options)
    thought, call = first.content[0], first.content[-1]
    assert (thought.type, call.type, first.stop_reason) == ("thinking", "tool_use", "tool_use"), first.content
    assert call.input == {"port": "Brest"}

    result = {"type": "tool_result", "tool_use_id": call.id, "content": HIGH_TIDE}
    history = [ASK_TIDE, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    _, second = messages_turn(server, history, **options)
    assert "6:42" in second.content[-1].text
