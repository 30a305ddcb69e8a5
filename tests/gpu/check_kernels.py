"""Each kernel against torch in float64, and each row alone against the same row in a batch."""

import random

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, DTYPES, NARROW, ON_CARD, assert_close, noise, sized

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.attention import attend, rows_per_run
from foredraft.models.backends.gpu.cache import copy_forks, store
from foredraft.models.backends.gpu.layout import Layout, bucket
from foredraft.models.backends.gpu.linear import LinearWeights, count_parts, interleave, linear_parts
from foredraft.models.backends.gpu.placement import Stack
from foredraft.models.backends.gpu.rowwise import NormWeights, UpdateWeights, add_norm, add_up
from foredraft.models.program.operations import Heads

SLICES = [slice(3, 4), slice(0, 5), slice(7, 30), slice(60, 110)]  # With all 130 rows, every height of tile.


def dense(weight):
    return (Stack(weight, weight.dtype),)


def linear(x, layer):
    return add_up(linear_parts(x, layer))


@pytest.mark.parametrize("dtype", [pytest.param(NARROW, marks=pytest.mark.essential), *DTYPES[1:]], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), sized([(70, 515)], [(3072, 2048), (4096, 4096), (4096, 14336)]))
def test_linear(outputs, inputs, dtype):
    assert count_parts(outputs, inputs) > 1
    x, bias = noise(130, inputs, dtype=dtype), noise(outputs, dtype=dtype)
    weight = noise(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    layer = LinearWeights(dense(weight), bias)
    whole = linear(x, layer)
    assert_close(whole, F.linear(x.double(), weight.double(), bias.double()))
    assert all(torch.equal(linear(x[rows].clone(), layer), whole[rows]) for rows in SLICES)


@pytest.mark.parametrize(
    ("name", "function"), [("silu", F.silu), ("gelu_new", lambda x: F.gelu(x, approximate="tanh"))]
)
@pytest.mark.parametrize(("units", "inputs"), sized([(37, 64)], [(14336, 4096)]))
def test_gated_activation(units, inputs, name, function):
    x = noise(130, inputs, dtype=NARROW)
    gate, up = noise(2, units, inputs, dtype=NARROW, scale=2 * inputs**-0.5)
    layer = LinearWeights(dense(interleave(gate, up)), None, Activation.of(name), gated=True)
    whole = linear(x, layer)
    assert_close(whole, function(x.double() @ gate.double().T) * (x.double() @ up.double().T), NARROW)
    assert all(torch.equal(linear(x[rows], layer), whole[rows]) for rows in SLICES)


@pytest.mark.parametrize("width", sized([100], [3584, 8192]))
def test_norms(width):
    stream, parts, (weight, bias, first) = noise(130, width), noise(3, 130, width), noise(3, width)
    added = stream + F.rms_norm(parts.sum(0), [width], first, 1e-5)
    for norm, expected in [
        (NormWeights(weight, 1e-5), F.rms_norm(added, [width], weight, 1e-5)),
        (NormWeights(weight, 1e-5, bias), F.layer_norm(added, [width], weight, bias, 1e-5)),
    ]:
        updated, whole = add_norm(stream, parts, norm, torch.float32, UpdateWeights(first, normed=True))
        assert_close(updated, added)
        assert_close(whole, expected)
        for rows in SLICES[:2]:
            _, alone = add_norm(
                stream[rows].clone(), parts[:, rows].clone(), norm, torch.float32, UpdateWeights(first, True)
            )
            assert torch.equal(alone, whole[rows])


class Text:
    """Queries, keys and values for each position, and a cache of NaN with scattered pages."""

    def __init__(self, length, heads, kv_heads, size, dtype, first_page=0):
        self.qkv = noise(length, heads + 2 * kv_heads, size, dtype=dtype)
        self.split = self.qkv.double().transpose(0, 1).split([heads, kv_heads, kv_heads])
        count = pages_for(length) + 3
        *self.pages, self.spare, self.other = random.Random(0).sample(range(first_page, first_page + count), count)
        size = (1, 2, first_page + count, kv_heads, PAGE_SIZE, size)
        self.cache = torch.full(size, torch.nan, dtype=dtype, device=DEVICE)
        self.layout = Layout(DEVICE, length, rows_per_run(Heads(heads, kv_heads, self.qkv.shape[2]), dtype))

    def store(self, *segments):
        """A segment's tokens say which rows of `qkv` it feeds."""
        rows, _ = self.layout.fill(segments, self.cache.shape[2])
        copy_forks(self.cache, self.layout)
        return store(self.qkv[self.layout.tokens[: bucket(rows)]].flatten(1)[None], self.cache[0], self.layout)

    def attend(self, *segments, window=None, causal=True):
        attended = attend(self.store(*segments), self.cache[0], self.layout, 0.2, window, causal)
        return attended[: sum(len(segment.tokens) for segment in segments)]

    def span(self, start, end):
        return Segment(range(start, end), start, self.pages, 0)

    def expected(self, start, end, window=None, causal=True):
        queries, keys, values = (part[None, :, :end] for part in self.split)
        behind = torch.arange(start, end, device=DEVICE)[:, None] - torch.arange(end, device=DEVICE)
        visible = (behind.abs() < (window or end)) & ((behind >= 0) | (not causal))
        out = F.scaled_dot_product_attention(queries[:, :, start:], keys, values, visible, scale=0.2, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "size", "dtype", "window"),
    sized(
        [(280, 3, 1, 24, torch.float32, None), (200, 4, 2, 16, NARROW, 70)],
        [
            (5000, 32, 8, 128, NARROW, None),
            (3000, 28, 4, 128, torch.float16, None),
            (3000, 16, 8, 256, NARROW, 1024),
            (3000, 16, 2, 512, NARROW, None),
        ],
    ),
)
def test_attention(length, heads, kv_heads, size, dtype, window):
    text = Text(length, heads, kv_heads, size, dtype)
    start = length - 12  # The rows lie on both sides of a tile's edge.
    for first in range(0, start, 500):
        text.store(text.span(first, min(first + 500, start)))
    alone = text.attend(text.span(start, start + 1), window=window)
    whole = text.attend(Segment([5], 0, [text.other], 0), text.span(start, length), window=window)[1:]
    assert_close(whole, text.expected(start, length, window), dtype)
    assert torch.equal(alone, whole[:1])
    assert torch.equal(text.attend(text.span(length - 2, length), window=window), whole[-2:])


@pytest.mark.parametrize("window", [None, 4])
def test_attention_that_looks_ahead(window):
    text = Text(80, 8, 1, 16, NARROW)
    text.store(text.span(0, 58))
    found = text.attend(text.span(58, 70), window=window, causal=False)
    assert_close(found, text.expected(58, 70, window, causal=False), NARROW)


@pytest.mark.gib(9)
def test_a_fork_of_a_fork_inherits_old_and_new_rows_and_leaves_its_source_alone():
    # On a card, these pages lie more than 2**31 values into the cache.
    text = Text(24, 2, 1, 16, NARROW, first_page=2**23 if ON_CARD else 0)
    first, trunk = text.pages[:2]
    text.store(text.span(0, 18))
    found = text.attend(
        Segment([18, 19, 0, 1], 18, [first, trunk], 0),
        Segment([20], 20, [first, text.spare], 0, trunk),
        Segment([21], 21, [first, text.other], 0, text.spare),
    )
    assert_close(found[[0, 1, 4, 5]], text.expected(18, 22), NARROW)
    assert torch.equal(text.cache[0, 0, trunk, 0, 4], text.qkv[0, 2])
