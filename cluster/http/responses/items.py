"""The items of a response's output. Each grows by text, and gives the events that tell of it."""

import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

from pydantic_core import from_json

from foredraft.cluster.http.events import Json
from foredraft.cluster.http.history import pack_thought
from foredraft.cluster.http.responses.tools import CUSTOM_INPUT


class Item(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self.status = "in_progress"
        self.text = ""  # The sum of its deltas.
        self._index = index

    @property
    def json(self) -> Json:
        """The item as it is now. Later growth does not change what this returned."""
        return {"id": self.id, "status": self.status, **self._fields()}

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.json}]

    def extend(self, text: str) -> list[Json]:
        self.text += text
        return [self._delta(text)] if text else []

    def close(self, complete: bool) -> list[Json]:
        self.status = "completed" if complete else "incomplete"
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.json}
        return [*self._ending(), done]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self._index, **fields}

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _ending(self) -> list[Json]:
        """The events that come just before the item is done."""


class _ItemWithPart(Item):
    """An item whose text is in its one content part. It is announced without the part."""

    def open(self) -> list[Json]:
        (added,) = super().open()
        added["item"]["content"] = []
        return [added, self._event("content_part.added", content_index=0, part=self._part())]

    def _part_done(self) -> Json:
        return self._event("content_part.done", content_index=0, part=self._part())

    @abstractmethod
    def _part(self) -> Json: ...


class Message(_ItemWithPart):
    id_prefix = "msg"

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def _delta(self, text: str) -> Json:
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=[])

    def _ending(self) -> list[Json]:
        return [self._event("output_text.done", content_index=0, text=self.text, logprobs=[]), self._part_done()]


class Reasoning(_ItemWithPart):
    id_prefix = "rs"

    def __init__(self, index: int, packed: bool) -> None:
        """With `packed`, it ends with "encrypted_content", which is all that some clients send back."""
        super().__init__(index)
        self._packed = packed

    def _fields(self) -> Json:
        fields: Json = {"type": "reasoning", "summary": [], "content": [self._part()]}
        if self._packed and self.status != "in_progress":
            fields["encrypted_content"] = pack_thought(self.text)
        return fields

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _delta(self, text: str) -> Json:
        return self._event("reasoning_text.delta", content_index=0, delta=text)

    def _ending(self) -> list[Json]:
        return [self._event("reasoning_text.done", content_index=0, text=self.text), self._part_done()]


class _Call(Item):
    def __init__(self, index: int, call_id: str, name: str, namespace: str | None) -> None:
        super().__init__(index)
        self._names = {"call_id": call_id, "name": name} | ({"namespace": namespace} if namespace else {})


class FunctionCall(_Call):
    id_prefix = "fc"

    def _fields(self) -> Json:
        return {"type": "function_call", **self._names, "arguments": self.text}

    def _delta(self, text: str) -> Json:
        return self._event("function_call_arguments.delta", delta=text)

    def _ending(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._names["name"], arguments=self.text)]


class CustomCall(_Call):
    """The model writes a function's arguments, and the caller gets the one string among them."""

    id_prefix = "ctc"
    _arguments = ""

    def extend(self, text: str) -> list[Json]:
        self._arguments += text
        written = self._input_so_far() or ""
        return super().extend(written[len(self.text) :] if written.startswith(self.text) else "")

    def close(self, complete: bool) -> list[Json]:
        # If the model wrote other arguments, the tool gets them as they are, and can tell it what is wrong.
        has_no_input = complete and not self.text and self._input_so_far() is None
        return [*super().extend(self._arguments if has_no_input else ""), *super().close(complete)]

    def _input_so_far(self) -> str | None:
        try:
            arguments = from_json(self._arguments, allow_partial="trailing-strings")
        except ValueError:
            return None
        written = arguments.get(CUSTOM_INPUT) if isinstance(arguments, dict) else None
        return written if isinstance(written, str) else None

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": self.text}

    def _delta(self, text: str) -> Json:
        return self._event("custom_tool_call_input.delta", delta=text)

    def _ending(self) -> list[Json]:
        return [self._event("custom_tool_call_input.done", input=self.text)]
