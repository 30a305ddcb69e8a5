"""What every case of every fuzzer must keep to: its time, its memory, and the form of a refusal."""

import resource
import signal
from contextlib import contextmanager

import psutil

CPU_SECONDS = 5
MEMORY_BYTES = 2**29
LONGEST_REFUSAL = 1500
# What Python raises at a slip. Their words, such as "list index out of range", name no cause.
SLIPS = (LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, MemoryError, RuntimeError, NameError)


class TooSlow(BaseException):
    """It is no `Exception`, so that the code under test cannot turn it into a refusal."""


@contextmanager
def bounded():
    """Past the time it raises `TooSlow`, and past the memory an allocation fails."""

    def stop(*_):
        raise TooSlow(f"it took more than {CPU_SECONDS} s of CPU")

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def refused(error):
    """Checks that a refusal is one short line of text, which is no slip in disguise. Returns the case's outcome."""
    told = str(error)
    assert told.isprintable() and 0 < len(told) <= LONGEST_REFUSAL, f"not one short line: {told[:LONGEST_REFUSAL]!r}"
    is_slip = isinstance(error.__cause__, SLIPS) or "failed with" in told or "allocate" in told
    # transformers reads most of a config, and it must be enough there to name the file.
    assert not is_slip or "the config of" in told or "config.json" in told, f"no cause is named: {told}"
    return "refused"
