"""What an audit concludes."""

from enum import IntEnum


class Verdict(IntEnum):
    """Each is also the command's exit status. 1 is an error, and 2 a wrong command line."""

    CONSISTENT = 0
    INCONSISTENT = 3
    INCONCLUSIVE = 4
