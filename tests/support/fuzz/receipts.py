"""Damaged receipts, read from a file by the client and audited by a real model behind the real gRPC front."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

from foredraft import client
from foredraft.models.loading import load_drafter, load_target
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.receipts import as_json
from support import tiny, vocabularies
from support.fuzz.bounds import bounded, refused
from support.fuzz.mutations import damaged, damaged_json
from support.local_engine import InProcessEngine, local_service
from support.scripted_front import front_of

_CALL = {"id": "a", "name": "find", "arguments": '{"q": 1}'}
_CHAT = [
    {"role": "user", "content": "the"},
    {"role": "assistant", "content": "", "reasoning_content": "so", "tool_calls": [_CALL]},
    {"role": "tool", "content": "all", "tool_call_id": "a"},
]
_TOOL = {"name": "find", "parameters": {"type": "object"}}
_SAMPLING = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
# Each is an input with its options. Together they set nearly every field that a receipt can have.
_CALLS = [
    ("the small", _SAMPLING | {"logit_bias": {7: 1.5}, "presence_penalty": 0.5, "frequency_penalty": 0.5, "n": 2}),
    (
        [5, 6, 7],
        {"temperature": 0, "stop": ["ab"], "stop_token_ids": [9], "min_tokens": 2, "logprobs": 2, "echo": True},
    ),
    ("the", {"mode": "serial", "max_draft_tokens": 2, "rule": "top_k", "k": 2, "ignore_eos": True}),
    ("the", {"rule": "margin", "delta": 0.5, "model": "tiny"}),
    (_CHAT, {"tools": [_TOOL], "tool_choice": "auto", "separate_reasoning": True, "date": "2026-01-02"}),
    (
        _CHAT[:1],
        {"chat_template_kwargs": {"enable_thinking": True}, "separate_reasoning": True, "add_generation_prompt": True},
    ),
]
_OF_A_SIGNER = {"signature": b"s" * 64, "public_key": b"k" * 32, "signed_at": "2026-01-02T03:04:05+00:00"}


def _on_the_wire(front, receipt, rng):
    wire = damaged(rng, pb.AuditRequest(receipt=receipt, tolerance=0.1, trusted_keys=[b"k" * 32]).SerializeToString())
    try:
        front.channel.unary_unary("/foredraft.v1.Decoder/Audit")(wire)
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"), error.details()
        return refused(Exception(error.details()))
    return "judged"


def _in_a_file(front, receipt, file, rng):
    file.write_bytes(damaged_json(rng, as_json(receipt)))
    try:
        read = client.load_receipt(file)
        findings = front.client.audit(read)
    except (client.ReceiptError, client.InvalidRequestError, client.ChangedModelError) as error:
        return refused(error)
    client.save_receipt(read, file)
    assert as_json(client.load_receipt(file)) == as_json(read)
    is_forged = (read.text, read.token_ids) != (receipt.text, receipt.token_ids)
    assert not (is_forged and findings.verdict == "consistent"), "another reply passed"
    assert all(line.isprintable() and len(line) < 2000 for line in findings.reasons + findings.notes), findings
    return "judged"


def _case(front, receipts, file, rng):
    receipt = rng.choice(receipts)
    with bounded():
        return _on_the_wire(front, receipt, rng) if rng.random() < 0.2 else _in_a_file(front, receipt, file, rng)


@contextmanager
def cases(folder):
    target = load_target(tiny.save(tiny.model(), folder))
    engine = InProcessEngine(
        target.runner, target.fingerprint, load_drafter(tiny.save(tiny.model(seed=1), Path(folder, "drafter")))
    )
    with front_of(local_service(vocabularies.byte_level(vocabularies.THINKING_TOOLS), engine)) as front:
        receipts = [
            front.client.generate(input, seed=1, max_tokens=5, receipt=True, **options).receipt
            for input, options in _CALLS
        ]
        assert all(front.client.audit(receipt).verdict == "consistent" for receipt in receipts)
        receipts[3].MergeFrom(
            pb.Receipt(**_OF_A_SIGNER, resumed_tokens=1, http_route="/v1/completions", revision="a", adapter="b")
        )
        yield partial(_case, front, receipts, Path(folder, "receipt.json"))
