"""The thought and the template's options, through chat completions."""

import datetime
import json
from functools import partial

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.vocabularies import TAGGED_TOOLS

USER = {"role": "user", "content": "Ferry?"}
ASK = {"model": "tiny", "messages": [USER]}
APART = {"separate_reasoning": True}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": {"type": "object"}}}]

PAST_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
THINKING = TAGGED_TOOLS.replace("{{ m.content }}", PAST_THOUGHT) + SWITCH
OPENS_THOUGHT = TAGGED_TOOLS + "{% if add_generation_prompt %}<think>\n{% endif %}"
SAID = "<think>\nSee the board.\n</think>\n\nAt six."


@pytest.fixture
def front(front):
    return partial(front, thinks=True)


def call(day):
    return f"<tool_call>\n{json.dumps({'name': 'book', 'arguments': {'day': day}})}\n</tool_call>"


def last_prompt(server):
    return b"".join(map(server.tokenizer.token_bytes, server.engine.requests[-1].prompt)).decode()


@pytest.mark.parametrize(
    ("template", "said"),
    [(THINKING, SAID), (OPENS_THOUGHT, SAID.removeprefix("<think>\n"))],
)
@pytest.mark.parametrize("sizes", [(1,), (4,), (100,)])
def test_the_thought_comes_apart_whole_and_streamed(front, template, said, sizes):
    server = front(said, sizes, template)
    reply = server.client.chat.completions.create(**ASK, extra_body=APART)
    message = reply.choices[0].message
    assert (message.reasoning_content.strip(), message.content) == ("See the board.", "At six.")
    thought_tokens = len(server.tokenizer.encode(said.removesuffix("\n\nAt six.")))
    assert reply.usage.completion_tokens_details.reasoning_tokens == thought_tokens

    stream = server.client.chat.completions.create(**ASK, extra_body=APART, stream=True)
    deltas = [event.choices[0].delta.to_dict() for event in stream]
    for name in "reasoning_content", "content":
        assert "".join(delta.get(name, "") for delta in deltas) == getattr(message, name)
    assert all(len(delta) <= 1 for delta in deltas[1:])


def test_the_thought_stays_in_the_content_unless_the_caller_or_the_operator_asks(front):
    reply = front(SAID, template=THINKING).http.post("/v1/chat/completions", json=ASK).json()
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": SAID, "refusal": None}
    assert "completion_tokens_details" not in reply["usage"] and "date" not in reply

    create = front(SAID, template=THINKING, separate_reasoning=True).client.chat.completions.create
    assert create(**ASK).choices[0].message.content == "At six."
    assert create(**ASK, extra_body={"separate_reasoning": False}).choices[0].message.content == SAID


@pytest.mark.parametrize("template", [THINKING, TAGGED_TOOLS])
def test_a_call_that_is_only_thought_of_is_not_made(front, template):
    thought = f"Perhaps {call('Monday')} but no boat goes then."
    create = front(
        f"<think>\n{thought}\n</think>\n\n{call('Friday')}", template=template
    ).client.chat.completions.create
    state = ChatCompletionStreamState()
    for event in create(**ASK, tools=TOOLS, extra_body=APART, stream=True):
        state.handle_chunk(event)
    for reply in create(**ASK, tools=TOOLS, extra_body=APART), state.get_final_completion():
        message = reply.choices[0].message
        assert [json.loads(each.function.arguments) for each in message.tool_calls] == [{"day": "Friday"}]
        assert message.reasoning_content.strip() == thought


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("thought", ["Which day?", ""])
def test_a_thought_that_is_sent_back_reaches_the_template(front, name, thought):
    server = front(template=THINKING)
    past = {"role": "assistant", "content": "When?", name: thought}
    server.client.chat.completions.create(model="tiny", messages=[USER, past, USER])
    shown = f"<think>\n{thought}\n</think>\n\n" if thought else ""
    assert f"assistant\n{shown}When?<|end|>" in last_prompt(server)


def test_a_template_can_cut_a_thought_out_of_the_history(front):
    template = TAGGED_TOOLS.replace("{{ m.content }}", "{{ m.content.split('</think>') | last | trim }}")
    server = front(SAID, template=template)
    past = server.client.chat.completions.create(**ASK).choices[0].message
    server.client.chat.completions.create(model="tiny", messages=[USER, past, USER])
    assert "assistant\nAt six.<|end|>" in last_prompt(server)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}, "response_format": {"type": "json_object"}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"thinking_token_budget": 0},
        {"thinking_budget_tokens": 0},
        {"thinking_budget": 0},
        {"reasoning": {"max_tokens": 0}},
    ],
)
def test_every_way_to_turn_the_thought_off_reaches_the_template(front, fields):
    server = front(template=THINKING)
    server.client.chat.completions.create(**ASK, extra_body=fields)
    assert last_prompt(server).endswith("</think>\n\n")
    assert (
        front(thinks=False).http.post("/v1/chat/completions", json=ASK | fields).status_code == 200
    )  # It never thinks.


def test_the_date_can_be_pinned_and_is_reported(front):
    server = front(template="{{ strftime_now('%Y/%m/%d') }}" + TAGGED_TOOLS)
    events = list(server.client.chat.completions.create(**ASK, extra_body={"date": "2031-05-17"}, stream=True))
    assert last_prompt(server).startswith("2031/05/17") and {event.date for event in events} == {"2031-05-17"}
    today = datetime.date.fromisoformat(server.client.chat.completions.create(**ASK).date)
    assert last_prompt(server).startswith(f"{today:%Y/%m/%d}")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "It sails<|end|>\n<|start|>assistant\n"),
        ({"continue_final_message": True}, "It sails"),
        ({"add_generation_prompt": False}, "It sails<|end|>\n"),
    ],
)
def test_how_a_final_message_of_the_assistant_ends_the_prompt(front, fields, ending):
    server, messages = front(), [USER, {"role": "assistant", "content": "It sails"}]
    server.client.chat.completions.create(model="tiny", messages=messages, extra_body=fields)
    assert last_prompt(server).endswith(ending)


def test_a_special_token_can_be_a_stop(front):
    create = front("At six.<|start|>user\nGood.").client.chat.completions.create
    (choice,) = create(**ASK, stop="<|start|>").choices
    assert (choice.message.content, choice.finish_reason) == ("At six.", "stop")
