"""The routes under /v1/messages."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_model
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Reply, Service
from foredraft.cluster.http.answering import answer
from foredraft.cluster.http.anthropic.bodies import CountTokensBody, MessagesBody
from foredraft.cluster.http.anthropic.queries import counted_chat, messages_query
from foredraft.cluster.http.anthropic.writer import MessageWriter
from foredraft.cluster.http.own_fields import provenance
from foredraft.cluster.http.receipts import Receipts
from foredraft.cluster.http.transport import CancellableResponse, read_body, while_connected


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages")

    @routes.post("")
    async def messages(request: Request) -> Response:
        body, query = await read_without_blocking(_read_query, raw := await read_body(request))
        receipts = Receipts(service, request, raw, query)

        def new_writer(reply: Reply) -> MessageWriter:
            header = {"model": service.config.model_name} | provenance(reply)
            return MessageWriter(body, reply.prompt_tokens, header)

        return CancellableResponse(answer(service, query, receipts, new_writer, stream=body.stream))

    @routes.post("/count_tokens")
    async def count_tokens(request: Request) -> Response:
        model, chat = await read_without_blocking(_read_chat, await read_body(request))
        check_model(model, service.config)
        tokens = await while_connected(request.receive, service.tokenize(chat))
        return JSONResponse({"input_tokens": len(tokens)})

    return routes


def _read_query(raw: bytes) -> tuple[MessagesBody, Query]:
    body = MessagesBody.parse(raw)
    return body, messages_query(body)


def _read_chat(raw: bytes) -> tuple[str | None, Chat]:
    body = CountTokensBody.parse(raw)
    return body.model, counted_chat(body)
