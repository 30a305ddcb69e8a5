"""The error of a wrong command line, and how it names a flag."""

from foredraft.decoding.errors import ForedraftError


class UsageError(ForedraftError):
    """The flags alone show that the command cannot run. Its exit status is 2, as when they do not parse."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
