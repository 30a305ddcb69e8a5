"""Making the connection between the two actors: the drafter listens on its node's address, and the target dials.

The messages are pickles, so each side first proves that it has the drafter's secret, which only travels in Ray's own
calls. All of this runs beside the loops, which are handed a connection once it can be trusted.
"""

import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from foredraft.actors.reports import Door

HANDSHAKE_SECONDS = 5
MAX_HANDSHAKES = 16  # At once. Each takes a thread, and a caller who is turned away dials again.
_UNACKNOWLEDGED_MILLISECONDS = 10_000  # After a partition, dialing anew is quicker than TCP's own back-off.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_WARN_AFTER_SECONDS = 30  # By then a drafter that has died has been replaced, and the dialing is over.
_INCARNATION = struct.Struct("<q")
_FAILURES = (OSError, EOFError, AuthenticationError, AssertionError)  # Python 3.11 asserts on a strange challenge.

logger = logging.getLogger(__name__)


def listen(host: str, on_connection: Callable[[socket.socket, int], None]) -> Door:
    """Take calls from now on. `on_connection` gets each that has proved itself, with its target's incarnation."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    door = Door(host, listener.getsockname()[1], secrets.token_bytes(32))
    handshakes = threading.Semaphore(MAX_HANDSHAKES)

    def admit(connection: socket.socket) -> None:
        with suppress(*_FAILURES):
            with _handshake(connection) as peer:
                deliver_challenge(peer, door.secret)
                answer_challenge(peer, door.secret)
                (incarnation,) = _INCARNATION.unpack(peer.recv_bytes(_INCARNATION.size))
            on_connection(connection, incarnation)
        handshakes.release()

    def accept() -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # Out of descriptors, or the caller has left.
                time.sleep(_FIRST_PAUSE_SECONDS)
                continue
            if handshakes.acquire(blocking=False):
                _in_background(admit, connection)  # So that a silent stranger keeps nobody waiting.
            else:
                connection.close()

    _in_background(accept)
    return door


class Dialer:
    """Connects one incarnation of the target to one of the drafter, as often as it is asked to."""

    def __init__(self, door: Door, incarnation: int, on_connection: Callable[[socket.socket], None]) -> None:
        self._door = door
        self._incarnation = incarnation
        self._on_connection = on_connection
        self._cancelled = threading.Event()

    def dial(self, pause: float = _FIRST_PAUSE_SECONDS) -> None:
        """After `pause`, try in the background until it works or is cancelled."""
        _in_background(self._keep_trying, pause)

    def cancel(self) -> None:
        self._cancelled.set()

    def _keep_trying(self, pause: float) -> None:
        warn_at = time.monotonic() + _WARN_AFTER_SECONDS
        while not self._cancelled.wait(pause):
            try:
                self._on_connection(self._connect())
                return
            except _FAILURES as error:
                if time.monotonic() > warn_at:
                    logger.warning("the target cannot reach the drafter at %s port %s: %r", *self._door[:2], error)
                    warn_at = float("inf")
            pause = min(2 * pause + _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)

    def _connect(self) -> socket.socket:
        host, port, secret = self._door
        connection = socket.create_connection((host, port), HANDSHAKE_SECONDS)
        with _handshake(connection) as peer:
            answer_challenge(peer, secret)
            deliver_challenge(peer, secret)
            peer.send_bytes(_INCARNATION.pack(self._incarnation))
        return connection


@contextmanager
def _handshake(connection: socket.socket) -> Iterator[Connection]:
    """The connection as `multiprocessing` wants it, with a limit on each wait. It is closed if the block fails."""
    try:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", HANDSHAKE_SECONDS, 0))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS)
        with Connection(connection.dup().detach()) as peer:
            yield peer
    except BaseException:
        connection.close()
        raise


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="dialing", daemon=True).start()
