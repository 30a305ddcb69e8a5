"""The route /v1/responses."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Reply, Service
from foredraft.cluster.http.answering import answer
from foredraft.cluster.http.events import event_stream
from foredraft.cluster.http.own_fields import provenance
from foredraft.cluster.http.receipts import Receipts
from foredraft.cluster.http.responses.bodies import ResponsesBody
from foredraft.cluster.http.responses.queries import responses_query
from foredraft.cluster.http.responses.tools import OfferedTool, offered_tools
from foredraft.cluster.http.responses.writer import ResponseWriter
from foredraft.cluster.http.transport import CancellableResponse, read_body
from foredraft.decoding.errors import ContextLengthError


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")

    @routes.post("")
    async def responses(request: Request) -> Response:
        body, tools, query = await read_without_blocking(_read, raw := await read_body(request))
        return CancellableResponse(_respond(service, body, tools, query, Receipts(service, request, raw, query)))

    @routes.api_route("/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_responses() -> Response:
        raise HTTPException(404, "this server stores no responses, and has only POST /v1/responses")

    return routes


def _read(raw: bytes) -> tuple[ResponsesBody, list[OfferedTool], Query]:
    body = ResponsesBody.parse(raw)
    tools = offered_tools(body)
    return body, tools, responses_query(body, tools)


@asynccontextmanager
async def _respond(
    service: Service, body: ResponsesBody, tools: list[OfferedTool], query: Query, receipts: Receipts
) -> AsyncIterator[StreamingResponse]:
    header = {"model": service.config.model_name}

    def new_writer(reply: Reply) -> ResponseWriter:
        return ResponseWriter(body, tools, header | provenance(reply))

    async with AsyncExitStack() as stack:
        try:
            response = await stack.enter_async_context(answer(service, query, receipts, new_writer, stream=body.stream))
        except ContextLengthError as error:
            if not body.stream:
                raise
            # As OpenAI does. Codex knows an overflow only as a stream that fails.
            response = event_stream(_failed_stream(ResponseWriter(body, tools, header), error))
        yield response


async def _failed_stream(writer: ResponseWriter, error: ContextLengthError) -> AsyncIterator[str]:
    yield writer.encode(writer.begin() + writer.fail(error))
