"""OpenAI's routes for chat completions, completions and models."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from foredraft.cluster.api.checks import check_model
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Service
from foredraft.cluster.http.completions.bodies import ChatBody, CompletionBody, GenerationBody
from foredraft.cluster.http.completions.choices import ChatChoice, TextChoice
from foredraft.cluster.http.completions.completion import Completion
from foredraft.cluster.http.completions.queries import chat_query, completion_query
from foredraft.cluster.http.events import Json, event_stream
from foredraft.cluster.http.large_json import LargeJsonResponse
from foredraft.cluster.http.receipts import Receipts
from foredraft.cluster.http.transport import CancellableResponse, read_body


def router(service: Service) -> APIRouter:
    started = int(time.time())

    v1 = APIRouter(prefix="/v1")

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body, query = await read_without_blocking(_read_chat, raw := await read_body(request))
        receipts = Receipts(service, request, raw, query)
        return _answer(service, body, query, receipts, lambda: ChatChoice(body.stream_tool_calls))

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        body, query = await read_without_blocking(_read_completion, raw := await read_body(request))
        receipts = Receipts(service, request, raw, query)
        return _answer(service, body, query, receipts, lambda: TextChoice(service.tokenizer, body.logprobs is not None))

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [_model(service, started)]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, service.config)
        return JSONResponse(_model(service, started))

    return v1


def _read_chat(raw: bytes) -> tuple[ChatBody, Query]:
    body = ChatBody.parse(raw)
    return body, chat_query(body)


def _read_completion(raw: bytes) -> tuple[CompletionBody, Query]:
    body = CompletionBody.parse(raw)
    return body, completion_query(body)


def _answer(
    service: Service,
    body: GenerationBody,
    query: Query,
    receipts: Receipts,
    new_choice: Callable[[], ChatChoice | TextChoice],
) -> Response:
    """Answer a query whole or as a stream. If the client hangs up, its requests are cancelled."""

    @asynccontextmanager
    async def respond() -> AsyncIterator[StreamingResponse]:
        async with service.open(query) as reply:
            completion = Completion(reply, service.config.model_name, new_choice, receipts)
            if body.stream:
                async with aclosing(completion.events(body.stream_options)) as events:
                    yield event_stream(events)
            else:
                yield LargeJsonResponse(await completion.whole())

    return CancellableResponse(respond())


def _model(service: Service, started: int) -> Json:
    return {
        "id": service.config.model_name,
        "object": "model",
        "created": started,
        "owned_by": "foredraft",
        "max_model_len": service.engine.info.context_length,
    }
