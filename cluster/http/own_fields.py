"""The fields that Foredraft adds to a reply, in every dialect."""

from foredraft.cluster.api.query import Summary
from foredraft.cluster.api.service import Reply
from foredraft.cluster.http.events import Json

_SPECULATION_COUNTS = (
    "target_passes",
    "drafted_tokens",
    "accepted_tokens",
    "relaxed_tokens",
    "unproposed_tokens",
    "ready_windows",
)


def provenance(reply: Reply) -> Json:
    """What it takes to get the reply again, and what is promised of it."""
    date = {"date": reply.date.isoformat()} if reply.date else {}
    return {"seed": reply.seed, "system_fingerprint": reply.fingerprint, "guarantee": reply.guarantee.name, **date}


def speculation_counts(*summaries: Summary) -> Json:
    """Each count, summed over these choices."""
    return {count: sum(getattr(summary, count) for summary in summaries) for count in _SPECULATION_COUNTS}
