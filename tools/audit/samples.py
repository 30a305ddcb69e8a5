"""The file of an endpoint's replies: JSON Lines, a header and then a line for each reply as it arrives."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.files import numbered_lines, read_text, writing
from foredraft.tools.terminal import note

FORMAT, VERSION = "foredraft-samples", 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Header(_Record):
    format: str = FORMAT
    version: int = VERSION
    url: str
    model: str  # The endpoint's name for it.
    started: str


class Message(_Record):
    role: str
    content: str


class Sample(_Record):
    """A reply that is to be scored."""

    kind: Literal["text"] = "text"
    index: int  # Its place in the order of asking, which unlike the order of arrival owes nothing to the replies.
    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[Message], Field(min_length=1)]
    temperature: float = Field(ge=0)
    seed: int
    omitted: list[str] = []  # Neutral settings that were not sent, so that the endpoint's defaults held.
    text: str
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Call(_Record):
    name: str
    arguments: str


class FormatSample(_Record):
    """A reply that is to be held against a schema."""

    kind: Literal["json", "tool"]
    index: int
    task: str
    refusal: str | None = None
    text: str = ""
    calls: list[Call] = []
    finish_reason: str | None = None


class Failure(_Record):
    kind: Literal["failure"] = "failure"
    index: int
    cause: str


Record = Sample | FormatSample | Failure
_LINE: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


@contextlib.contextmanager
def saving(path: Path, header: Header) -> Iterator[Callable[[Record], None]]:
    """Gives the function that appends a record to a new file.

    It never replaces a file, because samples cost money. A run that got no reply leaves none.
    """
    replies = 0

    def write(line: _Record) -> None:
        nonlocal replies
        with writing(path):
            file.write(json.dumps(line.model_dump()).encode() + b"\n")
        if isinstance(line, Sample | FormatSample):
            replies += 1

    with writing(path):
        try:
            file = path.open("xb", buffering=0)
        except FileExistsError:
            raise ForedraftError(f"{path} exists: name a new file for --save, or score it with --samples") from None
    try:
        with file:
            write(header)
            yield write
    finally:
        if replies:
            note(f"saved {replies} replies in {path}")
        else:
            path.unlink(missing_ok=True)


def read_samples(path: Path) -> tuple[Header, list[Record]]:
    text = read_text(path)
    lines = numbered_lines(text)
    header = _read_header(path, lines[0][1] if lines else "")
    records: dict[int, Record] = {}
    for number, line in lines[1:]:
        try:
            record = _LINE.validate_json(line)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            if error["type"] == "json_invalid" and number > text.count("\n"):
                note(f"warning: {path} ends in half a line, which is left out")
                break
            cause = f"{error['loc'][1]}: {error['msg']}" if len(error["loc"]) > 1 else "not a sample"
            raise ForedraftError(f"{path}, line {number}: {cause}") from None
        if records.setdefault(record.index, record) is not record:  # It would count as evidence twice.
            raise ForedraftError(f"{path}, line {number}: sample {record.index} is there twice")
    return header, [records[index] for index in sorted(records)]


def _read_header(path: Path, line: str) -> Header:
    with contextlib.suppress(ValueError):
        fields = json.loads(line)
        if isinstance(fields, dict) and fields.get("format") == FORMAT:
            if fields.get("version") != VERSION:
                raise ForedraftError(f"{path} is of version {fields.get('version')!r}; this foredraft reads {VERSION}")
            return Header.model_validate(fields)
    raise ForedraftError(f"{path} is not a file of samples: its first line is not the header that audit --url writes")
