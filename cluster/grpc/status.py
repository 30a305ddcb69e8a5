"""How a failure becomes a gRPC status under Serve, whose context has no `abort`."""

import contextlib
import logging
from collections.abc import Iterator

from grpc import StatusCode
from ray.serve.exceptions import gRPCStatusError
from ray.serve.grpc_util import RayServegRPCContext

from foredraft.cluster.api.resumption import ChangedModelError
from foredraft.decoding.errors import (
    ForedraftError,
    InvalidRequestError,
    OverloadedError,
    SlowCallerError,
    UnavailableError,
)

logger = logging.getLogger(__name__)

_CODES = {
    InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    SlowCallerError: StatusCode.DEADLINE_EXCEEDED,
    UnavailableError: StatusCode.UNAVAILABLE,
    ChangedModelError: StatusCode.FAILED_PRECONDITION,
}
# Serve reports a lost replica as INTERNAL too. This is how a client tells the failures that another call would repeat.
_OUR_FAILURE = "the request failed: "


class Abort(Exception):
    """Ends the call. Only the code and the details that were set on its context reach the client."""


def code_of(error: ForedraftError) -> StatusCode:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), StatusCode.INTERNAL)


def abort(context: RayServegRPCContext, code: StatusCode, details: str) -> Abort:
    """Set the call's status, and return the exception that the caller must raise to end it."""
    context.set_code(code)
    context.set_details(_OUR_FAILURE + details if code is StatusCode.INTERNAL else details)
    return Abort(code.name)


@contextlib.contextmanager
def reporting_errors(context: RayServegRPCContext) -> Iterator[None]:
    """Turn each exception into its status. Left to itself, Serve would send the client INTERNAL and a traceback."""
    try:
        yield
    except ForedraftError as error:
        raise abort(context, code_of(error), str(error)) from None
    except Exception:
        logger.exception("a gRPC call failed")
        raise abort(context, StatusCode.INTERNAL, "the server's log says why") from None


def keep_aborts_out_of_the_log() -> None:
    """Filter Serve's log, where its replica and its proxy would each write a traceback for every bad request."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, Abort | gRPCStatusError)

    logging.getLogger("ray.serve").addFilter(is_worth_logging)
