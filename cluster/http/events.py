"""Server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
DONE = "data: [DONE]\n\n"

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(events, headers=_UNBUFFERED, media_type=EVENT_STREAM)


def event(data: Json) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def named_event(data: Json) -> str:
    """An event that is named after its "type", as those of /v1/responses and /v1/messages are."""
    return f"event: {data['type']}\n{event(data)}"
