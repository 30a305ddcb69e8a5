"""Servers that cheat in a reply of 500 tokens and write whatever suits them, against an honest auditor."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from foredraft import client
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Margin, Mode, Speculation
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.runner import Wrapper
from foredraft.protos import decoder_pb2 as pb
from support import tiny, vocabularies
from support.local_engine import InProcessEngine, local_service
from support.scripted_front import front_of

TOKENIZER = vocabularies.byte_level("{{ strftime_now('%y') }}{% for m in messages %}{{ m.content }}{% endfor %}")
CHAT = [{"role": "user", "content": "the"}]
ASKED = {"max_tokens": 500, "ignore_eos": True, "temperature": 0, "receipt": True}


class SteersATie(Wrapper):
    """Once, where the two likeliest tokens are close, it has the second win."""

    steered = False

    def run(self, batch):
        result = super().run(batch)
        for row in result.outputs:
            second, first = np.argsort(row)[-2:]
            if not self.steered and row[first] - row[second] < 0.02:
                row[second], self.steered = row[first] + 1, True
        return result


@pytest.fixture(scope="module")
def honest(tiny_target):
    target = load_target(tiny_target)
    with front_of(local_service(TOKENIZER, InProcessEngine(target.runner, target.fingerprint))) as front:
        front.receipt = front.client.generate(CHAT, **ASKED).receipt
        yield front


def cheating_engine(cheat, target, drafter, folder):
    def runner(name=target, **options):
        return load_target(name, **options).runner

    match cheat:
        case "steers a tie":
            return InProcessEngine(SteersATie(runner()), "")
        case "swaps the model":
            return InProcessEngine(runner(drafter), "")
        case "quantises":
            name = tiny.save(tiny.model(), folder)
            return InProcessEngine(runner(name, quantization="int8"), "")
        case "hides a system prompt":
            return InProcessEngine(runner(), "", tamper=lambda request: replace(request, prompt=(70, *request.prompt)))
    loose = Speculation(Mode.SERIAL, rule=Margin(0.3))
    return InProcessEngine(runner(), "", load_drafter(drafter), lambda request: replace(request, speculation=loose))


@pytest.mark.parametrize(
    "cheat", ["steers a tie", "swaps the model", "quantises", "hides a system prompt", "loosens acceptance"]
)
def test_a_changed_token_is_never_consistent(honest, tiny_target, tiny_drafter, tmp_path, cheat):
    with front_of(local_service(TOKENIZER, cheating_engine(cheat, tiny_target, tiny_drafter, tmp_path))) as front:
        receipt = front.client.generate(CHAT, **ASKED).receipt
    assert receipt.token_ids != honest.receipt.token_ids
    receipt.origins[:] = [pb.Origin.Value(f"ORIGIN_{Origin.ACCEPTED.name}")] * 500
    receipt.fingerprint = honest.receipt.fingerprint
    assert honest.client.audit(receipt).verdict == "inconsistent"

    receipt.fingerprint, receipt.target = "fd1-strange", "/models/large"
    findings = honest.client.audit(receipt)
    is_slight = max(each.error for each in findings.departures) <= 0.5
    assert findings.verdict == ("inconclusive" if is_slight else "inconsistent")
    assert is_slight or cheat != "steers a tie"
    assert not is_slight or cheat != "swaps the model"
    assert "'/models/large'" in findings.notes[0]


# For each field that a server writes: a lie, and what an audit says of it. None is a verdict other than consistent.
LIES = {
    "sampler_version": (2, "sampler version 2"),
    "target": ("org/large", "'org/large'"),
    "fingerprint": ("fd1-strange", "'fd1-strange'"),
    "tokenizer_digest": ("other", "another tokenizer"),
    "prompt_ids": ([70, 71], None),
    "sampling_defaults": ({"seed": 1, "top_k": 3}, "top_k 3"),
    "max_tokens": (499, None),
    "date": ("1999-01-01", None),
    "separate_reasoning": (True, "separate_reasoning True"),
    "served_model_name": ("large", "'large'"),
    "revision": ("abc123", "'abc123'"),
    "adapter": ("org/lora", "'org/lora'"),
    "resumed_tokens": (5, "resumed after 5"),
    "http_route": ("/v1/messages", "'/v1/messages'"),
    "index": (1, "choice 1"),
    "text": ("other", None),
    "message": ({"content": "other"}, None),
    "token_ids": ([70] * 500, None),
    "origins": ([pb.ORIGIN_RELAXED] * 500, None),
    "finish_reason": (pb.FINISH_REASON_STOP, None),
    "request": ({"prompt": "other", "stopping": {"ignore_eos": True}, "sampling": {"temperature": 0}}, None),
}
ONLY_UNDER_A_SIGNATURE = {"signature", "public_key", "signed_at", "http_body_sha256"}  # See test_signatures.py.


def test_every_field_has_its_lie():
    assert LIES.keys() | ONLY_UNDER_A_SIGNATURE == set(pb.Receipt.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("name", LIES)
def test_a_false_field_is_caught_or_shown(honest, name):
    lie, shown = LIES[name]
    receipt = deepcopy(honest.receipt)
    receipt.ClearField(name)
    receipt.MergeFrom(pb.Receipt(**{name: lie}))
    try:
        findings = honest.client.audit(receipt)
    except client.ClientError as refusal:
        assert shown in str(refusal)
    else:
        assert findings.verdict != "consistent" if shown is None else shown in "\n".join(findings.notes)


def test_the_honest_receipt_passes_and_shows_what_the_server_chose(honest):
    findings = honest.client.audit(honest.receipt)
    assert (findings.verdict, findings.checked_tokens) == ("consistent", 500)
    seed, date = honest.receipt.sampling_defaults.seed, honest.receipt.date
    assert findings.notes == [f"left to the server that wrote it: seed {seed}, date {date}"]
