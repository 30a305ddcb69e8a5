"""How a failure becomes a gRPC status under Serve, whose context has no `abort`."""

import contextlib
import logging
from collections.abc import Iterator

from grpc import StatusCode
from grpc.aio import ServicerContext
from ray.serve.exceptions import gRPCStatusError
from ray.serve.grpc_util import RayServegRPCContext

from foredraft.cluster.api.checks import UnknownModelError
from foredraft.cluster.api.resumption import ChangedModelError
from foredraft.decoding.errors import (
    ContextLengthError,
    ForedraftError,
    InvalidRequestError,
    OverloadedError,
    RateLimitError,
    SlowCallerError,
    UnavailableError,
)

logger = logging.getLogger(__name__)

REASON_KEY = "error-reason"  # Of the trailing metadata.
# The first that fits gives the code and the reason.
_STATUSES = {
    ContextLengthError: (StatusCode.INVALID_ARGUMENT, "context_length_exceeded"),
    UnknownModelError: (StatusCode.INVALID_ARGUMENT, "model_not_found"),
    InvalidRequestError: (StatusCode.INVALID_ARGUMENT, "invalid_request"),
    RateLimitError: (StatusCode.RESOURCE_EXHAUSTED, "rate_limit_exceeded"),
    OverloadedError: (StatusCode.RESOURCE_EXHAUSTED, "overloaded"),
    SlowCallerError: (StatusCode.DEADLINE_EXCEEDED, "slow_caller"),
    UnavailableError: (StatusCode.UNAVAILABLE, "unavailable"),
    ChangedModelError: (StatusCode.FAILED_PRECONDITION, "changed_model"),
    Exception: (StatusCode.INTERNAL, "generation_failed"),
}
# Of a failed call, Serve brings only the code and the details to its proxy. So the reason follows those after this.
_BEFORE_REASON = f"\n{REASON_KEY}: "
# Serve reports a lost replica as INTERNAL too. This is how a client tells the failures that another call would repeat.
_OUR_FAILURE = "the request failed: "


class Abort(Exception):
    """Ends the call. Only the code and the details that were set on its context reach the client."""


def status_of(error: Exception) -> tuple[StatusCode, str]:
    """The error's code, and its reason."""
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def abort(context: RayServegRPCContext, code: StatusCode, reason: str, details: str) -> Abort:
    """Set the call's status, and return the exception that the caller must raise to end it."""
    context.set_code(code)
    context.set_details((_OUR_FAILURE if code is StatusCode.INTERNAL else "") + details + _BEFORE_REASON + reason)
    return Abort(code.name)


def move_reason_to_trailer(context: ServicerContext) -> None:
    """Take the reason out of the details, into the trailing metadata. The proxy does so after each call."""
    details, found, reason = (context.details() or "").rpartition(_BEFORE_REASON)
    if found:
        context.set_details(details)
        context.set_trailing_metadata((*(context.trailing_metadata() or ()), (REASON_KEY, reason)))


@contextlib.contextmanager
def reporting_errors(context: RayServegRPCContext) -> Iterator[None]:
    """Turn each exception into its status. Left to itself, Serve would send the client INTERNAL and a traceback."""
    try:
        yield
    except ForedraftError as error:
        raise abort(context, *status_of(error), str(error)) from None
    except Exception as error:
        logger.exception("a gRPC call failed")
        raise abort(context, *status_of(error), "the server's log says why") from None


def keep_aborts_out_of_the_log() -> None:
    """Filter Serve's log, where its replica and its proxy would each write a traceback for every bad request."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, Abort | gRPCStatusError)

    logging.getLogger("ray.serve").addFilter(is_worth_logging)
