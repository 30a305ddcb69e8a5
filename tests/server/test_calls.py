"""Both fronts of the real server."""

import json
import math
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import grpc
import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foredraft.client import InvalidRequestError
from foredraft.cluster import limits
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support import tiny
from support.callers import half_sent_body, narrow_channel, wordy_request

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the openai package says of /v1/completions.

CHAT = [{"role": "user", "content": "the small model guesses"}]
LONG = pb.GenerateRequest(prompt="the next words", n=8, stopping={"max_tokens": 500, "ignore_eos": True})
EMPTY = {"open_requests": 0, "running": 0, "queued": 0, "target_pages_used": 0, "drafter_pages_used": 0}


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as opened:
        yield opened


@pytest.fixture
def http(server):
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_model_info(server, tiny_target, tiny_drafter):
    info = server.client.info()
    assert (info.target, info.drafter, info.device) == (tiny_target, tiny_drafter, "cpu")
    assert (info.vocab_size, info.context_length) == (tiny.VOCAB_SIZE, tiny.CONTEXT)
    assert info.fingerprint == server.client.generate("x", max_tokens=1).fingerprint
    assert info.load.target_pages > 0


def test_a_chat_and_its_tokens_give_the_same_reply(server):
    options = {"seed": 5, "max_tokens": 24, "ignore_eos": True}
    by_chat = server.client.generate(CHAT, **options)
    by_tokens = server.client.stream(server.client.tokenize(CHAT), **options)
    assert len(by_chat.token_ids) == 24
    assert [token for reply in by_tokens for token in reply.token_ids] == by_chat.token_ids


def test_grpc_and_the_openai_package_give_the_same_text(server, http):
    options = {"seed": 11, "temperature": 0.7, "top_p": 0.9, "max_tokens": 32}
    (model,) = (entry.id for entry in http.models.list())
    texts = [choice.text for choice in server.client.generate(CHAT, n=2, **options).choices]
    assert all(texts) and texts[0] != texts[1]

    whole = http.chat.completions.create(model=model, messages=CHAT, n=2, **options)
    assert [choice.message.content for choice in whole.choices] == texts
    chunks = http.chat.completions.create(model=model, messages=CHAT, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == texts[0]
    completion = http.completions.create(model=model, prompt="the large", **options)
    assert completion.choices[0].text == server.client.generate("the large", **options).text


@pytest.mark.parametrize(
    ("input", "options", "cause"),
    [
        ("", {}, "empty"),
        ([5] * tiny.CONTEXT, {}, "too long"),
        ([tiny.VOCAB_SIZE], {}, f"token id {tiny.VOCAB_SIZE}"),
        ("x", {"temperature": math.nan}, "temperature"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"model": "other"}, "not served here"),
    ],
    ids=["empty", "long", "id", "nan", "negative", "model"],
)
def test_bad_input_gets_one_line_and_the_server_carries_on(server, input, options, cause):
    for call in (
        lambda: server.client.generate(input, **options),
        lambda: next(server.client.stream(input, **options)),
    ):
        with pytest.raises(InvalidRequestError, match=cause) as raised:
            call()
        assert "\n" not in str(raised.value)
    assert server.client.generate("x", max_tokens=1).token_ids


def test_a_malformed_message(channel):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/foredraft.v1.Decoder/Generate")(b"\x0a\x01\xff")
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_proxy_refuses_an_oversized_message(server):
    limit = server.client.info().limits.max_message_bytes
    with pytest.raises(InvalidRequestError, match=str(limit)):
        server.client.generate("x" * limit)


def test_no_log_of_serve_holds_a_prompt_or_a_traceback_for_a_refusal(server, http):
    def logs():
        return {path: path.read_text(errors="replace") for path in server.temp_dir.rglob("logs/serve/*.log")}

    before = logs()
    server.client.generate("zebra crossing", max_tokens=2)
    for call in (server.client.generate, lambda *args, **options: next(server.client.stream(*args, **options))):
        with pytest.raises(InvalidRequestError):
            call("zebra crossing", top_p=2)
    with pytest.raises(openai.BadRequestError):
        http.completions.create(model="", prompt="zebra crossing", top_p=2)

    after = logs()
    assert any(path.name.startswith("replica") for path in after)
    written = "".join(text.removeprefix(before.get(path, "")) for path, text in after.items())
    assert "Traceback" not in written
    assert "zebra" not in written + server.output


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_cancelling_a_call_that_has_no_token_yet(server, channel, method):
    stub = DecoderStub(channel)
    with server.paused("TargetActor"):
        call = stub.Generate.future(LONG) if method == "Generate" else stub.GenerateStream(LONG)
        server.wait_for_load(open_requests=LONG.n)
        call.cancel()
        server.wait_for_load(open_requests=0)
    server.wait_for_load(**EMPTY)


def test_cancelling_a_stream_midway(server, channel):
    call = DecoderStub(channel).GenerateStream(LONG)
    next(call)
    with server.paused("TargetActor"):
        call.cancel()
        server.wait_for_load(open_requests=0)
    server.wait_for_load(**EMPTY)


def test_cancelling_a_stream_whose_reader_is_behind(server):
    with narrow_channel(server.grpc_address) as channel:
        call = DecoderStub(channel).GenerateStream(wordy_request())
        next(call)
        server.client.generate("x", max_tokens=40, ignore_eos=True)  # Meanwhile the unread messages fill the window.
        with server.paused("TargetActor"):
            assert server.client.info().load.open_requests
            call.cancel()
            server.wait_for_load(open_requests=0)
    server.wait_for_load(**EMPTY)


def test_half_sent_bodies_give_way_to_newer_calls(server, http):
    with ExitStack() as stack:
        oldest, *_ = (
            stack.enter_context(half_sent_body(server.host, server.http_port))
            for _ in range(limits.MAX_UNFINISHED_UPLOADS + 9)
        )
        assert oldest.recv(100).startswith(b"HTTP/1.1 408")
        assert http.completions.create(model="", prompt="x", max_tokens=1).choices


@pytest.mark.parametrize(
    ("stream", "headers"), [(False, {}), (True, {}), (True, {"X-Request-Disconnect-Disabled": "?1"})]
)
def test_hanging_up_on_http_cancels(server, tiny_target, stream, headers):
    body = json.dumps({"model": tiny_target, "prompt": "x", "stream": stream})
    with server.paused("TargetActor"):
        with closing(HTTPConnection(server.host, server.http_port)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"} | headers)
            server.wait_for_load(open_requests=1)
        server.wait_for_load(open_requests=0)
    server.wait_for_load(**EMPTY)


def test_health(channel):
    health = HealthStub(channel)
    assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    assert next(health.Watch(HealthCheckRequest(service="foredraft.v1.Decoder"))).status == HealthCheckResponse.SERVING


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"foredraft.v1.Decoder", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("foredraft.v1.Decoder").service
    assert "GenerateStream" in [method.name for method in service.method]
