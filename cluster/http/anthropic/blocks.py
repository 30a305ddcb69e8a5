"""The content blocks of a message. Each grows by text, and gives the events that tell of it."""

from abc import ABC, abstractmethod

from pydantic_core import from_json

from foredraft.cluster.http.events import Json
from foredraft.cluster.http.history import pack_thought


class Block(ABC):
    def __init__(self, index: int) -> None:
        self.is_open = True
        self._index = index
        self._text = ""
        self._complete = False

    @property
    @abstractmethod
    def json(self) -> Json:
        """The block as it is now."""

    def open(self) -> list[Json]:
        return [{"type": "content_block_start", "index": self._index, "content_block": self.json}]

    def extend(self, text: str) -> list[Json]:
        self._text += text
        return self._deltas(text)

    def close(self, complete: bool) -> list[Json]:
        self.is_open, self._complete = False, complete
        return [{"type": "content_block_stop", "index": self._index}]

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": f"{kind}_delta", **fields}}

    @abstractmethod
    def _deltas(self, text: str) -> list[Json]: ...


class Text(Block):
    @property
    def json(self) -> Json:
        return {"type": "text", "text": self._text}

    def _deltas(self, text: str) -> list[Json]:
        return [self._delta("text", text=text)]


class Thinking(Block):
    """A thought that is not shown travels in the signature, so that it comes back with the history."""

    def __init__(self, index: int, shown: bool) -> None:
        super().__init__(index)
        self._shown = shown
        self._signature = ""

    @property
    def json(self) -> Json:
        return {"type": "thinking", "thinking": self._text if self._shown else "", "signature": self._signature}

    def close(self, complete: bool) -> list[Json]:
        self._signature = pack_thought("" if self._shown else self._text)  # Clients drop a block that has none.
        return [self._delta("signature", signature=self._signature), *super().close(complete)]

    def _deltas(self, text: str) -> list[Json]:
        return [self._delta("thinking", thinking=text)] if self._shown else []


class ToolUse(Block):
    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._names = {"id": call_id, "name": name}

    @property
    def json(self) -> Json:
        """The input must be an object. That of a broken call is empty, since a part could be taken for the whole."""
        return {"type": "tool_use", **self._names, "input": from_json(self._text) if self._complete else {}}

    def _deltas(self, text: str) -> list[Json]:
        return [self._delta("input_json", partial_json=text)]
