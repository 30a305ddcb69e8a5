"""A loop's end of the connection between the two actors. `dialing.py` makes the connection.

Each message is a whole state, so only the newest counts on either side: one that waits to be sent is replaced by the
next, and of those that have come only the last is unpickled. So a stalled peer costs a step a millisecond at most,
and what it makes pile up is bounded by two messages and the socket's buffers.
"""

import pickle
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

_LENGTH = struct.Struct("<Q")  # Before each message.
_READ_BYTES = 64 * 1024
_MIN_RTT = struct.Struct("=148xI")  # Linux's `struct tcp_info` as far as `tcpi_min_rtt`, which is in microseconds.
_STALL_MILLISECONDS = 1  # In mid-message, it goes on for as long as the peer keeps up within this time.


class Link:
    """Sends and receives without blocking. With no connection, it keeps the newest message for the next one.

    Only the loop's thread may use it.
    """

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._on_loss: Callable[[], None] = lambda: None
        self._received = bytearray()  # The start of a message.
        self._sending = memoryview(b"")  # The rest of a message.
        self._waiting: Any = None  # The newest, if it has not begun.

    def attach(self, connection: socket.socket, on_loss: Callable[[], None] = lambda: None) -> None:
        """Use this connection, in place of any other. `on_loss` is called if it breaks."""
        self.close()
        connection.setblocking(False)
        self._socket, self._on_loss = connection, on_loss
        self.flush()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._received, self._sending = None, bytearray(), memoryview(b"")

    def send(self, message: object) -> None:
        self._waiting = message
        self.flush()

    def flush(self) -> None:
        """Send as much as the peer takes now."""
        while self._socket and (self._sending or self._waiting is not None):
            if not self._sending:
                payload, self._waiting = pickle.dumps(self._waiting, pickle.HIGHEST_PROTOCOL), None
                self._sending = memoryview(_LENGTH.pack(len(payload)) + payload)
            try:
                self._sending = self._sending[self._socket.send(self._sending) :]
            except BlockingIOError:
                return
            except OSError:
                self._lose()
            if self._sending and not self._becomes(select.POLLOUT):
                return

    def receive(self) -> Any:
        """The newest message that has come whole since the last call, or None."""
        newest = None
        while self._socket:
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self._lose()
                break
            self._received += data
            newest = self._take_whole_messages() or newest
            if not (self._becomes(select.POLLIN) if self._received else len(data) == _READ_BYTES):
                break
        return pickle.loads(newest) if newest else None

    def round_trip_seconds(self) -> float:
        """The least time that the network has lately taken to the peer and back, or 0 if that is not known.

        TCP's mean would include the time for which a busy peer holds its acknowledgements back.
        """
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size) if self._socket else b""
        # A sandbox such as gVisor fills in less of the structure.
        return _MIN_RTT.unpack(info)[0] / 1e6 if len(info) == _MIN_RTT.size else 0.0

    def watch(self, poller: select.poll) -> None:
        """Have `poller` wake when there is something to receive, or room for what is left to send."""
        if self._socket:
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._sending else 0))

    def _take_whole_messages(self) -> bytearray | None:
        """Remove the whole messages from what was received, and return the last."""
        received, last, end = self._received, None, 0
        while (start := end + _LENGTH.size) <= len(received):
            (length,) = _LENGTH.unpack_from(received, end)
            if start + length > len(received):
                break
            last, end = start, start + length
        message = None if last is None else received[last:end]
        del received[:end]
        return message

    def _becomes(self, ready: int) -> bool:
        """Whether the socket becomes `ready` before the peer counts as stalled."""
        assert self._socket is not None
        poller = select.poll()
        poller.register(self._socket, ready)
        return bool(poller.poll(_STALL_MILLISECONDS))

    def _lose(self) -> None:
        self.close()
        self._on_loss()
