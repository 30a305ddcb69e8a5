import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.vocabularies import BARE_TOOLS, TAGGED_TOOLS

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "time")]
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Kraków?"}], "tools": TOOLS}
WEATHER = '{"name": "weather", "arguments": {"city": "Kraków"}}'
TWO_CALLS = f'Wait.<tool_call>{WEATHER}</tool_call>\n<tool_call>{{"name": "time"}}</tool_call>'


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_streamed_calls_equal_whole_ones_wherever_the_deltas_break(front):
    server = front(TWO_CALLS, template=TAGGED_TOOLS)
    choices = [server.client.chat.completions.create(**ASK).choices[0]]
    for first in range(1, 8):
        for rest in 1, 4, 7:
            server.engine.sizes = (first, *[rest] * 100)
            state = ChatCompletionStreamState()
            for event in server.client.chat.completions.create(**ASK, stream=True):
                state.handle_chunk(event)
            choices += state.get_final_completion().choices
    for choice in choices:
        assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
        assert calls(choice) == [("weather", {"city": "Kraków"}), ("time", {})]


@pytest.mark.parametrize("template", [TAGGED_TOOLS, BARE_TOOLS], ids=["tagged", "bare"])
@pytest.mark.parametrize(
    ("tool_choice", "may_ask_the_time"),
    [("required", True), ({"type": "function", "function": {"name": "weather"}}, False)],
)
def test_a_forced_call_runs_under_a_grammar(front, template, tool_choice, may_ask_the_time):
    server = front(WEATHER, template=template)
    (choice,) = server.client.chat.completions.create(**ASK, tool_choice=tool_choice).choices
    assert (choice.message.content, calls(choice)) == (None, [("weather", {"city": "Kraków"})])
    grammar = server.engine.requests[0].grammar
    assert ('"weather"' in grammar, '"time"' in grammar) == (True, may_ask_the_time)


def test_a_call_and_its_result_go_back_into_the_prompt(front):
    server = front(WEATHER, template=BARE_TOOLS)
    message = server.client.chat.completions.create(**ASK).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    server.client.chat.completions.create(**ASK | {"messages": [*ASK["messages"], message.model_dump(), result]})
    prompt = server.tokenizer.decode(server.engine.requests[1].prompt)
    assert prompt.endswith('{"name": "weather", "parameters": {"city": "Kraków"}}\ntool\nsunny\nassistant\n')


def test_choosing_none_hides_the_tools(front):
    server = front(TWO_CALLS, template=TAGGED_TOOLS)
    assert server.client.chat.completions.create(**ASK, tool_choice="none").choices[0].message.content == TWO_CALLS
    assert "weather" not in server.tokenizer.decode(server.engine.requests[0].prompt)


def test_parallel_calls_can_be_turned_off(front):
    create = front(TWO_CALLS, template=TAGGED_TOOLS).client.chat.completions.create
    assert calls(create(**ASK, parallel_tool_calls=False).choices[0]) == [("weather", {"city": "Kraków"})]


def test_a_call_cut_short_is_content(front):
    (choice,) = front(WEATHER, template=BARE_TOOLS).client.chat.completions.create(**ASK, max_tokens=6).choices
    assert (calls(choice), choice.finish_reason, choice.message.content[:6]) == ([], "length", '{"name')


def test_a_template_without_tools_refuses_them(front):
    with pytest.raises(openai.BadRequestError, match="tools are not supported"):
        front().client.chat.completions.create(**ASK)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "not among the tools"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"response_format": {"type": "json_object"}}, "rule out tool calls"),
    ],
)
def test_contradictions_are_refused(front, options, told):
    with pytest.raises(openai.BadRequestError, match=told):
        front(template=TAGGED_TOOLS).client.chat.completions.create(**ASK | options)
