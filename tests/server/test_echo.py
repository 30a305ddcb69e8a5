"""Scoring on the real server, as an evaluation harness asks for it."""

import httpx2
import pytest
import torch

from support import tiny


def test_a_batch_has_transformers_logprobs_cold_and_warm(server):
    prompts = [[(7 * place + number) % 300 + 2 for place in range(2 + 20 * number)] for number in range(8)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 3}

    def choices(body):
        return httpx2.post(f"{server.http_url}/v1/completions", json=body, timeout=120).json()["choices"]

    cold, model = choices(body), tiny.model()
    assert choices(body) == cold
    assert choices(body | {"prompt": prompts[5]}) == [cold[5] | {"index": 0}]
    for ids, choice in zip(prompts, cold, strict=True):
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        expected = rows[range(len(rows)), ids[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-3)
