"""When the target's deltas are handed to a poll."""

import threading

import pytest

from foredraft.actors import paced_outbox
from foredraft.actors.paced_outbox import PacedOutbox
from foredraft.decoding.output import Delta, Finish, Stats, Token


def delta(request, passes, **ending):
    return Delta(request, (Token(passes),), Stats(target_passes=passes), **ending)


def tokens(deltas):
    return {each.request_id: [token.id for token in each.tokens] for each in deltas}


def paused_for(seconds, monkeypatch):
    monkeypatch.setattr(paced_outbox, "PAUSE_SECONDS_PER_DELTA", seconds)
    monkeypatch.setattr(paced_outbox, "LONGEST_PAUSE_SECONDS", seconds)
    outbox = PacedOutbox()
    outbox.add([delta("a", 1), delta("b", 1)])
    assert tokens(outbox.take(timeout=0)) == {"a": [1], "b": [1]}
    return outbox


@pytest.mark.parametrize(
    ("urgent", "taken"),
    [
        (delta("new", 1), {"new": [1]}),
        (delta("a", 3, finish=Finish.STOP), {"a": [2, 3]}),
        (delta("a", 3, error="failed"), {"a": [2, 3]}),
    ],
)
def test_in_a_pause_a_poll_gets_only_requests_that_begin_or_end(urgent, taken, monkeypatch):
    outbox = paused_for(3600, monkeypatch)
    outbox.add([delta("a", 2), delta("b", 2)])
    threading.Timer(0.01, outbox.add, [[urgent]]).start()
    assert tokens(outbox.take(timeout=0)) == taken


def test_held_tokens_come_joined_when_the_pause_ends_though_no_pass_follows(monkeypatch):
    outbox = paused_for(0.05, monkeypatch)
    outbox.add([delta("a", 2)])
    outbox.add([delta("a", 3)])
    assert tokens(outbox.take(timeout=3600)) == {"a": [2, 3]}
    assert outbox.take(timeout=0) == ()
