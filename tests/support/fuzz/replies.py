"""Replies with thoughts and tool calls in every format: whole, damaged, and with one stretch repeated at length."""

import json
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from string import Template

from foredraft.text.replies.calls import Callables
from foredraft.text.replies.formats import (
    CALL_FORMATS,
    THOUGHT_FORMATS,
    CallObject,
    JsonArguments,
    ListedArguments,
)
from foredraft.text.replies.markup import Markup
from foredraft.text.replies.reader import ReplyReader, Thinking
from foredraft.text.special_tokens import SpecialTokens
from support.formats import read
from support.fuzz.bounds import bounded
from support.fuzz.mutations import mutated

LONG_REPLY = 20_000  # Characters.
_SPECIAL = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]", "<|sep|>"]
_SPECIALS = SpecialTokens({spelling: 2000 + index for index, spelling in enumerate(_SPECIAL)})
_PROPERTIES = {
    "q": {"type": "string"},
    "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "o": {"$ref": "#/$defs/Thing"},
    "e": {"type": "string", "enum": ["red", "1"]},
}
_SCHEMA = {"properties": _PROPERTIES, "$defs": {"Thing": {"type": ["object", "array"]}}}
_ARGUMENTS = {"q": 'é "🙂" \\ <', "n": -12, "o": {"a": [True, None, 0.5]}, "e": "red"}
_SCRAPS = [
    *"{}[]()\"',:;=\\ \n\t\0<>$é🙂-.0",
    *("\\u", "\\ud800", "\\x4", "\\U0010ffff", "1e999", "NaN", "None", "True", "0x1f", "1j", "b'", "...", "{1}", "f'{"),
    *('"name"', '"arguments"', '"parameters"', '"find"', "find", "9" * 50, "\u2028", "\x1c", *_SPECIAL),
]


def _call(format, arguments):
    """The pieces of one call of `find`."""
    style, pieces = format.arguments, []
    if isinstance(style, CallObject):
        return [
            "{",
            f'"{style.name_key}"',
            ": ",
            '"find"',
            ", ",
            f'"{style.arguments_key}"',
            ": ",
            *_json(arguments),
            "}",
        ]
    if isinstance(style, JsonArguments):
        pieces = _json(arguments)
    elif isinstance(style, ListedArguments):
        for key, value in arguments.items():
            pieces += [", "] * bool(pieces) + [_filled(style.opener, key), *_json(value)]
    else:
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            opener = (is_text and style.string_opener) or style.opener
            pieces += [_filled(opener, key), *(value if is_text else _json(value)), style.closer]
    return [_filled(format.heads[0]), *pieces, format.tail]


def _json(value):
    return list(json.JSONEncoder(ensure_ascii=False).iterencode(value))


def _filled(marker, key="q"):
    return Template(marker).safe_substitute(name="find", key=key, id="a1")


def _damage(rng, pieces, markers):
    start = rng.randrange(len(pieces) + 1)
    end = start + rng.choice([0, 0, 1, 1, 3, len(pieces)])
    marker = _filled(rng.choice(markers))
    new = rng.choice([[], rng.choices(_SCRAPS, k=rng.randint(1, 3)), [marker], [marker[:-1]], pieces[start:end] * 2])
    pieces[start:end] = new


def _cut(text, places):
    """The two halves of a special token's mark always come together."""
    cuts = sorted({0, len(text), *(at for at in places if not "\udc00" <= text[at : at + 1] <= "\udfff")})
    return [text[start:end] for start, end in pairwise(cuts)]


@cache
def _markup(thought, format):
    return Markup(_SPECIALS, thought, format)


def case(rng):
    format, thought = rng.choice(CALL_FORMATS), rng.choice(THOUGHT_FORMATS)
    arguments = dict(rng.sample(sorted(_ARGUMENTS.items()), rng.randint(0, 4)))
    call = ["[", *_call(format, arguments), "]"] if format.listed else _call(format, arguments)
    pieces = [thought.opener, "Hm", thought.closer] * rng.randrange(2) + [format.opener, *call, format.closer]
    thinking, schema, faults = Thinking.MAY_OPEN, _SCHEMA, rng.choice([0, 1, 1, 2, 5])
    if faults:
        thinking, schema = rng.choice([thinking] * 4 + list(Thinking)), rng.choice([schema, mutated(rng, schema)])
        pieces *= rng.randint(1, 2)
    for _ in range(faults):
        _damage(rng, pieces, [*format.markers(), *thought.markers()])
    if faults and pieces and rng.random() < 0.05:
        start = rng.randrange(len(pieces))
        stretch = "".join(pieces[start : start + rng.choice([1, 1, 2, 6, 40])]) or "["
        pieces.insert(start, stretch * (LONG_REPLY // len(stretch)))

    markup = _markup(thought, format)
    callables = Callables({"find": schema}, only_one=rng.random() < 0.2, streamed=rng.random() < 0.5)
    text = markup.marked("".join(pieces))
    with bounded():
        whole = read(ReplyReader(markup, thinking, callables), [text])
        in_pieces = read(ReplyReader(markup, thinking, callables), _cut(text, range(0, len(text), rng.randint(1, 7))))
    assert in_pieces == whole, f"{format.name}: the cuts change what {text[:500]!r} comes to"
    reasoning, content, calls = whole
    (
        reasoning + content + "".join(given for _, given in calls if isinstance(given, str))
    ).encode()  # No half of a mark.
    assert faults or (content, calls) == ("", [("find", arguments)]), f"{format.name}: {text!r} comes to {whole}"
    return "a call" if any(isinstance(given, dict) for _, given in calls) else "no call"


@contextmanager
def cases(folder):
    yield case
