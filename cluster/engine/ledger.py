"""The replica's record of every open request, from which a new target resumes them. It has no I/O and no clock.

A crash does not say which request caused it, if any did. After one, everything is simply replayed. A request that
gets nowhere between two crashes is a *suspect*. Suspects are put *on trial* one at a time: each decodes a few tokens
with the target to itself, while all other requests wait. The one that takes the target down alone is failed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from foredraft.decoding.output import Delta, Finish, Stats
from foredraft.decoding.request import Request, Submission
from foredraft.decoding.target.admission import LOOKAHEAD

GIVE_UP_AFTER = 6  # Crashes, after which a request is failed though it caused none of them alone.
TRIAL_TOKENS = 20  # More than a pass gives, so a trial gets at least a pass further than its request had.


@dataclass
class _Entry:
    request: Request
    output: list[int] = field(default_factory=list)  # All that has been delivered, `request.output` included.
    earlier_stats: Stats = field(default_factory=Stats)  # Of the submissions that have ended.
    stats: Stats = field(default_factory=Stats)  # Of those and the current one.
    crashes: int = 0  # Those at which the target may have been running it.
    length_at_crash: int = 0  # Of the output, at the last one.

    @property
    def has_begun(self) -> bool:
        return len(self.output) > len(self.request.output)


class Ledger:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._entries: dict[str, _Entry] = {}  # By request id, in order of arrival.
        # These two are ordered sets of ids. Every suspect is unsent.
        self._unsent: dict[str, None] = {}  # The current target does not have them.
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
        """Forget a request, and return whether the target may still be working on it."""
        at_target = request_id in self._entries and request_id not in self._unsent
        self._entries.pop(request_id, None)
        self._unsent.pop(request_id, None)
        self._suspects.pop(request_id, None)
        if self._on_trial == request_id:
            self._on_trial = None
        return at_target

    def submissions(self) -> list[Submission]:
        """Return what to send to the target now, and count it as sent."""
        if self._on_trial:
            return []
        if not self._suspects:
            return [self._submit(request_id) for request_id in list(self._unsent)]
        self._on_trial = next(iter(self._suspects))
        del self._suspects[self._on_trial]
        return [self._submit(self._on_trial, TRIAL_TOKENS)]

    def absorb(self, delta: Delta) -> Delta | None:
        """Record a delta of the current target, and return what the caller should see: nothing if it has left."""
        if (entry := self._entries.get(delta.request_id)) is None:
            return None
        entry.output += [token.id for token in delta.tokens]
        entry.stats = entry.earlier_stats + delta.stats
        passed_trial = delta.finish == Finish.LENGTH and len(entry.output) < entry.request.max_tokens
        if passed_trial:  # Only the trial's own limit ended it, so it is submitted again for the rest.
            self._on_trial = None
            self._unsent[delta.request_id] = None
            return replace(delta, stats=entry.stats, finish=None)
        if delta.last:
            self.close(delta.request_id)
        return replace(delta, stats=entry.stats)

    def lose_target(self) -> list[Delta]:
        """Count everything as unsent again, and return the last deltas of the requests that will not be replayed."""
        failed = []
        if self._on_trial:
            failed += self.fail([self._on_trial], "this request crashed the target model repeatedly")
            self._suspects.clear()  # The crashes are explained.

        involved = self._possibly_running()
        for request_id, entry in involved.items():
            got_nowhere = entry.crashes > 0 and len(entry.output) < entry.length_at_crash + TRIAL_TOKENS
            if got_nowhere:
                self._suspects[request_id] = None
            entry.crashes += 1
            entry.length_at_crash = len(entry.output)
        self._unsent = dict.fromkeys(self._entries)

        hopeless = [request_id for request_id, entry in involved.items() if entry.crashes >= GIVE_UP_AFTER]
        return failed + self.fail(hopeless, f"the target model crashed {GIVE_UP_AFTER} times during this request")

    def fail(self, request_ids: Iterable[str], reason: str) -> list[Delta]:
        """Close these requests, and return a last delta with `reason` for each."""
        deltas = [Delta(request_id, (), self._entries[request_id].stats, error=reason) for request_id in request_ids]
        for delta in deltas:
            self.close(delta.request_id)
        return deltas

    def _possibly_running(self) -> dict[str, _Entry]:
        """The requests that the target may have admitted.

        It admits roughly in order, so a request that is far down and has not begun was only queued.
        """
        sent = [entry for request_id, entry in self._entries.items() if request_id not in self._unsent]
        reach = self._max_running + LOOKAHEAD
        return {entry.request.id: entry for place, entry in enumerate(sent) if entry.has_begun or place < reach}

    def _submit(self, request_id: str, max_new_tokens: int | None = None) -> Submission:
        del self._unsent[request_id]
        entry = self._entries[request_id]
        entry.earlier_stats = entry.stats
        request = entry.request
        if max_new_tokens is not None:
            request = replace(request, max_tokens=min(request.max_tokens, len(entry.output) + max_new_tokens))
        return Submission(request, tuple(entry.output))
