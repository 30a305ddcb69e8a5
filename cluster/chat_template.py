"""The operator's chat template, from a file or as text, checked before any model loads."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from foredraft.cluster.setting_errors import SettingError
from foredraft.cluster.text_files import read_text
from foredraft.decoding.errors import ForedraftError

_SETTING = "chat_template"


class _GenerationTag(Extension):
    """transformers' `{% generation %}`, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def read_template(given: str) -> str:
    """The text of a template that compiles. `given` is that text already, or else the name of a file."""
    text, source = (given, "is a text that") if _has_jinja(given) else (_read_file(given), f"is {given!r}, which")
    try:
        Environment(extensions=[loopcontrols, _GenerationTag]).compile(text)  # Nothing of it is run.
    except TemplateSyntaxError as error:
        raise SettingError(_SETTING, f"{source} does not compile, at line {error.lineno}: {error.message}") from None
    return text


def _read_file(name: str) -> str:
    """A file's Jinja, or the template within a JSON file such as tokenizer_config.json."""
    try:
        text: object = read_text(Path(os.path.expanduser(name)))  # noqa: PTH111
    except ForedraftError as error:
        host = socket.gethostname()  # A Serve config is read on whichever node Ray picks.
        raise SettingError(_SETTING, f"is neither Jinja nor a file of it: {error} (on {host})") from None
    with suppress(ValueError):
        if isinstance(settings := json.loads(str(text)), dict):
            text = settings.get("chat_template")
    if not (isinstance(text, str) and _has_jinja(text)):
        raise SettingError(_SETTING, f"is {name!r}, which holds no single Jinja template")
    return text


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
