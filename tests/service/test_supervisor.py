"""Starts, losses and restarts of both models, with fake actors and in virtual time."""

import asyncio
import inspect
from dataclasses import replace
from itertools import pairwise

import pytest

from foredraft.actors.drafter import Drafter
from foredraft.actors.follower import Follower
from foredraft.actors.target import Target
from foredraft.decoding.errors import StartupError, UnavailableError
from support import fake_actors
from support.fake_actors import (
    LOAD_SECONDS,
    FakeActor,
    Stream,
    all_whole,
    dying_in,
    hanging_in,
    midway,
    raising,
    started,
    unstarted,
)
from support.virtual_time import in_virtual_time, now, until

STALL_SECONDS = 60  # The default.
NO_WEIGHTS = raising("load", StartupError("the weights are gone"))


def about(seconds):
    return pytest.approx(seconds, abs=0.1)


def are_connected(launcher):
    target, drafter = launcher.targets[-1], launcher.drafters[-1]
    return target.called("connect")[-1].arguments == (drafter.worker.info, drafter.incarnation)


@pytest.mark.parametrize(
    ("fake", "real"),
    [(fake_actors.FakeTarget, Target), (fake_actors.FakeDrafter, Drafter), (fake_actors.FakeFollower, Follower)],
)
def test_a_fake_has_the_methods_of_the_real_actor(fake, real):
    for name, method in inspect.getmembers(real, inspect.isfunction):
        if not name.startswith("_"):
            assert list(inspect.signature(getattr(fake, name)).parameters) == list(inspect.signature(method).parameters)


# The first start.


@in_virtual_time
async def test_the_models_load_side_by_side_and_the_target_sizes_its_cache_after_both():
    def slow(actor):
        actor.delays["load"] = 5

    async with started({"drafter": [slow]}, max_running=7) as (engine, launcher):
        (target,), (drafter,) = launcher.targets, launcher.drafters
        assert now() == about(LOAD_SECONDS + 5) == target.called("start")[0].at
        assert target.called("start")[0].arguments[:2] == (7, None)
        assert target.called("start")[0].arguments[3] == fake_actors.DRAFTER_PAGE_BYTES
        assert target.called("load")[0].arguments[1:] == (None, "small")
        assert drafter.called("start")[0].arguments[:3] == ("large", engine.info.vocab_size, engine.info.pages)
        assert engine.serving and engine.load().drafter_ready and are_connected(launcher)


@pytest.mark.parametrize(("gpu", "shared"), [("0", True), ("1", False)])
@in_virtual_time
async def test_each_model_is_told_its_device_and_whether_it_shares_it(gpu, shared):
    def on(gpu):
        return lambda actor: setattr(actor, "where", replace(actor.where, gpu=gpu))

    async with started({"target": [on("0")], "drafter": [on(gpu)]}) as (_, launcher):
        (target,), (drafter,) = launcher.targets, launcher.drafters
        assert target.called("load")[0].arguments[0].device == drafter.called("load")[0].arguments[1] == "cuda"
        assert target.called("start")[0].arguments[2] == drafter.called("start")[0].arguments[3] == shared


@pytest.mark.parametrize(("drafter", "loaded"), [("none", []), ("ngram", [None])])
@in_virtual_time
async def test_without_a_draft_model_none_is_loaded_or_tapped(drafter, loaded):
    async with started(drafter=drafter) as (engine, launcher):
        assert await Stream(engine, 1).is_whole()
        assert [actor.called("load")[0].arguments[0] for actor in launcher.drafters] == loaded
        assert launcher.targets[0].called("load")[0].arguments[2] is None


@pytest.mark.parametrize(
    ("node", "addresses"), [("node-a", ("127.0.0.1",) * 3), ("node-b", ("10.0.0.1", "10.0.0.1", "10.0.0.2"))]
)
@in_virtual_time
async def test_ranks_meet_on_loopback_unless_they_are_on_several_nodes(node, addresses):
    def elsewhere(actor):
        actor.where = replace(actor.where, node=node, address="10.0.0.2")

    async with started({"follower": [None, elsewhere]}, tensor_parallel=3) as (_, launcher):
        choice, meeting, _ = launcher.targets[0].called("load")[0].arguments
        assert meeting.addresses == addresses
        follows = [follower.called("follow")[0].arguments for follower in launcher.followers]
        assert follows == [(choice, meeting, 1), (choice, meeting, 2)]


@in_virtual_time
async def test_a_first_start_may_take_as_long_as_a_download_does():
    async with started({"target": [lambda actor: actor.delays.update(load=1000)]}) as (engine, _):
        assert now() > 1000 and engine.serving


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"target": [NO_WEIGHTS], "drafter": [hanging_in("load")]}, "^the weights are gone$"),
        ({"drafter": [NO_WEIGHTS], "target": [hanging_in("load")]}, "^the weights are gone$"),
        ({"follower": [raising("follow", StartupError("no shard"))], "target": [hanging_in("load")]}, "^no shard$"),
        ({"target": [raising("start", ValueError("odd\nand long"))]}, "^the target failed to start: odd$"),
        ({"drafter": [raising("start", ValueError("odd"))]}, "^the drafter failed to start: odd$"),
        ({"target": [dying_in("load")]}, "^the target failed to start, perhaps for lack of memory"),
        ({"drafter": [FakeActor.die]}, "^the drafter failed to start, perhaps for lack of memory"),
    ],
    ids=["target", "drafter", "follower", "target's bug", "drafter's bug", "out of memory", "dead at launch"],
)
@in_virtual_time
async def test_a_failed_start_says_why_in_one_line_and_leaves_nothing(faults, message):
    engine, launcher = unstarted(faults, tensor_parallel=2)
    with pytest.raises(StartupError, match=message):
        await engine.start()
    assert not launcher.not_killed and not launcher.reserved
    assert not [task for task in asyncio.all_tasks() if "Supervisor." in repr(task)]


@in_virtual_time
async def test_a_cancelled_start_leaves_nothing():
    engine, launcher = unstarted()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(engine.start(), LOAD_SECONDS / 2)
    assert launcher.targets and not launcher.not_killed and not launcher.reserved


# Losing the target.


@pytest.mark.parametrize(
    ("fault", "noticed_after", "logged"),
    [
        (lambda launcher: launcher.targets[0].die(), 0, "died"),
        (lambda launcher: launcher.targets[0].freeze(), STALL_SECONDS, "stopped answering"),
        (lambda launcher: launcher.targets[0].worker.stall(), STALL_SECONDS, "stalled"),
        (lambda launcher: launcher.followers[0].die(), 0, "lost one of its ranks"),
    ],
    ids=["death", "freeze", "stall", "follower"],
)
@in_virtual_time
async def test_streams_outlive_the_target(fault, noticed_after, logged, caplog):
    more_memory = [None, lambda actor: setattr(actor.worker, "free_pages", 99)]
    async with started({"target": more_memory}, tensor_parallel=2 if "ranks" in logged else 1) as (engine, launcher):
        streams, began = await midway(engine), now()
        fault(launcher)
        await until(lambda: not engine.serving)
        assert noticed_after <= now() - began < noticed_after + 1 and f"the target {logged};" in caplog.text
        engine.check_health()
        assert (engine.load().running, engine.load().queued) == (0, 3)

        await asyncio.sleep(LOAD_SECONDS / 2)
        latecomer = Stream(engine, 9)
        assert await all_whole([*streams, latecomer])
        assert [stream.stats.target_passes for stream in streams] == [50] * 3
        old, new = launcher.targets
        assert old.killed_at and all(follower.killed_at for follower in launcher.followers[:1])
        assert [call.at for call in new.called("submit")] == about([new.called("start")[0].at])
        assert (new.incarnation, new.worker.pages) == (1, old.worker.pages)
        assert (engine.load().target_restarts, engine.load().drafter_restarts) == (1, 0)
        assert engine.serving and are_connected(launcher)


@in_virtual_time
async def test_neither_a_long_pass_nor_idleness_is_a_stall():
    async with started() as (engine, launcher):
        streams, target = await midway(engine), launcher.targets[0].worker
        target.stall()
        await asyncio.sleep(STALL_SECONDS - 1)
        target.recover()
        assert await all_whole(streams)
        await asyncio.sleep(3 * STALL_SECONDS)
        assert (engine.load().target_restarts, engine.load().drafter_restarts) == (0, 0)


@in_virtual_time
async def test_a_restart_is_tried_three_times_and_one_that_hangs_is_cut_short():
    async with started({"target": [None, NO_WEIGHTS, hanging_in("load")]}) as (engine, launcher):
        streams = await midway(engine)
        launcher.targets[0].die()
        assert await all_whole(streams)
        assert [new.launched_at - old.killed_at for old, new in pairwise(launcher.targets)] == about([0, 1, 3])
        hung = launcher.targets[2]
        assert hung.killed_at - hung.launched_at == about(120 + 5 * LOAD_SECONDS)


def with_other_weights(actor):
    actor.worker.fingerprint = "fp-other"


@pytest.mark.parametrize(
    ("fault", "attempts", "reason"),
    [
        (NO_WEIGHTS, 3, "the weights are gone"),
        (hanging_in("start"), 3, "the target did not start within 170 s"),
        (with_other_weights, 3, "its files or its hardware have changed"),
        (FakeActor.freeze, 1, "the target found no place to run within 120 s"),
    ],
    ids=["failure", "hang", "fingerprint", "lost placement"],
)
@in_virtual_time
async def test_a_target_that_cannot_be_replaced_fails_the_streams_and_the_replica(fault, attempts, reason):
    message = f"^the target cannot be restarted: {reason}$"
    async with started({"target": [None, *[fault] * attempts]}) as (engine, launcher):
        streams = await midway(engine)
        launcher.targets[0].die()
        for stream in streams:
            with pytest.raises(UnavailableError, match=message):
                await stream.task
        for check in (engine.check_health, lambda: engine.check_room(1)):
            with pytest.raises(UnavailableError, match=message):
                check()
        assert len(launcher.targets) == 1 + attempts and launcher.not_killed == launcher.drafters
        assert not any(target.called("submit") for target in launcher.targets[1:])
        assert not engine.serving and engine.load().open_requests == 0


@in_virtual_time
async def test_a_bug_in_supervision_fails_the_replica_rather_than_hang_it(caplog):
    async with started() as (engine, launcher):
        (stream,) = await midway(engine, 1)
        launcher.targets[0].worker.poll = lambda timeout: "no report"
        with pytest.raises(UnavailableError, match="supervision failed"):
            await stream.task
        assert not engine.serving and "AttributeError" in caplog.text


@in_virtual_time
async def test_closing_during_a_restart_leaves_nothing():
    async with started(tensor_parallel=2) as (_, launcher):
        launcher.targets[0].die()
        launcher.drafters[0].die()
        await asyncio.sleep(LOAD_SECONDS / 2)
    assert len(launcher.targets) == len(launcher.drafters) == 2


# Losing the drafter.


@pytest.mark.parametrize(
    ("fault", "noticed_after"),
    [(FakeActor.die, 0), (FakeActor.freeze, STALL_SECONDS), (lambda actor: actor.worker.stall(), STALL_SECONDS)],
    ids=["death", "freeze", "stall"],
)
@in_virtual_time
async def test_streams_go_on_while_the_drafter_is_replaced(fault, noticed_after):
    async with started() as (engine, launcher):
        began = now()
        fault(launcher.drafters[0])
        await until(lambda: not engine.load().drafter_ready)
        assert noticed_after <= now() - began < noticed_after + 1

        assert engine.serving and await Stream(engine, 1, length=5).is_whole()
        assert launcher.targets[0].called("connect")[-1].arguments == (None, 1)
        await until(lambda: launcher.targets[0].worker.drafter)
        assert are_connected(launcher) and launcher.drafters[0].killed_at
        assert (engine.load().target_restarts, engine.load().drafter_restarts) == (0, 1)


@in_virtual_time
async def test_a_drafter_that_keeps_failing_is_restarted_ever_more_slowly_until_one_lasts():
    failures = [NO_WEIGHTS, dying_in("start"), dying_in("poll")] * 2
    async with started({"drafter": [None, *failures]}) as (engine, launcher):
        launcher.drafters[0].die()
        await until(lambda: len(launcher.drafters) == 8 and engine.load().drafter_ready)
        await asyncio.sleep(55)  # The time that it took to load does not count as lasting.
        launcher.drafters[-1].die()
        await until(lambda: len(launcher.drafters) == 9 and engine.load().drafter_ready)
        await asyncio.sleep(61)
        launcher.drafters[-1].die()
        await until(lambda: len(launcher.drafters) == 10)
        pauses = [new.launched_at - old.killed_at for old, new in pairwise(launcher.drafters)]
        assert pauses == about([1, 3, 7, 15, 31, 60, 60, 60, 0])
        assert engine.serving


@in_virtual_time
async def test_a_drafter_that_has_lost_its_placement_is_asked_for_until_there_is_one():
    async with started({"drafter": [None, FakeActor.freeze, FakeActor.freeze]}) as (engine, launcher):
        launcher.drafters[0].die()
        await until(lambda: len(launcher.drafters) == 3)
        assert await Stream(engine, 1).is_whole()
        await until(lambda: launcher.targets[0].worker.drafter)
        assert len(launcher.drafters) == 4 and are_connected(launcher)


@pytest.mark.parametrize("back_last", ["target", "drafter"])
@in_virtual_time
async def test_models_that_are_lost_together_find_each_other_again(back_last):
    async with started({back_last: [None, lambda actor: actor.delays.update(load=20)]}) as (engine, launcher):
        streams = await midway(engine)
        launcher.targets[0].die()
        launcher.drafters[0].die()
        assert await all_whole(streams)
        await asyncio.sleep(30)
        assert len(launcher.targets) == len(launcher.drafters) == 2 and are_connected(launcher)
