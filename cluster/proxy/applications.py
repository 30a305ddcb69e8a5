"""Which of Serve's applications a call is for. One Serve may hold several models, and programs that are not ours."""

import secrets
from functools import cache, partial
from typing import NamedTuple

from foredraft.cluster.proxy.health import Health
from foredraft.cluster.ray_internals import ServeProxy

DEPLOYMENT = "Decoder"
_MOST_ASKED = 16  # If half of the replicas serve, the chance of finding none is 2**-16.


class Route(NamedTuple):
    health: Health
    path: str  # Below the application's prefix.


class Applications:
    def __init__(self, proxy: ServeProxy) -> None:
        self._proxy = proxy
        self._health_of = cache(self._new_health)

    def health(self, name: str) -> Health:
        """That of the application with this name. Any other name stands for the first of ours."""
        return self._health_of(name if name in self._proxy.applications(DEPLOYMENT) else None)

    def route(self, path: str) -> Route | None:
        """Where an HTTP call goes, or None if it is for another program."""
        match self._proxy.match_route(path):
            case None:
                return Route(self.health(""), path)
            case prefix, application, deployment if deployment == DEPLOYMENT:
                return Route(self._health_of(application), path.removeprefix(prefix.rstrip("/")))
        return None

    def _new_health(self, name: str | None) -> Health:
        return Health(partial(self._any_replica_serves, name), self._proxy.is_draining)

    async def _any_replica_serves(self, name: str | None) -> bool:
        ours = self._proxy.applications(DEPLOYMENT)
        if not ours:
            return False
        # The router learns some seconds late that a replica is down. A random session is routed to a random replica.
        session_id = ""
        for _ in range(_MOST_ASKED):
            serving, may_have_peers = await self._proxy.call_replica(name or ours[0], "serving_among", session_id)
            if serving or not may_have_peers:
                return serving
            session_id = secrets.token_hex(8)
        return False
