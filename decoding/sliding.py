"""Pages of their own for a target's sliding layers, of which a text holds only a window and the next chunk.

Those that it lets go stay in the prefix cache until they are evicted. A text can start from cached pages wherever
the sliding layers' pages of one window before that place are still there too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from foredraft.decoding.batch import PAGE_SIZE, Segment, SlidingPages, pages_for
from foredraft.decoding.pages import PagePool, PageTable

MAX_CHUNK = 512  # The most rows of one segment. The controller never gives a pass more for prompts and audits.


def most_pages(window: int) -> int:
    """The most sliding pages that one text needs: a window and a chunk, neither of which need begin a page."""
    return pages_for(window) + pages_for(MAX_CHUNK) + 2


class SlidingPool(PagePool):
    """The pages of the full layers, with those of the sliding layers as its companion."""

    def __init__(self, size: int, sliding_size: int, window: int) -> None:
        super().__init__(size)
        self.sliding, self.window = PagePool(sliding_size), window
        self.companion = self.sliding

    def table(self, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> PageTable:
        return SlidingTable(self, tokens, salt, prompt)


class SlidingTable(PageTable):
    """A text's pages in both kinds of layer."""

    def __init__(self, pool: SlidingPool, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> None:
        super().__init__(pool, tokens, salt, prompt)
        self._sliding, self._window = pool.sliding, pool.window
        self._held: list[int] = []  # The sliding layers' pages,
        self._first = 0  # from this one of the text on.

    def fits(self, length: int, spare: int = 0) -> bool:
        return self._missing(length) + spare <= self._sliding.available and super().fits(length, spare)

    def reserve(self, length: int) -> bool:
        """Takes at once the most sliding pages that the text will hold at any time on its way to `length`.

        If they grew with each chunk, long prompts would be admitted only to preempt each other.
        """
        if reserved := super().reserve(length):
            self._held += [self._sliding.take() for _ in range(self._missing(length))]
        return reserved

    def reuse(self) -> int:
        cached, start = self._cached_pages(), self.computed // PAGE_SIZE
        if not cached:
            return 0
        # Its own full pages serve as well as cached ones.
        found = dict(enumerate(self._held[: start - self._first], self._first))
        found |= {
            i: page
            for i in range(start, start + len(cached))
            if (page := self._sliding.find(self._digest(i))) is not None
        }
        end = self._last_place_to_start(found, start + len(cached))
        first = self._first_seen(end * PAGE_SIZE)
        needed, unfilled = self._needed(len(self._tokens), first), self._first + len(self._held) - start
        if end <= start or needed > self._sliding.available + unfilled:
            return 0
        held, self._held, self._first = self._held, [self._sliding.hold(found[i]) for i in range(first, end)], first
        for page in held:
            self._sliding.release(page)
        self._held += [self._sliding.take() for _ in range(needed - len(self._held))]
        return self._skip(cached[: end - start])

    @property
    def room_for_branches(self) -> int:
        return min(super().room_for_branches, self._sliding.available)

    def segment(self, known: Sequence[int], outputs: int, drafts: Sequence[int] = ()) -> Segment:
        return Segment([*known, *drafts], self.computed, self.pages, outputs, sliding=SlidingPages(self._table()))

    def branch(self, draft: Segment, path: Iterable[Segment | None] = ()) -> Segment:
        """Completes a branch off this pass's `segment`. It has no `path`, since only a target has sliding pages."""
        table, index = self._table(), len(draft.pages) - 1
        fork = None if draft.fork is None else table[index]
        return replace(draft, sliding=SlidingPages([*table[:index], self._sliding.take()], fork))

    def adopt_branch(self, branch: Segment) -> None:
        super().adopt_branch(branch)
        place = len(branch.pages) - 1 - self._first
        self._sliding.release(self._held[place])
        self._held[place] = branch.in_sliding_layers().pages[-1]

    def drop_branch(self, branch: Segment) -> None:
        super().drop_branch(branch)
        self._sliding.release(branch.in_sliding_layers().pages[-1])

    def advance(self, computed: int) -> None:
        for index in range(self.computed // PAGE_SIZE, computed // PAGE_SIZE):
            self._sliding.publish(self._held[index - self._first], self._digest(index))
        super().advance(computed)
        while self._first < self._first_seen(computed):
            self._sliding.release(self._held.pop(0))
            self._first += 1

    def shrink(self, length: int) -> None:
        """Releases what `length` tokens do not need. Below what is computed, it can go only to 0."""
        super().shrink(length)
        while self._held and self._first + len(self._held) > pages_for(length):
            self._sliding.release(self._held.pop())
        if not length:
            self._first = 0

    def _first_seen(self, position: int) -> int:
        """The first page to hold for a row at this position. Once any is let go, that is a full one."""
        return max(position - max(self._window - 1, PAGE_SIZE), 0) // PAGE_SIZE

    def _last_place_to_start(self, found: dict[int, int], end: int) -> int:
        """The most pages, up to `end`, after which a row sees only pages that are `found`."""
        index = end - 1
        while index >= self._first_seen(end * PAGE_SIZE):
            if index not in found:
                end = index
            index -= 1
        return end

    def _needed(self, length: int, first: int) -> int:
        """How many pages to hold for `length` tokens, from the text's page `first` on."""
        return min(pages_for(length) - first, most_pages(self._window))

    def _missing(self, length: int) -> int:
        return self._needed(length, self._first) - len(self._held)

    def _table(self) -> list[int]:
        return self._held[:1] * self._first + self._held
