from dataclasses import replace

import pytest

from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.drafter.tree import DraftTree
from foredraft.decoding.pages import PagePool, PageTable
from foredraft.decoding.protocol import Sync
from foredraft.decoding.states import HybridTable
from foredraft.decoding.target.channel import DrafterChannel
from foredraft.decoding.target.scheduler import Scheduler
from support.schedules import run_schedule, run_schedules


def test_hundreds_of_hostile_schedules_break_no_promise():
    seen = run_schedules(range(300))
    events = [
        "accepted tokens",
        "ready windows",
        "forks",
        "runners-up",
        "cached tokens",
        "preemptions",
        "cancellations",
    ]
    assert all(seen[event] > 20 for event in [*events, "target restarts", "drafter restarts"]), seen


def test_nor_do_they_with_a_recurrent_state():
    seen = run_schedules(range(120), "hybrid")
    events = ["accepted tokens", "ready windows", "forks", "runners-up", "cached tokens", "replayed entries"]
    assert all(seen[event] > 5 for event in [*events, "preemptions", "target restarts"]), seen


def test_nor_do_they_where_sliding_layers_have_pages_of_their_own():
    seen = run_schedules(range(100), "sliding")
    assert all(seen[event] > 5 for event in ["accepted tokens", "runners-up", "cached tokens", "preemptions"]), seen


def test_a_seed_replays_exactly():
    assert run_schedule(7) == run_schedule(7) != run_schedule(8)


def never_repeat_the_last_sync(monkeypatch):
    sync = DrafterChannel.sync

    def once(self, params, now):
        if not params:
            self.resend_at = float("inf")
        return sync(self, params, now)

    monkeypatch.setattr(DrafterChannel, "sync", once)


def trust_late_syncs(monkeypatch):
    receive = Planner.receive

    def trusting(self, sync):
        if sync.stamp < self._last_received:  # Applies its tokens, but keeps the newest stamp.
            newest, self._last_received = self._last_received, sync.stamp._replace(number=0)
            receive(self, Sync(sync.stamp, sync.updates))
            self._last_received = newest
        receive(self, sync)

    monkeypatch.setattr(Planner, "receive", trusting)


def fork_without_copying(monkeypatch):
    allocate = DraftTree.allocate
    monkeypatch.setattr(
        DraftTree, "allocate", lambda self, path: [replace(each, fork=None) for each in allocate(self, path)]
    )


def keep_the_rejected_row(monkeypatch):
    commit = Scheduler._commit

    def keeping(self, job, tokens):
        delta = commit(self, job, tokens)
        if len(tokens) < len(job.segment.tokens) and not job.sequence.prefilling:
            job.sequence.tokens[-1] = job.segment.tokens[-1]
        return delta

    monkeypatch.setattr(Scheduler, "_commit", keeping)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (never_repeat_the_last_sync, "the drafter kept a request"),
        (trust_late_syncs, "the drafter kept a request"),
        (fork_without_copying, "the drafter read another text"),
        (keep_the_rejected_row, "the text changed"),
    ],
)
def test_a_planted_bug_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        run_schedules(range(300))


def save_the_drafts_too(monkeypatch):
    segment = HybridTable.segment

    def saving(self, known, outputs, drafts=()):
        made = segment(self, known, outputs, drafts)
        is_in_place = made.state.target == made.state.source
        return (
            replace(made, state=made.state._replace(saved_length=made.end, log=())) if drafts and is_in_place else made
        )

    monkeypatch.setattr(HybridTable, "segment", saving)


def free_entries_before_the_pass(monkeypatch):
    move_to = HybridTable._move_to

    def freeing(self, slot, length):
        move_to(self, slot, length)
        while self._spent:
            PagePool.release(*self._spent.pop())

    monkeypatch.setattr(HybridTable, "_move_to", freeing)


def keep_the_rejected_entry(monkeypatch):
    def keeping(self, branch):
        if branch.start - self._saved >= len(self._log):
            return adopt_branch(self, branch)
        self._entries.release(branch.state.log[0])  # A runner-up, whose proposal's entry then stays.
        return PageTable.adopt_branch(self, branch)

    adopt_branch = HybridTable.adopt_branch
    monkeypatch.setattr(HybridTable, "adopt_branch", keeping)


@pytest.mark.parametrize("plant", [save_the_drafts_too, free_entries_before_the_pass, keep_the_rejected_entry])
def test_a_planted_slip_of_the_state_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"another text|the text changed"):
        run_schedules(range(200), "hybrid")
