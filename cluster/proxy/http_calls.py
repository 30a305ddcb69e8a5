"""The proxy's side of an HTTP call: Serve sees it once its body is whole, and it always gets an answer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.cluster import limits
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.events import DONE, EVENT_STREAM, event
from foredraft.cluster.http.transport import read_body
from foredraft.cluster.proxy.applications import Route
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.decoding.errors import ForedraftError, UnavailableError

_NO_REPLICA = describe(UnavailableError("the replica was lost, or none is ready"))


class HttpGuard:
    """ASGI middleware around Serve's proxy, which each call brings as `forward`."""

    def __init__(
        self, uploads: Uploads, route_of: Callable[[str], Route | None], health_paths: tuple[str, ...]
    ) -> None:
        self._uploads = uploads
        self._route_of = route_of
        self._health_paths = health_paths

    async def __call__(self, forward: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._route_of(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            await forward(scope, receive, send)
        elif route.path in self._health_paths:
            response = _health_response(await route.health.check())
            await response(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._relay(forward, scope, receive, send)

    async def _relay(self, forward: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._uploads.arriving():
                body = await read_body(Request(scope, receive))
            with self._uploads.holding(len(body)):
                await _Exchange(body, receive, send).run(forward, scope)
        except (ForedraftError, HTTPException) as error:
            await describe(error).response(scope, receive, send)


def _health_response(serving: bool) -> Response:
    return JSONResponse({"status": "SERVING"}) if serving else JSONResponse({"status": "NOT_SERVING"}, 503)


class _Exchange:
    """One call whose body has been read, between its client and Serve."""

    def __init__(self, body: bytes, receive: Receive, send: Send) -> None:
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._client_receive = receive
        self._client_send = send
        self._gone = asyncio.Event()  # The client has hung up, or has stopped reading.
        self._content_type: str | None = None  # Once the response has begun.
        self._ended = False

    async def run(self, forward: ASGIApp, scope: Scope) -> None:
        watching = asyncio.create_task(self._watch_client())
        try:
            await forward(scope, self._receive, self._send)
        finally:
            watching.cancel()
        # Serve just returns if the replica is lost. A body that is cut short shows that by its length.
        if self._content_type is None:
            await _NO_REPLICA.response(scope, self._client_receive, self._client_send)
        elif self._content_type.startswith(EVENT_STREAM) and not self._ended:
            await self._send({"type": "http.response.body", "body": (event(_NO_REPLICA.body) + DONE).encode()})

    async def _watch_client(self) -> None:
        await self._client_receive()  # Only a disconnection can follow the body.
        self._gone.set()

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self._gone.is_set():
            return
        if message["type"] == "http.response.start":
            self._content_type = Headers(raw=list(message["headers"])).get("content-type", "")
        else:
            self._ended = not message.get("more_body")
        try:
            async with asyncio.timeout(limits.READER_SECONDS):
                await self._client_send(message)
        except TimeoutError:
            self._gone.set()
