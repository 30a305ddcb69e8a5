import copy
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest
from fastapi.testclient import TestClient

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.http.app import build_app
from foredraft.text.tokenizer import Tokenizer
from support import tiny
from support.scripted_engine import scripted_service


def tokenizer_with(template, thinks):
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.chat_template = template
    if thinks:
        pretrained.add_tokens(["<think>", "</think>"])
    return Tokenizer("tiny", pretrained, {}, {})


@pytest.fixture
def front():
    """Starts the app in this process over a scripted engine, with a plain client and the official one."""
    with ExitStack() as stack:

        def start(
            script="the small model",
            sizes=(3,),
            template=tiny.CHAT_TEMPLATE,
            key=None,
            tokenizer=None,
            thinks=False,
            **settings,
        ):
            service = scripted_service(tokenizer or tokenizer_with(template, thinks), script, sizes, 2048, **settings)
            app = build_app(service, ApiKey(key))
            http = stack.enter_context(TestClient(app))
            client = openai.OpenAI(api_key="sesame", base_url="http://testserver/v1", http_client=http, max_retries=0)
            return SimpleNamespace(
                app=app, http=http, client=client, engine=service.engine, tokenizer=service.tokenizer
            )

        yield start
