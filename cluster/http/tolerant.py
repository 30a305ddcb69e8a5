"""Bodies of the routes whose clients add fields with each release: what is unknown is ignored, and logged once."""

import logging
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from foredraft.cluster.http.bodies import Body, field_names

MAX_LOGGED_NAMES = 256  # In the life of a replica. Callers choose the names.
_NAME_CHARS = 80

logger = logging.getLogger(__name__)


class IgnoredLog:
    """Warns once of each thing that is ignored. Large bodies are read in another thread than small ones."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def note(self, what: str, name: str) -> None:
        """`name` is the caller's text, so it is cut short and quoted."""
        name = name[:_NAME_CHARS]
        with self._lock:
            if (what, name) in self._logged or len(self._logged) >= MAX_LOGGED_NAMES:
                return
            self._logged.add((what, name))
            logger.warning("ignoring %s: %a", what, name)
            if len(self._logged) == MAX_LOGGED_NAMES:
                logger.warning("%d ignored names have been logged, and no more will be", MAX_LOGGED_NAMES)


ignored = IgnoredLog()


class TolerantBody(Body):
    """A JSON object of a request, which may have fields that we have never heard of.

    One that we know of but cannot honour must therefore be declared, with `refused`.
    """

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = _known_names(cls)
        for name, value in fields.items():
            if name not in known and value is not None:
                ignored.note(f"an unknown field of {cls.__name__}", name)
        return {name: value for name, value in fields.items() if name in known}


@cache
def _known_names(kind: type[Body]) -> frozenset[str]:
    return field_names(kind).union(kind.metadata_fields)


def refused(reason: str, *, unless: tuple[Any, ...] = ()) -> BeforeValidator:
    """For a field of the type None: refuse any value but those that ask for nothing."""

    def check(value: Any) -> None:
        if value not in unless:
            raise ValueError(reason)

    return BeforeValidator(check)


def by_type(kinds: Mapping[str, type[Body]], *, default: str | None = None, hint: str = "") -> PlainValidator:
    """Read an object as the class that its "type" names. Pydantic's unions would add that name to a fault's path."""

    def read(fields: Any) -> Body:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        name = fields.get("type") or default
        if not isinstance(name, str):
            raise ValueError(f"needs a type, one of {', '.join(kinds)}")
        if name not in kinds:
            raise ValueError(f"the type {name[:40]!r} is not supported: {hint or 'use one of ' + ', '.join(kinds)}")
        return kinds[name].model_validate(fields)

    return PlainValidator(read)


def skip_hosted(own_types: tuple[str, ...], built_in_prefixes: tuple[str, ...]) -> WrapValidator:
    """Skip a tool that the vendor's servers would run, which some clients offer by default. Its list has `UNSKIPPED`.

    A built-in tool that the client runs goes on, to be refused: only the vendor's models know how to call it.
    """

    def read(tool: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if not isinstance(kind, str) or kind in own_types or kind.startswith(built_in_prefixes):
            return validate(tool)
        ignored.note("a hosted tool, which is never called", kind)
        return None

    return WrapValidator(read)


# Skipped items go only once all are read, so that a fault has the index that the caller knows.
UNSKIPPED = AfterValidator(lambda items: [item for item in items if item is not None])
