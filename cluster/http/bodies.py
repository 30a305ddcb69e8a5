"""What the request bodies of every dialect are made of. The service checks their values, for both fronts alike."""

import datetime
from codecs import BOM_UTF8
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from foredraft.cluster.api.json_reader import JsonReader
from foredraft.decoding.errors import FieldError, InvalidRequestError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # A long list of wrong items costs one error, not one each.

NO_MEDIA = "only text is read, also by a model that could see or hear"


class Body(BaseModel):
    """A JSON object of a request. A null is the same as no value.

    Any other field that we do not act on is refused, but for the two kinds below.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    metadata_fields: ClassVar[tuple[str, ...]] = ()  # They do not affect the reply.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}  # Unsupported, but these values ask for nothing.
    has_token_ids: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.metadata_fields and value not in cls.no_op_values.get(name, ())
        }
        # Pydantic would make an error of each unknown field, and only the first is reported.
        known = field_names(cls)
        for name in [name for name in kept if name not in known][1:]:
            del kept[name]
        return kept

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Read a body, or raise `InvalidRequestError` with its first fault."""
        try:
            fields = JsonReader("the body", has_token_ids=cls.has_token_ids).read(raw.removeprefix(BOM_UTF8))
        except ValueError as error:
            raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError("the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None


@cache
def field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _first_fault(error: ValidationError) -> FieldError:
    fault = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(step) if str(step).isprintable() else repr(step) for step in fault["loc"])
    reasons = {"extra_forbidden": "unknown or unsupported field", "model_type": "Input should be an object"}
    return FieldError(field[:200], reasons.get(fault["type"], fault["msg"].removeprefix("Value error, ")))


def _as_date(date: Any) -> Any:
    try:
        return datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise ValueError("Input should be a date such as 2031-05-17") from None


Day = Annotated[datetime.date, BeforeValidator(_as_date)]


def text_as_list(kind: str) -> BeforeValidator:
    """Take a string for a list of one part of the type `kind`."""
    return BeforeValidator(lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content)


def check_goes_with(field: str, value: object, selector: str, selected: str, owner: str) -> None:
    """Refuse `field` unless it is given exactly when its sibling `selector` has the value `owner`."""
    if (value is not None) != (selected == owner):
        raise FieldError(field, f"the {selector} {owner!r} needs it, and no other takes it")
