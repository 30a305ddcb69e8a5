"""The connection between the two actors, over real sockets on loopback."""

import pickle
import socket
import time
from contextlib import suppress
from queue import SimpleQueue

import pytest

from foredraft.actors import dialing
from foredraft.actors.dialing import Dialer, listen
from foredraft.actors.link import Link

LARGER_THAN_THE_BUFFERS = bytes(8 << 20)


@pytest.fixture
def ends():
    links = Link(), Link()
    for link, connection in zip(links, socket.socketpair(), strict=True):
        link.attach(connection)
    yield links
    for link in links:
        link.close()


def test_only_the_newest_message_is_received(ends):
    sender, receiver = ends
    for number in range(1, 4):
        sender.send(number)
    assert [receiver.receive(), receiver.receive()] == [3, None]


def test_a_stalled_peer_holds_nobody_up_and_misses_all_but_the_first_message_and_the_last(ends):
    sender, receiver = ends
    for number in range(20):
        sender.send((number, LARGER_THAN_THE_BUFFERS))
    numbers = []
    while 19 not in numbers:
        if message := receiver.receive():
            assert message[1] == LARGER_THAN_THE_BUFFERS
            numbers.append(message[0])
        sender.flush()
    assert set(numbers) <= {0, 19}


def test_a_loss_is_reported_once_and_the_next_connection_starts_at_a_whole_message():
    sender, receiver, losses = Link(), Link(), []
    ours, theirs = socket.socketpair()
    sender.attach(ours, on_loss=lambda: losses.append(True))
    sender.send(LARGER_THAN_THE_BUFFERS)
    theirs.close()
    assert sender.receive() is None
    sender.send("meanwhile")
    for link, connection in zip((sender, receiver), socket.socketpair(), strict=True):
        link.attach(connection)
    assert (losses, receiver.receive()) == ([True], "meanwhile")
    sender.close()
    receiver.close()


@pytest.fixture
def door_and_calls():
    calls = SimpleQueue()
    return listen("127.0.0.1", lambda *call: calls.put(call)), calls


def call_and_close(door, calls, incarnation):
    """Returns the incarnation of the first call that the door has let in."""
    dialed = SimpleQueue()
    Dialer(door, incarnation, dialed.put).dial(pause=0)
    admitted, named = calls.get(timeout=30)
    with admitted, dialed.get(timeout=30) as connection:
        connection.sendall(b"x")
        assert admitted.recv(1) == b"x"
    return named


def test_a_link_knows_its_round_trip_once_it_is_connected():
    link = Link()
    assert link.round_trip_seconds() == 0
    with socket.create_server(("127.0.0.1", 0)) as listener:
        began = time.perf_counter()
        link.attach(socket.create_connection(listener.getsockname()))
        assert 0 < link.round_trip_seconds() <= time.perf_counter() - began
        link.close()


def test_a_caller_without_the_secret_is_turned_away(door_and_calls):
    door, calls = door_and_calls
    with pytest.raises(dialing.AuthenticationError):
        Dialer(door._replace(secret=b"a guess"), 1, calls.put)._connect()
    with socket.create_connection(door[:2], 30) as stranger:
        stranger.sendall(pickle.dumps("not the handshake"))
        with suppress(ConnectionResetError):
            while stranger.recv(1024):  # Until it is hung up on.
                pass
    assert call_and_close(door, calls, incarnation=2) == 2


def test_a_silent_stranger_keeps_nobody_waiting(door_and_calls, monkeypatch):
    monkeypatch.setattr(dialing, "HANDSHAKE_SECONDS", 600)
    door, calls = door_and_calls
    with socket.create_connection(door[:2]):
        assert call_and_close(door, calls, incarnation=3) == 3


def test_a_dialer_tries_again_until_it_gets_through(door_and_calls, monkeypatch):
    door, calls = door_and_calls
    refusals, connect = [ConnectionRefusedError(), TimeoutError()], socket.create_connection

    def refuse_at_first(*arguments):
        if refusals:
            raise refusals.pop()
        return connect(*arguments)

    monkeypatch.setattr(socket, "create_connection", refuse_at_first)
    assert (call_and_close(door, calls, incarnation=4), refusals) == (4, [])
