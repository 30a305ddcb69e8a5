import json
import random

import jsonschema
import numpy as np
import pytest

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.grammars import trial
from foredraft.text.grammars.constraints import MAX_SCHEMA_CHARS, json_schema_grammar, regex_grammar
from foredraft.text.grammars.matchers import Grammars
from foredraft.text.grammars.reply import call_schema
from foredraft.text.replies.formats import CallObject
from support import tiny, vocabularies

TOKENIZER = vocabularies.byte_level()
EOS_IDS = [0, 1]
WIDTH = tiny.VOCAB_SIZE + 13
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "count": {"$ref": "#/$defs/Count"}},
    "required": ["name", "count"],
    "additionalProperties": False,
    "$defs": {"Count": {"type": "integer", "minimum": 0, "maximum": 99}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-eos")
    tiny.tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
    return str(folder)


@pytest.fixture(scope="module")
def grammars(folder):
    return Grammars(folder, WIDTH)


def walk(matcher, seed):
    """Random allowed tokens up to the EOS, and the mask before each."""
    choose, tokens, masks = random.Random(seed).choice, [], []
    while not tokens or tokens[-1] not in EOS_IDS:
        masks.append(matcher.allowed([]))
        tokens.append(int(choose(np.flatnonzero(masks[-1]))))
        matcher.advance(tokens[-1])
    return tokens, masks


def test_random_walks_end_in_valid_json(grammars):
    grammar = json_schema_grammar(json.dumps(SCHEMA))
    for seed in range(50):
        tokens, masks = walk(grammars.matcher(grammar), seed)
        jsonschema.validate(json.loads(TOKENIZER.decode(tokens)), SCHEMA)
        assert list(np.flatnonzero(masks[-1])) == EOS_IDS
        assert all(mask.shape == (WIDTH,) and not mask[tiny.VOCAB_SIZE :].any() for mask in masks)


@pytest.mark.parametrize("schema", [SCHEMA, {"enum": ["a<|end|>b", "c<|start|>"]}])
@pytest.mark.parametrize("window", [1, 2, 5, 16])
def test_a_mask_is_the_same_after_a_tentative_path_as_after_committing_it(grammars, window, schema):
    grammar = json_schema_grammar(json.dumps(schema))
    for seed in range(10):
        tokens, masks = walk(grammars.matcher(grammar), seed)
        matcher = grammars.matcher(grammar)
        for start in range(0, len(tokens), window):
            for end in range(start, min(start + window + 1, len(tokens))):
                assert np.array_equal(matcher.allowed(tokens[start:end]), masks[end])
                matcher.allowed([*tokens[start:end], random.Random(end).randrange(WIDTH)])  # A wrong draft.
            for token in tokens[start : start + window]:
                matcher.advance(token)


def test_nothing_follows_a_forbidden_path_and_no_harm_is_done(grammars):
    digit, letter = TOKENIZER.encode("7"), TOKENIZER.encode("x")
    matcher = grammars.matcher(regex_grammar("[0-9]{2}"))
    matcher.advance(*digit)
    for path in letter, digit + digit, digit + EOS_IDS[:1], [WIDTH - 1], [WIDTH + 1000]:
        assert not matcher.allowed(path).any()
        assert list(np.flatnonzero(matcher.allowed(digit))) == EOS_IDS
    assert matcher.error is None
    matcher.advance(*letter)
    assert not matcher.allowed([]).any()
    assert "doesn't satisfy the grammar" in matcher.error


def test_logits_may_be_narrower_than_the_tokenizer(folder):
    assert Grammars(folder, 300).matcher(regex_grammar("(.|\n)+")).allowed([]).shape == (300,)


def test_whitespace_is_bounded(grammars):
    matcher = grammars.matcher(json_schema_grammar('{"type": "object"}'))
    for text in '{"a": [1, 2]}', json.dumps({"a": [1, {}]}, indent=4):
        assert matcher.allowed(TOKENIZER.encode(text))[EOS_IDS].all()
    for text in "{  ", "{\n\n", "{\n" + " " * 33:
        assert not matcher.allowed(TOKENIZER.encode(text)).any()


def test_each_tool_keeps_its_own_definitions(grammars):
    parameters = {"numbers": SCHEMA, "flags": SCHEMA | {"$defs": {"Count": {"type": "boolean"}}}}
    grammar = json_schema_grammar(json.dumps(call_schema(parameters, CallObject())))
    calls = [json.loads(TOKENIZER.decode(walk(grammars.matcher(grammar), seed)[0])) for seed in range(20)]
    assert {call["name"] for call in calls} == set(parameters)
    for call in calls:
        jsonschema.validate(call["arguments"], parameters[call["name"]])


def chained_references(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})


def optional_properties(count):
    return json.dumps({"type": "object", "properties": {f"field_{i}": {"type": "string"} for i in range(count)}})


@pytest.mark.parametrize(
    ("make", "source", "told"),
    [
        (json_schema_grammar, "{", "not valid JSON"),
        (json_schema_grammar, "[" * 10_000, "not valid JSON"),
        (json_schema_grammar, "[]", "must be a JSON object"),
        (json_schema_grammar, '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        (json_schema_grammar, '{"$ref": "#"}', "matches no text"),
        (json_schema_grammar, " " * MAX_SCHEMA_CHARS + "{}", f"the limit is {MAX_SCHEMA_CHARS}"),
        (json_schema_grammar, chained_references(6000), "nested too deeply"),  # In this process, a segfault.
        (json_schema_grammar, optional_properties(1100), r"row has \d+ items; max is"),
        (regex_grammar, "(", "unclosed group"),
        (regex_grammar, "a\\", "lone backslash"),
        (regex_grammar, "(?=a)b", "look-around"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_bad_constraint_is_refused_in_one_line(make, source, told):
    with pytest.raises(InvalidRequestError, match=told) as refusal:
        make(source)
    assert "\n" not in str(refusal.value)


def test_a_thousand_optional_properties_are_followed_to_the_end(grammars):
    matcher = grammars.matcher(json_schema_grammar(optional_properties(1000)))
    for token in [*TOKENIZER.encode('{"field_7": "a", "field_999": "b"}'), EOS_IDS[0]]:
        assert matcher.allowed([])[token]
        matcher.advance(token)


@pytest.mark.parametrize("text", ["a<|start|>b", "<|end|>", "<|start|><|end|>"])
def test_a_special_token_that_a_grammar_spells_is_written_as_text(grammars, text):
    tokens, _ = walk(grammars.matcher(json_schema_grammar(json.dumps({"const": text}))), seed=0)
    assert json.loads(TOKENIZER.decode(tokens)) == text


def test_running_out_of_time_is_a_refusal_that_is_not_remembered(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InvalidRequestError, match="seconds to compile"):
        patch.setattr(trial, "MAX_COMPILE_SECONDS", 0)
        regex_grammar("slow")
    regex_grammar("slow")
