"""JSON Schemas as pydantic and zod write them, put in the words that llguidance knows.

A rewrite never lets through a value that the schema forbids. What has no such rewrite stays, and llguidance names it.
Constraints are added under `allOf`, so that every subschema stays where a `$ref` may point to it.
"""

import itertools
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.grammars.patterns import without_look_ahead
from foredraft.text.grammars.trial import MAX_COMPILE_SECONDS, find_fault

Schema = dict[str, Any]

_MAX_DEPTH = 64  # Subschemas below this are left as they are.
_MAX_GROWTH = 256 * 1024  # Characters that the spelled-out names and sets of one schema may add.
_MAX_SET_MEMBERS = 5  # Which make 326 arrays.
_MAX_REF_HOPS = 8
_MAX_BOUND = 10**18  # llguidance spells a range out in digits, from 64-bit integers.

_HOLD_SCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

_ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}$"
_HEX = "[0-9a-fA-F]"
_FORMAT_PATTERNS = {
    "uuid": _UUID.format(hex=_HEX, version=_HEX, variant=_HEX),
    **{f"uuid{version}": _UUID.format(hex=_HEX, version=version, variant="[89abAB]") for version in range(1, 9)},
    "date": r"^\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d)|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)$",
}


def enforceable(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the schema with what llguidance does not know rewritten, or the very same object if nothing needs it.

    A schema that llguidance takes is never changed, because seeded replies and receipts depend on its grammar. Only
    llguidance can tell, so a schema with something to rewrite costs one trial: call this off the event loop.
    """
    original = dict(schema)
    rewritten = _Rewriter(original).rewrite(original, depth=0)
    if rewritten is original:
        return schema
    try:
        return schema if _is_accepted(json.dumps(original)) else rewritten
    except (ValueError, RecursionError):  # It is no JSON to llguidance, and the caller's own trial will say so.
        return schema
    except TimeoutError:
        raise InvalidRequestError(f"a JSON schema takes more than {MAX_COMPILE_SECONDS} seconds to compile") from None


@lru_cache(128)
def _is_accepted(schema: str) -> bool:
    return find_fault(LLMatcher.grammar_from_json_schema(schema)) is None


class _Rewriter:
    """Rewrites one document. Every method gives back the object that it was given if it has nothing to change."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = _MAX_GROWTH

    def rewrite(self, node: Any, depth: int) -> Any:
        """A subschema, or a list of them, with everything in it rewritten."""
        if depth > _MAX_DEPTH:
            return node
        if isinstance(node, list):
            items = [self.rewrite(item, depth + 1) for item in node]
            return node if all(new is old for new, old in zip(items, node, strict=True)) else items
        if not isinstance(node, dict):
            return node
        changes = {key: self.rewrite(node[key], depth + 1) for key in _HOLD_SCHEMAS & node.keys()}
        for key in sorted(_HOLD_SCHEMAS_BY_NAME & node.keys()):
            if isinstance(named := node[key], dict):
                changes[key] = _updated(named, {name: self.rewrite(each, depth + 1) for name, each in named.items()})
        node = _updated(node, changes)
        if isinstance(node.get("allOf", []), list):
            for rule in (_format, _pattern, _never, _huge_bounds, self._tagged_union, self._set, self._property_names):
                node = rule(node)
        return node

    def _tagged_union(self, node: Schema) -> Schema:
        """Require the tag of a discriminated union. pydantic needs it, but does not say so if it has a default."""
        match node:
            case {"oneOf": list(branches), "discriminator": {"propertyName": str(tag)}} if "anyOf" not in node:
                tags: list[Any] = []
                for branch in branches:
                    properties = self._resolved(branch).get("properties")
                    values = self._values(properties.get(tag)) if isinstance(properties, dict) else None
                    if values is None:
                        return node
                    tags += values
                if len(set(tags)) == len(tags):  # No object with a tag can match two branches.
                    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
                    return _also(renamed, {"type": "object", "required": [tag]})
        return node

    def _set(self, node: Schema) -> Schema:
        """Enforce `uniqueItems` where nothing can repeat, or where the arrays are few enough to list."""
        if "uniqueItems" not in node:
            return node
        if node["uniqueItems"] is False or node.get("maxItems") in (0, 1):
            return _without(node, "uniqueItems")
        members = self._values(node.get("items"))
        if members is None or len(members) > _MAX_SET_MEMBERS or "prefixItems" in node or node.get("type") != "array":
            return node
        arrays = [list(each) for size in range(len(members) + 1) for each in itertools.permutations(members, size)]
        if not self._spend(len(arrays) * len(json.dumps(members))):
            return node
        return _also(_without(node, "uniqueItems"), {"enum": arrays})

    def _property_names(self, node: Schema) -> Schema:
        """Put `propertyNames` as the properties, or the pattern of properties, that an object may have."""
        if "propertyNames" not in node:
            return node
        names, rest = self._resolved(node["propertyNames"]), _without(node, "propertyNames")
        if (listed := self._values(names)) is not None:
            if not all(isinstance(name, str) for name in listed):
                return node
            return _also(rest, {"properties": dict.fromkeys(listed, True), "additionalProperties": False})
        patterns = _name_patterns(names)
        if patterns == []:
            return rest
        # llguidance cannot follow two patterns of properties that overlap.
        if patterns is None or len(patterns) > 1 or "patternProperties" in node or not self._spend(len(patterns[0])):
            return node
        return _also(rest, {"patternProperties": {patterns[0]: True}, "additionalProperties": False})

    def _values(self, node: Any) -> list[Any] | None:
        """The scalars that a subschema allows, if it does nothing but list them."""
        node = self._resolved(node)
        if len(node) > len(_ANNOTATIONS) + 2:
            return None
        match {key: value for key, value in node.items() if key not in _ANNOTATIONS}:
            case {"const": value, **rest}:
                values = [value]
            case {"enum": list(values), **rest}:
                pass
            case {"type": "boolean", **rest}:
                values = [False, True]
            case _:
                return None
        if rest.keys() - {"type"} or self._room < 0 or not self._spend(len(values)):
            return None
        if any(isinstance(value, dict | list) for value in values) or not self._spend(len(json.dumps(values))):
            return None
        if any(isinstance(value, str) for value in values) and rest.get("type", "string") != "string":
            return None
        return list(dict.fromkeys(values))

    def _resolved(self, node: Any) -> Schema:
        """What a subschema that is only a `$ref` within this document stands for, or else the subschema."""
        for _ in range(_MAX_REF_HOPS):
            if not isinstance(node, dict) or not all(key == "$ref" or key in _ANNOTATIONS for key in node):
                break
            pointer = node.get("$ref")
            if not isinstance(pointer, str) or not pointer.startswith("#/") or not self._spend(len(pointer)):
                break
            target: Any = self._root
            for step in pointer.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            node = target
        if isinstance(node, dict):
            return node
        return {} if node is True else {"not": {}}

    def _spend(self, characters: int) -> bool:
        """Whether there is room for that much more. References could otherwise multiply a schema's size."""
        self._room -= characters
        return self._room >= 0


def _format(node: Schema) -> Schema:
    """Drop a format that llguidance does not know, as the annotation that it is. A UUID's version is enforced."""
    name = node.get("format")
    if name == "time" and "pattern" in node:  # zod's has no offset from UTC, and llguidance's must have one.
        return _without(node, "format")
    if not isinstance(name, str) or name in _ENFORCED_FORMATS:
        return node
    rest = _without(node, "format")
    return _also(rest, {"pattern": _FORMAT_PATTERNS[name]}) if name in _FORMAT_PATTERNS else rest


def _pattern(node: Schema) -> Schema:
    pattern = node.get("pattern")
    if not isinstance(pattern, str) or (patterns := without_look_ahead(pattern)) == [pattern]:
        return node
    return _also(_without(node, "pattern"), *({"pattern": each} for each in patterns))


def _never(node: Schema) -> Schema:
    """`not: {}` is how zod says that no value will do."""
    return _also(_without(node, "not"), False) if node.get("not") == {} or node.get("not") is True else node


def _huge_bounds(node: Schema) -> Schema:
    """Draw in bounds such as those of a float32 to the widest that llguidance can follow."""
    changes = {}
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := node.get(key), int | float) and sign * bound > _MAX_BOUND:
            changes[key] = sign * _MAX_BOUND
    return _updated(node, changes)


def _name_patterns(names: Schema) -> list[str] | None:
    """The patterns that a name must all match to satisfy `names`, or None if patterns cannot say it."""
    known = _ANNOTATIONS | {"type", "format", "pattern", "minLength", "maxLength"}
    if not all(key in known for key in names) or names.get("type", "string") != "string":
        return None
    pattern, name = names.get("pattern"), names.get("format", "")
    shortest, longest = names.get("minLength", 0), names.get("maxLength", "")
    if not isinstance(name, str) or not isinstance(shortest, int) or not isinstance(longest, int | str):
        return None
    patterns = []
    if isinstance(pattern, str):  # With a format too, it is zod's spelling of that format.
        patterns.append(pattern)
    elif name in _FORMAT_PATTERNS:
        patterns.append(_FORMAT_PATTERNS[name])
    elif name in _ENFORCED_FORMATS:
        return None
    if shortest or longest != "":
        patterns.append(rf"^[\s\S]{{{shortest},{longest}}}$")
    return patterns


def _updated(node: Schema, changes: Schema) -> Schema:
    return node if all(node[key] is value for key, value in changes.items()) else node | changes


def _without(node: Schema, keyword: str) -> Schema:
    return {key: value for key, value in node.items() if key != keyword}


def _also(node: Schema, *constraints: Schema | bool) -> Schema:
    return node | {"allOf": [*node.get("allOf", ()), *constraints]}
