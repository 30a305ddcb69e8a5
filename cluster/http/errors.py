"""The status and the message of every failure, and its body in OpenAI's shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foredraft.cluster.api.checks import UnknownModelError
from foredraft.cluster.api.resumption import ChangedModelError
from foredraft.decoding.errors import (
    ContextLengthError,
    FieldError,
    ForedraftError,
    InvalidRequestError,
    OverloadedError,
    RateLimitError,
    SlowCallerError,
    UnavailableError,
)

_RETRY_SOON = {"Retry-After": "1"}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, Any]:
        callers_fault = self.status < 500 and self.status != 429
        kind = "invalid_request_error" if callers_fault else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def describe(error: Exception) -> Failure:
    """The status and the message for an exception. What is unexpected gives nothing away."""
    match error:
        case UnknownModelError():
            return Failure(404, str(error), "model_not_found", "model")
        case ContextLengthError():
            return Failure(400, str(error), "context_length_exceeded")
        case FieldError():
            return Failure(400, str(error), param=error.field)
        case InvalidRequestError():
            return Failure(400, str(error))
        case ChangedModelError():
            return Failure(412, str(error), "changed_model")
        case RateLimitError():
            return Failure(429, str(error), "rate_limit_exceeded", headers=_RETRY_SOON)
        case OverloadedError():
            return Failure(429, str(error), "overloaded", headers=_RETRY_SOON)
        case SlowCallerError():
            return Failure(408, str(error), headers={"Connection": "close"})
        case UnavailableError():
            return Failure(503, str(error), "unavailable", headers=_RETRY_SOON)
        case ForedraftError():
            return Failure(500, str(error))
        case HTTPException():
            code = "invalid_api_key" if error.status_code == 401 else None
            return Failure(error.status_code, error.detail, code, headers=error.headers)
        case ClientDisconnect():
            return Failure(499, "the client has gone")  # Only the access log sees it.
    return Failure(500, "internal error; the server's log has the cause")
