"""Where the service and the auditor get their tokens: the engine, seen without Ray."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from foredraft.actors.reports import TargetInfo
from foredraft.cluster.api.tenants import Tenant
from foredraft.decoding.output import Delta
from foredraft.decoding.request import Request


@dataclass
class Reservation:
    """Places in the engine's queue that are kept for requests to come."""

    places: int
    tenant: Tenant


class TokenSource(Protocol):
    @property
    def info(self) -> TargetInfo: ...

    def reserve(self, places: int) -> AbstractContextManager[Reservation]:
        """Keep that many places until they are used or the block ends. It raises if there is no room."""

    def generate(
        self, requests: Sequence[Request], reservation: Reservation | None = None
    ) -> AsyncGenerator[Delta, None]:
        """The deltas of all these requests, interleaved. Closing it cancels those that are left."""

    def complete(self, request_id: str) -> None:
        """End one request at a stop string, and it then yields nothing more."""
