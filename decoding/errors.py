"""The failures that a user is told about. Each message is one line that names the cause."""


class ForedraftError(Exception):
    """Shown as its message alone, with no traceback."""


class StartupError(ForedraftError):
    """The server cannot start as configured."""


class InvalidRequestError(ForedraftError):
    """The request is wrong or past a limit, and would fail again."""


class FieldError(InvalidRequestError):
    """A refusal that can point at a field."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room in the context for the reply."""


class OverloadedError(ForedraftError):
    """The queue is full; the request may succeed later."""


class RateLimitError(OverloadedError):
    """The caller has reached a limit of its own."""


class SlowCallerError(ForedraftError):
    """The caller took too long to send its request, or to read its reply."""


class UnavailableError(ForedraftError):
    """The server is stopping or has no target."""


class GenerationError(ForedraftError):
    """A request that was accepted could not be finished."""


def first_line(error: BaseException) -> str:
    """The first line of another library's exception, for use in one of the messages above."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
