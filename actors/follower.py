"""A rank of a divided target other than the first. It holds a shard, and runs the passes that the first sends it."""

import gc
from typing import NoReturn

from foredraft.actors.reports import Meeting, ModelChoice
from foredraft.models.loading import load_target
from foredraft.models.ranks.mirror import obey
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.ranks.rendezvous import find_store


class Follower:
    def follow(self, choice: ModelChoice, meeting: Meeting, rank: int) -> NoReturn:
        """Load this rank's shard and serve the first rank. It is one call, so the replica sees a failure at once."""
        ranks = Ranks(find_store(meeting.venue), rank, meeting.addresses, choice.device)
        runner = load_target(**vars(choice), group=ranks).runner
        gc.freeze()
        obey(runner, ranks)
