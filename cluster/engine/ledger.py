"""The replica's record of every open request, from which a new target resumes them.

A crash does not say which request caused it, if any did. After one, everything is simply replayed. Requests that
have got nowhere between two crashes are put on trial: one at a time, each decodes a few tokens with the target to
itself, and the one that takes the target down alone is failed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from foredraft.decoding.output import Delta, Finish, Stats
from foredraft.decoding.request import Request, Submission
from foredraft.decoding.target.admission import LOOKAHEAD

GIVE_UP_AFTER = 6  # For crashes that no request causes alone.
TRIAL_TOKENS = 20  # More than a pass gives, so it covers what was decoded but not delivered before a crash.


@dataclass
class _Entry:
    request: Request
    output: list[int] = field(default_factory=list)
    earlier: Stats = field(default_factory=Stats)  # Of the attempts that have ended.
    stats: Stats = field(default_factory=Stats)
    crashes: int = 0
    length_at_crash: int = 0  # Of the output, at the last one.

    @property
    def begun(self) -> bool:
        return len(self.output) > len(self.request.output)


class Ledger:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._entries: dict[str, _Entry] = {}
        self._unsent: dict[str, None] = {}  # Ordered, as are the suspects.
        self._suspects: dict[str, None] = {}
        self._on_trial: str | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def open(self, request: Request) -> None:
        self._entries[request.id] = _Entry(request, list(request.output))
        self._unsent[request.id] = None

    def close(self, request_id: str) -> bool:
        """Returns whether the target may still be working on it."""
        sent = self._entries.pop(request_id, None) is not None and request_id not in self._unsent
        self._unsent.pop(request_id, None)
        self._suspects.pop(request_id, None)
        if self._on_trial == request_id:
            self._on_trial = None
        return sent

    def submissions(self) -> list[Submission]:
        """What to send to the target now."""
        if self._on_trial:
            return []
        if not self._suspects:
            return [self._submit(request_id) for request_id in list(self._unsent)]
        self._on_trial = next(iter(self._suspects))
        del self._suspects[self._on_trial]
        return [self._submit(self._on_trial, TRIAL_TOKENS)]

    def absorb(self, delta: Delta) -> Delta | None:
        """Record what the current target reports, and return what the caller should see."""
        if (entry := self._entries.get(delta.request_id)) is None:
            return None
        entry.output += [token.id for token in delta.tokens]
        entry.stats = entry.earlier + delta.stats
        if delta.finish == Finish.LENGTH and len(entry.output) < entry.request.max_tokens:  # Acquitted.
            self._on_trial, self._unsent[delta.request_id] = None, None
            return replace(delta, stats=entry.stats, finish=None)
        if delta.last:
            self.close(delta.request_id)
        return replace(delta, stats=entry.stats)

    def lose_target(self) -> list[Delta]:
        """Returns the last deltas of the requests that will not be replayed."""
        failed = []
        if self._on_trial:
            failed += self.fail([self._on_trial], "this request crashed the target model repeatedly")
            self._suspects.clear()
        # The target admits roughly in order, so a request that is far down and has not begun was only queued.
        sent = [(key, entry) for key, entry in self._entries.items() if key not in self._unsent]
        present = {key: e for place, (key, e) in enumerate(sent) if e.begun or place < self._max_running + LOOKAHEAD}
        for request_id, entry in present.items():
            if entry.crashes and len(entry.output) < entry.length_at_crash + TRIAL_TOKENS:
                self._suspects[request_id] = None
            entry.crashes, entry.length_at_crash = entry.crashes + 1, len(entry.output)
        self._unsent = dict.fromkeys(self._entries)
        hopeless = [request_id for request_id, entry in present.items() if entry.crashes >= GIVE_UP_AFTER]
        return failed + self.fail(hopeless, f"the target model crashed {GIVE_UP_AFTER} times during this request")

    def fail(self, request_ids: Iterable[str], reason: str) -> list[Delta]:
        deltas = [Delta(request_id, (), self._entries[request_id].stats, error=reason) for request_id in request_ids]
        for delta in deltas:
            self.close(delta.request_id)
        return deltas

    def _submit(self, request_id: str, most: int | None = None) -> Submission:
        del self._unsent[request_id]
        entry = self._entries[request_id]
        entry.earlier, request = entry.stats, entry.request
        if most is not None:
            request = replace(request, max_tokens=min(request.max_tokens, len(entry.output) + most))
        return Submission(request, tuple(entry.output))
