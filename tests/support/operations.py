"""A small program around each operation, for holding a tuned back end to the torch one."""

import random

import numpy as np
import torch

from foredraft.decoding.batch import Segment
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import HeadNorms, Heads
from foredraft.models.runner import Shape, forward
from foredraft.models.weights.matrix import FloatMatrix
from foredraft.models.weights.tensors import Tensors, Weights

SHAPE, WIDTH = Shape(vocab_size=50, context_length=96), 36  # No size is a multiple of a vector's.
TOKENS = random.Random(0).choices(range(SHAPE.vocab_size), k=75)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def matrix(outputs, inputs):
    return FloatMatrix(noise(outputs, inputs) * inputs**-0.5, torch.float32)


def norm_weights(width):
    return Weights(Tensors("", {"weight": noise(width), "bias": noise(1, width)[0]}, torch.float32))


def attention(heads=(4, 2, 12), pairs=None, normed=False, **options):
    def record(b, x):
        own = Heads(*heads)
        angles = None if pairs is None else noise(SHAPE.context_length, pairs)
        rope = None if pairs is None else torch.stack([angles.cos(), angles.sin()], 1)
        norms = HeadNorms(noise(own.size), noise(1, own.size)[0], 1e-3) if normed else None
        qkv = b.multiply(x, matrix((own.queries + 2 * own.kv) * own.size, x.width))
        return b.attention(qkv, own, rope=rope, norms=norms, **options)

    return record


def joined(b, x, weigh):
    """A sublayer's result joins the stream, which is normed and also read again."""
    stream = b.add(x, weigh(b.multiply(x, matrix(WIDTH, WIDTH))))
    return b.concat(b.rms_norm(stream, norm_weights(WIDTH), 1e-3), stream)


# From the builder and an input of WIDTH columns to a result.
CASES = {
    "embed by position": lambda b, x: b.add(x, b.embed(matrix(SHAPE.context_length, WIDTH), by_position=True)),
    "rms norm": lambda b, x: b.rms_norm(x, norm_weights(WIDTH), 0.1, offset=1.0),
    "layer norm": lambda b, x: b.layer_norm(x, norm_weights(WIDTH), 0.1),
    "joined linear": lambda b, x: b.multiply(x, matrix(7, WIDTH), matrix(30, WIDTH), bias=noise(37)),
    "gelu": lambda b, x: b.activate(b.multiply(x, matrix(21, WIDTH)), "gelu_new"),
    "gated silu": lambda b, x: b.activate(b.multiply(x, matrix(42, WIDTH), bias=noise(42)), "silu", gated=True),
    "scale": lambda b, x: b.add(b.scale(x, noise(WIDTH)), x),
    "scaled update": lambda b, x: joined(b, x, lambda update: b.scale(update, 0.3)),
    "normed update": lambda b, x: joined(b, x, lambda update: b.rms_norm(update, norm_weights(WIDTH), 1e-3)),
    "soft cap": lambda b, x: b.soft_cap(x, 0.5),
    "slice and concat": lambda b, x: b.concat(b.slice(x, 20, 9), x, b.slice(x, 3, 4)),
    "attention with rope and norms": attention(pairs=6, normed=True),
    "attention with partial rope": attention(pairs=4, normed=True),
    "attention with a window and a cap": attention(window=9, cap=0.7, scale=0.9),
    "attention with one key head": attention(heads=(32, 1, 20)),
    "top k": lambda b, x: b.top_k(x, 5),
}
# These see where their segment begins or ends, so a text in pieces is rightly another thing.
BY_SEGMENT = {
    "attention that looks ahead": attention(window=4, causal=False),
    "segment conv": lambda b, x: b.segment_conv(x, b.multiply(x, matrix(3 * 4, WIDTH)), noise(3, WIDTH)),
}


def program(name):
    """Every program has a plane of another shape before the operation, and reads its result with a product."""
    b = Builder(SHAPE, torch.float32)
    x = attention(heads=(2, 2, 18))(b, embedded := b.embed(FloatMatrix(noise(SHAPE.vocab_size, WIDTH), torch.float32)))
    x = b.wanted((CASES | BY_SEGMENT)[name](b, b.add(x, embedded)))
    b.multiply(x, matrix(SHAPE.vocab_size, x.width))
    return b.finish()


def two_texts(runner, length=30):
    """The outputs of two segments in one pass, of which the first continues an earlier pass."""
    runner.reserve(3)
    forward(runner, [Segment(TOKENS[:3], 0, [2, 0], 0)])
    return forward(runner, [Segment(TOKENS[3:length], 3, [2, 0], length - 3), Segment(TOKENS[40:44], 0, [1], 3)])


def at_once(runner, tokens=TOKENS):
    runner.reserve(5)
    return forward(runner, [Segment(tokens, 0, range(5), len(tokens))])


def in_pieces(runner, seed, tokens=TOKENS):
    """The same as `at_once`, from random chunks, with rejected drafts to roll back and with batch mates."""
    rng, rows, start = random.Random(seed), [], 0
    pages = rng.sample(range(12), 12)
    runner.reserve(12)
    while start < len(tokens):
        chunk = tokens[start : start + rng.choice([1, 1, 2, 3, 5, 6, 7, 13, 30])]
        rejected = rng.choices(tokens, k=rng.randrange(5))
        mates = [Segment(rng.choices(tokens, k=rng.randint(1, 9)), 0, [page], 1) for page in pages[: rng.randrange(4)]]
        logits = forward(runner, [*mates, Segment(chunk + rejected, start, pages[4:], len(chunk + rejected))])
        rows.append(logits[len(mates) :][: len(chunk)])
        start += len(chunk)
    return np.concatenate(rows)
