"""One choice of a reply, in the shape of each endpoint. A whole choice is its stream given as one chunk."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from foredraft.cluster.api.query import Chunk, Echo, Logprob
from foredraft.cluster.http.events import Json
from foredraft.decoding.output import Finish
from foredraft.text import spelling
from foredraft.text.detokenizer import Detokenizer
from foredraft.text.replies.parts import Arguments, CallStart, Content, Message, Thought, ToolCall
from foredraft.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_ECHOED_TOKENS = 256  # At a time, so that encoding a long prompt's logprobs holds up no other stream.


class TextChoice:
    """A choice of /v1/completions. `streamed` gives what a chunk adds to the stream, which may be nothing."""

    id_prefix = "cmpl"
    whole_object = streamed_object = "text_completion"

    def __init__(self, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._has_logprobs = has_logprobs
        self._detokenizer = Detokenizer(tokenizer, starts_text=False)
        self._echo_offsets: Iterator[int] = iter(())  # Of the echoed tokens that have no entry yet.
        self._offset = 0  # Of the next generated token.

    def whole(self, chunk: Chunk) -> Json:
        return {
            "index": chunk.index,
            "text": chunk.text,
            "logprobs": self.logprobs(chunk),
            "finish_reason": chunk.summary.finish.value if chunk.summary else None,
        }

    def streamed(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs or chunk.summary or chunk.echo:
            yield self.whole(chunk)

    def logprobs(self, chunk: Chunk) -> Json | None:
        """Those of one of the chunks that `unfold_echo` gives. It must see each of them once, in order."""
        if chunk.echo and self._has_logprobs:
            return self._begin_echo(chunk.echo)
        if not (logprobs := chunk.logprobs):
            return None
        offsets = list(islice(self._echo_offsets, len(logprobs)))
        for entry in logprobs[len(offsets) :]:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.feed(entry.token_id))
        return {
            "tokens": [spelled(entry.piece) for entry in logprobs],
            "token_logprobs": [_finite(entry) for entry in logprobs],
            "top_logprobs": [_by_spelling([*entry.top, entry]) for entry in logprobs],
            "text_offset": offsets,
        }

    def _begin_echo(self, echo: Echo) -> Json:
        """The entry of the prompt's first token, which follows nothing and so has no logprob."""
        self._echo_offsets = spelling.offsets(self._tokenizer, echo.token_ids, echo.text)
        self._offset = len(echo.text)
        return {
            "tokens": [spelled(self._tokenizer.token_bytes(echo.token_ids[0]))],
            "token_logprobs": [None],
            "top_logprobs": [None],
            "text_offset": [next(self._echo_offsets)],
        }


def unfold_echo(chunk: Chunk) -> Iterator[Chunk]:
    """The chunk, after its echo as chunks of text and logprobs. The first stands for the prompt's first token."""
    if echo := chunk.echo:
        yield Chunk(chunk.index, echo.text, (), (), (), echo=echo)
        for start in range(0, len(echo.logprobs), _ECHOED_TOKENS):
            yield Chunk(chunk.index, "", (), (), echo.logprobs[start : start + _ECHOED_TOKENS])
        chunk = replace(chunk, echo=None)
    yield chunk


class ChatChoice:
    """A choice of /v1/chat/completions. Unless `streams_calls`, a stream has its calls whole, in the last event."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def __init__(self, streams_calls: bool) -> None:
        self._streams_calls = streams_calls
        self._call_parts: list[CallStart | Arguments] = []  # Of the stream so far.
        self._begun = False

    def whole(self, chunk: Chunk) -> Json:
        said = Message.of(chunk.parts)
        message: Json = {"role": "assistant", "content": said.content, "refusal": None}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.calls:
            message |= {"content": said.content or None, "tool_calls": [_tool_call(call) for call in said.calls]}
        return {"message": message} | self._common_fields(chunk, called=bool(said.calls))

    def streamed(self, chunk: Chunk) -> Iterator[Json]:
        if not self._begun:  # On its own: the `openai` package counts the logprobs of a choice's first event twice.
            self._begun = True
            opening = {"role": "assistant", "content": ""}
            yield {"delta": opening, "index": chunk.index, "logprobs": None, "finish_reason": None}
        *earlier, last = self._deltas(chunk) or [{}]
        for delta in earlier:
            yield {"delta": delta, "index": chunk.index, "logprobs": None, "finish_reason": None}
        if last or chunk.logprobs or chunk.summary:
            yield {"delta": last} | self._common_fields(chunk, called=bool(self._call_parts))

    def logprobs(self, chunk: Chunk) -> Json | None:
        entries = [_entry(entry) | {"top_logprobs": [_entry(top) for top in entry.top]} for entry in chunk.logprobs]
        return {"content": entries, "refusal": None} if entries else None

    def _common_fields(self, chunk: Chunk, called: bool) -> Json:
        finish_reason = None
        if chunk.summary:
            finish = chunk.summary.finish
            finish_reason = "tool_calls" if called and finish is Finish.STOP else finish.value
        return {"index": chunk.index, "logprobs": self.logprobs(chunk), "finish_reason": finish_reason}

    def _deltas(self, chunk: Chunk) -> list[Json]:
        """What the chunk adds. A thought has a delta of its own, since clients take a delta for one or the other."""
        said = Message.of(part for part in chunk.parts if isinstance(part, Thought | Content))
        call_parts = [part for part in chunk.parts if isinstance(part, CallStart | Arguments)]
        self._call_parts += call_parts
        answer: Json = {"content": said.content} if said.content else {}
        if self._streams_calls:
            calls = _call_deltas(call_parts)
        else:
            calls = _call_deltas(self._call_parts) if chunk.summary else []
        if calls:
            answer["tool_calls"] = calls
        thought = {"reasoning_content": said.reasoning} if said.reasoning else {}
        return [delta for delta in (thought, answer) if delta]


def _call_deltas(parts: Iterable[CallStart | Arguments]) -> list[Json]:
    """One entry for each call that these parts begin or continue."""
    deltas: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, CallStart):
            deltas[part.index] = {"index": part.index} | _tool_call(ToolCall(part.id, part.name))
        else:
            delta = deltas.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            delta["function"]["arguments"] += part.text
    return list(deltas.values())


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(entry: Logprob) -> Json:
    return {"token": spelled(entry.piece), "logprob": _finite(entry), "bytes": list(entry.piece)}


def _by_spelling(likeliest_first: list[Logprob]) -> dict[str, float]:
    """Of two tokens that are spelled alike, such as a byte token and a piece, the likelier one stays."""
    logprobs: dict[str, float] = {}
    for entry in likeliest_first:
        logprobs.setdefault(spelled(entry.piece), _finite(entry))
    return logprobs


def spelled(piece: bytes) -> str:
    """The token as text, or as escaped bytes where it is only a part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(entry: Logprob) -> float:
    return entry.logprob if math.isfinite(entry.logprob) else _IMPOSSIBLE
