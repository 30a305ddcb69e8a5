"""The proxy's gRPC handlers on a real port. tests/server has them in Serve's own proxy."""

import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft import client
from foredraft.cluster import limits
from foredraft.cluster.proxy import refusals
from foredraft.decoding.errors import RateLimitError
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support.callers import narrow_channel, wordy_request
from support.scripted_front import scripted_front
from support.server import wait_until

GENERATE = "/foredraft.v1.Decoder/Generate"


@pytest.fixture
def start(tiny_tokenizer, monkeypatch):
    """Starts a front under other limits."""

    def with_limits(**changed):
        for name, value in changed.items():
            monkeypatch.setattr(limits, name, value)
        return scripted_front(tiny_tokenizer, "yes")

    return with_limits


def test_a_call_whose_request_never_comes_times_out(start):
    over = threading.Event()
    with start(UPLOAD_SECONDS=0.1) as front, pytest.raises(grpc.RpcError, match="did not arrive whole") as raised:
        try:
            front.channel.stream_unary(GENERATE)(iter(over.wait, True))
        finally:
            over.set()
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_call_with_no_request_is_refused(start):
    with start() as front, pytest.raises(grpc.RpcError, match="no request") as raised:
        front.channel.stream_unary(GENERATE)(iter(()))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_reader_that_stops_loses_its_call(start):
    with start(READER_SECONDS=0.2) as front, narrow_channel(front.address) as channel:
        stream = DecoderStub(channel).GenerateStream(wordy_request())
        wait_until(lambda: len(front.engine.cancelled) == 8, "the requests are cancelled")
        with pytest.raises(grpc.RpcError, match="read nothing"):
            list(stream)


def test_one_watch_too_many_ends_the_oldest(start):
    with start(MAX_WATCHES=2) as front:
        watches = []
        for _ in range(3):
            watches.append(HealthStub(front.channel).Watch(HealthCheckRequest()))
            assert next(watches[-1]).status == HealthCheckResponse.SERVING
        assert list(watches[0]) == []
        front.engine.serving = False
        assert [next(watch).status for watch in watches[1:]] == [HealthCheckResponse.NOT_SERVING] * 2


def test_a_floods_refusal_stands_only_for_its_key_and_method(start, monkeypatch):
    monkeypatch.setattr(refusals, "FLOOD_REFUSALS", 1)
    monkeypatch.setattr(refusals, "STANDING_SECONDS", 600)
    with start() as front:
        front.engine.refusal = RateLimitError("it has spent its tokens")
        for _ in range(2):
            with pytest.raises(client.OverloadedError, match=r"it has spent its tokens$") as raised:
                front.client.generate("x")
            assert raised.value.reason == "rate_limit_exceeded"
            front.engine.refusal = None
        assert front.client.info()
        with client.Client(front.address, api_key="another") as guest:
            assert guest.generate("x").text == "yes"
