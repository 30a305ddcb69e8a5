"""Which replica gets a call. This runs in Serve's proxies."""

import random
from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica

REPORT_SECONDS = 2.0  # How stale the proxies' view of a replica can be.


def router_config() -> RequestRouterConfig:
    settings: dict[str, Any] = {"request_router_class": Router, "request_routing_stats_period_s": REPORT_SECONDS}
    return RequestRouterConfig(**settings)


def report(serving: bool, has_room: bool) -> dict[str, bool]:
    """What a replica tells the routers. It has only switches, because Serve tells every proxy of each change."""
    return {"serving": serving, "has_room": has_room}


class Router(ConsistentHashRouter):
    """Sends a call with a session to that session's replica, and any other to the less busy of two.

    Both pass over a replica that is reloading its target or has a full queue, unless no other is better off. So a
    health check says SERVING for as long as any replica does.
    """

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Groups in order of preference. Serve takes the replica with the fewest calls in the first that answers."""
        ring = await super().choose_replicas(candidate_replicas, pending_request)
        best = max(map(_fitness, candidate_replicas), default=None)
        fit = [replica for replica in candidate_replicas if _fitness(replica) == best]
        any_two = random.sample(fit, min(len(fit), 2))
        if pending_request is None or not pending_request.metadata.session_id:
            return [any_two]
        in_sessions_order = [[replica] for (replica,) in ring if _fitness(replica) == best]
        return [*in_sessions_order, any_two]


def _fitness(replica: RunningReplica) -> tuple[bool, bool]:
    """Higher is better: serving matters most, and then having room."""
    stats = replica.routing_stats  # Empty until its first report.
    return stats.get("serving", True), stats.get("has_room", True)
