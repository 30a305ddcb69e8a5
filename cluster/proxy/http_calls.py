"""The proxy's side of an HTTP call: Serve sees it once its body is whole, and it always gets an answer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from foredraft.cluster import limits
from foredraft.cluster.http.dialects import Dialect, dialect_of
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.events import EVENT_STREAM
from foredraft.cluster.http.transport import read_body
from foredraft.cluster.proxy.applications import Route
from foredraft.cluster.proxy.joining import join_bodies
from foredraft.cluster.proxy.refusals import Refusals
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.ray_internals import RELAYED, ServeHttp
from foredraft.cluster.relay.inbox import Inbox, Inboxes, Relayed
from foredraft.decoding.errors import ForedraftError, UnavailableError

_SERVE = "Serve"  # As a sender to an inbox.
_CALLERS_HEADERS = (b"authorization", b"x-api-key", b"origin")
_NO_REPLICA = describe(UnavailableError("the replica was lost, or none is ready"))


class HttpGuard:
    """ASGI middleware around Serve's proxy, which each call brings as `serve`."""

    def __init__(
        self, uploads: Uploads, inboxes: Inboxes, route_of: Callable[[str], Route | None], health_paths: tuple[str, ...]
    ) -> None:
        self._uploads = uploads
        self._inboxes = inboxes
        self._route_of = route_of
        self._health_paths = health_paths
        self._refusals = Refusals[list[Message]]()

    async def __call__(self, serve: ServeHttp, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._route_of(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            await serve.forward(scope, receive, send)
        elif route.path in self._health_paths:
            response = _health_response(await route.health.check())
            await response(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._relay(serve, dialect_of(route.path), scope, receive, send)

    async def _relay(self, serve: ServeHttp, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._uploads.arriving():
                body = await read_body(Request(scope, receive))
            caller = (scope["path"], *(value for name, value in scope["headers"] if name in _CALLERS_HEADERS))
            if refusal := self._refusals.standing(caller):
                for message in refusal:
                    await send(dict(message))  # Serve adds the request's id to what it is given.
                return
            with self._uploads.holding(len(body)), serve.open_call(), self._inboxes.open() as inbox:
                exchange = _Exchange(inbox, dialect, receive, send)
                await exchange.run(serve, {**scope, RELAYED: Relayed(body, inbox.address)})
            if exchange.refusal:
                self._refusals.note(caller, exchange.refusal)
        except (ForedraftError, HTTPException) as error:
            await dialect.error_response(describe(error))(scope, receive, send)


def _health_response(serving: bool) -> Response:
    return JSONResponse({"status": "SERVING"}) if serving else JSONResponse({"status": "NOT_SERVING"}, 503)


class _Exchange:
    """One call whose body has been read, between its client and Serve."""

    def __init__(self, inbox: Inbox, dialect: Dialect, receive: Receive, send: Send) -> None:
        self._inbox = inbox
        self._dialect = dialect
        self._client_receive = receive
        self._client_send = send
        self._content_type: str | None = None  # Once the response has begun.
        self._events_sent = 0
        self._ended = False
        self._too_many_requests: list[Message] = []  # The response's messages, if that is its status.

    @property
    def refusal(self) -> list[Message]:
        """The whole response, if it was a 429."""
        return self._too_many_requests if self._ended else []

    async def run(self, serve: ServeHttp, scope: Scope) -> None:
        call = serve.forward(scope, self._receive, self._take_from_serve)
        with suppress(TimeoutError):  # The client has stopped reading.
            with suppress(UnavailableError):
                async with self._inbox.during(call) as backlogs:
                    async for backlog in backlogs:
                        for message in join_bodies(backlog):
                            await self._send(message)
            # Serve just returns if the replica is lost. A body that is cut short shows that by its length.
            if self._content_type is None:
                await self._dialect.error_response(_NO_REPLICA)(scope, self._client_receive, self._send)
            elif self._content_type.startswith(EVENT_STREAM) and not self._ended:
                ending = self._dialect.broken_stream_end(_NO_REPLICA, self._events_sent)
                await self._send({"type": "http.response.body", "body": ending.encode()})

    async def _receive(self) -> Message:
        """Wait for the client to go, at which Serve cancels the call. Nothing else can follow the body."""
        disconnection = await self._client_receive()
        if self._ended:  # uvicorn reports a finished response in the same way, and that call is about to return.
            await asyncio.Future()
        return disconnection

    async def _take_from_serve(self, message: Message) -> None:
        """Pass on a short response, or an error of Serve's own, unless a response has begun to come by the relay."""
        if self._inbox.sender in (None, _SERVE):
            self._inbox.put(_SERVE, [message])

    async def _send(self, message: Message) -> None:
        if self._too_many_requests or message.get("status") == 429:
            self._too_many_requests.append(dict(message))
        if message["type"] == "http.response.start":
            self._content_type = Headers(raw=list(message["headers"])).get("content-type", "")
        else:
            self._events_sent += message.get("body", b"").count(b"\n\n")
            self._ended = not message.get("more_body")
        async with asyncio.timeout(limits.READER_SECONDS):
            await self._client_send(message)
