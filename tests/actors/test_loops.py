"""The target's and the drafter's real loops, in this process and with no Ray."""

import select
from queue import SimpleQueue

import pytest

from foredraft.actors.dialing import Dialer
from foredraft.actors.drafter import Drafter
from foredraft.actors.link import Link
from foredraft.actors.reports import ModelChoice
from foredraft.actors.target import Target
from foredraft.decoding.output import Refusal
from foredraft.decoding.protocol import DraftParams, Stamp, Sync, Update
from foredraft.decoding.request import Request, Submission
from foredraft.text.grammars.constraints import regex_grammar
from foredraft.text.grammars.matchers import Grammars
from support import tiny

PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def target(tiny_target):
    made = Target(incarnation=0)
    made.load(ModelChoice(tiny_target, "cpu", "auto", 1, "invariant", None, False), meeting=None, drafter=None)
    made.start(max_running=2, cache=4 * tiny.CONTEXT, shares_device=False)
    return made


def submit(target, request_id, max_tokens=500, output=(), **options):
    target.submit([Submission(Request(request_id, PROMPT, max_tokens, **options), output)])


def deltas_until(target, is_awaited):
    deltas = []
    while not any(map(is_awaited, deltas)):
        deltas += target.poll(timeout=1).deltas
    return deltas


def passes_beside_a_probe(target):
    """By request: in how many passes each one was, by the time that a new one has had 30."""
    submit(target, "probe", max_tokens=30)
    deltas = deltas_until(target, lambda delta: delta.request_id == "probe" and delta.last)
    return {delta.request_id: delta.stats.target_passes for delta in deltas if delta.request_id != "probe"}


def test_a_cancelled_request_is_in_no_pass_after_the_current_one(target):
    before = len(target.spans())
    submit(target, "unwanted")
    deltas_until(target, lambda delta: delta.tokens)
    target.cancel("unwanted")
    passes_so_far = len(target.spans()) - before
    assert passes_beside_a_probe(target).get("unwanted", 0) <= passes_so_far + 1
    report = target.poll(timeout=0)
    assert (report.running, report.pages_used) == (0, 0)


def test_a_cancellation_that_overtakes_its_submission_holds_among_many(target):
    for number in range(3000):
        target.cancel(f"late {number}")
    submit(target, "late 0")
    assert not passes_beside_a_probe(target)


def test_a_resumed_output_that_breaks_its_grammar_is_the_callers_fault(target, tiny_tokenizer):
    submit(target, "resumed", output=tuple(tiny_tokenizer.encode("abc")), grammar=regex_grammar("[0-9]+"))
    (delta,) = deltas_until(target, lambda delta: delta.last)
    assert isinstance(delta.error, Refusal) and "constraint" in delta.error


def test_a_grammar_that_fails_on_the_drafters_node_declines_that_request_alone(
    tiny_target, tiny_drafter, monkeypatch, caplog
):
    def fail(self, grammar):
        raise MemoryError(grammar)

    link, calls = Link(), SimpleQueue()
    monkeypatch.setattr(Grammars, "matcher", fail)
    monkeypatch.setattr("os._exit", lambda status: None)  # Should the loop fail, this test is to fail, not all.
    drafter = Drafter(incarnation=0)
    drafter.load(tiny_drafter, "cpu", 1, tiny_target)
    info = drafter.start(tiny_target, tiny.VOCAB_SIZE, pages_of_target=16, shares_device=False, host="127.0.0.1")
    Dialer(info.door, 0, calls.put).dial(pause=0)
    link.attach(connection := calls.get(timeout=30))

    requests = [Request("plain", PROMPT, 9), Request("constrained", PROMPT, 9, grammar="a secret")]
    updates = {key: Update(each, len(PROMPT), (), DraftParams((0.0,))) for key, each in enumerate(requests)}
    stamp, drafts = Stamp(0, 0), None
    while not (drafts and drafts.declined and drafts.drafts[0].guesses):
        link.send(Sync(stamp := stamp.next(), updates))
        assert select.select([connection], [], [], 30)[0], "the drafter does not answer"
        drafts = link.receive()
    link.close()
    assert (set(drafts.drafts), drafts.declined) == ({0}, {1})
    assert "constrained goes undrafted" in caplog.text and "secret" not in caplog.text
