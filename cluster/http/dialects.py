"""How a failure is told on each route. The proxy needs this too, for the calls that no replica answers."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi.responses import JSONResponse

from foredraft.cluster.http.anthropic import errors as anthropic_errors
from foredraft.cluster.http.errors import Failure
from foredraft.cluster.http.events import DONE, Json, event, named_event
from foredraft.cluster.http.responses import errors as responses_errors


@dataclass(frozen=True)
class Dialect:
    error_body: Callable[[Failure], Json]
    broken_stream_end: Callable[[Failure, int], str]  # Given the number of events that were sent.

    def error_response(self, failure: Failure) -> JSONResponse:
        return JSONResponse(self.error_body(failure), failure.status, failure.headers)


_COMPLETIONS = Dialect(
    error_body=lambda failure: failure.body,
    broken_stream_end=lambda failure, _: event(failure.body) + DONE,
)
_RESPONSES = Dialect(
    error_body=lambda failure: failure.body,
    broken_stream_end=lambda failure, sent: named_event(
        responses_errors.error_event(failure) | {"sequence_number": sent}
    ),
)
_MESSAGES = Dialect(
    error_body=anthropic_errors.error_body,
    broken_stream_end=lambda failure, _: named_event(anthropic_errors.error_body(failure)),
)


def dialect_of(path: str) -> Dialect:
    """`path` is below the application's prefix."""
    match path.split("/"):
        case ["", "v1", "responses", *_]:
            return _RESPONSES
        case ["", "v1", "messages", *_]:
            return _MESSAGES
    return _COMPLETIONS
