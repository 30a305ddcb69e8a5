"""Running the HTTP front for a request that a proxy has relayed whole."""

import logging

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Scope

from foredraft.cluster.relay.courier import Outlet

_SHORT_BYTES = 64 * 1024

logger = logging.getLogger(__name__)


async def answer(app: ASGIApp, scope: Scope, body: bytes, outlet: Outlet) -> list[Message]:
    """Return a short response whole. A longer one, or a stream, goes to the outlet.

    Its start is returned all the same, since Serve counts calls by their status.
    """
    unread: list[Message] = [{"type": "http.request", "body": body}]
    returned: list[Message] = []
    is_short = False

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await outlet.until_broken()  # If only the client goes, the proxy cancels the call.
        return {"type": "http.disconnect"}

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

    try:
        await app(scope, receive, send)
    except Exception:  # Starlette answers with 500 if it still can, and then raises again.
        if not is_short:
            raise
        logger.exception("an HTTP call failed")
    return returned
