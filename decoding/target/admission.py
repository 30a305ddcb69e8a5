"""Which requests hold KV pages, and which wait for them."""

from collections import OrderedDict
from itertools import islice
from typing import NamedTuple

from foredraft.decoding.pages import PagePool
from foredraft.decoding.target.sequence import Sequence

# A prompt that does not fit yet lets smaller ones behind it go first, but only so often, or it would never run.
LOOKAHEAD = 4
MAX_OVERTAKES = 32
# Finding a text's pages takes about a microsecond for each. Once the texts that were started in a step have this many,
# the others wait for the next step.
MAX_PAGES_PER_STEP = 16_384


class _Load(NamedTuple):
    """What decides whether a waiting request fits."""

    running: int
    candidates: int
    available_pages: int
    available_in_companion: int

    def is_no_better_than(self, earlier: "_Load") -> bool:
        """Whether the same requests compete, for at most one more page. That is too little to try again for."""
        same_requests = self.running == earlier.running and self.candidates == earlier.candidates
        no_more_in_companion = self.available_in_companion <= earlier.available_in_companion
        return same_requests and no_more_in_companion and self.available_pages <= earlier.available_pages + 1


class Admission:
    """The queue and the running batch. First come, first served, with preemption by recomputing."""

    def __init__(self, pool: PagePool, max_running: int) -> None:
        self.running: dict[str, Sequence] = {}  # Oldest first. Each has pages for all of its tokens but the last.
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()  # These have no pages.
        self._pool = pool
        self._max_running = max_running
        self._overtakes = 0  # Of the request at the head of the queue.
        self._refused_at: _Load | None = None

    @property
    def room(self) -> int:
        """How many more requests the next `admit` could look at. Any beyond those can as well wait elsewhere."""
        return max(self._max_running + LOOKAHEAD - len(self.running) - len(self.waiting), 0)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        if sequence.request.urgent:
            self.waiting.move_to_end(sequence.request.id, last=False)
            self.reconsider()

    def remove(self, request_id: str) -> None:
        """Forget a request, if it is here, and release its pages."""
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            sequence.table.shrink(0)
            self.reconsider()

    def reconsider(self) -> None:
        """Have the next `admit` try the requests that it has refused."""
        self._refused_at = None

    def admit(self) -> None:
        """Start waiting requests, for as long as they fit."""
        pages = 0
        while self.waiting and len(self.running) < self._max_running and pages < MAX_PAGES_PER_STEP:
            # Trying costs a walk over the prompts, so a refusal stands until something has changed in their favour.
            companion = self._pool.companion.available if self._pool.companion else 0
            load = _Load(len(self.running), min(len(self.waiting), LOOKAHEAD), self._pool.available, companion)
            if self._refused_at and load.is_no_better_than(self._refused_at):
                return
            may_overtake = self._overtakes < MAX_OVERTAKES
            candidates = list(islice(self.waiting.values(), LOOKAHEAD if may_overtake else 1))
            for sequence in candidates:
                if self._try_allocate(sequence):
                    self._overtakes = 0 if sequence is candidates[0] else self._overtakes + 1
                    self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
                    pages += len(sequence.table.pages)
                    break
            else:
                self._refused_at = load
                return

    def make_room(self) -> None:
        """Give each running request room for its last token. The youngest are preempted if the pages run out."""
        for sequence in list(self.running.values()):
            while sequence.request.id in self.running and not sequence.table.reserve(len(sequence.tokens)):
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        """Take its pages and put it at the head of the queue. It keeps its text, which is recomputed later."""
        request_id, sequence = self.running.popitem()
        sequence.table.shrink(0)
        sequence.draft = None
        sequence.needs_draft_params = True
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)

    def _try_allocate(self, sequence: Sequence) -> bool:
        """Give the request pages for all of its text, or none. Returns whether it got them."""
        reused = sequence.table.reuse()
        # A spare page for everyone else keeps the newcomer from being preempted at once.
        if not sequence.table.fits(len(sequence.tokens), spare=len(self.running)):
            sequence.table.shrink(0)
            return False
        sequence.count_cached(reused)
        return sequence.table.reserve(len(sequence.tokens))
