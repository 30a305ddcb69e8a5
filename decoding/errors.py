"""The failures that a user is told about. Each message is one line that names the cause."""

_KEPT_AT_EACH_END = 500  # Characters of a message that is too long. The cause comes first, and the cure last.


class ForedraftError(Exception):
    """Shown as its message alone, with no traceback."""


class StartupError(ForedraftError):
    """The server cannot start as configured."""

    def __str__(self) -> str:
        """One short line, though the message may quote a damaged file, with any length and any characters."""
        message = super().__str__()
        if len(message) > 3 * _KEPT_AT_EACH_END:
            message = f"{message[:_KEPT_AT_EACH_END]} [...] {message[-_KEPT_AT_EACH_END:]}"
        return "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)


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
