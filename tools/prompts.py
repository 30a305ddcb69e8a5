"""Reading prompts from a Spec-Bench or plain-text file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError, model_validator

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.files import numbered_lines, read_text

UNCATEGORIZED = "uncategorized"


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str = UNCATEGORIZED
    prediction: str | None = None


class _Row(BaseModel, coerce_numbers_to_str=True):
    turns: list[str] = Field(min_length=1)
    category: str | None = None
    prediction: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, fields: object) -> object:
        """Other keys are passed over, so "Prediction" would be lost without a word."""
        return {key.strip().lower(): value for key, value in fields.items()} if isinstance(fields, dict) else fields


def read_prompts(path: Path) -> list[Prompt]:
    if not (lines := numbered_lines(read_text(path))):
        raise ForedraftError(f"{path} holds no prompt")
    if path.suffix.lower() in (".jsonl", ".json") or re.match(r'\{\s*"', lines[0][1]):
        return [_parse_row(line, f"{path}, line {number}") for number, line in lines]
    return [Prompt(line) for _, line in lines]


def select(prompts: Sequence[Prompt], per_category: int | None, max_chars: int | None) -> list[Prompt]:
    short = [prompt for prompt in prompts if max_chars is None or len(prompt.text) <= max_chars]
    if not short:
        raise ForedraftError(f"every prompt is longer than --max-prompt-chars {max_chars}")
    seen: Counter[str] = Counter()
    chosen = []
    for prompt in short:
        seen[prompt.category] += 1
        if per_category is None or seen[prompt.category] <= per_category:
            chosen.append(prompt)
    return chosen


def _parse_row(line: str, where: str) -> Prompt:
    try:
        row = _Row.model_validate_json(line)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if not error["loc"]:
            raise ForedraftError(f"{where}: not a JSON object; each prompt must be one, on a line of its own") from None
        raise ForedraftError(f"{where}: {error['loc'][0]}: {error['msg']}") from None
    if not row.turns[0].strip():
        raise ForedraftError(f"{where}: the first turn is empty")
    return Prompt(row.turns[0], (row.category or "").strip() or UNCATEGORIZED, row.prediction or None)
