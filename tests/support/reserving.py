"""Reservations made in the driver of `support.cluster`, which costs far less than a replica."""

import asyncio

from foredraft.cluster.config import Config
from foredraft.decoding.errors import StartupError


def reserve(*replicas):
    """For each replica's settings in turn, the (node, GPU) that its actors really get, drafter last, or the refusal."""
    import ray

    from foredraft.cluster.placement import reservation

    @ray.remote
    class Actor:
        def where(self):
            context = ray.get_runtime_context()
            return context.get_node_id(), *context.get_accelerator_ids()["GPU"]

    reservation._GRANT_SECONDS, held, outcomes = 5, [], []
    for settings in replicas:
        held.append(reservation.ReservedHardware(Config(**settings)))
        try:
            asyncio.run(held[-1].acquire())
        except StartupError as error:
            outcomes.append(str(error))
        else:
            # They live at the same time, as two halves of a GPU would otherwise prove nothing.
            actors = [Actor.options(**each).remote() for each in (*held[-1].target_options, held[-1].drafter_options)]
            outcomes.append(ray.get([actor.where.remote() for actor in actors], timeout=60))
    for each in held:
        each.release()
    return outcomes
