"""Whether JSON replies and tool calls keep to their schemas. It has no part in the verdict."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from jsonschema import Draft202012Validator

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.audit.samples import FormatSample

MAX_TOKENS = 256


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TEXT, _WHOLE, _SWITCH = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}

# Saved samples name their task, so a task never changes. Each is what to ask, and the schema of the answer.
TASKS = {
    "book_table": (
        "Book a table for four under the name Okafor, outdoors.",
        _object(name=_TEXT, guests=_WHOLE, outdoors=_SWITCH),
    ),
    "set_thermostat": (
        "Set the kitchen's thermostat to 19.5 degrees Celsius.",
        _object(room=_TEXT, degrees={"type": "number"}, unit=_TEXT | {"enum": ["celsius", "fahrenheit"]}),
    ),
    "order_groceries": (
        "Order six eggs and two lemons.",
        _object(items={"type": "array", "items": _object(product=_TEXT, count=_WHOLE)}),
    ),
    "send_parcel": (
        'Send a fragile parcel to 12 Rue Véron in Lyon, with the note "Don\'t shake".',
        _object(address=_object(street=_TEXT, city=_TEXT), note=_TEXT, fragile=_SWITCH),
    ),
}


@dataclass(frozen=True)
class Tally:
    """`share` is of the valid and the invalid alone: the rest are the fault of no decoder."""

    valid: int
    invalid: int
    share: float | None
    cut_short: int
    no_call: int
    refused: int
    refusal: str | None


def request(kind: str, task: str) -> dict[str, Any]:
    question, schema = TASKS[task]
    if kind == "tool":
        fields: dict[str, Any] = {"tools": [{"type": "function", "function": {"name": task, "parameters": schema}}]}
    else:
        question += f" Answer in JSON with this schema: {json.dumps(schema)}"
        described = {"name": task, "schema": schema, "strict": True}
        fields = {"response_format": {"type": "json_schema", "json_schema": described}}
    return fields | {"messages": [{"role": "user", "content": question}], "max_tokens": MAX_TOKENS}


def tally(samples: Iterable[FormatSample]) -> Tally:
    samples = list(samples)
    counts = Counter(outcome for sample in samples for outcome in _outcomes(sample))
    judged = counts["valid"] + counts["invalid"]
    return Tally(
        share=counts["valid"] / judged if judged else None,
        refusal=next((sample.refusal for sample in samples if sample.refusal), None),
        **{name: counts[name] for name in ("valid", "invalid", "cut_short", "no_call", "refused")},
    )


def _outcomes(sample: FormatSample) -> list[str]:
    if sample.task not in TASKS:
        raise ForedraftError(f"sample {sample.index} is of the unknown task {sample.task!r}")
    if sample.refusal is not None:
        return ["refused"]
    schema, failed = TASKS[sample.task][1], "cut_short" if sample.finish_reason == "length" else "invalid"
    if sample.kind == "json":
        return ["valid" if _keeps_to(schema, sample.text) else failed]
    calls = (call.name == sample.task and _keeps_to(schema, call.arguments) for call in sample.calls)
    return ["valid" if valid else failed for valid in calls] or ["no_call"]


def _keeps_to(schema: dict[str, Any], text: str) -> bool:
    try:
        return Draft202012Validator(schema).is_valid(json.loads(text, parse_constant=_not_json))
    except (ValueError, RecursionError):
        return False


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
