"""Streams from a replica's couriers to a proxy's inboxes, over a slow link and with no Ray."""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from foredraft.cluster import ray_internals
from foredraft.cluster.http import relayed
from foredraft.cluster.proxy.joining import MOST_BYTES, join_bodies, join_responses
from foredraft.cluster.relay.courier import MAX_UNSENT, PROBE_SECONDS, Couriers
from foredraft.cluster.relay.inbox import Address, Inboxes
from foredraft.decoding.errors import UnavailableError
from foredraft.protos import decoder_pb2 as pb
from support.virtual_time import in_virtual_time, now


class Relay:
    """Each delivery takes a second. Those whose numbers are in `failing` are lost."""

    def __init__(self, failing=()):
        self.batches, self._failing = [], failing
        self._inboxes, self._couriers = Inboxes("the proxy"), Couriers(lambda proxy: self._deliver)

    async def _deliver(self, batch):
        self.batches.append(batch)
        await asyncio.sleep(1)
        if len(self.batches) in self._failing:
            raise ConnectionError
        self._inboxes.deliver(batch)

    async def stream(self, messages, pause=0, error=None):
        """What the client gets: the messages, and then the kind of the error if there is one."""

        async def replica(address):
            async with self._couriers.open(address) as outlet:
                for message in messages:
                    await outlet.send(message)
                    await asyncio.sleep(pause)
                if error:
                    raise error

        got = []
        try:
            with self._inboxes.open() as inbox:
                async with inbox.during(replica(inbox.address)) as backlogs:
                    async for backlog in backlogs:
                        got += backlog
        except Exception as failure:
            got.append(type(failure))
        return got


@in_virtual_time
async def test_the_streams_of_a_pass_share_one_delivery():
    relay, streams = Relay(), [[(stream, token) for token in range(3)] for stream in range(50)]
    assert await asyncio.gather(*(relay.stream(each, pause=2) for each in streams)) == streams
    assert [len(batch) for batch in relay.batches] == [50] * 3


@in_virtual_time
async def test_a_stream_waits_for_a_slow_proxy_and_keeps_its_order():
    relay = Relay()
    assert await relay.stream(range(100)) == list(range(100))
    assert max(len(messages) for ((_, _, messages),) in relay.batches) == MAX_UNSENT


@in_virtual_time
async def test_an_error_comes_after_the_messages_before_it():
    assert await Relay().stream("abc", error=KeyError()) == [*"abc", KeyError]


@in_virtual_time
async def test_a_lost_delivery_ends_its_streams_with_no_gap_and_spares_later_ones():
    relay = Relay(failing={2})
    assert await relay.stream(range(100), pause=0.6) == [0, UnavailableError]
    assert await relay.stream("abc") == [*"abc"]


@in_virtual_time
async def test_a_cancelled_stream_stops_at_once_and_disturbs_no_other():
    relay, sent = Relay(), []
    other = asyncio.create_task(relay.stream(range(9), pause=1))
    with suppress(TimeoutError):
        async with asyncio.timeout(2.5):
            await relay.stream((sent.append(number) for number in range(100)), pause=1)
    assert now() == 2.5
    assert (await other, len(sent)) == (list(range(9)), 3)


async def answer(endpoint, deliver):
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    async with Couriers(lambda proxy: deliver).open(Address("the proxy", 0)) as outlet:
        return await relayed.answer(Starlette(routes=[Route("/", endpoint)]), scope, b"", outlet)


@in_virtual_time
async def test_an_unexpected_error_is_answered_with_500_and_logged(caplog):
    async def fail(request):
        raise KeyError("the cause")

    start, _ = await answer(fail, deliver=None)
    assert start["status"] == 500 and "the cause" in caplog.text


@in_virtual_time
async def test_a_call_that_has_sent_nothing_learns_that_its_proxy_is_lost():
    heard = []

    async def wait(request):
        await request.body()
        heard.append(await request.receive())
        raise TimeoutError

    async def deliver(batch):
        if now() > 10:
            raise ConnectionError

    with pytest.raises(UnavailableError):
        await answer(wait, deliver)
    assert heard == [{"type": "http.disconnect"}] and 10 < now() <= 10 + 2 * PROBE_SECONDS


def joined(*responses):
    return list(map(pb.GenerateResponse.FromString, join_responses([each.SerializeToString() for each in responses])))


def test_a_backlog_becomes_one_message_for_each_choice():
    first = pb.GenerateResponse(text="a", token_ids=[1], origins=[pb.ORIGIN_ALONE], seed=7, logprobs=[{"token_id": 1}])
    other = pb.GenerateResponse(index=1, text="x", token_ids=[9])
    last = pb.GenerateResponse(token_ids=[2], finish_reason=pb.FINISH_REASON_STOP, logprobs=[{"token_id": 2}])
    whole, rest = joined(first, other, pb.GenerateResponse(text="b"), last)
    assert (whole.text, whole.token_ids, whole.seed, whole.finish_reason) == ("ab", [1, 2], 7, pb.FINISH_REASON_STOP)
    assert ([each.token_id for each in whole.logprobs], rest) == ([1, 2], other)


def test_joining_makes_no_large_message():
    texts = [letter * (MOST_BYTES // 3 + 1) for letter in "abcde"]
    messages = joined(*(pb.GenerateResponse(text=text) for text in texts))
    assert [each.text for each in messages] == [texts[0] + texts[1], texts[2] + texts[3], texts[4]]


@pytest.mark.parametrize("ends", [False, True])
def test_a_joined_body_ends_only_where_the_response_does(ends):
    start = {"type": "http.response.start"}
    parts = [
        {"type": "http.response.body", "body": body, "more_body": True} for body in (b"a", b"b", bytes(MOST_BYTES))
    ]
    first, *bodies = join_bodies([start, *parts, {"type": "http.response.body", "more_body": not ends}])
    assert first == start
    assert [(each["body"], each["more_body"]) for each in bodies] == [(b"ab", True), (bytes(MOST_BYTES), not ends)]


def test_batches_that_come_on_rays_thread_are_delivered_in_order_on_the_proxys_loop():
    """An inbox waits on an `asyncio.Event`, which from another thread now and then hangs a stream or fails a batch."""
    proxy, delivered = SimpleNamespace(identity="a proxy"), []

    async def serve():
        ray_internals.ServeProxy.accept_deliveries(
            proxy, lambda batch: delivered.append((batch, threading.get_ident()))
        )
        for batch in ("first", "second"):
            await asyncio.to_thread(ray_internals._accept_delivery, None, proxy.identity, batch)

    asyncio.run(serve())
    assert delivered == [("first", threading.get_ident()), ("second", threading.get_ident())]
