"""Which requests hold KV pages, and which wait for them."""

from collections import OrderedDict
from itertools import islice

from foredraft.decoding.pages import PagePool
from foredraft.decoding.target.sequence import Sequence

# A prompt that does not fit yet lets smaller ones behind it go first, but only so often, or it would never run.
LOOKAHEAD = 4
MAX_OVERTAKES = 32


class Admission:
    def __init__(self, pool: PagePool, max_running: int) -> None:
        self.running: dict[str, Sequence] = {}  # Oldest first. Each has pages for all of its tokens but the last.
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()  # These have no pages.
        self._pool = pool
        self._max_running = max_running
        self._overtakes = 0
        self._refused_at: tuple[int, int, int] | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: str) -> None:
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            sequence.table.shrink(0)
            self.reconsider()

    def reconsider(self) -> None:
        self._refused_at = None

    def admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            # Trying costs a walk over the prompts, so a refusal stands until something has changed in their favour.
            state = (len(self.running), min(len(self.waiting), LOOKAHEAD), self._pool.available)
            if self._refused_at and state[:2] == self._refused_at[:2] and state[2] <= self._refused_at[2] + 1:
                return
            candidates = list(islice(self.waiting.values(), LOOKAHEAD if self._overtakes < MAX_OVERTAKES else 1))
            if (sequence := next(filter(self._seat, candidates), None)) is None:
                self._refused_at = state
                return
            self._overtakes = 0 if sequence is candidates[0] else self._overtakes + 1
            self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)

    def make_room(self) -> None:
        """Give each running request a slot for its last token. The youngest are preempted, to be recomputed later."""
        for sequence in list(self.running.values()):
            while sequence.request.id in self.running and not sequence.table.reserve(len(sequence.tokens)):
                request_id, youngest = self.running.popitem()
                youngest.table.shrink(0)
                youngest.order = youngest.draft = None
                self.waiting[request_id] = youngest
                self.waiting.move_to_end(request_id, last=False)

    def _seat(self, sequence: Sequence) -> bool:
        reused = sequence.table.reuse()
        # A spare page for everyone else keeps the newcomer from being preempted at once.
        needed = sequence.table.missing(len(sequence.tokens)) + len(self.running)
        if needed > self._pool.available:
            sequence.table.shrink(0)
            return False
        sequence.count_cached(reused)
        return sequence.table.reserve(len(sequence.tokens))
