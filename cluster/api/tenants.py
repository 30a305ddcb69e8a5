"""Who a call is from. docs/tenants.md describes the file that names them."""

import json
import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from foredraft.cluster.api.auth import digest
from foredraft.decoding.errors import ForedraftError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")  # It goes into labels and log lines as it is.


@dataclass(frozen=True)
class Tenant:
    """Whom a key stands for, and its limits in each replica."""

    name: str = "default"  # That of FOREDRAFT_API_KEY, and of every call to a server with no keys.
    max_open_requests: int | None = None
    tokens_per_minute: int | None = None
    priority: int = 0
    cache_group: str = ""
    among: int = 1  # How many tenants the server has.

    def salt_for(self, cache_salt: str) -> str:
        """The salt under which its requests are cached. No caller from another group can come to the same."""
        is_unmistakable = not self.cache_group and not cache_salt.startswith("[")
        return cache_salt if is_unmistakable else json.dumps([self.cache_group, cache_salt])


DEFAULT_TENANT = Tenant()
# A front sets it once it has checked the call's key.
CALLER: ContextVar[Tenant] = ContextVar("caller", default=DEFAULT_TENANT)


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    key: str | list[str]
    max_open_requests: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1)
    priority: int = 0
    cache_group: str | None = Field(None, min_length=1)


class _Loader(yaml.BaseLoader):
    """Leaves every value a string, so that a key such as 0123 stays as it was typed, and refuses a repeated name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a name is there twice", problem_mark=node.start_mark)
        return mapping


def read_tenants(text: str, file: str) -> dict[bytes, Tenant]:
    """The tenants by the digests of their keys. No error quotes the file, which holds secrets."""
    try:
        document = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise ForedraftError(f"{file} is not valid YAML{where}, or has a name twice") from None
    if not isinstance(document, dict):  # An empty file is more likely one that is being written. {} has no tenants.
        raise ForedraftError(f"{file} must map each tenant's name to its settings")
    tenants: dict[bytes, Tenant] = {}
    for number, (name, settings) in enumerate(document.items(), start=1):
        if not _NAME.fullmatch(name) or name == DEFAULT_TENANT.name:
            rule = f"up to 63 letters, digits, '_', '.' and '-', other than {DEFAULT_TENANT.name!r}"
            raise ForedraftError(f"{file}: the name of tenant {number} must be {rule}")
        entry = _entry(settings, f"{file}: tenant {name!r}")
        limits = entry.model_dump(exclude={"key", "cache_group"})
        tenant = Tenant(name, **limits, cache_group=entry.cache_group or f"tenant {name}")
        for key in [entry.key] if isinstance(entry.key, str) else entry.key:
            if not (key.strip() and key.isascii() and key.strip().isprintable()):
                raise ForedraftError(f"{file}: a key of {name!r} is empty, or is not printable ASCII")
            if tenants.setdefault(digest(key.strip()), tenant) is not tenant:
                raise ForedraftError(f"{file}: {name!r} has the same key as another tenant")
    return tenants


def _entry(settings: object, what: str) -> _Entry:
    if not isinstance(settings, dict):
        raise ForedraftError(f"{what} must have settings, such as 'key: ...'")
    try:
        return _Entry.model_validate({str(name).replace("-", "_"): value for name, value in settings.items()})
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        if fault["type"] == "extra_forbidden":
            raise ForedraftError(f"{what} has a setting other than {', '.join(_Entry.model_fields)}") from None
        raise ForedraftError(f"{what}: {fault['loc'][0]}: {fault['msg']}") from None
