import copy
import datetime
import enum
import itertools
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.grammars import schemas
from foredraft.text.grammars.constraints import json_schema_grammar
from foredraft.text.grammars.patterns import without_look_ahead
from foredraft.text.grammars.schemas import enforceable

BYTES = LLTokenizer("byte")
V4, V1 = "9b2e6c1a-77d0-4c3e-8f51-0a6d2b9e4f10", "9b2e6c1a-77d0-1c3e-8f51-0a6d2b9e4f10"
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@[a-z]+$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"


class Sail(enum.StrEnum):
    JIB = "jib"
    MAIN = "main"


class Sloop(pydantic.BaseModel):
    rig: Literal["sloop"] = "sloop"


class Ketch(pydantic.BaseModel):
    rig: Literal["ketch"] = "ketch"


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def string(**keywords):
    return {"type": "string", **keywords}


def record(names, values=True):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def compiled(schema):
    return LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)


def allows(matcher, value):
    matcher, text = matcher.deep_copy(), list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


@pytest.fixture
def tried_here(monkeypatch):
    """Spares each small schema a process of its own."""
    monkeypatch.setattr(schemas, "_is_accepted", lambda text: not compiled(json.loads(text)).is_error())


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(pydantic.UUID4), [V4], [V1, "keel"]),
        (of(bytes), ["keel"], [1]),
        (of(list[pathlib.Path | pydantic.SecretStr]), [["/a b"]], [[1]]),
        (of(set[Sail]), [[], ["main", "jib"]], [["jib", "jib"], ["oar"]]),
        (of(pydantic.conset(Sail, min_length=2)), [["jib", "main"]], [["jib"]]),
        (of(pydantic.conset(int, max_length=1)), [[7]], [[7, 7]]),
        (of(dict[Sail, int]), [{}, {"main": 1}, {"jib": 1, "main": 2}], [{"oar": 1}, {"jib": "1"}]),
        (of(dict[uuid.UUID, int]), [{V1: 1}], [{"keel": 1}, {V1: "1"}]),
        (of(dict[datetime.date, int]), [{"2031-03-31": 1}], [{"2031-04-31": 1}]),
        (of(dict[pydantic.constr(max_length=3), int]), [{"aft": 1}], [{"fore": 1}]),
        (of(Annotated[Sloop | Ketch, pydantic.Field(discriminator="rig")]), [{"rig": "ketch"}], [{}, {"rig": "yawl"}]),
        (record(string(), {"type": "number"}), [{"any": 1.5}], [{"any": "1"}]),
        (record(string(enum=["a", "b"])) | {"required": ["a", "b"]}, [{"a": 1, "b": 2}], [{"a": 1}]),
        (record({"enum": ["a"]}) | {"properties": {"b": {}}}, [{"a": 1}], [{"b": 1}]),
        (record({"pattern": "^x"}, {"$ref": "#"}), [{"x": {"xy": {}}}], [{"x": {"y": {}}}]),
        (string(format="starts_with", pattern="^bow"), ["bowsprit"], ["elbow"]),
        (string(format="time", pattern=r"^\d\d:\d\d$"), ["06:30"], ["6:30"]),
        (string(format="email", pattern=EMAIL.replace("+$", r"+\.org$")), ["a.b@c.org"], [".a@c.org", "a..b@c.org"]),
        (string(format="duration", pattern=DURATION), ["P2W", "P1DT5M"], ["P", "P1DT"]),
        (string(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$"), ["ab1C"], ["abcD", "abc1", "A1"]),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), ["-.5"], ["-.", ""]),
        (string(pattern="^caf\\é$"), ["café"], ["cafe"]),
        ({"anyOf": [{"not": {}}, string()]}, ["keel"], [1]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-2.5, 10**17], [10**39]),
        ({"properties": {"format": string(format="jwt"), "not": {"const": {"format": "x"}}}},
         [{"format": "a", "not": {"format": "x"}}], [{"not": {}}]),
    ],
)  # fmt: skip
def test_a_generated_schema_is_enforced(tried_here, schema, good, bad):
    before = copy.deepcopy(schema)
    assert compiled(schema).is_error()
    matcher = compiled(enforceable(schema))
    assert not matcher.is_error(), matcher.get_error()
    assert [value for value in good + bad if allows(matcher, value)] == good
    assert schema == before


@pytest.mark.parametrize(
    ("schema", "named"),
    [(of(set[str]), "uniqueItems"), (record({"format": "uri"}), "propertyNames"), (string(pattern="a(?!b)"), "look-")],
)
def test_a_constraint_with_no_equivalent_is_refused_by_name(schema, named):
    with pytest.raises(InvalidRequestError, match=named):
        json_schema_grammar(json.dumps(enforceable(schema)))


@pytest.mark.parametrize(
    "schema",
    [of(Sloop), {"type": "integer", "format": "int64"}, {"type": "null", "$defs": {"unused": string(format="jwt")}}],
)
def test_a_schema_that_llguidance_takes_is_the_same_object(schema):
    assert enforceable(schema) is schema


@pytest.mark.parametrize(
    ("pattern", "pieces"),
    [
        (EMAIL, ["a", ".", "@"]),
        (DURATION, ["P", "T", "1Y", "1M", "1W", "1D", "1H", "1.5S"]),
        (r"^(?=a|b)(?=.*[)])(.)+$", ["a", "c", ")"]),
        (r"^(?=a)..$|b", ["a", "b", "c"]),
        (r"^(?=a)?b", ["a", "b"]),
    ],
)
def test_the_patterns_match_what_the_look_ahead_did(pattern, pieces):
    patterns = [re.compile(each) for each in without_look_ahead(pattern)]
    texts = ["".join(each) for length in range(6) for each in itertools.product(pieces, repeat=length)]
    matched = list(filter(re.compile(pattern).search, texts))
    assert matched and matched == [text for text in texts if all(each.search(text) for each in patterns)]


def test_references_cannot_multiply_a_schema(tried_here):
    names = {"enum": [f"name{number}" for number in range(2000)]}
    schema = {"$defs": {"names": names}, "anyOf": [record({"$ref": "#/$defs/names"})] * 2000}
    assert len(json.dumps(enforceable(schema))) < 4 * len(json.dumps(schema))


def test_a_deep_or_circular_schema_is_left_for_the_trial():
    deep = string(format="jwt")
    for _ in range(5000):
        deep = {"items": deep}
    circular = {"$defs": {"a": {"$ref": "#/$defs/a"}}, **record({"$ref": "#/$defs/a"})}
    assert enforceable(deep) is deep
    assert enforceable(circular) is circular


KEYWORDS = st.sampled_from(
    ["type", "format", "pattern", "enum", "const", "items", "uniqueItems", "maxItems", "propertyNames", "properties",
     "$ref", "allOf", "oneOf", "not", "maximum", "minLength", "maxLength", "discriminator", "propertyName", "$defs"]
)  # fmt: skip
NONSENSE = st.recursive(
    st.sampled_from([None, True, False, 0, 1e300, "string", "array", "uuid", "#/$defs/type", "^(?=(", "^(?![\\"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=5),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.dictionaries(KEYWORDS, NONSENSE, max_size=6))
def test_nonsense_is_left_for_the_trial(schema):
    before = copy.deepcopy(schema)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schemas, "_is_accepted", lambda text: False)
        assert isinstance(enforceable(schema), dict)
    assert schema == before
