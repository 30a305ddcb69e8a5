"""The one operation that a model runner offers. Prefill chunks, plain steps and verify windows are all segments."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_SIZE = 16


def pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


@dataclass(slots=True)  # Never changed, but not frozen: that would treble the time to make one.
class Segment:
    """Run `tokens` at the positions from `start` on, and return the logits of the last `outputs` of them.

    Position p lives in `pages[p // PAGE_SIZE]`. Whatever the pages hold from `start` on is overwritten or ignored,
    so a start below the cached length is the rollback.

    To branch off another sequence in the middle of a page, name that sequence's page as `fork`. The page that holds
    `start` is first filled from it, with whatever the earlier segments of the same pass have written there.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int
    fork: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def check(self, context_length: int) -> None:
        """For a runner whose kernels check no bounds."""
        room = min(context_length, len(self.pages) * PAGE_SIZE)
        if self.start < 0 or self.end > room or self.outputs > len(self.tokens):
            raise ValueError(f"a segment from {self.start} to {self.end} does not fit its pages or the context")
