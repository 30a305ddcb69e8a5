"""The blocking client and its asyncio twin."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Self, Unpack

import grpc

from foredraft.client.errors import AuthenticationError, InvalidRequestError
from foredraft.client.findings import Findings, read_findings
from foredraft.client.heartbeat import BEAT_SECONDS, HEALTH_CHECK, Heartbeat
from foredraft.client.receipts import complete
from foredraft.client.recovery import Attempts, Bookmark, Peer
from foredraft.client.reply import Reply, read_reply
from foredraft.client.request import Input, Messages, Options, generate_request, tokenize_request
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub

DEFAULT_ADDRESS = "127.0.0.1:9000"
DEFAULT_RETRY_SECONDS = 300.0  # A replica's successor has to load its models.

_TLS_PREFIX = "tls://"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 5_000),
    # With keepalive on, its timeout also bounds how long sent bytes may go unacknowledged: see heartbeat.py.
    ("grpc.keepalive_time_ms", 310_000),
    ("grpc.keepalive_timeout_ms", 20_000),
)


class _Connection:
    _grpc: ModuleType  # `grpc` or `grpc.aio`.

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        credentials: grpc.ChannelCredentials | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Make a client of the server at HOST:PORT. It connects at its first call.

        `api_key` defaults to $FOREDRAFT_API_KEY. `timeout` is in seconds, for each whole call.

        A call that loses its replica is made again, and a stream goes on where it broke off. After `retry_seconds`
        with no answer the client gives up; at 0 it never calls twice.

        An address that begins with tls:// speaks TLS. It trusts `ca_file`, or $SSL_CERT_FILE, or else the public
        authorities. `credentials` are for any other kind of secure channel.
        """
        key = os.environ.get("FOREDRAFT_API_KEY", "").strip() if api_key is None else api_key
        if not (key.isascii() and key.isprintable()):  # Else gRPC would quote it in an error.
            raise AuthenticationError("the API key must be printable ASCII", grpc.StatusCode.UNAUTHENTICATED)
        target = address.removeprefix(_TLS_PREFIX)
        if target != address:
            credentials = credentials or _trusting(ca_file or os.environ.get("SSL_CERT_FILE"))
        elif ca_file:
            raise InvalidRequestError(f"ca_file needs an address that begins with {_TLS_PREFIX}")
        local = target.startswith(("127.", "localhost:", "[::1]:"))
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not local))]
        self.address = address
        self._peer = Peer(address, timeout, retry_seconds)
        self._authorization = (("authorization", f"Bearer {key}"),) if key else ()
        if credentials is None:
            self._channel = self._grpc.insecure_channel(target, options)
        else:
            self._channel = self._grpc.secure_channel(target, credentials, options)
        self._stub = DecoderStub(self._channel)
        self._check_health = self._channel.unary_unary(HEALTH_CHECK)
        self._heartbeat = Heartbeat()

    def _metadata(self, session_id: str | None) -> tuple[tuple[str, str], ...]:
        if not session_id:
            return self._authorization
        if not (
            isinstance(session_id, str) and session_id.isascii() and session_id.isprintable() and len(session_id) <= 256
        ):
            raise InvalidRequestError("session_id must be at most 256 characters of printable ASCII")
        return (*self._authorization, ("session-id", session_id))  # Envoy Gateway refuses a key with an underscore.


class Client(_Connection):
    """The blocking client. Threads may share one."""

    _grpc = grpc

    def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        request = generate_request(input, options)
        return _whole_reply(request, self._call(self._stub.Generate, request, options.get("session_id")))

    def stream(self, input: Input, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        """Yields the reply as it grows. The request is sent when iteration starts, and closing this cancels it."""
        bookmark, metadata = Bookmark(generate_request(input, options)), self._metadata(options.get("session_id"))
        attempts = Attempts(self._peer)
        while True:
            call = self._stub.GenerateStream(bookmark.next_request(), timeout=attempts.timeout, metadata=metadata)
            try:
                with self._watching_host():
                    for message in call:
                        attempts.answered()
                        bookmark.advance(message)
                        yield read_reply(message)
                return
            except grpc.RpcError as failure:
                if bookmark.finished:
                    return
                time.sleep(attempts.pause_after(failure))
            finally:
                call.cancel()

    def tokenize(self, input: str | Messages, *, tools: Iterable[Mapping[str, Any]] = (), **options: Any) -> list[int]:
        """The token ids that `generate` would use. `options` are those of its options that concern a chat."""
        request = tokenize_request(input, {"tools": tools, **options})
        return list(self._call(self._stub.Tokenize, request).token_ids)

    def audit(
        self,
        receipt: pb.Receipt,
        *,
        tolerance: float | None = None,
        cache_salt: str = "",
        trusted_keys: Iterable[bytes] = (),
    ) -> Findings:
        """Has the server's target replay the receipt, which may be from any server."""
        request = pb.AuditRequest(
            receipt=receipt, tolerance=tolerance, cache_salt=cache_salt, trusted_keys=trusted_keys
        )
        return read_findings(self._call(self._stub.Audit, request))

    def info(self) -> pb.GetModelInfoResponse:
        return self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest())

    def close(self) -> None:
        self._peer.closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Callable[..., Any], request: object, session_id: str | None = None) -> Any:
        attempts, metadata = Attempts(self._peer), self._metadata(session_id)
        while True:
            try:
                with self._watching_host():
                    response = method(request, timeout=attempts.timeout, metadata=metadata)
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))
            else:
                attempts.answered()
                return response

    def _watching_host(self) -> AbstractContextManager[None]:
        def beat() -> None:
            with suppress(grpc.RpcError, ValueError):  # The second, if the channel is closed.
                self._check_health(b"", timeout=BEAT_SECONDS)

        return self._heartbeat.during_call(beat)


class AsyncClient(_Connection):
    """The asyncio client. Make it on the event loop that will use it. Cancelling a task cancels its request."""

    _grpc = grpc.aio

    async def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        request = generate_request(input, options)
        return _whole_reply(request, await self._call(self._stub.Generate, request, options.get("session_id")))

    async def stream(self, input: Input, **options: Unpack[Options]) -> AsyncGenerator[Reply, None]:
        """Yields the reply as it grows. The request is sent when iteration starts, and closing this cancels it."""
        bookmark, metadata = Bookmark(generate_request(input, options)), self._metadata(options.get("session_id"))
        attempts = Attempts(self._peer)
        while True:
            call = self._stub.GenerateStream(bookmark.next_request(), timeout=attempts.timeout, metadata=metadata)
            try:
                with self._watching_host():
                    async for message in call:
                        attempts.answered()
                        bookmark.advance(message)
                        yield read_reply(message)
                return
            except grpc.RpcError as failure:
                if bookmark.finished:
                    return
                await asyncio.sleep(attempts.pause_after(failure))
            finally:
                call.cancel()

    async def tokenize(
        self, input: str | Messages, *, tools: Iterable[Mapping[str, Any]] = (), **options: Any
    ) -> list[int]:
        """The token ids that `generate` would use. `options` are those of its options that concern a chat."""
        request = tokenize_request(input, {"tools": tools, **options})
        return list((await self._call(self._stub.Tokenize, request)).token_ids)

    async def audit(
        self,
        receipt: pb.Receipt,
        *,
        tolerance: float | None = None,
        cache_salt: str = "",
        trusted_keys: Iterable[bytes] = (),
    ) -> Findings:
        request = pb.AuditRequest(
            receipt=receipt, tolerance=tolerance, cache_salt=cache_salt, trusted_keys=trusted_keys
        )
        return read_findings(await self._call(self._stub.Audit, request))

    async def info(self) -> pb.GetModelInfoResponse:
        return await self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest())

    async def close(self) -> None:
        self._peer.closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: Callable[..., Any], request: object, session_id: str | None = None) -> Any:
        attempts, metadata = Attempts(self._peer), self._metadata(session_id)
        while True:
            try:
                with self._watching_host():
                    response = await method(request, timeout=attempts.timeout, metadata=metadata)
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))
            else:
                attempts.answered()
                return response

    def _watching_host(self) -> AbstractContextManager[None]:
        loop = asyncio.get_running_loop()

        def start_check() -> None:
            if not self._peer.closed:
                self._check_health(b"", timeout=BEAT_SECONDS)  # It runs without being awaited.

        def beat() -> None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(start_check)

        return self._heartbeat.during_call(beat)


def _trusting(ca_file: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    try:
        roots = Path(ca_file).read_text("utf-8-sig", errors="replace").encode() if ca_file else None
        return grpc.ssl_channel_credentials(roots)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {ca_file}: {error.strerror}") from None


def _whole_reply(request: pb.GenerateRequest, response: pb.GenerateResponse) -> Reply:
    for choice in (response, *response.other_choices):
        if choice.HasField("receipt"):
            complete(request, [choice], choice)
    return read_reply(response)
