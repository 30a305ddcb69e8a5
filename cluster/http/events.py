"""Server-sent events, as OpenAI's streams have them."""

import json
from typing import Any

EVENT_STREAM = "text/event-stream"
DONE = "data: [DONE]\n\n"


def event(data: dict[str, Any]) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
