"""The one operation that a model runner offers. Prefill chunks, plain steps and verify windows are all segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

PAGE_SIZE = 16
MAX_REPLAYED = 128  # The most entries of the log that one segment replays.


def pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


class StateSizes(NamedTuple):
    """The memory of a model's recurrent layers: how many of each kind there are, or the bytes of one."""

    slots: int = 0  # Each holds one state of all such layers.
    entries: int = 0  # Of the log. Each holds what those layers read of one row, and is far smaller than a slot.


NO_STATE = StateSizes()
ONE_STATE = StateSizes(slots=1)


class CacheSize(NamedTuple):
    """All the memory that a runner holds for its texts."""

    pages: int
    states: StateSizes = NO_STATE
    sliding_pages: int | None = None  # Given only if the sliding layers have fewer than the others.


class StateUse(NamedTuple):
    """What a segment does with recurrent state, which cannot be rolled back by position.

    The state is loaded from `source`. It takes one step for each entry of `replay`, which stand for the positions
    just before the segment's start, and then one for each of the segment's rows. When it has read `saved_length`
    tokens of the text, it is written to `target`. The rows after that are only logged, for a later segment to replay.

    A segment may replay what an earlier one of the same pass has logged. If it saves nothing, it may also load what
    an earlier one has saved. No slot or entry is written twice in a pass, or after another segment has read it.
    """

    source: int | None  # A slot. None is the state before the first token, which is all zeros.
    replay: Sequence[int] = ()
    target: int | None = None  # A slot, which may be `source`. With None nothing is saved, and every row is logged.
    saved_length: int = 0
    log: Sequence[int] = ()  # The entries for the segment's last rows.


class SlidingPages(NamedTuple):
    """A segment's `pages` and `fork` for the sliding layers, where those have pages of their own."""

    pages: Sequence[int]  # Before the window it may name any full page, whose keys then get no weight.
    fork: int | None = None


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
    state: StateUse | None = None  # A model with recurrent layers needs it, and any other ignores it.
    sliding: SlidingPages | None = None  # With None, the sliding layers go by `pages` and `fork` too.
    causal: bool = False  # Its rows see none after them, even in an attention that looks ahead.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def horizon(self) -> int:
        """The position before which its rows may look ahead, in an attention that does."""
        return 0 if self.causal else self.end

    def check(self, context_length: int) -> None:
        """Raises unless it fits its pages and the context, for a runner whose kernels check no bounds."""
        room = min(context_length, len(self.pages) * PAGE_SIZE)
        if self.start < 0 or self.end > room or self.outputs > len(self.tokens):
            raise ValueError(f"a segment from {self.start} to {self.end} does not fit its pages or the context")

    def in_sliding_layers(self) -> "Segment":
        if self.sliding is None:
            return self
        return Segment(self.tokens, self.start, self.sliding.pages, self.outputs, self.sliding.fork, causal=self.causal)

    def checked_state(self, reserved: StateSizes) -> StateUse:
        """Its `state`, for a runner that needs one and has this much memory for it."""
        if (state := self.state) is None:
            raise ValueError("a segment for a model with recurrent layers names no state")
        first = self.start - len(state.replay)
        saved_rows = 0 if state.target is None else max(state.saved_length - self.start, 0)
        saves_on_its_way = state.target is None or first <= state.saved_length <= self.end
        keeps_every_row = saved_rows + len(state.log) == len(self.tokens)
        if (state.source is None and first) or not saves_on_its_way or not keeps_every_row:
            raise ValueError(f"the state of a segment from {self.start} to {self.end} does not fit its positions")
        has_slots = all(slot is None or 0 <= slot < reserved.slots for slot in (state.source, state.target))
        if not has_slots or not all(0 <= entry < reserved.entries for entry in (*state.replay, *state.log)):
            raise ValueError("a segment names a slot or an entry outside the recurrent state")
        return state

    def split(self, rows: int) -> tuple["Segment", "Segment"]:
        """The same work for two passes, of which the first takes `rows` of the rows."""
        rest, middle = len(self.tokens) - rows, self.start + rows
        early = late = state = self.state
        if state and state.target is not None and state.saved_length > middle:
            early = state._replace(saved_length=middle, log=())
            late = state._replace(source=state.target, replay=())
        elif state:
            early = state._replace(log=state.log[: len(state.log) - rest])
            late = StateUse(state.source, [*state.replay, *early.log], log=state.log[len(early.log) :])
            if state.target is not None:
                unsaved = middle - state.saved_length
                late = late._replace(source=state.target, replay=late.replay[len(late.replay) - unsaved :])
        first = replace(self, tokens=self.tokens[:rows], outputs=max(self.outputs - rest, 0), state=early)
        sliding = self.sliding and SlidingPages(self.sliding.pages)
        outputs = min(self.outputs, rest)
        return first, Segment(self.tokens[rows:], middle, self.pages, outputs, None, late, sliding, self.causal)


def whole_text(tokens: Sequence[int], outputs: int) -> Segment:
    """The segment that reads a text from its start, into the first pages and the first slot of a cache."""
    state = StateUse(None, target=0, saved_length=len(tokens))
    return Segment(tokens, 0, range(pages_for(len(tokens))), outputs, state=state)
