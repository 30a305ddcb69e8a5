"""What may wait in a proxy, in virtual time."""

import asyncio

import pytest

from foredraft.cluster import limits
from foredraft.cluster.proxy.health import ANSWER_SECONDS, POLL_SECONDS, Health
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.proxy.waiting_room import WaitingRoom
from foredraft.decoding.errors import OverloadedError
from support.virtual_time import in_virtual_time, now


async def visit(room, arrival, seconds):
    """When the visitor was turned out, or None."""
    await asyncio.sleep(arrival)
    try:
        async with room.stay():
            await asyncio.sleep(seconds)
    except TimeoutError:
        return round(now())


@in_virtual_time
async def test_a_newcomer_pushes_out_the_oldest_and_the_rest_time_out():
    room = WaitingRoom(size=2, seconds=100)
    visits = [(0, 999), (10, 999), (20, 999), (30, 1), (40, 999)]
    assert await asyncio.gather(*(visit(room, *each) for each in visits)) == [20, 30, 120, None, 140]


@in_virtual_time
async def test_a_burst_of_quick_visitors_all_get_through():
    room = WaitingRoom(size=2, seconds=100)
    assert await asyncio.gather(*(visit(room, 0, 0.5) for _ in range(50))) == [None] * 50


def test_large_requests_share_a_budget_and_small_ones_always_fit():
    uploads = Uploads()
    with uploads.holding(limits.MAX_HELD_BYTES), uploads.holding(1000):
        refusal = pytest.raises(OverloadedError, match=str(limits.MAX_HELD_BYTES))
        with refusal, uploads.holding(1_000_000):
            pass
    with uploads.holding(limits.MAX_HELD_BYTES):
        pass


class Replica:
    def __init__(self):
        self.state, self.calls, self.stopping = "serving", 0, False
        self.health = Health(self.is_serving, lambda: self.stopping)

    async def is_serving(self):
        self.calls += 1
        await asyncio.sleep(999 if self.state == "hung" else 0.001)
        if self.state == "dead":
            raise ConnectionError
        return self.state == "serving"

    async def goes_through(self, *states, seconds):
        for self.state in states:
            await asyncio.sleep(seconds)
        self.stopping = True


async def heard_by_a_watch(health, after=0):
    await asyncio.sleep(after)
    return [serving async for serving in health.watch()]


@pytest.mark.parametrize("state", ["serving", "draining", "dead", "hung"])
@in_virtual_time
async def test_any_number_of_checks_cost_one_call_and_none_waits_long(state):
    replica = Replica()
    replica.state = state
    assert set(await asyncio.gather(*(replica.health.check() for _ in range(2000)))) == {state == "serving"}
    assert replica.calls == 1 and now() <= ANSWER_SECONDS


@in_virtual_time
async def test_all_watches_share_one_poll_and_hear_the_last_change():
    replica = Replica()
    life = replica.goes_through("serving", "dead", "serving", "hung", seconds=10)
    watches = [heard_by_a_watch(replica.health) for _ in range(500)]
    _, late, *early = await asyncio.gather(life, heard_by_a_watch(replica.health, after=15), *watches)
    assert early == [[True, False, True, False]] * 500 and late == [False, True, False]
    assert replica.calls < 40 / POLL_SECONDS


@in_virtual_time
async def test_nothing_is_asked_once_nobody_watches():
    replica = Replica()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(heard_by_a_watch(replica.health), 5)
    calls = replica.calls
    await asyncio.sleep(60)
    assert replica.calls == calls
