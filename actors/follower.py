"""A rank of a divided target other than the first. It holds a shard, and runs the passes that the first sends it."""

import gc
from typing import NoReturn

from foredraft.actors.reports import Meeting
from foredraft.models.loading import load_target
from foredraft.models.parallel.mirror import obey
from foredraft.models.parallel.ranks import Ranks
from foredraft.models.parallel.rendezvous import find_store


class Follower:
    def follow(
        self, name: str, device: str, dtype: str, threads: int, kernels: str, meeting: Meeting, rank: int
    ) -> NoReturn:
        """One call for the actor's whole life, so that the replica learns of a failure at once."""
        ranks = Ranks(find_store(meeting.venue), rank, meeting.addresses, device)
        runner = load_target(name, device, dtype, threads, kernels, ranks).runner
        gc.freeze()
        obey(runner, ranks)
