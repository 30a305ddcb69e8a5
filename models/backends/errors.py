"""How a back end declines a program."""


class UnsupportedError(Exception):
    """A back end cannot run this program on this machine. The message says why, and begins with 'they'."""
