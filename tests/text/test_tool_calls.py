import json
from itertools import combinations_with_replacement

import pytest

from foredraft.text.tool_calls import BARE, TAGGED, ToolCall, ToolCallParser
from support import tiny, vocabularies

TRICKY = {"q": '</tool_call> "}'}
CALL = json.dumps({"name": "find", "arguments": TRICKY})
FOUND = ToolCall("find", json.dumps(TRICKY))
UNKNOWN = '<tool_call>{"name": "other"}</tool_call>'


def parse(syntax, pieces):
    parser = ToolCallParser(syntax, ["find"])
    shown = "".join(map(parser.feed, pieces))
    rest, calls = parser.finish()
    return shown + rest, calls


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        (TAGGED, f"Wait. <tool_call>\n{CALL}\n</tool_call>", "Wait. ", [FOUND]),
        (TAGGED, f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>Done", "Done", [FOUND, FOUND]),
        (TAGGED, f"<tool_call>{CALL}", "", [FOUND]),
        (TAGGED, f"{UNKNOWN}<tool_call>{CALL}</tool_call>", UNKNOWN, [FOUND]),
        (TAGGED, f"<tool_call>{CALL[:-1]}", None, []),
        (TAGGED, '<tool_call>{"name": "find", "arguments": {"a": 1e999}}', None, []),
        (TAGGED, "a < b <tool_", None, []),
        (BARE, f" {CALL}; {CALL}", "", [FOUND, FOUND]),
        (BARE, f"[{CALL}, {CALL}]", "", [FOUND, FOUND]),
        (BARE, '{"name": "find", "parameters": {}}', "", [ToolCall("find", "{}")]),
        (BARE, ' {"answer": 42}', None, []),
        (BARE, f" \nLike {CALL}", None, []),
        (BARE, "[] ", None, []),
    ],
)
def test_every_split_parses_as_the_whole(syntax, text, content, calls):
    """A content of None means all of the text."""
    expected = (text if content is None else content, calls)
    assert parse(syntax, text) == expected
    for first, second in combinations_with_replacement(range(len(text) + 1), 2):
        assert parse(syntax, [text[:first], text[first:second], text[second:]]) == expected


def test_a_reply_full_of_openers_is_read_only_so_far():
    call, openers = f"<tool_call>{CALL}</tool_call>", "<tool_call>{" * 2000
    assert parse(TAGGED, [call, openers, call]) == (openers + call, [FOUND])


@pytest.mark.parametrize("syntax", [TAGGED, BARE])
def test_plain_content_is_not_held_back(syntax):
    assert ToolCallParser(syntax, ["find"]).feed("Hello") == "Hello"


@pytest.mark.parametrize(
    ("template", "syntax"),
    [
        (vocabularies.TAGGED_TOOLS, TAGGED),
        (vocabularies.TAGGED_TOOLS.replace("assistant\n", "assistant\n<think>"), TAGGED),
        (vocabularies.BARE_TOOLS, BARE),
        (vocabularies.tool_template("<|start|> [{{ f | tojson }}]"), BARE),  # A special token opens it, as in Mistral.
        (vocabularies.tool_template("<tool_call><function={{ f.name }}></tool_call>"), None),
        (vocabularies.TAGGED_TOOLS.replace("{{ tools | tojson }}", ""), None),
        (tiny.CHAT_TEMPLATE, None),
    ],
    ids=["tagged", "thinking", "bare", "listed", "xml", "hides the tools", "no tools"],
)
def test_the_syntax_is_read_off_the_template(template, syntax):
    assert vocabularies.byte_level(template).tool_syntax == syntax
