"""Whatever a grammar lets a model write, the reader must read as a sound reply. The models here write at random."""

import json
import re

import jsonschema
import numpy as np
import pytest

from foredraft.cluster.api.chat import Chat, Reasoning, Tool, ToolChoice
from foredraft.cluster.api.query import JsonSchema, Regex
from foredraft.cluster.api.reply_plan import ReplyPlan
from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.detokenizer import Detokenizer
from foredraft.text.grammars.budget import Budget, Countdown
from foredraft.text.grammars.matchers import BudgetedMatcher
from foredraft.text.replies.formats import CALL_FORMATS, THINK_TAGS, THOUGHT_FORMATS
from foredraft.text.replies.markup import Markup
from support import tiny
from support.formats import allows, matcher_for, read, tokenizer_with

FORMATS = {format.name: format for format in CALL_FORMATS}
THOUGHTS = {"Harmony": THOUGHT_FORMATS[0], "Gemma 4": THOUGHT_FORMATS[1], "Kimi K3": THOUGHT_FORMATS[9]}
TOKEN = re.compile(r'<\|[\w:"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[[A-Z_]+\]|</?(?:think|tool_call|arg_\w+)>')
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/Unit"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"type": ["string", "null"]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["days", "code"],
    "additionalProperties": False,
    "$defs": {"Unit": {"type": "string", "enum": ["m", "ft"]}},
}
TOOLS = [Tool("tide", parameters=PARAMETERS, strict=True), Tool("tide_now", strict=True)]
ANSWER = (
    '{"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": false}'
)


def model_of(name, kind="special"):
    """A tokenizer for the format. Its markers are special tokens, added ones or plain text."""
    format, thought = FORMATS[name], THOUGHTS.get(name, THINK_TAGS)
    tokens = sorted(set(TOKEN.findall("".join([*format.markers(), *thought.markers()]))))
    tokenizer = tokenizer_with(tiny.CHAT_TEMPLATE, **({} if kind == "plain" else {kind: tokens}))
    tokenizer.markup = Markup(tokenizer.specials, thought, format)
    return tokenizer


def planned(tokenizer, mode="auto", constraint=None, tools=TOOLS, **options):
    chat = Chat([], tools, ToolChoice(mode), reasoning=Reasoning(separate=True), **options)
    plan = ReplyPlan(chat, constraint, (0,), tokenizer)
    return plan, matcher_for(tokenizer, plan.compile())


def babble(tokenizer, matcher, seed, opening=""):
    """A random reply that the matcher allows, as the reader gets it. It favours what ends a stretch of free text."""
    random, matcher, eos = np.random.default_rng(seed), matcher.fresh(), min(tokenizer.eos_ids)
    markers = [each.strip() for part in (tokenizer.markup.calls, tokenizer.markup.thought) for each in part.markers()]
    endings = [tokenizer.encode_output(each) for each in [*markers, '"', "'", "x"] if each and "$" not in each]
    tokens = tokenizer.encode_output(opening)
    for token in tokens:
        matcher.advance(token)
    while len(tokens) < 3000:
        allowed = matcher.allowed(())
        assert bool(allowed.any()), repr((matcher.error, tokenizer.decode(tokens)))
        if allowed[eos] and random.random() < 0.5:
            text = Detokenizer(tokenizer, starts_text=False)
            return "".join(text.feed(each) + tokenizer.markup.marks.get(each, "") for each in tokens)
        step = endings[random.integers(len(endings))]
        if allowed.sum() < 100 or not matcher.allowed(step).any():
            step = [int(random.choice([each for each in np.flatnonzero(allowed) if each != eos] or [eos]))]
        tokens += [token for token in step if token != eos]
        for token in step:
            matcher.advance(token)
    raise AssertionError(f"it does not end: {tokenizer.decode(tokens)}")


def check_calls(calls, reply):
    assert calls, ascii(reply)
    for name, arguments in calls:
        jsonschema.validate(arguments, {tool.name: tool.parameters for tool in TOOLS}[name])


CASES = [(name, "special") for name in FORMATS]
CASES += [(name, kind) for name in ("Hermes", "Qwen3.5", "GLM", "DeepSeek V4") for kind in ("added", "plain")]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_required_call_is_read_back_and_fits_its_schema(name, kind, seeds=range(4)):
    tokenizer = model_of(name, kind)
    plan, matcher = planned(tokenizer, "required", stream_calls=True)
    for seed in seeds:
        reply = babble(tokenizer, matcher, seed)
        _, content, calls = read(plan.reader(), [reply])
        check_calls(calls, reply)
        assert not content.strip(), ascii(reply)


@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[0] in [*FORMATS][:8]])
def test_text_is_free_until_a_strict_call_begins(name, kind, seeds=range(3)):
    tokenizer = model_of(name, kind)
    plan, matcher = planned(tokenizer)
    assert allows(tokenizer, matcher, "Any <text> at all, {even} [so].")
    for seed in seeds:
        reply = babble(tokenizer, matcher, seed, opening=f"I will look.{FORMATS[name].opener.rstrip()}")
        _, content, calls = read(plan.reader(), [reply])
        check_calls(calls, reply)
        assert content.strip() == "I will look.", reply


@pytest.mark.parametrize("name", ["Hermes", "Llama 3", "Harmony", "Qwen3.5"])
def test_with_a_response_format_a_reply_is_calls_or_the_format(name):
    tokenizer = model_of(name)
    plan, matcher = planned(tokenizer, constraint=JsonSchema(ANSWER))
    replies = [read(plan.reader(), [babble(tokenizer, matcher, seed)]) for seed in range(16)]
    assert {bool(calls) for _, _, calls in replies} == {False, True}
    for _, content, calls in replies:
        if calls:
            check_calls(calls, content)
        else:
            assert re.fullmatch(r'{"a":(true|false)}', "".join(content.split()))


def test_a_tool_that_is_not_strict_takes_any_arguments():
    tokenizer = model_of("Hermes", "added")
    _, matcher = planned(tokenizer, tools=[TOOLS[0], Tool("loose", parameters=PARAMETERS)])
    call = '<tool_call>\n{{"name": "{}", "arguments": {{"days": 99}}}}\n</tool_call>'
    assert [allows(tokenizer, matcher, call.format(name)) for name in ("loose", "tide")] == [True, False]
    assert allows(tokenizer, matcher, f"<think>{call.format('tide')}</think>No.")


def test_a_regex_begins_after_the_thought():
    tokenizer = model_of("Hermes", "added")
    _, matcher = planned(tokenizer, tools=[], constraint=Regex("a/b\\/|c\n"))
    replies = ["<think>x</think>\na/b/", "c\n", "<think>x", "x"]
    assert [allows(tokenizer, matcher, each) for each in replies] == [True, True, False, False]


def test_what_a_format_cannot_enforce_is_refused_by_name():
    with pytest.raises(InvalidRequestError, match="'minProperties' cannot be enforced"):
        planned(model_of("GLM"), tools=[Tool("f", parameters={"minProperties": 1}, strict=True)])


@pytest.mark.parametrize("kind", ["special", "added", "plain"])
@pytest.mark.parametrize(
    ("is_open", "said", "closes"),
    [
        (True, "zzz", True),
        (True, "zz", False),
        (False, "\n<think>zzz", True),
        (False, "zzzzz<think>zzz", False),
        (False, "<think>z</think>zzzzz", False),
    ],
)
def test_a_spent_budget_allows_only_the_closer(kind, is_open, said, closes):
    tokenizer = model_of("Hermes", kind)
    closer = tokenizer.encode_output("</think>")
    tokens = 3 if "</think>" not in said else 1 + len(closer)
    start = BudgetedMatcher(Countdown(Budget(tokens, "<think>", "</think>", is_open), tokenizer), None, tokenizer.size)
    path = tokenizer.encode_output(said)
    for committed in range(len(path) + 1):  # It must not matter which of the tokens are drafts.
        matcher, drafts = start.fresh(), path[committed:]
        for token in path[:committed]:
            matcher.advance(token)
        if closes:
            forced = [np.flatnonzero(matcher.allowed(drafts + closer[:at])).tolist() for at in range(len(closer))]
            assert forced == [[token] for token in closer]
        assert matcher.allowed(drafts + closer if closes else drafts) is None


def test_a_forced_closing_tag_begins_a_line():
    tokenizer = model_of("Hermes")
    chat = Chat([], reasoning=Reasoning(separate=True, budget=0))
    plan = ReplyPlan(chat, None, tuple(tokenizer.encode_output("<think>")), tokenizer)
    countdown = Countdown(Budget(**json.loads(plan.budgeted(None, None))["budget"]), tokenizer)
    forced = []
    while (token := countdown.forced(countdown.after(countdown.start, forced))) is not None:
        forced.append(token)
    assert forced == list(tokenizer.encode_output("\n</think>"))


def test_a_budget_lets_a_character_finish():
    tokenizer = model_of("Hermes")
    matcher = BudgetedMatcher(Countdown(Budget(1, "<think>", "</think>", True), tokenizer), None, tokenizer.size)
    path = tokenizer.encode_output("😀")
    assert [matcher.allowed(path[:end]) is None for end in range(1, len(path) + 1)] == [True, True, False]


def test_a_grammar_offers_no_thought_that_only_the_vocabulary_knows_of():
    tokenizer = tokenizer_with(tiny.CHAT_TEMPLATE, added=["<think>", "</think>"])
    plan, matcher = planned(tokenizer, tools=[], constraint=Regex("a"))
    assert [allows(tokenizer, matcher, each) for each in ("a", "<think>x</think>a")] == [True, False]
    assert read(plan.reader(), ["<think>x</think>a"]) == ("x", "a", [])


def test_definitions_that_each_argument_repeats_cannot_fill_the_memory():
    definitions = {"long": {"description": "x" * 500_000}}
    parameters = {"properties": {f"a{number}": {"const": number} for number in range(20)}, "$defs": definitions}
    with pytest.raises(InvalidRequestError, match="the schemas come to more than"):
        planned(model_of("Qwen3.5"), tools=[Tool("tide", parameters=parameters, strict=True)])
