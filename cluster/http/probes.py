"""The small routes that tools try before they generate, in the shapes that vLLM gave them."""

from importlib.metadata import version

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_model
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.service import Service
from foredraft.cluster.http.bodies import Body, Items
from foredraft.cluster.http.completions.bodies import ChatFields, Messages
from foredraft.cluster.http.completions.choices import spelled
from foredraft.cluster.http.completions.queries import chat_of
from foredraft.cluster.http.events import Json
from foredraft.cluster.http.large_json import EncodedArray, LargeJsonResponse
from foredraft.cluster.http.transport import read_body, while_connected
from foredraft.decoding.errors import FieldError
from foredraft.text import spelling


class TokenizeBody(ChatFields):
    """A prompt, or else a chat."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages = Field(default_factory=list)
    add_special_tokens: bool | None = None  # None is true for a prompt. A chat has those of its template.
    return_token_strs: bool = False


class DetokenizeBody(Body):
    has_token_ids = True

    model: str | None = None
    tokens: Items[int]


def router(service: Service) -> APIRouter:
    """The routes that need the API key."""
    routes = APIRouter()

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, given = await read_without_blocking(_read_tokenize, await read_body(request))
        check_model(body.model, service.config)
        tokens = await while_connected(request.receive, service.tokenize(given))
        if isinstance(given, str) and body.add_special_tokens is False:
            tokens = spelling.without_added(service.tokenizer, tokens, given)
        reply: Json = {"count": len(tokens), "max_model_len": service.engine.info.context_length, "token_strs": None}
        reply["tokens"] = await EncodedArray.of(tokens)
        if body.return_token_strs:
            reply["token_strs"] = await EncodedArray.of(spelled(service.tokenizer.token_bytes(each)) for each in tokens)
        return LargeJsonResponse(reply)

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_without_blocking(DetokenizeBody.parse, await read_body(request))
        check_model(body.model, service.config)
        return LargeJsonResponse({"prompt": await while_connected(request.receive, service.detokenize(body.tokens))})

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(service.tokenizer.settings())

    return routes


def open_router() -> APIRouter:
    """The routes that need no key. `/health` is answered by the proxy, which can speak for every replica."""
    routes = APIRouter()
    release = version("foredraft")

    @routes.get("/version")
    async def release_version() -> Response:
        return JSONResponse({"version": release})

    return routes


def _read_tokenize(raw: bytes) -> tuple[TokenizeBody, str | Chat]:
    body = TokenizeBody.parse(raw)
    if body.prompt is None:
        if not body.messages:
            raise FieldError("prompt", "it or messages must be given")
        if body.add_special_tokens:
            raise FieldError("add_special_tokens", "a chat has the special tokens of its template, and no others")
        return body, chat_of(body)
    if of_chats := sorted(body.model_fields_set & ChatFields.model_fields.keys()):
        raise FieldError(of_chats[0], "cannot go with a prompt")
    return body, body.prompt
