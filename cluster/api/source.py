"""Where the service and the auditor get their tokens: the engine, seen without Ray."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from foredraft.actors.reports import TargetInfo
from foredraft.decoding.output import Delta
from foredraft.decoding.request import Request


class TokenSource(Protocol):
    @property
    def info(self) -> TargetInfo: ...

    def check_room(self, count: int) -> None:
        """Raise if that many more requests would be refused now."""

    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[Delta, None]:
        """The deltas of all these requests, interleaved. Closing it cancels those that are left."""

    def complete(self, request_id: str) -> None:
        """End one request at a stop string, and it then yields nothing more."""
