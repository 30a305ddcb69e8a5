"""What a call can raise. Each message is one line that names the cause."""

from typing import Any

import grpc


class ClientError(Exception):
    """A call failed. `code` is its gRPC status, and `reason` the server's word for it, if it gave one."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT, reason: str | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason


class InvalidRequestError(ClientError):
    """The request is wrong or past a limit, and would fail again."""


class AuthenticationError(ClientError):
    """The API key is missing or wrong."""


class OverloadedError(ClientError):
    """The server's queue is full; the request may succeed later."""


class UnavailableError(ClientError):
    """The server cannot be reached, is stopping, or lost the replica, and calling again did not help."""


class ChangedModelError(ClientError):
    """The server has another model than the one that began a broken stream, or another tokenizer than a receipt."""


class DeadlineError(ClientError):
    """The client's timeout passed."""


class ServerError(ClientError):
    """The server could not finish the request."""


class ReceiptError(ClientError):
    """A receipt's file cannot be written or read."""


_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
    grpc.StatusCode.FAILED_PRECONDITION: ChangedModelError,
    # The rest come from what stands between the client and a replica.
    grpc.StatusCode.INTERNAL: UnavailableError,  # Serve's proxy lost the replica, or a gateway reset the stream.
    grpc.StatusCode.UNKNOWN: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,  # The proxy is stopping.
    grpc.StatusCode.NOT_FOUND: UnavailableError,  # A new proxy has no routes yet.
}
_SERVERS_OWN_FAILURE = "the request failed: "
_TLS_CAUSES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted, or has expired",
    "Hostname Verification": "its certificate is for another name",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "Socket closed": "it hung up; if it speaks TLS, put tls:// before its address",
}
_NO_CONNECTION = ("failed to connect", "errors resolving", "DNS resolution failed")


def typed_error(failure: grpc.RpcError, address: str) -> ClientError:
    code, details = failure.code(), (failure.details() or failure.code().name).partition("\n")[0]
    kind = ServerError if details.startswith(_SERVERS_OWN_FAILURE) else _ERRORS.get(code, ServerError)
    if kind is OverloadedError and "larger than max" in details:  # gRPC's own refusal, which a retry cannot cure.
        kind = InvalidRequestError
    if kind is UnavailableError:
        refused = details.startswith(_NO_CONNECTION)
        details = (
            f"cannot connect to {address}{_why_not(details)}" if refused else f"{address} is unavailable: {details}"
        )
    trailers: Any = failure.trailing_metadata() or ()
    return kind(details, code, dict(tuple(trailers)).get("error-reason"))


def _why_not(details: str) -> str:
    """What gRPC's own words say of TLS, as the end of a sentence."""
    return next((f": {cause}" for words, cause in _TLS_CAUSES.items() if words in details), "")


def is_from_no_server(failure: grpc.RpcError) -> bool:
    """Whether the failure leaves it open that there is a Foredraft at the address at all."""
    unanswered = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.DEADLINE_EXCEEDED)
    return failure.code() in unanswered or (failure.details() or "").startswith(_NO_CONNECTION)
