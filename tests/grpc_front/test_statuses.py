import math

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft import client
from foredraft.cluster.addresses import free_ports
from foredraft.cluster.limits import MAX_MESSAGE_BYTES
from foredraft.decoding import errors
from foredraft.protos import decoder_pb2 as pb
from support.scripted_front import scripted_front

FIELD_99 = b"\x98\x06\x01"
HELLO = pb.GenerateRequest(prompt="hello").SerializeToString()


def wire(**fields):
    return pb.GenerateRequest(**fields).SerializeToString()


@pytest.mark.parametrize(
    ("request_bytes", "cause"),
    [
        (b"", "no input: set one of prompt, tokens, chat"),
        (b"\x0a\x01\xff", "not a well-formed GenerateRequest"),
        (HELLO + FIELD_99, "GenerateRequest has no field 99"),
        (wire(prompt="x", sampling=pb.Sampling.FromString(FIELD_99)), "Sampling has no field 99"),
        (wire(prompt="x", speculation={"exact": pb.Exact.FromString(FIELD_99)}), "Exact has no field 99"),
        (wire(chat={"messages": [pb.ChatMessage.FromString(FIELD_99)]}), "ChatMessage has no field 99"),
        (wire(prompt="x", speculation={"mode": 7}), "speculation.mode 7"),
        (wire(chat={"tools": [{"parameters": "[]"}]}), "parameters must be a JSON object"),
        (wire(chat={"tools": [{"parameters": "[" * 100_000}]}), "parameters must be a JSON object"),
        (wire(prompt=""), "empty"),
        (wire(tokens={}), "empty"),
        (wire(tokens={"ids": [-1]}), "token id -1"),
        (wire(prompt="x", sampling={"temperature": math.nan}), "temperature"),
        (wire(prompt="x", speculation={"top_k": {}}), "top_k rule"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_request_is_refused_by_name(front, request_bytes, cause, streamed):
    with pytest.raises(grpc.RpcError) as raised:
        if streamed:
            next(front.channel.unary_stream("/foredraft.v1.Decoder/GenerateStream")(request_bytes))
        else:
            front.channel.unary_unary("/foredraft.v1.Decoder/Generate")(request_bytes)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()
    assert not front.engine.requests


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "seed"),
        ({"top_k": 2**40}, "top_k"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": "\ud800"}, "stop"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"rule": "top_k"}, "needs k"),
        ({"delta": 1.0}, "the exact rule takes no delta"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"tools": [{"name": "add"}]}, "tools need a chat"),
    ],
)
def test_the_client_refuses_what_the_wire_cannot_carry(front, options, cause):
    with pytest.raises(client.InvalidRequestError, match=cause):
        front.client.generate("x", **options)


def test_the_client_refuses_a_misspelt_option(front):
    with pytest.raises(TypeError, match="temprature"):
        front.client.generate("x", temprature=1)


@pytest.mark.parametrize(
    ("refusal", "expected", "code"),
    [
        (errors.OverloadedError("the queue is full"), client.OverloadedError, "RESOURCE_EXHAUSTED"),
        (errors.UnavailableError("it is stopping"), client.UnavailableError, "UNAVAILABLE"),
        (errors.GenerationError("the target died"), client.ServerError, "INTERNAL"),
    ],
)
def test_each_failure_has_its_status_and_type(front, refusal, expected, code):
    front.engine.refusal = refusal
    with pytest.raises(expected, match=str(refusal)) as raised:
        front.client.generate("x")
    assert raised.value.code.name == code


def test_a_bug_is_logged_and_not_shown_to_the_client(front, caplog):
    front.engine.failure = KeyError("secret")
    stream = front.client.stream("x")
    assert next(stream).text
    with pytest.raises(client.ServerError) as raised:
        next(stream)
    assert "secret" not in str(raised.value)
    assert "secret" in caplog.text


def test_an_oversized_message_is_not_worth_retrying(front):
    with pytest.raises(client.InvalidRequestError, match=str(MAX_MESSAGE_BYTES)) as raised:
        front.client.generate("x" * MAX_MESSAGE_BYTES)
    assert raised.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_no_server():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with client.Client(address) as nobody, pytest.raises(client.UnavailableError, match=f"cannot connect to {address}"):
        nobody.info()


@pytest.mark.parametrize("key", ["", "wrong"])
def test_every_decoder_method_needs_the_key_and_health_does_not(tiny_tokenizer, key):
    with (
        scripted_front(tiny_tokenizer, "yes", api_key="right") as front,
        client.Client(front.address, api_key=key) as bad,
    ):
        for call in (lambda: bad.generate("x"), lambda: next(bad.stream("x")), lambda: bad.tokenize("x"), bad.info):
            with pytest.raises(client.AuthenticationError):
                call()
        assert front.client.generate("x").text == "yes"
        assert HealthStub(front.channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_health_follows_the_engine(front):
    health = HealthStub(front.channel)
    watch = health.Watch(HealthCheckRequest(service="foredraft.v1.Decoder"))
    for serving in (True, False, True):
        front.engine.serving = serving
        expected = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        assert next(watch).status == expected
        assert health.Check(HealthCheckRequest()).status == expected
        assert health.List(HealthListRequest()).statuses[""].status == expected


def test_health_of_another_service(front):
    health, other = HealthStub(front.channel), HealthCheckRequest(service="other")
    assert next(health.Watch(other)).status == HealthCheckResponse.SERVICE_UNKNOWN
    with pytest.raises(grpc.RpcError) as raised:
        health.Check(other)
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
