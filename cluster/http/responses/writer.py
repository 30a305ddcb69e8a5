"""A reply as a response object, and as the events that build it."""

import itertools
import time
import uuid
from collections.abc import Sequence

from foredraft.cluster.api.query import Chunk, Summary
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.events import Json, named_event
from foredraft.cluster.http.own_fields import speculation_counts
from foredraft.cluster.http.responses import items
from foredraft.cluster.http.responses.bodies import ResponsesBody, ToolMode
from foredraft.cluster.http.responses.errors import error_event, response_error
from foredraft.cluster.http.responses.tools import OfferedTool
from foredraft.cluster.http.tolerant import TolerantBody
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.output import Finish
from foredraft.text.replies.parts import Arguments, CallEnd, CallStart, Content, Part, Thought


class ResponseWriter:
    """The `Writer` of /v1/responses. Only its last item can be open."""

    def __init__(self, body: ResponsesBody, tools: Sequence[OfferedTool], header: Json) -> None:
        """`header` has the model's name, and whatever else is known of the reply before it begins."""
        self._tools = {tool.function.name: tool for tool in tools}
        self._packs_thoughts = "reasoning.encrypted_content" in body.include
        self._items: list[items.Item] = []
        self._sequence_numbers = itertools.count()
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **header,
            **_settings(body),
        }

    def begin(self) -> list[Json]:
        return [self._state_event("created"), self._state_event("in_progress")]

    def take(self, chunk: Chunk, receipt: Json) -> list[Json]:
        events = [event for part in chunk.parts for event in self._take_part(part)]
        return events + self._end(chunk.summary, receipt) if chunk.summary else events

    def heartbeat(self) -> list[Json]:
        """A real event, since a comment does not reset Codex's idle limit."""
        return [self._state_event("in_progress")]

    def fail(self, error: ForedraftError) -> list[Json]:
        """An open item is never told to be done: a client runs a call as soon as it hears that."""
        if item := self._open_item:
            item.status = "incomplete"
        self._response |= {"status": "failed", "error": response_error(error)}
        return [error_event(describe(error)), self._state_event("failed")]

    def encode(self, events: list[Json]) -> str:
        return "".join(named_event(event | {"sequence_number": next(self._sequence_numbers)}) for event in events)

    def whole(self) -> Json:
        return self._response | {"output": [item.json for item in self._items]}

    @property
    def _open_item(self) -> items.Item | None:
        return self._items[-1] if self._items and self._items[-1].status == "in_progress" else None

    def _take_part(self, part: Part) -> list[Json]:
        index = len(self._items)
        match part:
            case Thought(text) if not isinstance(self._open_item, items.Reasoning):
                return self._open(items.Reasoning(index, self._packs_thoughts), text)
            case Content(text) if not isinstance(self._open_item, items.Message):
                return self._open(items.Message(index), text)
            case CallStart():
                return self._open(self._new_call(index, part))
            case CallEnd(complete=complete):
                return self._close(complete)
            case Thought() | Content() | Arguments():
                return self._items[-1].extend(part.text)

    def _new_call(self, index: int, start: CallStart) -> items.Item:
        tool = self._tools.get(start.name)
        if tool is None:  # The model made the name up, and the caller will tell it so.
            return items.FunctionCall(index, start.id, start.name, None)
        kind = items.CustomCall if tool.is_custom else items.FunctionCall
        return kind(index, start.id, tool.name, tool.namespace)

    def _open(self, item: items.Item, text: str = "") -> list[Json]:
        events = self._close(complete=True)
        self._items.append(item)
        return events + item.open() + item.extend(text)

    def _close(self, complete: bool) -> list[Json]:
        return item.close(complete) if (item := self._open_item) else []

    def _end(self, summary: Summary, receipt: Json) -> list[Json]:
        complete = summary.finish is Finish.STOP
        events = self._close(complete)
        if complete:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        else:
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._response |= {"usage": _usage(summary), "speculation": speculation_counts(summary), **receipt}
        return [*events, self._state_event(self._response["status"])]

    def _state_event(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.whole()}


def _settings(body: ResponsesBody) -> Json:
    """What a response repeats of its request. Hosted tools are not among its tools."""
    given = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
    choice = body.tool_choice
    return body.model_dump(include=given) | {
        "tools": [_repeated(tool) for tool in body.tools],
        "tool_choice": choice.type if isinstance(choice, ToolMode) else _repeated(choice),
        "text": _repeated(body.text),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "previous_response_id": None,
        "store": False,
        "background": False,
        "truncation": "disabled",
    }


def _repeated(part: TolerantBody) -> Json:
    return part.model_dump(by_alias=True, exclude_none=True, serialize_as_any=True)


def _usage(summary: Summary) -> Json:
    return {
        "input_tokens": summary.prompt_tokens,
        "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": summary.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }
