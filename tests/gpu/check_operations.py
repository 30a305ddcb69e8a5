"""Each operation on the GPU back end, against its definition in torch."""

import numpy as np
import pytest
import torch
from rig import DEVICE, NARROW, ON_CARD

from foredraft.decoding.batch import Segment, SlidingPages
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads
from foredraft.models.runner import forward
from foredraft.models.weights.matrix import FloatMatrix
from support import operations
from support.operations import BY_SEGMENT, CASES, SHAPE, at_once, in_pieces, matrix, noise, two_texts

WIDE = 520  # A product with so many inputs comes in parts.


def norms_around_sums(b, x):
    """None of the grouped norms may be fused with a sum, and a sum may have several norms."""
    by_groups = b.normalize(b.add(x, b.multiply(x, matrix(WIDE, WIDE))), noise(4, WIDE // 4), 1e-3)
    update = b.normalize(b.multiply(x, matrix(WIDE, WIDE)), noise(WIDE // 5), 1e-3)
    stream = b.add(by_groups, update)
    first, second = b.normalize(stream, noise(WIDE), 1e-3), b.normalize(stream, noise(1, WIDE), 0.1)
    return b.concat(b.add(first, second), first)


def slices_of_parts(b, x):
    product = b.multiply(x, *(matrix(70, WIDE).rows(range(row, row + 7)) for row in range(63, -1, -7)))
    gated = b.gate(b.slice(product, 3, 20), b.slice(product, 69, 1), "sigmoid")
    activated = b.activate(b.slice(product, 9, 40), "relu2", gated=True)
    stream = b.add(b.add(gated, activated), b.slice(product, 1, 20))
    attended = b.attention(b.slice(product, 5, 24), Heads(1, 1, 8), rope=None)
    return b.concat(b.normalize(stream, noise(20), 0.1), b.normalize(b.slice(product, 7, 30), noise(10), 0.1), attended)


@pytest.mark.parametrize("record", [norms_around_sums, slices_of_parts])
def test_fusions_and_views_keep_the_meaning_of_a_graph(record):
    b = Builder(SHAPE, torch.float32)
    x = b.wanted(record(b, b.embed(FloatMatrix(noise(SHAPE.vocab_size, WIDE), torch.float32))))
    b.multiply(x, matrix(SHAPE.vocab_size, x.width))
    runners = GpuRunner(b.finish(), str(DEVICE), use_graphs=False), TorchRunner(b.finish())
    np.testing.assert_allclose(*(at_once(runner, [3, 1, 4]) for runner in runners), atol=2e-4)


@pytest.mark.parametrize("name", CASES | BY_SEGMENT)
def test_it_computes_what_torch_does(name):
    program, length = operations.program(name), 30 if ON_CARD else 7
    runner = GpuRunner(program, str(DEVICE))
    np.testing.assert_allclose(two_texts(runner, length), two_texts(TorchRunner(program), length), atol=2e-4)
    if ON_CARD and name in CASES:
        np.testing.assert_array_equal(in_pieces(runner, seed=0), at_once(runner))


def test_a_float32_matrix_keeps_its_bits_beside_one_of_16():
    b, fine = Builder(SHAPE, NARROW), 1 + 2.0**-13
    x = b.wanted(b.embed(FloatMatrix(torch.ones(SHAPE.vocab_size, 1), NARROW)))
    b.multiply(x, FloatMatrix(torch.ones(49, 1), NARROW), FloatMatrix(torch.tensor([[fine]]), torch.float32))
    assert at_once(GpuRunner(b.finish(), str(DEVICE), use_graphs=False), [0])[0, -2:].tolist() == [1, fine]


def test_sliding_layers_go_by_pages_of_their_own():
    runner, tokens = GpuRunner(operations.program("attention with sinks"), str(DEVICE)), operations.TOKENS[:35]
    whole = at_once(runner, tokens)
    runner.reserve(4, sliding_pages=3)
    forward(runner, [Segment(tokens[:32], 0, [3, 1], 0, sliding=SlidingPages([2, 0]))])
    text = Segment(tokens[32:34], 32, [3, 1, 0], 2, sliding=SlidingPages([0, 0, 2]))  # Its first page is used again.
    branch = Segment(tokens[34:], 34, [3, 1, 2], 1, fork=0, sliding=SlidingPages([0, 0, 1], fork=2))
    np.testing.assert_allclose(forward(runner, [text, branch]), whole[32:], atol=0 if ON_CARD else 1e-5)
