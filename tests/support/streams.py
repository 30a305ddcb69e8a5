"""Streams that stay open, part-way through, for as long as a test needs."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from support.server import wait_until

LONG = 480  # Nearly all of a tiny model's context.


class Stream:
    """Read on a thread of its own, as a user's program would."""

    def __init__(self, client, seed, max_tokens=LONG, session_id=None):
        self._options = {"seed": seed, "temperature": 1.0, "max_tokens": max_tokens, "ignore_eos": True}
        self.token_ids, self.text = [], ""
        self._arrivals = [(time.monotonic(), False)]  # Of each reply, with whether it held a draft. First the call's.
        reader = ThreadPoolExecutor(1)
        self._reading = reader.submit(self._read, client.stream("the small", session_id=session_id, **self._options))
        reader.shutdown(wait=False)

    @property
    def done(self):
        """Raises if it has failed."""
        return self._reading.done() and self._reading.result()

    @property
    def midway(self):
        return not self.done and 0 < len(self.token_ids) < self._options["max_tokens"]

    @property
    def longest_pause(self):
        """In seconds. The wait for the first token is one too."""
        return max(later - earlier for (earlier, _), (later, _) in pairwise(self._arrivals))

    def drafted_after(self, moment):
        """When the first accepted draft came after that `time.monotonic()`, or None."""
        return next((when for when, drafted in self._arrivals if drafted and when > moment), None)

    def check_against(self, reference):
        """Waits for its end, and compares it with what the client `reference` gets from the target alone."""
        expected = reference.generate("the small", mode="off", **self._options)
        self._reading.result(timeout=600)
        assert (self.token_ids, self.text) == (list(expected.token_ids), expected.text)

    def _read(self, replies):
        for reply in replies:
            self.token_ids += reply.token_ids
            self.text += reply.text
            self._arrivals.append((time.monotonic(), "accepted" in reply.origins))
        return True


def inch(target, condition, what):
    """Lets the suspended process `target` run for moments at a time, until `condition` holds."""

    def after_a_moment():
        target.resume()
        time.sleep(0.01)
        target.suspend()
        time.sleep(0.05)
        return condition()

    wait_until(after_a_moment, what, seconds=600)


def hold(target, client, lengths, session_id=None):
    """Opens a stream of each length, and leaves them all midway, with `target` suspended."""
    target.suspend()
    streams = [Stream(client, seed, length, session_id) for seed, length in enumerate(lengths)]
    time.sleep(0.5)  # So that none has a long head start.
    inch(target, lambda: all(stream.token_ids or stream.done for stream in streams), "every stream has begun")
    assert all(stream.midway for stream in streams)
    return streams
