"""What a step of a block drafter or a head costs on this machine, as the controller's first estimate."""

from collections.abc import Callable
from timeit import repeat

from foredraft.decoding.protocol import DrafterCosts

TIMED_TOKENS = 64  # Of the text whose reading is timed, unless the context is shorter.


def time_steps(draft: Callable[[int], object], requests: int, read: Callable[[], object], tokens: int) -> DrafterCosts:
    """Splits the time of a step into a fixed part, one for each request, and one for each token that it reads.

    `draft(n)` runs a step for n requests, and is timed for 1 and for `requests`. `read()` runs a step for one request,
    which also reads so many `tokens`.
    """
    one, many = _fastest(lambda: draft(1)), _fastest(lambda: draft(requests))
    per_request = max(many - one, 0) / (requests - 1)
    per_token = max(_fastest(read) - one, 0) / tokens
    return DrafterCosts(max(one - per_request, 0), per_request, per_token)


def _fastest(work: Callable[[], object]) -> float:
    return min(repeat(work, repeat=3, number=1))
