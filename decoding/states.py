"""Who holds which recurrent state, for a model that has some beside its keys and values.

A state sums up all the text before it, so it cannot be rolled back, and it is too large to copy for each draft. So a
running text owns one *slot*, and its state is saved there only as far as the text is certain. A draft leaves a small
*entry* in a log instead. If it is accepted, the next segment replays that entry, and else the entry is dropped.

    text      t t t t t t t a a t d d d      a: drafts that the last pass accepted      d: this pass's drafts
    before    [ the slot    ]e e             e: an entry
    after     [ the slot          ]e e e

The prefix cache needs the state at the very end of the pages that it gives. So at a few page boundaries a segment
saves to a spare slot instead, which becomes a *snapshot* under the digest of that page. It logs the rows after the
boundary, and the next segment goes on from the snapshot. That takes no copy and no extra pass. Snapshots are made

- just before the end of a prompt, for the same prompt again, and for a next turn that rewrites the reply;
- where a text parts from cached pages that had no snapshot, such as a system prompt's;
- at the last page of the reply so far, for the next turn and for going on after a preemption.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from foredraft.decoding.batch import MAX_REPLAYED, PAGE_SIZE, Segment, StateSizes, StateUse
from foredraft.decoding.pages import PagePool, PageTable

# A chat template may open the reply with a few tokens that the next turn's history lacks, such as an empty thought.
PROMPT_MARGIN = 8
MAX_LOGGED_TEXT = PAGE_SIZE + PROMPT_MARGIN  # How far a segment's known text may go on after a snapshot.
MIN_SHARED_PAGES = 4  # Fewer are not worth ending a chunk for.


class HybridPool(PagePool):
    """The pages of a model with recurrent layers, with the slots and entries for those.

    These are counted as pages are, and snapshots are found and evicted as cached pages are.
    """

    def __init__(self, size: int, states: StateSizes) -> None:
        super().__init__(size)
        self.slots, self.entries = PagePool(states.slots), PagePool(states.entries)
        self.companion = self.slots

    def table(self, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> PageTable:
        return HybridTable(self, tokens, salt, prompt)


class HybridTable(PageTable):
    """A text's pages, its state, and the log of the rows that this state has yet to read."""

    def __init__(self, pool: HybridPool, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> None:
        super().__init__(pool, tokens, salt, prompt)
        self._slots, self._entries = pool.slots, pool.entries
        self._own: int | None = None  # Its slot, for as long as it has pages.
        # Where its state is: in that slot, in a snapshot that it holds, or nowhere yet.
        self._source: int | None = None
        self._saved = 0  # How many tokens that state has read.
        self._log: list[int] = []  # The entries from there on: up to `computed`, and during a pass beyond it.
        self._is_saving = False  # Whether a segment that saves has been planned, and its pass is not over.
        self._spent: list[tuple[PagePool, int]] = []  # What that pass still reads, and nothing after it.
        # These three are lengths of the text, in whole pages.
        self._prompt_end = max(len(prompt) - PROMPT_MARGIN, 0) // PAGE_SIZE * PAGE_SIZE
        self._shared_end = 0
        self._reply_end = 0  # Of its last snapshot in the reply, which the next one replaces.

    def fits(self, length: int, spare: int = 0) -> bool:
        return self._can_own_a_slot and super().fits(length, spare)

    def reserve(self, length: int) -> bool:
        if reserved := super().reserve(length):
            self._own_a_slot()
        return reserved

    def reuse(self) -> int:
        """Takes cached pages only as far as the last snapshot among them."""
        cached, first = self._cached_pages(), self.computed // PAGE_SIZE
        usable = len(cached)
        while usable and self._slots.find(self._digest(first + usable - 1)) is None:
            usable -= 1
        if len(cached) - usable >= MIN_SHARED_PAGES:
            self._shared_end = (first + len(cached)) * PAGE_SIZE
        snapshot = self._slots.find(self._digest(first + usable - 1)) if usable else None
        if snapshot is None:
            return 0
        self._slots.hold(snapshot)  # First, or taking a slot could evict it.
        if not self._can_own_a_slot:  # Texts that held only snapshots could keep each other from ever running.
            self._slots.release(snapshot)
            return 0
        self._own_a_slot()
        self._move_to(snapshot, (first + usable) * PAGE_SIZE)
        self._settle()
        return self._skip(cached[:usable])

    def chunk(self, most: int) -> int:
        """Ends the chunk at a place for a snapshot, if too much would follow to log."""
        end = self.computed + most
        place = self._place_to_keep(self.computed, end)
        if place and self._slots.available and not self._can_log(end - place):
            return place - self.computed
        return most

    @property
    def room_for_drafts(self) -> int:
        return self._entries.available

    def segment(self, known: Sequence[int], outputs: int, drafts: Sequence[int] = ()) -> Segment:
        end = self.computed + len(known)
        state = self._save(end, reserved_entries=len(drafts))
        log = [self._entries.take() for _ in range(end - max(self._saved, self.computed) + len(drafts))]
        self._log += log
        return Segment([*known, *drafts], self.computed, self.pages, outputs, state=state._replace(log=log))

    def branch(self, draft: Segment, path: Iterable[Segment | None] = ()) -> Segment:
        """Completes a branch. Where no segment does so, a pass's first also saves what the last pass accepted."""
        if self._log and not self._is_saving:
            state = self._save(self.computed, reserved_entries=1)
        else:
            state = StateUse(self._source, self._log[: draft.start - self._saved])
        replay = [*state.replay, *map(_entry, path)]
        assert len(replay) < MAX_REPLAYED
        return replace(draft, state=state._replace(replay=replay, log=[self._entries.take()]))

    def adopt_branch(self, branch: Segment) -> None:
        super().adopt_branch(branch)
        self._drop_entries(branch.start)
        self._log.append(_entry(branch))

    def drop_branch(self, branch: Segment) -> None:
        super().drop_branch(branch)
        self._entries.release(_entry(branch))

    def advance(self, computed: int) -> None:
        assert self._saved <= computed <= self._saved + len(self._log), "a state cannot be rolled back"
        super().advance(computed)
        if self._is_saving and self._source is not None and self._source != self._own:
            self._slots.publish(self._source, self._digest(self._saved // PAGE_SIZE - 1))
        self._drop_entries(computed)
        self._settle()

    def shrink(self, length: int) -> None:
        """Releases what `length` tokens do not need. Below what is computed, it can go only to 0."""
        super().shrink(length)
        if not length and self._own is not None:
            self._move_to(None, self._saved + len(self._log))
            self._settle()
            self._slots.release(self._own)
            self._own, self._saved = None, 0

    @property
    def _can_own_a_slot(self) -> bool:
        return self._own is not None or self._slots.available > 0

    def _own_a_slot(self) -> None:
        if self._own is None:
            self._own = self._slots.take()

    def _can_log(self, rows: int, reserved_entries: int = 0) -> bool:
        return rows <= MAX_LOGGED_TEXT and rows + reserved_entries <= self._entries.available

    def _save(self, end: int, reserved_entries: int) -> StateUse:
        """Plans to save the state on the way to `end`: in a snapshot if one is due, and else there, in its own slot."""
        source, replay = self._source, self._log.copy()
        place = self._place_to_keep(self._saved, end) or self._place_in_reply(end)
        if place and self._can_log(end - max(place, self.computed), reserved_entries) and self._make_room_for(place):
            self._move_to(self._slots.take(), place)
        else:
            self._move_to(self._own, end)
        self._is_saving = True
        return StateUse(source, replay, self._source, self._saved)

    def _place_to_keep(self, after: int, end: int) -> int | None:
        """The first place in this stretch for a snapshot that stays."""
        places = sorted((self._shared_end, self._prompt_end))
        return next((place for place in places if after < place <= end and self._lacks_snapshot(place)), None)

    def _place_in_reply(self, end: int) -> int | None:
        place = min(end, len(self._tokens)) // PAGE_SIZE * PAGE_SIZE  # An audit reads tokens that are not in it yet.
        return place if place > max(self._saved, self._prompt_end) and self._lacks_snapshot(place) else None

    def _lacks_snapshot(self, place: int) -> bool:
        return self._slots.find(self._digest(place // PAGE_SIZE - 1)) is None

    def _make_room_for(self, place: int) -> bool:
        """Whether a slot can be had for a snapshot. One in the reply takes that of the last, and so evicts no other."""
        if place not in (self._shared_end, self._prompt_end):
            if self._reply_end:
                self._slots.withdraw(self._digest(self._reply_end // PAGE_SIZE - 1))
            self._reply_end = place if self._slots.available else 0
        return self._slots.available > 0

    def _move_to(self, slot: int | None, length: int) -> None:
        """From now on its state is in `slot`, and has read `length` tokens."""
        if self._source is not None and self._source != self._own:
            self._spent.append((self._slots, self._source))
        self._spent += [(self._entries, entry) for entry in self._log[: length - self._saved]]
        self._source, self._saved, self._log = slot, length, self._log[length - self._saved :]

    def _drop_entries(self, position: int) -> None:
        """Releases the entries from this position on."""
        while len(self._log) > position - self._saved:
            self._entries.release(self._log.pop())

    def _settle(self) -> None:
        """Lets go of what only the last pass needed."""
        for pool, spent in self._spent:
            pool.release(spent)
        self._spent, self._is_saving = [], False


def _entry(branch: Segment | None) -> int:
    assert branch and branch.state
    return branch.state.log[0]
