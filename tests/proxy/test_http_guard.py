"""The guard around Serve's HTTP proxy, between a made-up client and a made-up Serve, in virtual time."""

import asyncio
import json
from contextlib import nullcontext

import pytest

from foredraft.cluster import limits
from foredraft.cluster.proxy.applications import Route
from foredraft.cluster.proxy.health import Health
from foredraft.cluster.proxy.http_calls import HttpGuard
from foredraft.cluster.proxy.refusals import FLOOD_REFUSALS, STANDING_SECONDS
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.ray_internals import RELAYED, ServeHttp
from foredraft.cluster.relay.inbox import Inboxes
from support.virtual_time import in_virtual_time, now

STREAM = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
EVENT = {"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True}
END = {"type": "http.response.body", "body": b""}
INBOXES = Inboxes("the proxy")


def part(body, more=False):
    return {"type": "http.request", "body": body, "more_body": more}


def new_guard(serving=True):
    health = Health(lambda: asyncio.sleep(0, serving), lambda: False)
    return HttpGuard(Uploads(), INBOXES, lambda path: None if "other" in path else Route(health, path), ("/health",))


async def call(serve, *parts, path="/v1/completions", headers=(), reads=True, serving=True, guard=None):
    """The status and the body that a client gets, which sends `parts` and then stays."""
    unsent, got = list(parts), []

    async def receive():
        return unsent.pop(0) if unsent else await asyncio.Event().wait()

    async def send(message):
        got.append(message)
        if not reads:
            await asyncio.Event().wait()

    guard = guard or new_guard(serving)
    await guard(ServeHttp(serve, nullcontext), {"type": "http", "path": path, "headers": list(headers)}, receive, send)
    return got[0]["status"], b"".join(message.get("body", b"") for message in got)


def answering(*messages):
    async def serve(scope, receive, send):
        serve.request = scope.get(RELAYED) or await receive()
        for message in messages:
            await send(message)

    return serve


async def never_called(scope, receive, send):
    raise AssertionError("the call took one of Serve's places")


@in_virtual_time
async def test_serve_gets_the_body_whole_and_its_answer_passes_unchanged():
    serve = answering(STREAM, EVENT, END)
    assert await call(serve, part(b"{", more=True), part(b"}")) == (200, EVENT["body"])
    assert serve.request.body == b"{}"


@in_virtual_time
async def test_half_a_body_times_out():
    status, body = await call(never_called, part(b"{", more=True))
    assert (status, now()) == (408, limits.UPLOAD_SECONDS)
    assert f"{limits.UPLOAD_SECONDS} s" in json.loads(body)["error"]["message"]


@in_virtual_time
async def test_a_large_body_is_refused_by_its_header_or_else_as_it_grows():
    announced = [(b"content-length", b"%d" % (limits.MAX_MESSAGE_BYTES + 1))]
    assert (await call(never_called, headers=announced))[0] == 413
    assert (await call(never_called, *[part(b" " * 2**20, more=True)] * 9))[0] == 413
    assert now() == 0


@in_virtual_time
async def test_a_stream_that_loses_its_replica_ends_with_an_error_event():
    _, body = await call(answering(STREAM, EVENT), part(b"{}"))
    first, error, done, _ = (event.removeprefix("data: ") for event in body.decode().split("\n\n"))
    assert (first, json.loads(error)["error"]["code"], done) == ("1", "unavailable", "[DONE]")


@in_virtual_time
async def test_a_call_that_loses_its_replica_before_the_answer_gets_503():
    status, body = await call(answering(), part(b"{}"))
    assert (status, json.loads(body)["error"]["code"]) == (503, "unavailable")


@pytest.mark.parametrize("from_serve", [[STREAM], [{**STREAM, "status": 408}, {**END, "body": b"timed out"}]])
@in_virtual_time
async def test_what_serve_sends_is_dropped_once_a_stream_has_come_by_the_relay(from_serve):
    async def serve(scope, receive, send):
        INBOXES.deliver([(scope[RELAYED].reply_to.inbox, "a replica", [STREAM, EVENT, END])])
        for message in from_serve:
            await send(message)

    assert await call(serve, part(b"{}")) == (200, EVENT["body"])


@in_virtual_time
async def test_a_stream_that_a_second_replica_begins_again_ends_with_an_error_event():
    async def serve(scope, receive, send):
        INBOXES.deliver([(scope[RELAYED].reply_to.inbox, replica, [STREAM, EVENT]) for replica in "aba"])
        await asyncio.Future()

    _, body = await call(serve, part(b"{}"))
    first, error, done, _ = (event.removeprefix("data: ") for event in body.decode().split("\n\n"))
    assert (first, json.loads(error)["error"]["code"], done) == ("1", "unavailable", "[DONE]")


@in_virtual_time
async def test_the_call_of_a_client_that_stops_reading_is_cancelled():
    calls = []

    async def serve(scope, receive, send):
        calls.append(asyncio.current_task())
        INBOXES.deliver([(scope[RELAYED].reply_to.inbox, "a replica", [STREAM, EVENT])])
        await asyncio.Future()

    await call(serve, part(b"{}"), reads=False)
    assert (calls[0].cancelled(), now()) == (True, limits.READER_SECONDS)


@pytest.mark.parametrize(("serving", "status"), [(True, 200), (False, 503)])
@in_virtual_time
async def test_health(serving, status):
    assert (await call(never_called, path="/health", serving=serving))[0] == status


@in_virtual_time
async def test_a_call_to_another_program_is_left_alone():
    serve = answering(STREAM, END)
    assert await call(serve, part(b"half", more=True), path="/other/upload") == (200, b"")
    assert serve.request["more_body"]


@in_virtual_time
async def test_a_floods_refusal_stands_for_a_moment_and_only_for_its_key_and_route():
    refusing = answering({"type": "http.response.start", "status": 429, "headers": []}, END | {"body": b"full"})
    serving, guard = answering(STREAM, END), new_guard()

    async def ask(serve, key=b"flood", **options):
        return await call(serve, part(b"{}"), headers=[(b"x-api-key", key)], guard=guard, **options)

    for _ in range(FLOOD_REFUSALS - 1):
        await ask(refusing)
    assert await ask(serving) == (200, b"")
    await ask(refusing)
    assert await ask(never_called) == (429, b"full")
    assert await ask(serving, key=b"guest") == await ask(serving, path="/tokenize") == (200, b"")
    await asyncio.sleep(2 * STANDING_SECONDS)
    assert await ask(serving) == (200, b"")
    await asyncio.sleep(2)  # The flood is over, so a single refusal stands for nothing.
    await ask(refusing)
    assert await ask(serving) == (200, b"")
