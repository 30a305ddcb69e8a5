"""The blocking client and its asyncio twin."""

import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from types import ModuleType
from typing import Any, Self, Unpack

import grpc

from foredraft.client.errors import AuthenticationError, typed_errors
from foredraft.client.reply import Reply
from foredraft.client.request import Input, Messages, Options, generate_request, tokenize_request
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub

DEFAULT_ADDRESS = "127.0.0.1:9000"


class _Connection:
    _grpc: ModuleType  # `grpc` or `grpc.aio`.

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        """`api_key` defaults to $FOREDRAFT_API_KEY. `timeout` is in seconds, for each whole call.

        `credentials` are for a server behind a proxy that speaks TLS.
        """
        key = os.environ.get("FOREDRAFT_API_KEY", "").strip() if api_key is None else api_key
        if not (key.isascii() and key.isprintable()):  # Else gRPC would quote it in an error.
            raise AuthenticationError("the API key must be printable ASCII", grpc.StatusCode.UNAUTHENTICATED)
        local = address.startswith(("127.", "localhost:", "[::1]:"))
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", int(not local))]
        self.address = address
        self._call = {"timeout": timeout, "metadata": (("authorization", f"Bearer {key}"),) if key else ()}
        if credentials is None:
            self._channel = self._grpc.insecure_channel(address, options)
        else:
            self._channel = self._grpc.secure_channel(address, credentials, options)
        self._stub = DecoderStub(self._channel)


class Client(_Connection):
    """Safe to share between threads."""

    _grpc = grpc

    def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        with typed_errors(self.address):
            return Reply.from_message(self._stub.Generate(generate_request(input, options), **self._call))

    def stream(self, input: Input, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        """The request is sent when iteration starts. Closing the generator cancels it."""
        call = self._stub.GenerateStream(generate_request(input, options), **self._call)
        try:
            with typed_errors(self.address):
                for message in call:
                    yield Reply.from_message(message)
        finally:
            call.cancel()

    def tokenize(self, input: str | Messages, *, tools: Iterable[Mapping[str, Any]] = ()) -> list[int]:
        with typed_errors(self.address):
            return list(self._stub.Tokenize(tokenize_request(input, tools), **self._call).token_ids)

    def info(self) -> pb.GetModelInfoResponse:
        with typed_errors(self.address):
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """Make it on the event loop that will use it. Cancelling a task cancels its request."""

    _grpc = grpc.aio

    async def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        with typed_errors(self.address):
            return Reply.from_message(await self._stub.Generate(generate_request(input, options), **self._call))

    async def stream(self, input: Input, **options: Unpack[Options]) -> AsyncGenerator[Reply, None]:
        """The request is sent when iteration starts. Closing the generator cancels it."""
        call = self._stub.GenerateStream(generate_request(input, options), **self._call)
        try:
            with typed_errors(self.address):
                async for message in call:
                    yield Reply.from_message(message)
        finally:
            call.cancel()

    async def tokenize(self, input: str | Messages, *, tools: Iterable[Mapping[str, Any]] = ()) -> list[int]:
        with typed_errors(self.address):
            return list((await self._stub.Tokenize(tokenize_request(input, tools), **self._call)).token_ids)

    async def info(self) -> pb.GetModelInfoResponse:
        with typed_errors(self.address):
            return await self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
