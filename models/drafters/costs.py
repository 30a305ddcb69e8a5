"""What a step of a block drafter or a head costs on this machine, as the controller's first estimate."""

from collections.abc import Callable
from timeit import repeat

from foredraft.decoding.protocol import DrafterCosts

TIMED_TOKENS = 64  # Of the text whose reading is timed, unless the context is shorter.


def time_steps(draft: Callable[[int], object], windows: int, read: Callable[[], object], tokens: int) -> DrafterCosts:
    """Splits the time of a step into a fixed part, one for each window, and one for each token that it reads.

    `draft(n)` runs a step that drafts n windows, and is timed for 1 and for `windows`. `read()` runs a step that drafts
    one window, and also reads so many `tokens`.
    """
    one, many = _fastest(lambda: draft(1)), _fastest(lambda: draft(windows))
    per_window = max(many - one, 0) / (windows - 1)
    per_token = max(_fastest(read) - one, 0) / tokens
    return DrafterCosts(max(one - per_window, 0), per_window, per_token)


def _fastest(work: Callable[[], object]) -> float:
    return min(repeat(work, repeat=3, number=1))
