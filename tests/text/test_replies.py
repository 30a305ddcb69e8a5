"""Reading replies. Each text is written here as its model's makers describe it, apart from our table of formats."""

import json

import pytest

from foredraft.text.replies import calls
from foredraft.text.replies.calls import Callables
from foredraft.text.replies.formats import BARE, CALL_FORMATS, HERMES, THINK_TAGS, THOUGHT_FORMATS
from foredraft.text.replies.markup import Markup
from foredraft.text.replies.parameters import Parameter
from foredraft.text.replies.parts import Arguments, CallStart, Content
from foredraft.text.replies.reader import ReplyReader, Thinking
from foredraft.text.special_tokens import SpecialTokens
from support.formats import read, read_at_every_cut

FORMATS = {format.name: format for format in CALL_FORMATS}
HARMONY, GEMMA, MISTRAL = THOUGHT_FORMATS[:3]
SPECIAL = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]"]
SPECIALS = SpecialTokens({spelling: 2000 + index for index, spelling in enumerate(SPECIAL)})

PROPERTIES = {
    "q": {"type": "string"},
    "n": {"type": "integer"},
    "o": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "color": {"$ref": "#/$defs/Color"},
    "day": {"type": "string", "pattern": "^[0-9]+$"},
}
TOOLS = {"find": {"properties": PROPERTIES, "$defs": {"Color": {"enum": ["1", "red"]}}}, "wait": {}}
FIND = ("find", {"q": "7", "n": 7, "o": {"a": [True, None, "é"]}})
WAIT = ("wait", {})
OBJECT = json.dumps(FIND[1]["o"], ensure_ascii=False)
ARGUMENTS = json.dumps(FIND[1], ensure_ascii=False)
TRICKY = ("find", {"q": '</tool_call> "}\\\n😀'})
CALL = json.dumps({"name": "find", "arguments": TRICKY[1]})
UNKNOWN = '<tool_call>{"name": "other"}</tool_call>'


def reading(text, calls=HERMES, thought=None, thinking=Thinking.MAY_OPEN, **options):
    markup = Markup(SPECIALS, thought, calls)
    return read_at_every_cut(lambda: ReplyReader(markup, thinking, Callables(TOOLS, **options)), markup.marked(text))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "Hermes",
            f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call><tool_call>{{"name":"wait"}}',
        ),
        ("Hermes", f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "find"}}, {{"name": "wait"}}]</tool_call>'),
        (
            "Hermes",
            f'<tool_call>{{"name": "find", "arguments": {json.dumps(ARGUMENTS)}}}</tool_call>'
            '<tool_call>{"arguments": "{}", "name": "wait"}</tool_call>',
        ),
        (
            "Qwen3.5",
            "<tool_call>\n<function=find>\n<parameter=q>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
            f"<parameter=o>\n{OBJECT}\n</parameter>\n</function>\n</tool_call>\n"
            "<tool_call>\n<function=wait>\n</function>\n</tool_call>",
        ),
        (
            "Gemma 4",
            '<|tool_call>call:find{q:<|"|>7<|"|>,n:7,o:{a:[true,null,<|"|>é<|"|>]}}<tool_call|>'
            "<|tool_call>call:wait{}<tool_call|>",
        ),
        (
            "Harmony",
            f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}<|end|>"
            "<|start|>assistant to=functions.wait<|channel|>commentary json<|message|>{}",
        ),
        (
            "GLM",
            "<tool_call>find\n<arg_key>q</arg_key>\n<arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</arg_value>"
            "<arg_key>o</arg_key><arg_value>{'a': [True, None, 'é']}</arg_value></tool_call>"
            "<tool_call>wait</tool_call>",
        ),
        ("Mistral", f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]wait[CALL_ID]abcdefghi[ARGS]{{}}"),
        (
            "DeepSeek V4",
            '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="find">\n'
            '<｜DSML｜parameter name="q" string="true">7</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n'
            f'<｜DSML｜parameter name="o" string="false">{OBJECT}</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
            '<｜DSML｜invoke name="wait">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        ),
        (
            "DeepSeek V3.1",
            f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
            "<｜tool▁call▁begin｜>wait<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        ("LFM", r"""<|tool_call_start|>[find(q='7', n=7, o={"a": (True, None, '\xe9')}), wait()]<|tool_call_end|>"""),
        ("Granite 3", f'<|tool_call|>[{{"name": "find", "arguments": {ARGUMENTS}}}, {{"name": "wait"}}]'),
    ],
)
def test_each_format_gives_its_calls(name, text, streamed):
    thought = HARMONY if name == "Harmony" else None
    assert reading(f"Wait. \n{text}", FORMATS[name], thought, streamed=streamed) == ("", "Wait.", [FIND, WAIT])


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"Wait. <tool_call>\n{CALL}\n</tool_call>", "Wait. ", [TRICKY]),
        (HERMES, f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>Done", "Done", [TRICKY, TRICKY]),
        (HERMES, f"<tool_call>{CALL}", "", [TRICKY]),
        (HERMES, f"{UNKNOWN}<tool_call>{CALL}</tool_call>", UNKNOWN, [TRICKY]),
        (HERMES, f"<tool_call>{CALL[:-1]}", None, []),
        (HERMES, f"<tool_call>{CALL} and", None, []),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"a": 1e999}}', None, []),
        (HERMES, '<tool_call>{"name": "find", "arguments": [1]}', None, []),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"a": ' + "[" * 200, None, []),
        (HERMES, '<tool_call>{"name": "find", "arguments": "[1]"}', None, []),
        (HERMES, '<tool_call>{"name": "wait", "parameters": {"a": 1}, "arguments": {}}', "", [WAIT]),
        (HERMES, "a < b <tool_", None, []),
        (BARE, f" {CALL}; {CALL}", "", [TRICKY, TRICKY]),
        (BARE, f"[{CALL}, {CALL}]", "", [TRICKY, TRICKY]),
        (BARE, '{"name": "wait", "parameters": {}}', "", [WAIT]),
        (BARE, ' {"answer": 42}', None, []),
        (BARE, f" \nLike {CALL}", None, []),
        (BARE, "[] ", None, []),
    ],
)
def test_what_is_no_whole_call_stays_content(format, text, content, calls):
    """A content of None means all of the text."""
    expected = ("", text if content is None else content, calls)
    assert reading(text, format, thinking=Thinking.IN_CONTENT) == expected


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("q", ' "a"\n', ' "a"\n'),
        ("q", "null", "null"),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("color", "1", "1"),
        ("day", "12", "12"),
        ("day", '"12"', "12"),
        ("n", "many", "many"),
        pytest.param("n", "9" * 310 + "+1j", "9" * 310 + "+1j", id="overflow"),
        ("undeclared", "[1]", [1]),
    ],
)
def test_a_bare_value_gets_its_type_from_the_schema(key, text, value):
    reply = f"<tool_call><function=find><parameter={key}>\n{text}\n</parameter></function></tool_call>"
    assert reading(reply, FORMATS["Qwen3.5"])[2] == [("find", {key: value})]


@pytest.mark.parametrize(
    ("thought", "thinking", "text"),
    [
        (THINK_TAGS, Thinking.MAY_OPEN, "\n<think>\nHm, <tool_call>{}\n</think>\n\nNoon."),
        (THINK_TAGS, Thinking.OPEN, "Hm, <tool_call>{}\n</think>\n\nNoon."),
        (GEMMA, Thinking.MAY_OPEN, "<|channel>thought\nHm, <tool_call>{}\n<channel|>Noon."),
        (MISTRAL, Thinking.MAY_OPEN, "[THINK]Hm, <tool_call>{}[/THINK]Noon."),
        (
            HARMONY,
            Thinking.MAY_OPEN,
            "<|channel|>analysis<|message|>Hm, <tool_call>{}<|end|><|start|>assistant<|channel|>final<|message|>Noon.",
        ),
    ],
)
def test_the_thought_comes_apart_and_has_no_calls(thought, thinking, text):
    call = '{"name": "wait"}</tool_call>'
    assert reading(text.format(call), HERMES, thought, thinking) == (f"Hm, <tool_call>{call}", "Noon.", [])


def test_only_the_start_of_a_reply_opens_a_thought():
    assert reading("Write <think>so</think>.", thought=THINK_TAGS) == ("", "Write <think>so</think>.", [])
    assert reading("<think>Cut sh", thought=THINK_TAGS) == ("Cut sh", "", [])


def test_a_special_token_that_is_spelled_in_pieces_is_no_marker():
    markup = Markup(SPECIALS, None, FORMATS["Mistral"])
    quoted = "[TOOL_CALLS]wait[ARGS]{}"
    assert read(ReplyReader(markup, Thinking.CLOSED, Callables(TOOLS)), quoted) == ("", quoted, [])


@pytest.mark.parametrize(
    ("name", "begun"),
    [
        ("Hermes", '<tool_call>{"name": "find", "arguments": {"q": "a\\"b'),
        ("Qwen3.5", '<tool_call><function=find><parameter=q>\na"b'),
        ("LFM", "<|tool_call_start|>[find(q='a\"b"),
    ],
)
def test_streamed_arguments_come_in_mid_string(name, begun):
    reader = ReplyReader(Markup(SPECIALS, None, FORMATS[name]), Thinking.CLOSED, Callables(TOOLS, streamed=True))
    start, *arguments = reader.feed(begun)
    assert (type(start), start.name, set(map(type, arguments))) == (CallStart, "find", {Arguments})
    assert "".join(each.text for each in arguments) == '{"q": "a\\"b'
    assert [part.complete for part in reader.finish()] == [False]


def test_calls_after_the_first_can_be_dropped():
    assert reading(f"<tool_call>{CALL}</tool_call>" * 2, only_one=True) == ("", "", [TRICKY])


def test_a_call_is_found_after_any_number_of_false_openers():
    call, openers = f"<tool_call>{CALL}</tool_call>", "<tool_call>{" * 2000
    reader = ReplyReader(Markup(SPECIALS, None, HERMES), Thinking.IN_CONTENT, Callables(TOOLS))
    assert read(reader, [call, openers, call]) == ("", openers, [TRICKY, TRICKY])


def test_calls_that_open_within_one_another_are_not_read_over_and_over(monkeypatch):
    lookups = []
    monkeypatch.setattr(calls, "Parameter", lambda *given: lookups.append(given) or Parameter(*given))
    text = "<tool_call><function=find><parameter=n>" * 200 + "<parameter=n>1</parameter>" * 200
    for pieces in [text], text:
        reader = ReplyReader(Markup(SPECIALS, None, FORMATS["Qwen3.5"]), Thinking.CLOSED, Callables(TOOLS))
        assert read(reader, pieces) == ("", text, [])
    assert len(lookups) < 2000


def test_arguments_that_are_too_deep_for_json_are_content():
    text = '<tool_call>{"name": "find", "arguments": "' + "[" * 100_000 + '"}'
    reader = ReplyReader(Markup(SPECIALS, None, HERMES), Thinking.CLOSED, Callables(TOOLS))
    assert read(reader, [text]) == ("", text, [])


def test_only_strings_are_a_strings_choices():
    assert Parameter({"properties": {"a": {"type": "string", "enum": ["x", None, ["y"]]}}}, "a").choices == ["x"]


@pytest.mark.parametrize("format", [HERMES, BARE])
def test_plain_content_is_not_held_back(format):
    reader = ReplyReader(Markup(SPECIALS, THINK_TAGS, format), Thinking.MAY_OPEN, Callables(TOOLS))
    assert reader.feed("Hello") == [Content("Hello")]
