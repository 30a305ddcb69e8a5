"""A failure within a stream of /v1/responses. Before the stream, it has the shape of OpenAI's other routes."""

from foredraft.cluster.http.errors import Failure
from foredraft.cluster.http.events import Json
from foredraft.decoding.errors import ContextLengthError, ForedraftError


def error_event(failure: Failure) -> Json:
    """The event, less its number. The reference has its fields at the top, but clients raise only at "error"."""
    details = {"code": failure.code, "message": failure.message, "param": failure.param}
    return {"type": "error", **details, **failure.body}


def response_error(error: ForedraftError) -> Json:
    """The "error" of a response that has failed. Codex acts on its code."""
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else "server_error"
    return {"code": code, "message": str(error)}
