"""The fused sampler against the host's."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from rig import DEVICE, ON_CARD, sized

from foredraft.decoding.request import Request, Sampling
from foredraft.models.backends.gpu.layout import MAX_ROWS, bucket
from foredraft.models.backends.gpu.sampler import FusedSampler
from foredraft.models.backends.gpu.top_tokens import uniform
from foredraft.models.sampling import noise
from foredraft.models.sampling.sampler import Sampler

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 2.0, "top_k": 64},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.3, "top_p": 0.7},
    {"temperature": 3.0, "min_p": 0.2},
    {"temperature": 1.5, "top_k": 5, "top_p": 0.95, "min_p": 0.5},
    {"temperature": 1e-300, "top_p": 0.9},
]


def both(rows, samplings):
    """The device's top tokens for each row, and the samplers that it stood in for."""
    samplers = [Sampler(Request("", (1, 2, 3), 1, sampling)) for sampling in samplings]
    logits = torch.zeros(MAX_ROWS, rows.shape[1], device=DEVICE)
    logits[: len(rows)] = torch.from_numpy(rows)
    fused = FusedSampler(logits)
    fused.fill([sampler.row_sampling((1, 2, 3), ()) for sampler in samplers], bucket(len(rows)))
    fused.run(bucket(len(rows)))
    return fused.read(fused.results[: len(rows)].cpu().numpy()), samplers


@triton.jit
def _uniforms(key, out):
    token = tl.arange(0, 64)
    tl.store(out + token, uniform(tl.load(key).to(tl.uint64, bitcast=True), token * 4099))


def test_the_noise_bits_are_the_hosts():
    out = torch.empty(64, dtype=torch.float64, device=DEVICE)
    _uniforms[(1,)](torch.tensor([-12345], device=DEVICE), out)
    assert out.tolist() == [noise.uniform(2**64 - 12345, token * 4099) for token in range(64)]


@pytest.mark.parametrize("size", sized([1500], [128256, 262208]))
def test_the_top_tokens_are_the_hosts(size):
    count = len(SETTINGS) * (60 if ON_CARD else 2)
    rows = 3 * np.random.default_rng(0).standard_normal((count, size), np.float32)
    rows[count // 2 :] = np.round(rows[count // 2 :] * 2) / 2  # Ties, at every filter's edge.
    found, samplers = both(rows, [Sampling(seed, **SETTINGS[seed % len(SETTINGS)]) for seed in range(count)])
    assert all(found[: count // 2]) and found.count(None) <= count // 8
    for top, sampler, row in zip(found, samplers, rows, strict=True):
        if top:
            tokens, scores = sampler.process(row, (1, 2, 3), ()).top_tokens(len(top.tokens))
            assert (top.tokens, top.scores) == (tokens, pytest.approx(scores, abs=1e-12))
    assert [len(top.tokens) for top in found[:3]] == [8, 8, 8]


def test_a_row_in_doubt_is_left_to_the_host():
    rows = np.full((5, 200), -np.inf, np.float32)
    rows[0, :2], rows[1], rows[2, :2], rows[3, :2] = (1, np.nan), 0, (1, np.inf), 0
    # Token 1 has the better noise, and exactly top_p's mass above it.
    seed = next(s for s in range(99) if Sampler(Request("", (1, 2, 3), 1, Sampling(s))).process(rows[3], (), ()).pick())
    found, _ = both(rows, [Sampling(), Sampling(top_k=3), Sampling(), Sampling(seed, top_p=0.5), Sampling()])
    assert found == [None] * 5
