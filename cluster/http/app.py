"""The OpenAI-compatible HTTP front. docs/http.md is its reference."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException as AnyHttpException
from starlette.requests import ClientDisconnect

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.checks import check_model
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Service
from foredraft.cluster.http.bodies import ChatBody, CompletionBody, GenerationBody
from foredraft.cluster.http.choices import ChatChoice, Json, TextChoice
from foredraft.cluster.http.completion import Completion
from foredraft.cluster.http.errors import respond_to_error
from foredraft.cluster.http.events import EVENT_STREAM
from foredraft.cluster.http.large_json import LargeJsonResponse
from foredraft.cluster.http.queries import chat_query, completion_query
from foredraft.cluster.http.tools import ToolUse, tool_use
from foredraft.cluster.http.transport import CancellableResponse, read_body
from foredraft.decoding.errors import ForedraftError

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def build_app(service: Service, api_key: ApiKey) -> FastAPI:
    """The ASGI app with every route under /v1."""
    started = int(time.time())

    async def authorize(request: Request) -> None:
        if not api_key.admits(request.headers.get("authorization")):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    def read_chat(raw: bytes) -> tuple[ChatBody, ToolUse | None, Query]:
        body = ChatBody.parse(raw)
        tools = tool_use(body, service.tokenizer)
        return body, tools, chat_query(body, tools)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body, tools, query = await read_without_blocking(read_chat, await read_body(request))
        return _answer(service, body, query, lambda: ChatChoice(tools))

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_without_blocking(CompletionBody.parse, await read_body(request))
        return _answer(service, body, completion_query(body), lambda: TextChoice(service.tokenizer))

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [_model(service, started)]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, service.config)
        return JSONResponse(_model(service, started))

    app = FastAPI(openapi_url=None)  # Which also turns off the docs pages, whose scripts come from a CDN.
    app.include_router(v1)
    # Starlette raises again after the handler for `Exception`, so that only the unexpected reaches the log.
    for kind in (ForedraftError, AnyHttpException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond_to_error)
    return app


def _answer(
    service: Service, body: GenerationBody, query: Query, new_choice: Callable[[], ChatChoice | TextChoice]
) -> Response:
    """Answer a query whole or as a stream. If the client hangs up, its requests are cancelled."""

    @asynccontextmanager
    async def respond() -> AsyncIterator[StreamingResponse]:
        async with service.open(query) as reply:
            completion = Completion(reply, service.config.target, new_choice)
            if body.stream:
                async with aclosing(completion.events(body.stream_options.include_usage)) as events:
                    yield StreamingResponse(events, headers=_UNBUFFERED, media_type=EVENT_STREAM)
            else:
                yield LargeJsonResponse(await completion.whole())

    return CancellableResponse(respond())


def _model(service: Service, started: int) -> Json:
    return {
        "id": service.config.target,
        "object": "model",
        "created": started,
        "owned_by": "foredraft",
        "max_model_len": service.engine.info.context_length,
    }
