"""What becomes of requests in the real engine, with fake actors and in virtual time."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import aclosing

import pytest

from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Service
from foredraft.cluster.config import Config
from foredraft.cluster.engine.ledger import GIVE_UP_AFTER, TRIAL_TOKENS
from foredraft.decoding.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from foredraft.decoding.output import Delta, Stats, Token
from foredraft.decoding.request import Request, Sampling
from support import vocabularies
from support.fake_actors import LOAD_SECONDS, PASS_SECONDS, Stream, all_whole, midway, started, text
from support.scripted_engine import answer_of
from support.virtual_time import in_virtual_time, now, until

TOKENIZER = vocabularies.byte_level()


@pytest.fixture
def outcomes(monkeypatch):
    """How each request ended, as the log has it."""
    logged = []
    monkeypatch.setattr(
        "foredraft.cluster.telemetry.metrics.log_request", lambda _, outcome, now: logged.append(outcome.value)
    )
    return logged


@in_virtual_time
async def test_the_requests_of_one_call_are_interleaved_and_a_slow_reader_gets_larger_deltas(outcomes):
    async with started() as (engine, _):
        requests = [Request(str(seed), (1,), 30, Sampling(seed)) for seed in (1, 2)]
        deltas = []
        async for delta in engine.generate(requests):
            deltas.append(delta)
            await asyncio.sleep(5 * PASS_SECONDS)
        assert [delta.request_id for delta in deltas[:4]] == list("1212") and len(deltas) < 12
        for seed in (1, 2):
            assert [t.id for delta in deltas if delta.request_id == str(seed) for t in delta.tokens] == text(seed, 30)
        assert outcomes == ["completed"] * 2 and engine.load().open_requests == 0


@in_virtual_time
async def test_a_burst_is_refused_before_any_reply_is_read_and_an_unread_reply_frees_its_places():
    async with started(max_running=2, max_queued=1) as (engine, _):
        service = Service(Config(max_running=2, max_queued=1), TOKENIZER, engine)
        async with service.open(Query([5], n=2)), service.open(Query([5], max_tokens=3)) as reply:
            with pytest.raises(OverloadedError):
                await answer_of(service, Query([5]))
            draining = asyncio.create_task(engine.drain(60))
            await asyncio.sleep(1)
            assert sum([len(chunk.token_ids) async for chunk in reply.chunks()]) == 3
            await asyncio.sleep(1)
            assert not draining.done()
        await asyncio.wait_for(draining, 1)


@in_virtual_time
async def test_a_refused_call_keeps_no_place():
    async with started(max_running=2, max_queued=0) as (engine, _):
        service = Service(Config(max_running=2, max_queued=0), TOKENIZER, engine)
        with pytest.raises(InvalidRequestError):
            await answer_of(service, Query([5], max_tokens=0))
        assert len(await answer_of(service, Query([5], n=2, max_tokens=1))) == 2


@in_virtual_time
async def test_a_full_queue_refuses_until_there_is_room():
    async with started(max_running=2, max_queued=1) as (engine, _):
        streams = await midway(engine, 3)
        load = engine.load()
        assert (load.running, load.queued, load.open_requests, load.target_pages_used) == (2, 1, 3, 2)
        with pytest.raises(OverloadedError, match="allow 3 requests"):
            await Stream(engine, 4).task
        assert await all_whole(streams[:2])
        engine.check_room(2)
        with pytest.raises(OverloadedError):
            engine.check_room(3)
        assert await streams[2].is_whole()


@in_virtual_time
async def test_a_caller_that_leaves_is_cancelled_at_the_target(outcomes):
    async with started() as (engine, launcher):
        leaving, staying = await midway(engine, 2)
        leaving.task.cancel()
        await asyncio.sleep(PASS_SECONDS / 10)
        assert list(launcher.targets[0].worker.requests) == [staying.id]
        assert await staying.is_whole() and outcomes == ["cancelled", "completed"]


@in_virtual_time
async def test_a_cancellation_that_overtook_its_submission_is_repeated():
    async with started() as (engine, launcher):
        (target,) = launcher.targets
        target.delays["submit"] = 1
        stream = Stream(engine, 1)
        await asyncio.sleep(0.5)
        stream.task.cancel()
        await asyncio.sleep(0.5 + 3 * PASS_SECONDS)
        assert [call.method for call in target.calls if call.method in ("submit", "cancel")][:2] == ["cancel", "submit"]
        assert not target.worker.requests


@in_virtual_time
async def test_a_request_that_is_cancelled_during_a_restart_is_not_replayed():
    async with started() as (engine, launcher):
        leaving, staying = await midway(engine, 2)
        launcher.targets[0].die()
        await until(lambda: not engine.serving)
        leaving.task.cancel()
        assert await staying.is_whole()
        ((submissions,),) = (call.arguments for call in launcher.targets[1].called("submit"))
        assert [each.request.id for each in submissions] == [staying.id]


def crashes_at(stream, length):
    return lambda batch: batch.get(stream.id) == length


@in_virtual_time
async def test_a_request_that_keeps_crashing_the_target_fails_alone(outcomes):
    async with started() as (engine, launcher):
        first, culprit, last = await midway(engine, 3)
        launcher.crashes_on = crashes_at(culprit, 10)
        with pytest.raises(GenerationError, match="this request crashed the target model repeatedly"):
            await culprit.task
        assert culprit.ids == culprit.expected[:10] and len(first.ids) == 10 + TRIAL_TOKENS
        assert await all_whole([first, last])
        assert engine.load().target_restarts == 3 and sorted(outcomes) == ["completed", "completed", "failed"]


@in_virtual_time
async def test_cancelling_the_request_on_trial_lets_the_others_go_on_at_once():
    async with started() as (engine, launcher):
        on_trial, waiting = await midway(engine, 2)
        launcher.crashes_on = lambda batch: len(launcher.targets) < 3
        await until(lambda: len(launcher.targets) == 3 and launcher.targets[2].worker.requests)
        target = launcher.targets[2].worker
        assert list(target.requests) == [on_trial.id]
        on_trial.task.cancel()
        await asyncio.sleep(PASS_SECONDS / 10)
        assert list(target.requests) == [waiting.id] and await waiting.is_whole()


@in_virtual_time
async def test_unexplained_crashes_fail_the_one_that_ran_and_cast_no_suspicion_far_down_the_queue():
    async with started(max_running=1) as (engine, launcher):
        streams = [Stream(engine, seed, length=1 if seed else 999) for seed in range(150)]
        crash_lengths = [2 * TRIAL_TOKENS * (n + 1) for n in range(GIVE_UP_AFTER)]
        launcher.crashes_on = lambda batch: batch.get("request 0") in crash_lengths[len(launcher.targets) - 1 :][:1]
        results = await asyncio.gather(*(stream.is_whole() for stream in streams), return_exceptions=True)
        assert f"crashed {GIVE_UP_AFTER} times during this request" in str(results[0])
        assert results[1:] == [True] * 149 and engine.load().target_restarts == GIVE_UP_AFTER
        batches = [call.arguments[0] for target in launcher.targets[1:] for call in target.called("submit")]
        tried_alone = {batch[0].request.id for batch in batches if len(batch) == 1}
        assert streams[1].id in tried_alone and streams[-1].id not in tried_alone


@pytest.mark.parametrize("seed", range(3))
@in_virtual_time
async def test_no_request_is_forgotten_amid_crashes_trials_and_cancellations(seed):
    rng, numbers, counts = random.Random(seed), itertools.count(), Counter()

    async def ask_until_done(killer):
        while not killer.done():
            stream, leaves = Stream(engine, next(numbers), rng.randint(1, 120)), rng.random() < 1 / 3
            try:
                assert await asyncio.wait_for(stream.is_whole(), rng.uniform(0, 3) if leaves else 600)
                counts["whole"] += 1
            except TimeoutError:
                assert leaves
            except GenerationError as error:
                counts["failed on trial"] += "this request crashed" in str(error)

    async def kill_targets():
        for _ in range(12):
            await asyncio.sleep(LOAD_SECONDS + rng.choice([1, 5, 30]))
            launcher.targets[-1].die()

    async with started(max_running=8) as (engine, launcher):
        killer = asyncio.create_task(kill_targets())
        await asyncio.gather(*(ask_until_done(killer) for _ in range(16)))
        assert counts["whole"] > 50 and counts["failed on trial"]
        assert engine.load().open_requests == 0


@pytest.mark.parametrize(("seconds", "whole"), [(60, True), (2, False)])
@in_virtual_time
async def test_a_drain_refuses_new_calls_and_waits_for_the_open_ones_until_its_deadline(seconds, whole, outcomes):
    async with started() as (engine, _):
        (stream,), began = await midway(engine, 1), now()
        draining = asyncio.create_task(engine.drain(seconds))
        with pytest.raises(UnavailableError, match="the server is stopping"):
            await Stream(engine, 2).task
        assert not engine.serving
        await draining
        assert now() - began == pytest.approx(min(seconds, 45 * PASS_SECONDS), abs=0.2)
        assert (stream.ids == stream.expected) == whole
    if not whole:
        with pytest.raises(UnavailableError, match="the server has stopped"):
            await stream.task
    assert outcomes == ["completed" if whole else "failed"]


@in_virtual_time
async def test_a_failure_after_a_stop_string_is_no_part_of_the_reply(outcomes):
    async with started() as (engine, launcher):
        target, service = launcher.targets[0].worker, Service(Config(), TOKENIZER, engine)

        def answer(submissions):
            request_id, tokens = submissions[0].request.id, tuple(map(Token, TOKENIZER.encode_output("ab.cd")))
            target.publish(Delta(request_id, tokens, Stats()), Delta(request_id, (), Stats(), error="a dead end"))

        target.submit = answer
        (chunk,) = await answer_of(service, Query([5], stop=["."]))
        assert chunk.text == "ab"
        with pytest.raises(GenerationError, match="a dead end"):
            await answer_of(service, Query([5]))
        assert outcomes == ["completed", "failed"]


@in_virtual_time
async def test_a_completed_request_yields_nothing_more_and_is_cancelled_at_the_target(outcomes):
    async with started() as (engine, launcher):
        requests = [Request(str(seed), (1,), 9, Sampling(seed)) for seed in (1, 2)]
        async with aclosing(engine.generate(requests)) as deltas:
            assert (await anext(deltas)).request_id == "1"
            engine.complete("2")  # Its first delta has arrived too.
            assert {delta.request_id async for delta in deltas} == {"1"}
        assert launcher.targets[0].called("cancel")[0].arguments == ("2",) and outcomes == ["completed"] * 2


@in_virtual_time
async def test_the_timeline_has_a_track_for_each_model_and_the_steps_of_those_that_are_up():
    async with started() as (engine, launcher):

        async def steps():
            events = (await engine.timeline())["traceEvents"]
            tracks = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
            return [(tracks[each["pid"]], each["name"], each["ts"], each["dur"]) for each in events if "ts" in each]

        assert await steps() == [("target", "verify", 2e6, 5e5), ("drafter", "draft", 2.1e6, 1e5)]
        launcher.drafters[0].die()
        await until(lambda: not engine.load().drafter_ready)
        assert await steps() == [("target", "verify", 2e6, 5e5)]
