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
    ],
)
def test_contradictions_are_refused(front, options, told):
    with pytest.raises(openai.BadRequestError, match=told):
        front(template=TAGGED_TOOLS).client.chat.completions.create(**ASK | options)


@pytest.mark.parametrize("asked", [False, True])
def test_arguments_stream_only_when_asked_for(front, asked):
    create = front(TWO_CALLS, sizes=(2,), template=TAGGED_TOOLS).client.chat.completions.create
    events, state = (
        list(create(**ASK, stream=True, extra_body={"stream_tool_calls": asked})),
        ChatCompletionStreamState(),
    )
    for event in events:
        state.handle_chunk(event)
    (choice,) = state.get_final_completion().choices
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "Kraków"}), ("time", {})], "tool_calls")
    with_calls = [event for event in events if event.choices[0].delta.tool_calls]
    assert len(with_calls) > 4 if asked else with_calls == events[-1:]


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}]},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_under_auto_a_grammar_leaves_room_for_a_call(front, options):
    server = front(f"<tool_call>\n{WEATHER}\n</tool_call>", template=TAGGED_TOOLS)
    assert calls(server.client.chat.completions.create(**ASK | options).choices[0]) == [("weather", {"city": "Kraków"})]
    assert "weather" in server.engine.requests[0].grammar


def test_a_chat_goes_on_after_arguments_that_are_no_json(front):
    server = front(template=TAGGED_TOOLS)
    broken = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Gda'}}
    history = [{"role": "assistant", "tool_calls": [broken]}, {"role": "tool", "tool_call_id": "a", "content": "?"}]
    server.client.chat.completions.create(**ASK | {"messages": ASK["messages"] + history})
    assert "Gda" in server.tokenizer.decode(server.engine.requests[0].prompt)


def test_two_calls_go_back_to_a_template_that_takes_one_a_turn(front):
    refusal = "{{ raise_exception('too many') if m.tool_calls and m.tool_calls[1:] else '' }}{{ m.content }}"
    server = front(f"{WEATHER}; {WEATHER}", template=BARE_TOOLS.replace("{{ m.content }}", refusal))
    message = server.client.chat.completions.create(**ASK).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "hail"} for call in message.tool_calls]
    server.client.chat.completions.create(**ASK | {"messages": [*ASK["messages"], message, *results]})
    assert server.tokenizer.decode(server.engine.requests[1].prompt).count("hail") == len(results) > 0
