"""A call outlives its replica. The scripted engine shows the text's side, and the shared server the model's."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest
from ray.exceptions import ActorDiedError, ActorUnavailableError, NodeDiedError
from ray.serve._private.grpc_util import get_grpc_response_status
from ray.serve.exceptions import DeploymentUnavailableError

from foredraft import client
from foredraft.client import recovery
from foredraft.client.errors import typed_error
from foredraft.client.request import generate_request
from foredraft.cluster.grpc.front import GrpcFront
from foredraft.decoding import errors
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support.scripted_front import scripted_front

LOST = errors.UnavailableError("it is stopping")


@pytest.fixture
def patient(front, monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_PAUSE_SECONDS", 0.001)
    with client.Client(front.address, api_key="", timeout=120) as connected:
        yield connected


def by_choice(replies):
    choices = {}
    for reply in replies:
        choices.setdefault(reply.index, []).append(reply)
    return {
        index: (
            "".join(reply.text for reply in own),
            [(token, each) for reply in own for token, each in zip(reply.token_ids, reply.logprobs, strict=True)],
            [(reply.seed, reply.fingerprint) for reply in own if reply.fingerprint],
            [(reply.finish_reason, reply.usage) for reply in own if reply.finish_reason],
        )
        for index, own in choices.items()
    }


@pytest.mark.parametrize("options", [{}, {"stop": ["guesses 🙂 no", "next w"]}, {"stop": "e", "min_tokens": 6}])
def test_a_stream_that_breaks_after_every_token_is_the_same_stream(front, patient, options):
    options = {"n": 2, "logprobs": 1, **options}
    front.engine.sizes, front.engine.failure = (1,), LOST
    broken = list(patient.stream("x", **options))
    assert max(len(request.output) for request in front.engine.requests) > 5
    assert {request.sampling.seed for request in front.engine.requests} == {broken[0].seed}
    front.engine.failure = None
    assert by_choice(broken) == by_choice(patient.stream("x", seed=broken[0].seed, **options))


def test_a_stop_string_with_a_special_token_ends_a_resumed_stream_and_passes_its_audit(front, patient, tiny_tokenizer):
    front.engine.script = tiny_tokenizer.encode("ab<|start|>cd<|start|>ef<|end|>")
    receipt = patient.generate("x", stop="<|start|>e", receipt=True).receipt
    assert patient.audit(receipt).verdict == "consistent"
    front.engine.sizes, front.engine.failure = (1,), LOST
    assert "".join(reply.text for reply in patient.stream("x", stop="<|start|>e")) == receipt.text == "abcd"


def test_the_async_client_resumes_and_retries(front, patient):
    expected, front.engine.failure = patient.generate("x"), LOST

    async def call():
        async with client.AsyncClient(front.address, api_key="") as connected:
            replies = [reply async for reply in connected.stream("x")]
            asyncio.get_running_loop().call_later(0.05, setattr, front.engine, "failure", None)
            return replies, await connected.generate("x")

    replies, whole = asyncio.run(call())
    assert "".join(reply.text for reply in replies) == whole.text == expected.text
    assert replies[-1].speculation == expected.speculation


def test_a_lost_call_waits_for_room_but_a_new_one_does_not(front, patient):
    full = errors.OverloadedError("the queue is full")
    refusals = [full, LOST, full, full]

    def check_room(count):
        if refusals:
            raise refusals.pop(0)

    front.engine.check_room = check_room
    with pytest.raises(client.OverloadedError):
        patient.generate("x")
    assert patient.generate("x").text and not refusals


@pytest.mark.parametrize("limit", [{"retry_seconds": 0.2}, {"timeout": 0.5}])
def test_retries_end(tiny_tokenizer, limit):
    with scripted_front(tiny_tokenizer, "yes") as front, client.Client(front.address, **limit) as connected:
        front.engine.refusal = LOST
        with pytest.raises((client.UnavailableError, client.DeadlineError)):
            connected.generate("x")


@pytest.mark.parametrize("change", ["fingerprint", "prompt ids or settings"])
def test_another_model_or_other_defaults_give_an_error_and_not_other_text(
    front, patient, tiny_tokenizer, monkeypatch, change
):
    front.engine.failure = LOST
    stream = patient.stream("x")
    next(stream)
    if change == "fingerprint":
        front.engine.info.fingerprint = "fp-updated"
    else:
        monkeypatch.setattr(tiny_tokenizer, "sampling_defaults", {"temperature": 0.5})
    with pytest.raises(client.ChangedModelError, match=change):
        next(stream)


@pytest.mark.parametrize(
    "loss",
    [ActorDiedError(), ActorUnavailableError("no route", None), NodeDiedError("gone"), DeploymentUnavailableError("d")],
    ids=lambda loss: type(loss).__name__,
)
def test_what_serve_says_of_a_lost_replica_is_worth_another_call(loss):
    status = get_grpc_response_status(loss, None, "id")
    failure = SimpleNamespace(code=lambda: status.code, details=lambda: status.message, trailing_metadata=tuple)
    assert isinstance(typed_error(failure, "there"), client.UnavailableError)


def test_the_servers_own_failure_is_not(front, patient):
    front.engine.failure = errors.GenerationError("this request crashed the target model repeatedly")
    with pytest.raises(client.ServerError, match="crashed"):
        patient.generate("x")
    assert len(front.engine.requests) == 1


def test_a_session_travels_as_metadata(front, patient, monkeypatch):
    seen = []
    monkeypatch.setattr(GrpcFront, "_admit", lambda _, context: seen.append(dict(context.invocation_metadata())))
    patient.generate("x", session_id="a"), list(patient.stream("x", session_id="b")), patient.generate("x")
    assert [metadata.get("session_id") for metadata in seen] == ["a", "b", None]
    assert [key for key, _ in patient._metadata("a") if "_" in key] == []  # Envoy Gateway would refuse the call.
    with pytest.raises(client.InvalidRequestError, match="session_id"):
        patient.generate("x", session_id="naïve")


def resuming(stub, options, *choices):
    """The whole reply, and a request for what follows `choices`."""
    request = generate_request("the small", {"seed": 5, "max_tokens": 24, **options})
    whole = stub.Generate(request)
    request.resume.MergeFrom(
        pb.Resume(fingerprint=whole.fingerprint, request_digest=whole.request_digest, choices=choices)
    )
    return whole, request


def progress(*token_ids, **fields):
    return pb.Progress(**{"token_ids": token_ids, "origins": [pb.ORIGIN_ALONE] * len(token_ids)} | fields)


def test_a_made_up_output_is_refused_by_name(front, tiny_tokenizer):
    stub = DecoderStub(front.channel)
    for choices, cause in [
        ([progress(-1)], "token id -1"),
        ([progress(*[9] * 24)], "ends at 24"),
        ([progress(*tiny_tokenizer.eos_ids)], "a token that would have ended it"),
        ([progress(*tiny_tokenizer.encode("a halt"))], "a stop string"),
        ([progress(9, origins=[])], "1 tokens but 0 origins"),
        ([progress(9, origins=[77])], "77 is not an origin"),
        ([progress(9, index=1)], "n is 1"),
        ([progress(9), progress(9)], "twice"),
        ([progress(9, finished=True)], "no choice that is not finished"),
    ]:
        with pytest.raises(grpc.RpcError, match=cause) as raised:
            stub.Generate(resuming(stub, {"stop": "halt"}, *choices)[1])
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5, "min_tokens": 20},
        {"regex": "[a-z]{60}é"},
    ],
    ids=["penalties", "grammar"],
)
def test_the_real_target_goes_on_to_the_same_tokens(server, options):
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = DecoderStub(channel)
        whole, request = resuming(stub, options, progress())
        for cut in (1, 7, len(whole.token_ids) - 1):
            request.resume.choices[0].CopyFrom(progress(*whole.token_ids[:cut]))
            rest = stub.Generate(request)
            assert rest.token_ids == whole.token_ids[cut:] and whole.text.endswith(rest.text)
            assert rest.usage.completion_tokens == len(whole.token_ids)


def test_a_grammar_that_fails_in_mid_reply_is_refused_with_its_cause(server):
    wide = {"type": "object", "properties": {f"field_{index}": {"type": "null"} for index in range(1100)}}
    properties = {"first": {"type": "boolean"}, "then": wide}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    with pytest.raises(client.InvalidRequestError, match=r"row has \d+ items; max is"):
        server.client.generate("x", json_schema=schema, seed=1, max_tokens=400)


def test_an_output_that_breaks_its_grammar_fails_alone(server, tiny_tokenizer):
    before = server.client.info().load
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = DecoderStub(channel)
        _, request = resuming(stub, {"regex": "[a-z]{60}"}, progress(*tiny_tokenizer.encode("1 2")))
        with pytest.raises(grpc.RpcError, match="doesn't satisfy the grammar") as raised:
            stub.Generate(request)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    after = server.client.info().load
    assert (after.target_restarts, after.drafter_restarts) == (before.target_restarts, before.drafter_restarts)
