"""Running the HTTP front for a request that a proxy has relayed whole."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Scope

from foredraft.cluster.relay.courier import Outlet

_SHORT_BYTES = 64 * 1024


async def answer(app: ASGIApp, scope: Scope, body: bytes, outlet: Outlet) -> list[Message]:
    """Return a short response whole. A longer one, or a stream, goes to the outlet, and only its start is returned."""
    unread: list[Message] = [{"type": "http.request", "body": body}]
    returned: list[Message] = []
    is_short = False

    async def receive() -> Message:
        if not unread:  # If the client goes, the proxy cancels the call.
            await asyncio.Future()
        return unread.pop()

    async def send(message: Message) -> None:
        nonlocal is_short
        is_start = message["type"] == "http.response.start"
        if is_start:
            length = Headers(raw=message["headers"]).get("content-length")
            is_short = length is not None and int(length) <= _SHORT_BYTES
        if is_start or is_short:
            returned.append(message)
        if not is_short:
            await outlet.send(message)

    await app(scope, receive, send)
    return returned
