"""Rendering a chat with its model's template."""

import datetime
import inspect
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from foredraft.decoding.errors import FieldError, InvalidRequestError, first_line
from foredraft.text.chat.history import Messages

Tools = Sequence[Mapping[str, Any]]

# transformers takes a template's variables among its own arguments, one of which would replace the template.
_RESERVED = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    *("messages", "strftime_now", "raise_exception", "pinned_date"),
} - {"documents"}

# transformers' own `strftime_now` reads the clock, and a template can be given nothing but JSON values.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, value in pinned_date %}{% set date.text = date.text.replace(directive, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]


@dataclass(frozen=True)
class Rendering:
    """How a chat is to be rendered."""

    variables: Mapping[str, Any] = field(default_factory=dict)  # JSON values, for the template to read.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    date: datetime.date | None = None  # None is today.


class ChatTemplate:
    """The template of a transformers tokenizer, with the server's variables kept from the caller."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        templates = pretrained.chat_template or ""  # Some models have several, by name.
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self.reads_date = "strftime_now" in self.source

    def render(self, messages: Messages, tools: Tools, how: Rendering) -> str:
        reserved = _RESERVED | self._pretrained.special_tokens_map.keys()
        if taken := sorted(how.variables.keys() & reserved):
            raise FieldError("chat_template_kwargs", f"{taken[0]!r} is set by the server")
        try:
            source, variables = self._pretrained.get_chat_template(tools=tools or None), dict(how.variables)
            if how.date and self.reads_date:
                source = _PINNED_CLOCK + source
                variables["pinned_date"] = [(each, how.date.strftime(each)) for each in _DIRECTIVES]
            return self._pretrained.apply_chat_template(
                [dict(message) for message in messages],
                tools=[dict(tool) for tool in tools] or None,
                add_generation_prompt=how.add_generation_prompt,
                continue_final_message=how.continue_final_message,
                tokenize=False,
                chat_template=source,
                **variables,
            )
        except Exception as error:  # A template is a program, and fails as one on messages that it does not expect.
            raise InvalidRequestError(f"the chat template refused the messages: {first_line(error):.300}") from error
