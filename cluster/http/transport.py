"""Reading a request's path and its bounded body, and noticing that the client has gone."""

import asyncio
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from foredraft.cluster.limits import MAX_MESSAGE_BYTES

T = TypeVar("T")


def route_path(request: Request) -> str:
    """The path below the application's prefix."""
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))  # The HTTP parser has seen to it that this is a number.
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HTTPException(413, f"the body is larger than the limit of {MAX_MESSAGE_BYTES} bytes")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise ClientDisconnect if the client goes first. The body must have been read."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class CancellableResponse(Response):
    """Makes a response and sends it, all within the block of `making`, and stops at once if the client goes.

    Starlette would go on making it, and leave an abandoned stream to the garbage collector.
    """

    def __init__(self, making: AbstractAsyncContextManager[StreamingResponse]) -> None:
        super().__init__()
        self._making = making

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            response = await while_connected(receive, stack.enter_async_context(self._making))
            with suppress(ClientDisconnect):
                await while_connected(receive, response.stream_response(send))
