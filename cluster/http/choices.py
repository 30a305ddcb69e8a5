"""One choice of a reply, in the shape of each endpoint. A whole choice is its stream given as one chunk."""

import math
import secrets
import string
from collections.abc import Iterator
from typing import Any

from foredraft.cluster.api.query import Chunk, Logprob
from foredraft.cluster.http.tools import ToolUse
from foredraft.decoding.output import Finish
from foredraft.text.detokenizer import Detokenizer
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.tool_calls import ToolCall, ToolCallParser

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class TextChoice:
    """A choice of /v1/completions. `streamed` gives what a chunk adds to the stream, which may be nothing."""

    id_prefix = "cmpl"
    whole_object = streamed_object = "text_completion"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer, starts_text=False)
        self._offset = 0

    def whole(self, chunk: Chunk) -> Json:
        return {
            "index": chunk.index,
            "text": chunk.text,
            "logprobs": self.logprobs(chunk),
            "finish_reason": chunk.summary.finish.value if chunk.summary else None,
        }

    def streamed(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs or chunk.summary:
            yield self.whole(chunk)

    def logprobs(self, chunk: Chunk) -> Json | None:
        if not (logprobs := chunk.logprobs):
            return None
        offsets = []
        for entry in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.feed(entry.token_id))
        return {
            "tokens": [_spelling(entry) for entry in logprobs],
            "token_logprobs": [_finite(entry) for entry in logprobs],
            "top_logprobs": [_by_spelling([*entry.top, entry]) for entry in logprobs],
            "text_offset": offsets,
        }


class ChatChoice:
    """A choice of /v1/chat/completions, whose text may hold tool calls."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def __init__(self, tools: ToolUse | None) -> None:
        self._parser = ToolCallParser(tools.syntax, tools.callable_names) if tools else None
        self._max_calls = tools.max_calls if tools else None
        self._begun = False

    def whole(self, chunk: Chunk) -> Json:
        content, calls = self._split(chunk)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": [_tool_call(call) for call in calls]}
        return {"message": message} | self._common_fields(chunk, called=bool(calls))

    def streamed(self, chunk: Chunk) -> Iterator[Json]:
        if not self._begun:  # On its own: the `openai` package counts the logprobs of a choice's first event twice.
            self._begun = True
            opening = {"role": "assistant", "content": ""}
            yield {"delta": opening, "index": chunk.index, "logprobs": None, "finish_reason": None}
        content, calls = self._split(chunk)
        delta: Json = {}
        if content:
            delta["content"] = content
        if calls:
            delta["tool_calls"] = [{"index": index} | _tool_call(call) for index, call in enumerate(calls)]
        if delta or chunk.logprobs or chunk.summary:
            yield {"delta": delta} | self._common_fields(chunk, called=bool(calls))

    def logprobs(self, chunk: Chunk) -> Json | None:
        entries = [_entry(entry) | {"top_logprobs": [_entry(top) for top in entry.top]} for entry in chunk.logprobs]
        return {"content": entries, "refusal": None} if entries else None

    def _common_fields(self, chunk: Chunk, called: bool) -> Json:
        finish_reason = None
        if chunk.summary:
            finish = chunk.summary.finish
            finish_reason = "tool_calls" if called and finish is Finish.STOP else finish.value
        return {"index": chunk.index, "logprobs": self.logprobs(chunk), "finish_reason": finish_reason}

    def _split(self, chunk: Chunk) -> tuple[str, list[ToolCall]]:
        """Return the chunk's content, and with the last chunk all the tool calls."""
        if self._parser is None:
            return chunk.text, []
        content = self._parser.feed(chunk.text)
        rest, calls = self._parser.finish() if chunk.summary else ("", [])
        return content + rest, calls[: self._max_calls]


def _tool_call(call: ToolCall) -> Json:
    # Nine letters and digits, because Mistral's templates take back no other id.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(entry: Logprob) -> Json:
    return {"token": _spelling(entry), "logprob": _finite(entry), "bytes": list(entry.piece)}


def _by_spelling(likeliest_first: list[Logprob]) -> dict[str, float]:
    """Of two tokens that are spelled alike, such as a byte token and a piece, the likelier one stays."""
    logprobs: dict[str, float] = {}
    for entry in likeliest_first:
        logprobs.setdefault(_spelling(entry), _finite(entry))
    return logprobs


def _spelling(entry: Logprob) -> str:
    """The token as text, or as escaped bytes where it is only a part of a character."""
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)


def _finite(entry: Logprob) -> float:
    return entry.logprob if math.isfinite(entry.logprob) else _IMPOSSIBLE
