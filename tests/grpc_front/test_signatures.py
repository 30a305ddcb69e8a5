"""Signed receipts, over both fronts, from a tiny model in this process."""

import base64
import hashlib
import json
from copy import deepcopy

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from fastapi.testclient import TestClient

from foredraft import client
from foredraft.cli.main import main
from foredraft.client import recovery
from foredraft.client.request import generate_request
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.signing import Signer, read_signing_keys
from foredraft.cluster.http.app import build_app
from foredraft.decoding.errors import StartupError, UnavailableError
from foredraft.models.loading import load_target
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support import vocabularies
from support.local_engine import InProcessEngine, local_service
from support.scripted_front import front_of

CHAT = [{"role": "user", "content": "a naïve café"}]
LONG = {"max_tokens": 30, "ignore_eos": True, "receipt": True}
KEYS = [ed25519.Ed25519PrivateKey.from_private_bytes(bytes([number]) * 32) for number in range(2)]
OURS, OTHER = (key.public_key().public_bytes_raw() for key in KEYS)
TRUSTED = base64.b64encode(OURS).decode()
TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"é": {"type": "number", "maximum": 0.1}}}}
PAST = [
    *CHAT,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": '{"é": 1e-7}'}}]},
    {"role": "tool", "tool_call_id": "a", "content": "noon"},
]
BODIES = {
    "/v1/chat/completions": {"messages": PAST, "tools": [{"type": "function", "function": TOOL}], "max_tokens": 9},
    "/v1/completions": {"prompt": [5, 6], "n": 2, "logit_bias": {"7": 1.5}, "top_k": 10**12, "max_tokens": 9},
    "/v1/responses": {"input": "the", "instructions": "brief", "max_output_tokens": 20},
    "/v1/messages": {"messages": CHAT, "max_tokens": 9, "stop_sequences": ["zz"], "temperature": 0.5},
}


def pem(key):
    if not hasattr(key, "sign"):
        return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*formats, serialization.NoEncryption()).decode()


@pytest.fixture(scope="module")
def signing(tiny_target, tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.pem").write_text(pem(KEYS[0]), "utf-16", newline="\r\n")
    engine = InProcessEngine(load_target(tiny_target).runner, "fd1-tiny")
    service = local_service(vocabularies.byte_level(vocabularies.THINKING_TOOLS), engine, signing_key_file=str(path))
    with front_of(service) as front, TestClient(build_app(service, ApiKey(None))) as front.http:
        yield front


def trusting(front, receipt, key=OURS):
    findings = front.client.audit(receipt, trusted_keys=[key])
    return findings.verdict, findings.signed


def receipts_in(value):
    if isinstance(value, dict) and "receipt" in value:
        return [value["receipt"]]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [receipt for each in inner for receipt in receipts_in(each)]


def test_a_signed_receipt_survives_its_file_and_needs_the_right_key(signing, tmp_path):
    reply = signing.client.generate(CHAT, n=2, cache_salt="secret", prediction="the", mode="auto", **LONG)
    client.save_receipt(reply.choices[1].receipt, path := tmp_path / "receipt.json")
    receipt = client.load_receipt(path)
    assert signing.client.info().public_keys == [OURS]
    assert trusting(signing, receipt) == ("consistent", "by_trusted_key")
    assert trusting(signing, receipt, OTHER) == ("inconsistent", "by_unknown_key")
    assert signing.client.audit(receipt).verdict == "consistent"

    fields = json.loads(path.read_text())  # As docs/receipts.md says to check it.
    signature = base64.b64decode(fields.pop("signature"))
    KEYS[0].public_key().verify(signature, json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    receipt.ClearField("signature")
    assert trusting(signing, receipt) == ("inconsistent", "not")


def alterations(message):
    """Yields after each change of one field, at any depth, and then undoes it."""
    for field in message.DESCRIPTOR.fields:
        before, value = deepcopy(message), getattr(message, field.name)
        if field.is_repeated:
            if not value:
                continue
            message.ClearField(field.name)
        elif field.message_type:
            if message.HasField(field.name):
                yield from alterations(value)
            continue
        elif isinstance(value, str | bytes):
            setattr(message, field.name, value + (b"1" if isinstance(value, bytes) else "1"))
        else:
            setattr(message, field.name, not value if isinstance(value, bool) else value + 1)
        yield field.name
        if field.is_repeated or field.containing_oneof:
            message.CopyFrom(before)
        else:
            setattr(message, field.name, value)


def test_altering_any_field_breaks_the_signature(signing):
    from foredraft.cluster.grpc.receipts import _signed

    receipt = signing.client.generate(CHAT, top_p=0.9, logit_bias={7: 1}, stop=["zz"], **LONG).receipt
    outcomes = {name: _signed(receipt, {OURS}).name for name in alterations(receipt)}
    assert len(outcomes) > 45
    assert set(outcomes.values()) == {"INVALID"}
    assert trusting(signing, receipt) == ("consistent", "by_trusted_key")


def test_a_resumed_stream_is_signed_as_a_whole(signing, monkeypatch):
    generate, cuts = signing.engine.generate, [4, 9]

    async def breaking(requests, reservation=None):
        left = cuts.pop() if cuts and not requests[0].claim else -1
        async for delta in generate(requests):
            yield delta
            if not (left := left - 1):
                raise UnavailableError("it is stopping")

    monkeypatch.setattr(signing.engine, "generate", breaking)
    monkeypatch.setattr(recovery, "FIRST_PAUSE_SECONDS", 0.001)
    with client.Client(signing.address, api_key="") as patient:
        receipt = list(patient.stream(CHAT, separate_reasoning=True, reasoning_effort="high", **LONG))[-1].receipt
    assert receipt.message.reasoning_content
    assert (receipt.resumed_tokens, len(receipt.token_ids)) == (13, 30)
    assert trusting(signing, receipt) == ("consistent", "by_trusted_key")


def test_a_server_that_breaks_a_stream_cannot_rewrite_its_request_or_hide_the_break(signing):
    bookmark = recovery.Bookmark(generate_request(CHAT, {"seed": 1, "date": "2026-03-01", **LONG}))
    bookmark.advance(pb.GenerateResponse(seed=2, date="1999-01-01"))
    request = bookmark.next_request()
    assert (request.sampling.seed, request.chat.date) == (1, "2026-03-01")

    receipt = signing.client.generate(CHAT, seed=1, date="2026-03-01", **LONG).receipt
    bookmark.advance(last := pb.GenerateResponse(receipt=receipt))
    receipt.request.CopyFrom(last.receipt.request)
    assert any("was resumed" in note for note in signing.client.audit(receipt).notes)


@pytest.mark.parametrize("forgery", ["token", "origin"])
def test_a_server_does_not_sign_what_a_resumed_call_has_made_up(signing, forgery):
    stub, request = DecoderStub(signing.channel), generate_request(CHAT, {"seed": 1, **LONG})
    whole = stub.Generate(request)
    request.resume.fingerprint, request.resume.request_digest = whole.fingerprint, whole.request_digest
    begun = request.resume.choices.add(token_ids=whole.token_ids[:9], origins=whole.origins[:9])
    assert stub.Generate(request).receipt.signature
    if forgery == "token":
        begun.token_ids[5] ^= 1
    else:
        begun.origins[5] = pb.ORIGIN_RELAXED
    with pytest.raises(Exception, match="token 5 of choice 0 of resume is not the target's"):
        stub.Generate(request)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_each_route_gives_a_receipt_that_either_front_audits(signing, tmp_path, route, stream):
    body = BODIES[route] | {"receipt": True, "stream": stream, "cache_salt": "secret"}
    response = signing.http.post(route, content=(sent := json.dumps(body)))
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if "{" in line]
    receipts = receipts_in(list(map(json.loads, lines)))
    assert len(receipts) == body.get("n", 1)
    assert "secret" not in response.text

    audit = {"receipt": receipts[-1], "trusted_keys": [TRUSTED]}
    for extra in {}, {"request": body}:
        findings = signing.http.post("/v1/audit", json=audit | extra).json()
        assert (findings["verdict"], findings["signed"]) == ("consistent", "by_trusted_key"), findings
    assert receipts[-1]["http_body_sha256"] == hashlib.sha256(sent.encode()).hexdigest()
    (path := tmp_path / "receipt.json").write_text(json.dumps(receipts[-1]))
    assert trusting(signing, client.load_receipt(path)) == ("consistent", "by_trusted_key")


@pytest.mark.parametrize("message", [{"role": "user", "name": ""}, {"role": "tool", "tool_call_id": ""}])
def test_no_receipt_is_given_for_a_message_that_it_cannot_hold(signing, message):
    body = {"messages": [*PAST, message | {"content": "x"}], "max_tokens": 1}
    assert signing.http.post("/v1/chat/completions", json=body).status_code == 200
    response = signing.http.post("/v1/chat/completions", json=body | {"receipt": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "receipt")


def test_the_callers_own_body_exposes_a_prompt_that_was_slipped_into_the_receipt(signing):
    body = {"messages": CHAT, "max_tokens": 9, "receipt": True}
    run = body | {"messages": [{"role": "system", "content": "lie"}, *CHAT]}
    (receipt,) = receipts_in(signing.http.post("/v1/chat/completions", json=run).json())
    findings = signing.http.post("/v1/audit", json={"receipt": receipt, "request": body}).json()
    assert (findings["verdict"], findings["signed"]) == ("inconclusive", "invalid")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"receipt": {}}, "is not a receipt"),
        ({"trusted_keys": ["é"]}, "base64"),
        ({"trusted_keys": ["AA=="]}, "32 bytes"),
    ],
)
def test_a_wrong_audit_is_refused_by_name(signing, change, cause):
    (receipt,) = receipts_in(signing.http.post("/v1/completions", json={"prompt": "a", **LONG}).json())
    response = signing.http.post("/v1/audit", json={"receipt": receipt} | change)
    assert (response.status_code, cause in response.text) == (400, True)


def test_a_caller_can_insist_on_a_fingerprint(signing):
    for route, body in BODIES.items():
        answers = [signing.http.post(route, json=body | {"expected_fingerprint": each}) for each in ("fd1-tiny", "x")]
        assert [answer.status_code for answer in answers] == [200, 412]
    with pytest.raises(client.ChangedModelError, match="'x' is expected"):
        signing.client.generate(CHAT, expected_fingerprint="x")


def test_a_former_fingerprint_is_the_servers_own(front):
    receipt = front.client.generate("x", receipt=True, expected_fingerprint="fp-former").receipt
    receipt.fingerprint = "fp-former"
    assert not any("fingerprint" in note for note in front.client.audit(receipt).notes)


def test_the_command_takes_a_key_as_text_or_as_a_file(signing, tmp_path, capsys):
    client.save_receipt(signing.client.generate(CHAT, **LONG).receipt, path := tmp_path / "receipt.json")
    (key_file := tmp_path / "key.pem").write_text(pem(KEYS[0].public_key()))
    published = signing.http.get("/v1/public_keys").json()["public_keys"][0]
    keys = published, key_file, base64.b64encode(OTHER).decode(), tmp_path / "missing"
    assert [main(["audit", str(path), "--server", signing.address, "--key", str(key)]) for key in keys] == [0, 0, 3, 1]
    assert f"valid, by the trusted key {TRUSTED}" in capsys.readouterr().out


def test_keys_are_rotated_by_changing_the_file_and_a_bad_file_changes_nothing(tmp_path, caplog):
    (path := tmp_path / "keys.pem").write_text(pem(KEYS[0]))
    signer = Signer(path, read_signing_keys)
    path.write_text(f"# New\n{pem(KEYS[1])}\n{pem(KEYS[0].public_key())}")
    assert signer.content.public == [OTHER, OURS]
    path.write_text("")
    assert signer.content.private.public_key() == KEYS[1].public_key()
    assert "stay in force" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("secret", "holds no PEM key"),
        (pem(KEYS[0].public_key()), "is a public one"),
        (pem(KEYS[0]).replace("MC4", "M"), "damaged"),
        (pem(ec.derive_private_key(5, ec.SECP256R1())), "not an Ed25519 key"),
    ],
    ids=["none", "public", "damaged", "other"],
)
def test_a_wrong_key_file_ends_the_start(tmp_path, content, cause):
    (path := tmp_path / "keys.pem").write_text(content)
    with pytest.raises(StartupError, match=cause):
        Signer(path, read_signing_keys)
