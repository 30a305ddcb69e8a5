import json
from contextlib import ExitStack
from functools import cache

import anthropic
import openai
import pytest
from fastapi.testclient import TestClient

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.http import tolerant
from foredraft.cluster.http.app import build_app
from support.formats import tokenizer_with
from support.scripted_engine import scripted_service

# It thinks and calls as Qwen3 does, and keeps every thought.
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@cache
def tokenizer():
    return tokenizer_with(TEMPLATE, added=("<think>", "</think>", "<tool_call>", "</tool_call>"))


class Front:
    """The app in this process over a scripted engine, with a plain client and the two official ones."""

    def __init__(self, stack, script, key, context_length, settings):
        self.service = scripted_service(tokenizer(), script, (3,), context_length, **settings)
        self.engine = self.service.engine
        self.app = build_app(self.service, ApiKey(key))
        self.http = stack.enter_context(TestClient(self.app, raise_server_exceptions=False))
        common = {"api_key": "sesame", "http_client": self.http, "max_retries": 0}
        self.responses = openai.OpenAI(base_url="http://testserver/v1", **common).responses
        self.messages = anthropic.Anthropic(base_url="http://testserver", **common).messages

    @property
    def request(self):
        return self.engine.requests[-1]

    @property
    def prompt(self):
        """The latest, with its special tokens."""
        return b"".join(map(tokenizer().token_bytes, self.request.prompt)).decode()

    def events(self, path, body):
        """Those of a stream, each of which must be named after its type."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        events = []
        for text in response.text.removesuffix("\n\n").split("\n\n"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events


@pytest.fixture
def front(monkeypatch):
    monkeypatch.setattr(tolerant, "ignored", tolerant.IgnoredLog())
    with ExitStack() as stack:

        def start(script="Sunny.", key=None, context_length=4096, **settings):
            return Front(stack, script, key, context_length, settings)

        yield start
