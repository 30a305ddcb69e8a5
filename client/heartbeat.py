"""Noticing a server's host that has vanished without closing its sockets.

A client that only waits for a reply sends nothing, so TCP never learns of it. gRPC's keepalive pings would do, but Ray
Serve's proxy hangs up on pings that are under 5 minutes apart. So while any call is open, the client makes a health
check now and then. The answer does not matter: gRPC has Linux break a connection whose bytes go unacknowledged.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

HEALTH_CHECK = "/grpc.health.v1.Health/Check"
BEAT_SECONDS = 5.0


class Heartbeat:
    """Makes the health checks for all the calls of a client. Its thread ends when it finds none open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a stream on a thread that holds it.
        self._open_calls = 0
        self._beating = False

    @contextmanager
    def during_call(self, beat: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._open_calls += 1
            if not self._beating:
                self._beating = True
                threading.Thread(target=self._run, args=(beat,), name="foredraft-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._open_calls -= 1

    def _run(self, beat: Callable[[], None]) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            with self._lock:
                if not self._open_calls:
                    self._beating = False
                    return
            beat()
