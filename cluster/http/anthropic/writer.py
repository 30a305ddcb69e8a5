"""A reply as Anthropic's message object, and as the events that build it."""

import uuid

from foredraft.cluster.api.query import Chunk, Summary
from foredraft.cluster.http.anthropic import blocks
from foredraft.cluster.http.anthropic.bodies import MessagesBody
from foredraft.cluster.http.anthropic.errors import error_body
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.events import Json, named_event
from foredraft.cluster.http.own_fields import speculation_counts
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.output import Finish
from foredraft.text.replies.parts import Arguments, CallEnd, CallStart, Content, Part, Thought


class MessageWriter:
    """The `Writer` of /v1/messages. Only its last block can be open."""

    def __init__(self, body: MessagesBody, prompt_tokens: int, header: Json) -> None:
        """`header` has the model's name, and whatever else is known of the reply before it begins."""
        self._max_tokens = body.max_tokens
        self._shows_thoughts = body.thinking is None or body.thinking.display != "omitted"
        self._blocks: list[blocks.Block] = []
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(prompt_tokens),  # How many of them were cached is known only at the end.
            **header,
        }

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}, *self.heartbeat()]

    def take(self, chunk: Chunk, receipt: Json) -> list[Json]:
        events = [event for part in chunk.parts for event in self._take_part(part)]
        return events + self._end(chunk.summary, receipt) if chunk.summary else events

    def heartbeat(self) -> list[Json]:
        return [{"type": "ping"}]

    def fail(self, error: ForedraftError) -> list[Json]:
        return [error_body(describe(error))]

    def encode(self, events: list[Json]) -> str:
        return "".join(map(named_event, events))

    def whole(self) -> Json:
        return self._message | {"content": [block.json for block in self._blocks]}

    @property
    def _open_block(self) -> blocks.Block | None:
        return self._blocks[-1] if self._blocks and self._blocks[-1].is_open else None

    def _take_part(self, part: Part) -> list[Json]:
        index = len(self._blocks)
        match part:
            case Thought(text) if not isinstance(self._open_block, blocks.Thinking):
                return self._open(blocks.Thinking(index, self._shows_thoughts), text)
            case Content(text) if not isinstance(self._open_block, blocks.Text):
                return self._open(blocks.Text(index), text)
            case CallStart():
                return self._open(blocks.ToolUse(index, part.id, part.name))
            case CallEnd(complete=complete):
                return self._close(complete)
            case Thought() | Content() | Arguments():
                return self._blocks[-1].extend(part.text)

    def _open(self, block: blocks.Block, text: str = "") -> list[Json]:
        events = self._close(complete=True) + block.open()
        self._blocks.append(block)
        return events + block.extend(text) if text else events

    def _close(self, complete: bool) -> list[Json]:
        return block.close(complete) if (block := self._open_block) else []

    def _end(self, summary: Summary, receipt: Json) -> list[Json]:
        events = self._close(complete=summary.finish is Finish.STOP)
        reason = self._stop_reason(summary)
        stop = {"stop_reason": reason, "stop_sequence": summary.stop_string}
        usage = _usage(summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": summary.reasoning_tokens}
        counts = {"usage": usage, "speculation": speculation_counts(summary), **receipt}
        self._message |= stop | counts
        return [*events, {"type": "message_delta", "delta": stop, **counts}, {"type": "message_stop"}]

    def _stop_reason(self, summary: Summary) -> str:
        if summary.finish is Finish.LENGTH:
            return "max_tokens" if summary.completion_tokens >= self._max_tokens else "model_context_window_exceeded"
        if summary.stop_string is not None:
            return "stop_sequence"
        return "tool_use" if any(isinstance(block, blocks.ToolUse) for block in self._blocks) else "end_turn"


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> Json:
    """The usage object, whose three counts of input add up to the prompt."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
