"""What /v1/responses and /v1/messages share: keys, origins, unknown fields, silence and the proxy's failures."""

import asyncio
import json
from contextlib import nullcontext

import pytest

from foredraft.cluster import limits
from foredraft.cluster.http import answering, tolerant
from foredraft.cluster.proxy.applications import Route
from foredraft.cluster.proxy.http_calls import HttpGuard
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.ray_internals import ServeHttp
from foredraft.cluster.relay.inbox import Inboxes

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {RESPONSES: {"input": "Hi."}, MESSAGES: {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 99}}
ORIGIN = "https://app.example.com"

on_both = pytest.mark.parametrize("path", BODIES)


@on_both
def test_the_key_may_come_in_either_header(front, path):
    http = front(key="sesame").http

    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return http.post(path, json=BODIES[path], headers=headers).status_code

    assert status(x_api_key="sesame") == status(authorization="Bearer sesame") == 200
    assert status(x_api_key="another", authorization="Bearer sesame") == 200
    assert (
        status() == status(x_api_key="") == status(x_api_key="Bearer sesame") == status(authorization="sesame") == 401
    )
    kind = {RESPONSES: "invalid_request_error", MESSAGES: "authentication_error"}[path]
    assert http.post(path).json()["error"]["type"] == kind


def test_the_other_new_routes_need_the_key_too(front):
    http = front(key="sesame").http
    assert http.post(f"{MESSAGES}/count_tokens", json=BODIES[MESSAGES]).status_code == 401
    assert http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200


@on_both
def test_other_servers_spellings_of_greedy_and_of_no_top_k_are_taken(front, path):
    server = front()
    assert server.http.post(path, json=BODIES[path] | {"top_p": 0, "top_k": -1}).status_code == 200
    assert (server.request.sampling.temperature, server.request.sampling.top_k) == (0, 0)


@on_both
def test_an_unknown_field_is_ignored_and_logged_once_as_text(front, path, caplog):
    http = front().http
    for _ in range(2):
        assert http.post(path, json=BODIES[path] | {"new\nERROR %s\x1b" + "x" * 500: 1}).status_code == 200
    (line,) = [record.getMessage() for record in caplog.records if record.name == tolerant.__name__]
    assert line.isprintable()
    assert "'new\\nERROR %s\\x1bx" in line
    assert len(line) < 200


def test_only_so_many_unknown_fields_are_logged(front, caplog):
    unknown = {f"field{number}": 1 for number in range(2 * tolerant.MAX_LOGGED_NAMES)}
    assert front().http.post(RESPONSES, json=BODIES[RESPONSES] | unknown).status_code == 200
    lines = [record.getMessage() for record in caplog.records if record.name == tolerant.__name__]
    assert len(lines) == tolerant.MAX_LOGGED_NAMES + 1
    assert "no more will be" in lines[-1]


async def stream_until(app, path, has_enough):
    """The events of a stream, whose client hangs up once it `has_enough` of them."""
    unsent = [{"type": "http.request", "body": json.dumps(BODIES[path] | {"stream": True}).encode()}]
    events, enough = [], asyncio.Event()

    async def receive():
        if unsent:
            return unsent.pop()
        await enough.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        lines = message.get("body", b"").decode().splitlines()
        events.extend(json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
        if has_enough(events):
            enough.set()

    await app({"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}, receive, send)
    return events


@pytest.mark.parametrize(("path", "heartbeat"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
@pytest.mark.parametrize("silent", ["before the first token", "after it"])
def test_silence_is_filled_with_events_and_a_client_that_goes_cancels(front, monkeypatch, path, heartbeat, silent):
    monkeypatch.setattr(answering, "HEARTBEAT_SECONDS", 0.005)
    server = front("It is sunny and warm.")
    server.engine.hangs = True
    server.engine.sizes = (0,) if silent == "before the first token" else (3,)

    def has_enough(events):
        has_text = any("delta" in event for event in events)
        return has_text == (silent == "after it") and [event["type"] for event in events[-4:]] == [heartbeat] * 4

    events = asyncio.run(stream_until(server.app, path, has_enough))
    assert server.engine.cancelled == [server.request.id]
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        # A client may put this in the place of what it has gathered.
        texts = [item["content"][0]["text"] for item in events[-1]["response"]["output"]]
        assert "".join(texts) == "".join(event.get("delta", "") for event in events)


def test_a_listed_origin_may_call_and_read_errors(front):
    server = front(key="sesame", cors_origins=(f"{ORIGIN}/",))
    asked = "x-api-key,authorization,anthropic-version,anthropic-dangerous-direct-browser-access,x-stainless-os"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": asked}
    allowed = server.http.options(MESSAGES, headers=preflight | {"Origin": ORIGIN})
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, asked)
    other = server.http.options(MESSAGES, headers=preflight | {"Origin": "https://other.example.com"})
    assert "access-control-allow-origin" not in other.headers

    def answer(key):
        response = server.http.post(MESSAGES, json=BODIES[MESSAGES], headers={"Origin": ORIGIN, "x-api-key": key})
        return response.status_code, response.headers["access-control-allow-origin"]

    assert (answer("sesame"), answer("wrong")) == ((200, ORIGIN), (401, ORIGIN))
    server.engine.refusal = RuntimeError("unexpected")
    assert answer("sesame") == (500, ORIGIN)


def test_no_origin_may_call_by_default(front):
    assert "access-control-allow-origin" not in front().http.get("/v1/models", headers={"Origin": ORIGIN}).headers


def through_proxy(path, *from_replica, headers=()):
    """The status and the last event or body that a client gets, if the replica is lost after these messages."""
    unsent, got = [{"type": "http.request", "body": b"{}"}], []

    async def receive():
        return unsent.pop() if unsent else await asyncio.Future()

    async def send(message):
        got.append(message)

    async def serve(scope, receive, send):
        for message in from_replica:
            await send(message)

    guard = HttpGuard(Uploads(), Inboxes("a proxy"), lambda whole: Route(None, whole.removeprefix("/model")), ())
    scope = {"type": "http", "path": f"/model{path}", "headers": list(headers)}
    asyncio.run(guard(ServeHttp(serve, nullcontext), scope, receive, send))
    return got[0]["status"], got[-1]["body"].decode()


def test_the_proxys_own_errors_have_the_routes_shape():
    status, body = through_proxy(MESSAGES)
    assert (status, json.loads(body)["error"]["type"]) == (503, "overloaded_error")
    too_large = [(b"content-length", b"%d" % (limits.MAX_MESSAGE_BYTES + 1))]
    status, body = through_proxy(f"{MESSAGES}/count_tokens", headers=too_large)
    assert (status, json.loads(body)["error"]["type"]) == (413, "request_too_large")
    status, body = through_proxy(RESPONSES)
    assert (status, json.loads(body)["error"]["code"]) == (503, "unavailable")


@on_both
def test_a_stream_that_loses_its_replica_ends_with_the_routes_error_event(path):
    start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
    two_events = {"type": "http.response.body", "body": b"event: a\ndata: {}\n\n" * 2, "more_body": True}
    name, data, _, _ = through_proxy(path, start, two_events)[1].split("\n")
    event = json.loads(data.removeprefix("data: "))
    assert (name, event["type"]) == ("event: error", "error")
    assert "replica was lost" in event["error"]["message"]
    assert event.get("sequence_number") == {RESPONSES: 2, MESSAGES: None}[path]
