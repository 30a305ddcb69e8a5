"""Every failure, in Anthropic's shape."""

from foredraft.cluster.http.errors import Failure
from foredraft.cluster.http.events import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(failure: Failure) -> Json:
    """The body of a response, and also the event that ends a stream."""
    kind = _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}
