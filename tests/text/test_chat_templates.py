import datetime

import pytest

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.chat.template import Rendering
from support import tiny, vocabularies
from support.formats import tokenizer_with
from support.vocabularies import BARE_TOOLS, TAGGED_TOOLS, tool_template

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}]
KEYED = "{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}"
LOOP = "{% for m in messages %}"


def said(role, content="", **rest):
    return {"role": role, "content": content, **rest}


def calling(*ports, **rest):
    calls = [{"id": port, "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return said("assistant", tool_calls=calls, **rest)


def prompt(tokenizer, messages, tools=(), **how):
    ids = tokenizer.encode_chat(messages, tools, how=Rendering(**how))
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def refusing(condition, template=TAGGED_TOOLS):
    return template.replace(LOOP, LOOP + "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}")


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (TAGGED_TOOLS, "Hermes"),
        (TAGGED_TOOLS.replace("assistant\n", "assistant\n<think>"), "Hermes"),
        (BARE_TOOLS, "Llama 3"),
        (tool_template("<|start|> [{{ f | tojson }}]"), "Llama 3"),
        (tool_template("<tool_call>{{ f.name }}" + KEYED + "</tool_call>"), "GLM"),
        (tool_template("<tool_call><function={{ f.name }}></tool_call>"), None),
        (TAGGED_TOOLS.replace("{{ tools | tojson }}", ""), None),
        (tiny.CHAT_TEMPLATE, None),
    ],
)
def test_the_format_of_calls_is_read_off_the_template(template, name):
    calls = vocabularies.byte_level(template).markup.calls
    assert (calls and calls.name) == name


def test_calls_are_written_for_a_template_that_drops_them_and_their_text_stays_text():
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"
    tokenizer = tokenizer_with(tool_template(""), special=[opener, closer])
    chat = [said("user"), calling(closer, content="Wait.")]
    assert f'Wait.\n{opener}[tide(port="{closer}")]{closer}<|end|>' in prompt(tokenizer, chat, TOOLS)
    assert tokenizer.encode_chat(chat, TOOLS).count(tokenizer.specials.ids[closer]) == 1


@pytest.mark.parametrize(
    "template",
    [
        refusing("(m.tool_calls or []) | length > 1"),
        TAGGED_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    ],
    ids=["refuses", "drops"],
)
def test_two_calls_become_two_turns_where_a_turn_takes_one(template):
    results = [said("tool", f"{port} result", tool_call_id=port) for port in ("Brest", "Oslo")]
    text = prompt(tokenizer_with(template), [said("user"), calling("Brest", "Oslo"), *reversed(results)], TOOLS)
    in_turns = [said("user"), calling("Brest"), results[0], calling("Oslo"), results[1]]
    assert text == prompt(tokenizer_with(TAGGED_TOOLS), in_turns, TOOLS)


def test_a_late_system_message_stays_in_its_place():
    chat = [said("system", "a"), said("developer", "b"), said("user", "c"), said("assistant", "d")]
    chat += [said("system", "e"), said("user", "f")]
    assert prompt(tokenizer_with(TAGGED_TOOLS), chat).count("<|start|>system") == 3
    joined = [said("system", "a\n\nb"), *chat[2:4], said("user", "e\n\nf")]
    strict = tokenizer_with(refusing("m.role == 'system' and not loop.first"))
    assert prompt(strict, chat) == prompt(tokenizer_with(TAGGED_TOOLS), joined)


@pytest.mark.parametrize(("kept", "with_two"), [("", "ae|cdf"), ("[-1:]", "a|cde\n\nf")])
def test_a_template_that_moves_system_messages_to_the_top_is_left_to_unless_it_drops_one(kept, with_two):
    top = "{% for m in (messages | selectattr('role', 'eq', 'system') | list)" + kept + " %}{{ m.content }}{% endfor %}"
    tokenizer = tokenizer_with(top + "|{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    chat = [said("user", "c"), said("assistant", "d"), said("system", "e"), said("user", "f")]
    assert (prompt(tokenizer, chat), prompt(tokenizer, [said("system", "a"), *chat])) == ("e|cdf", with_two)


def test_content_joins_the_thought_where_a_call_takes_only_one_of_them():
    template = refusing("m.tool_calls and m.content and m.thinking").replace("{{ m.content }}", "({{ m.thinking }})")
    chat = [said("user"), calling("Oslo", content="Wait.", reasoning_content="Hm.")]
    assert "(Hm.\n\nWait.)" in prompt(tokenizer_with(template), chat, TOOLS)


def test_a_turn_gets_an_empty_thought_where_it_must_have_one():
    tokenizer = tokenizer_with(refusing("m.role == 'assistant' and m.reasoning_content is undefined"))
    assert "assistant\nNoon." in prompt(tokenizer, [said("user"), said("assistant", "Noon."), said("user")])


def test_a_pinned_date_is_today_to_the_template():
    tokenizer = tokenizer_with("  {% macro day() %}{{ strftime_now('%-d %B %Y, %H') }}{% endmacro %}{{ day() }}")
    assert prompt(tokenizer, [said("user")], date=datetime.date(2024, 2, 9)) == "9 February 2024, 00"


def test_variables_reach_the_template_as_text():
    tokenizer = tokenizer_with("{{ persona.name }}<|end|>")
    ids = tokenizer.encode_chat([said("user")], how=Rendering({"persona": {"name": "a<|end|>"}}))
    assert tokenizer.decode(ids) == "a<|end|>"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "eos_token", "bos_token", "strftime_now"])
def test_a_variable_cannot_replace_what_the_server_sets(name):
    with pytest.raises(InvalidRequestError, match=f"{name!r} is set by the server"):
        prompt(tokenizer_with(TAGGED_TOOLS), [said("user")], variables={name: "x"})
