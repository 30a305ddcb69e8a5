"""What is asked: our own few prompts, or those of a Spec-Bench or plain-text file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from foredraft.cli.bench.errors import BenchError
from foredraft.cli.files import read_text

UNCATEGORIZED = "uncategorized"


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str = UNCATEGORIZED
    prediction: str | None = None


DEFAULT_PROMPTS = (
    Prompt("Write a Python function that merges overlapping intervals, with a docstring.", "coding"),
    Prompt("Write a C function that reverses a singly linked list in place, and explain it.", "coding"),
    Prompt("A tank holds 240 litres and drains 8 litres a minute. When is it a quarter full? Show each step.", "math"),
    Prompt("Solve 3x + 7 = 5x - 9 step by step, then check the answer.", "math"),
    Prompt("Explain why the Moon always shows the same face to the Earth.", "qa"),
    Prompt("How does a refrigerator move heat from its inside to the room?", "qa"),
    Prompt("Write a short story about a ferry pilot's last crossing.", "writing"),
    Prompt("Write a letter that invites the neighbours to plant a shared garden.", "writing"),
)


class _Row(BaseModel, coerce_numbers_to_str=True):
    turns: list[str] = Field(min_length=1)
    category: str | None = None
    prediction: str | None = None


def read_prompts(path: Path) -> list[Prompt]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [(number, text) for number, line in numbered if (text := line.lstrip("\ufeff").strip())]
    if not lines:
        raise BenchError(f"{path} holds no prompt")
    if path.suffix.lower() in (".jsonl", ".json") or re.match(r'\{\s*"', lines[0][1]):
        return [_parse_row(line, f"{path}, line {number}") for number, line in lines]
    return [Prompt(line) for _, line in lines]


def select(prompts: Sequence[Prompt], per_category: int | None, max_chars: int | None) -> list[Prompt]:
    short = [prompt for prompt in prompts if max_chars is None or len(prompt.text) <= max_chars]
    if not short:
        raise BenchError(f"every prompt is longer than --max-prompt-chars {max_chars}")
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
            raise BenchError(f"{where}: not a JSON object; each prompt must be one, on a line of its own") from None
        raise BenchError(f"{where}: {error['loc'][0]}: {error['msg']}") from None
    if not row.turns[0].strip():
        raise BenchError(f"{where}: the first turn is empty")
    return Prompt(row.turns[0], (row.category or "").strip() or UNCATEGORIZED, row.prediction or None)
