"""What a call can raise. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator

import grpc


class ClientError(Exception):
    """A call failed. `code` is its gRPC status."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class InvalidRequestError(ClientError):
    """The request is wrong or past a limit, and would fail again."""


class AuthenticationError(ClientError):
    """The API key is missing or wrong."""


class OverloadedError(ClientError):
    """The server's queue is full; the request may succeed later."""


class UnavailableError(ClientError):
    """The server cannot be reached, is stopping, or could not restart its target."""


class DeadlineError(ClientError):
    """The client's timeout passed."""


class ServerError(ClientError):
    """The server could not finish the request."""


_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}


@contextlib.contextmanager
def typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or error.code().name
        kind = _ERRORS.get(code, ServerError)
        if kind is OverloadedError and "larger than max" in details:  # gRPC's own refusal, which a retry cannot cure.
            kind = InvalidRequestError
        if kind is UnavailableError:
            refused = details.startswith("failed to connect")
            details = f"cannot connect to {address}" if refused else f"{address} is unavailable: {details}"
        raise kind(details, code) from None
