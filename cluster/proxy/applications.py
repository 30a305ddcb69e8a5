"""Which of Serve's applications a call is for. One Serve may hold several models, and programs that are not ours."""

import secrets
from functools import cache, partial
from typing import NamedTuple

from foredraft.cluster.proxy.health import Health
from foredraft.cluster.ray_internals import ServeProxy
from foredraft.cluster.scaling import routing

DEPLOYMENT = "Decoder"
_OTHER_REPLICAS_ASKED = 3


class Route(NamedTuple):
    health: Health
    path: str  # Below the application's prefix.


class Applications:
    def __init__(self, proxy: ServeProxy, embedded: bool) -> None:
        self._proxy = proxy
        self._embedded = embedded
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
        reroute_seconds = 0 if self._embedded else 3 * routing.REPORT_SECONDS
        return Health(partial(self._any_replica_serves, name), self._proxy.is_draining, reroute_seconds)

    async def _any_replica_serves(self, name: str | None) -> bool:
        ours = self._proxy.applications(DEPLOYMENT)
        if not ours:
            return False
        # The router learns some seconds late that a replica is down. A random session is routed to a random replica.
        others = [] if self._embedded else [secrets.token_hex(8) for _ in range(_OTHER_REPLICAS_ASKED)]
        for session_id in ["", *others]:
            if await self._proxy.call_replica(name or ours[0], "is_serving", session_id):
                return True
        return False
