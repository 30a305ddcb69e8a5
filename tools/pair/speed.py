"""What the serial mode would make of the recorded replies, at the measured costs.

The replies are replayed pass by pass. A formula in the acceptance rate would take the positions to be independent,
and they are not: easy tokens come in runs. The replay only counts rows, since a report needs some 100,000 passes; a
test holds it to the real scheduler.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Speculation
from foredraft.tools.pair.plan import parse_rule
from foredraft.tools.pair.records import KEPT, Costs, Mark, Reply


def passes(reply: Reply, window: int, max_tokens: int) -> Iterator[tuple[int, int]]:
    """The number of proposals and of rows in each pass that the target would take for this reply."""
    # Only `exact` takes a token from the row after its last proposal, and so from the prompt's last row too.
    bonus = 0 if Speculation(rule=parse_rule(reply.setting.rule)).needs_proposals else 1
    position = 0
    while position < len(reply.origins):
        ends_the_prefill = bonus == 1 and position == 0
        undrafted = ends_the_prefill or reply.origins[position] == Mark.ALONE
        drafted = 0 if undrafted else min(window, max_tokens - position - bonus)
        judged = reply.origins[position : position + drafted]
        rows = max(drafted + bonus, 1)
        yield drafted, rows
        kept = len(judged) - len(judged.lstrip(KEPT))  # Up to the first that was not.
        position += min(kept + 1, rows)


def by_window(replies: Sequence[Reply], max_tokens: int, costs: Costs) -> dict[int, tuple[float, float]]:
    """For each window, the tokens per pass and the speed-up of decoding over the target alone."""
    target = CostTable(costs.target)
    draft_step = CostTable(costs.drafter)(1) if costs.drafter else 0.0
    tokens = sum(len(reply.origins) for reply in replies)
    figures = {}
    for window in range(1, MAX_DRAFT_TOKENS + 1):
        kinds = Counter(kind for reply in replies for kind in passes(reply, window, max_tokens))
        seconds = sum(
            times * (target(rows) + (costs.round_trip + drafted * draft_step if drafted else 0))
            for (drafted, rows), times in kinds.items()
        )
        figures[window] = (tokens / kinds.total(), tokens * target(1) / seconds)
    return figures
