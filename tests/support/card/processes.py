"""A child process that can be ended together with all that it has started."""

import os
import signal
import subprocess
from contextlib import suppress

_DYING_SECONDS = 3  # A process that is stuck in the card's driver may never end.


def start(command, log, **environment):
    """Its output is added to the file `log`. `environment` gives the variables that are not set already."""
    with log.open("a") as file:
        settings = {"stdout": file, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, env=environment | dict(os.environ), start_new_session=True, **settings)


def end(*processes):
    """Also for one that has ended, whose children may still hold the card."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(_DYING_SECONDS)
