"""Receipts from the shared server, audited by it."""

import asyncio
import json
from copy import deepcopy

import pytest

from foredraft import client
from foredraft.decoding.errors import UnavailableError
from foredraft.protos import decoder_pb2 as pb

CHAT = [{"role": "user", "content": "a naïve café"}]
LONG = {"seed": 4, "max_tokens": 80, "ignore_eos": True}
# Version 1 must open for ever: never change this text.
VERSION_1 = """{
  "format": "foredraft-receipt",
  "version": 1,
  "sampler_version": 1,
  "target": "org/model",
  "fingerprint": "fd1-0123",
  "tokenizer_digest": "abcd",
  "prompt_ids": [5, 6],
  "sampling_defaults": {"temperature": 0.5, "top_k": 0, "seed": "18446744073709551615"},
  "max_tokens": 2,
  "request": {"prompt": "né", "sampling": {"logit_bias": {"7": -1.5}}, "speculation": {"top_k": {"k": 2}}, "n": 2},
  "index": 1,
  "text": "🙂",
  "token_ids": [7, 8],
  "origins": ["ORIGIN_ALONE", "ORIGIN_RELAXED"],
  "finish_reason": "FINISH_REASON_LENGTH"
}
"""


@pytest.fixture(scope="module")
def honest(server):
    return server.client.generate(CHAT, receipt=True, top_p=0.9, **LONG).receipt


def changed(receipt, **fields):
    copy = deepcopy(receipt)
    for name in fields:
        copy.ClearField(name)
    copy.MergeFrom(pb.Receipt(**fields))
    return copy


def positions(findings, excuse):
    return [each.position for each in findings.departures if each.excuse == excuse]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "max_tokens": 1},
        {"temperature": 1.4, "top_k": 30, "top_p": 0.8, "min_p": 0.02, "n": 2, **LONG},
        {"repetition_penalty": 1.4, "presence_penalty": 1, "logit_bias": {1: 30}, "min_tokens": 9},
        {"seed": 1, "max_tokens": 200, "ignore_eos": True, "stop": list("aeiou")},
        {"regex": "[a-z]{40}é", "top_p": 0.7, "prediction": "abc", "cache_salt": "secret"},
    ],
    ids=["greedy", "truncated", "penalties", "stop", "grammar"],
)
def test_honest_receipts_pass(server, tmp_path, options):
    receipts = [reply.receipt for reply in server.client.stream("the", receipt=True, **options) if reply.finish_reason]
    assert len(receipts) == options.get("n", 1)
    for receipt in receipts:
        client.save_receipt(receipt, path := tmp_path / "receipt.json")
        assert "secret" not in path.read_text()
        findings = server.client.audit(client.load_receipt(path))
        assert (findings.verdict, findings.tolerance, findings.departures) == ("consistent", 0, [])
        assert findings.checked_tokens == len(receipt.token_ids)


@pytest.mark.parametrize("at", [0, 64, 79])
def test_one_altered_token_is_found_at_its_position(server, honest, tiny_tokenizer, at):
    tokens = list(honest.token_ids)
    tokens[at] ^= 1
    findings = server.client.audit(changed(honest, token_ids=tokens, text=tiny_tokenizer.decode(tokens)))
    first = findings.departures[0]
    assert findings.verdict == "inconsistent" and findings.reasons[0].startswith(f"token {at} is")
    assert (first.position, first.pick_id, first.excuse) == (at, honest.token_ids[at], "none")
    assert first.margin > 0


@pytest.mark.parametrize("rule", [{"rule": "top_k", "k": 3}, {"rule": "margin", "delta": 2}], ids=["top_k", "margin"])
def test_a_lossy_receipt_shows_exactly_the_tokens_that_the_reply_counted(server, rule):
    reply = server.client.generate(CHAT, receipt=True, **rule, **LONG)
    relaxed = [position for position, origin in enumerate(reply.origins) if origin == "relaxed"]
    findings = server.client.audit(reply.receipt)
    assert findings.verdict == "consistent"
    assert positions(findings, "rule") == relaxed
    assert len(findings.departures) == reply.speculation.relaxed_tokens > 2

    hushed = server.client.audit(changed(reply.receipt, origins=[pb.ORIGIN_ACCEPTED] * 80))
    assert hushed.verdict == "inconsistent" and positions(hushed, "none") == relaxed
    overstated = server.client.audit(changed(reply.receipt, origins=[pb.ORIGIN_RELAXED] * 80))
    assert "is marked as relaxed, but" in overstated.reasons[0]
    reply.receipt.request.speculation.exact.SetInParent()
    assert positions(server.client.audit(reply.receipt), "none") == relaxed


def test_a_rejection_receipt_proves_only_so_much(server):
    receipt = server.client.generate(CHAT, receipt=True, rule="rejection", **LONG).receipt
    findings = server.client.audit(receipt)
    assert findings.verdict == "inconclusive" and "drafter's distribution" in findings.reasons[0]
    receipt.request.sampling.top_k = 1
    assert server.client.audit(receipt).verdict == "inconsistent"


def test_only_the_auditors_tolerance_turns_rounding_into_a_pass(server, honest):
    elsewhere = changed(honest, fingerprint="fd1-elsewhere")
    findings = server.client.audit(elsewhere)
    assert (findings.verdict, findings.tolerance) == ("consistent", 0)

    elsewhere.request.sampling.temperature = 1.04  # Stands for slightly other logits.
    findings = server.client.audit(elsewhere)
    assert findings.verdict == "inconclusive" and positions(findings, "unproven")
    findings = server.client.audit(elsewhere, tolerance=0.5)
    assert findings.verdict == "consistent" and positions(findings, "rounding")
    assert server.client.audit(changed(elsewhere, fingerprint=honest.fingerprint)).verdict == "inconsistent"

    elsewhere.request.sampling.seed += 1
    for target in honest.target, "org/another":
        assert server.client.audit(changed(elsewhere, target=target)).verdict == "inconsistent"


def test_near_misses_cannot_hide_in_the_tolerance(server):
    receipt = server.client.generate(CHAT, receipt=True, rule="margin", delta=1, **LONG | {"max_tokens": 300}).receipt
    receipt.request.speculation.exact.SetInParent()
    hushed = changed(receipt, fingerprint="fd1-elsewhere", origins=[pb.ORIGIN_ACCEPTED] * 300)
    findings = server.client.audit(hushed, tolerance=1)
    assert findings.verdict == "inconclusive" and "errors add up to" in findings.reasons[0]


def test_a_receipt_that_contradicts_itself_does_not_pass(server, honest):
    def asking(**fields):
        request = deepcopy(honest.request)
        for name in fields:
            request.ClearField(name)
        request.MergeFrom(pb.GenerateRequest(**fields))
        return {"request": request}

    for fields, verdict, cause in [
        ({"text": honest.text + "!"}, "inconsistent", "text is not what token_ids spell"),
        ({"token_ids": honest.token_ids[:9], "origins": honest.origins[:9]}, "inconsistent", "nothing ends"),
        ({"finish_reason": pb.FINISH_REASON_STOP}, "inconsistent", "should be length"),
        (asking(stopping={"stop_token_ids": honest.token_ids[:1]}), "inconsistent", "ended after 1 of"),
        (asking(stopping={"max_tokens": 7, "ignore_eos": True}), "inconsistent", "ended after 7 of"),
        (asking(chat={"messages": [{"role": "user", "content": "tea"}]}), "inconsistent", "request's input"),
        (asking(chat={"messages": [CHAT[0] | {"role": "system"}]}), "inconclusive", "chat template"),
        (asking(stopping={}, constraint={"regex": "never"}), "inconsistent", "token 0 is"),
    ]:
        findings = server.client.audit(changed(honest, **fields))
        assert findings.verdict == verdict and cause in findings.reasons[0], findings.reasons


def test_a_chat_that_was_cut_into_other_tokens_is_not_called_a_lie(server, tiny_tokenizer):
    letters = [tiny_tokenizer.encode(letter)[0] for letter in "the"]
    ids = server.client.tokenize([{"role": "user", "content": "the"}])
    at = ids.index(*tiny_tokenizer.encode("the"))
    receipt = server.client.generate([*ids[:at], *letters, *ids[at + 1 :]], max_tokens=3, receipt=True).receipt
    receipt.request.chat.messages.add(role="user", content="the")
    findings = server.client.audit(receipt)
    assert findings.verdict == "inconclusive" and "in other pieces" in findings.reasons[0]


def test_what_cannot_be_audited_is_refused_by_name(front):
    front.engine.script = [7]
    honest = front.client.generate(CHAT, receipt=True, **LONG).receipt
    for fields, error, cause in [
        ({"tokenizer_digest": "other"}, client.ChangedModelError, "another tokenizer"),
        ({"sampler_version": 2}, client.ChangedModelError, "sampler version 2"),
        ({"token_ids": []}, client.InvalidRequestError, "no token_ids"),
        ({"request": {}}, client.InvalidRequestError, "no request"),
        ({"request": {"prompt": "x"}, "sampling_defaults": {}}, client.InvalidRequestError, "no seed"),
        ({"token_ids": [10**6] * 80}, client.InvalidRequestError, "token id 1000000"),
        ({"prompt_ids": [-1]}, client.InvalidRequestError, "token id -1"),
        ({"prompt_ids": [5] * 500}, client.InvalidRequestError, "the context holds"),
        ({"origins": []}, client.InvalidRequestError, "0 origins"),
        ({"index": -1}, client.InvalidRequestError, "choice -1"),
        ({"max_tokens": -1}, client.InvalidRequestError, "max_tokens"),
        ({"request": {"prompt": "x", "speculation": {"top_k": {}}}}, client.InvalidRequestError, "top_k rule"),
    ]:
        with pytest.raises(error, match=cause):
            front.client.audit(changed(honest, **fields))
    with pytest.raises(client.InvalidRequestError, match="tolerance"):
        front.client.audit(honest, tolerance=float("nan"))


def test_the_async_client_gets_and_audits_the_same_receipt(server, honest):
    async def call():
        async with client.AsyncClient(server.grpc_address) as connected:
            receipt = (await connected.generate(CHAT, receipt=True, top_p=0.9, **LONG)).receipt
            return receipt, await connected.audit(receipt)

    receipt, findings = asyncio.run(call())
    assert receipt.token_ids == honest.token_ids and findings.verdict == "consistent"


def test_a_resumed_stream_has_a_whole_receipt(front):
    expected = front.client.generate("x", seed=1, receipt=True).receipt
    front.engine.failure, front.engine.sizes = UnavailableError("it is stopping"), (3,)
    with client.Client(front.address, api_key="") as patient:
        assert list(patient.stream("x", seed=1, receipt=True))[-1].receipt == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_and_is_written_as_ever(tmp_path, encoding):
    (path := tmp_path / "receipt.json").write_text(VERSION_1, encoding=encoding, newline="\r\n")
    receipt = client.load_receipt(path)
    assert (receipt.sampling_defaults.seed, receipt.text, receipt.request.speculation.top_k.k) == (2**64 - 1, "🙂", 2)
    client.save_receipt(receipt, path)
    assert json.loads(path.read_bytes()) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:90], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a receipt"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2"),
        (VERSION_1.replace('"index"', '"text"'), "'text' is there twice"),
        (VERSION_1.replace('"index"', '"place"'), "place"),
        (VERSION_1.replace("[7, 8]", '[7, "eight"]'), "token_ids"),
        (VERSION_1.replace("[7, 8]", "[7, 1e400]"), "damaged"),
        (VERSION_1.replace("🙂", "\\ud800"), "damaged"),
        (VERSION_1.replace('{"k": 2}', "2"), "damaged"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_damaged_file_gets_one_line(tmp_path, content, cause):
    (path := tmp_path / "receipt.json").write_text(content)
    with pytest.raises(client.ReceiptError, match=cause) as raised:
        client.load_receipt(path)
    assert "\n" not in str(raised.value)


def test_a_reply_from_another_model_than_the_one_asked_for_is_inconsistent(server, honest):
    receipt = deepcopy(honest)
    receipt.request.model = "a-larger-model"
    findings = server.client.audit(receipt)
    assert findings.verdict == "inconsistent" and "is for 'a-larger-model'" in findings.reasons[0]


def test_a_key_in_both_of_its_spellings_is_refused(tmp_path):
    (path := tmp_path / "receipt.json").write_text(VERSION_1.replace('"top_k": 0,', '"top_k": 0, "topK": 1,'))
    with pytest.raises(client.ReceiptError, match="'topK' is there twice"):
        client.load_receipt(path)
