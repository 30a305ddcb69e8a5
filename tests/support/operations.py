"""A small program around each operation, for holding a tuned back end to the torch one."""

import random

import numpy as np
import torch

from foredraft.decoding.batch import Segment, StateSizes, StateUse, whole_text
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Clamp, Expert, HeadNorms, Heads, Routing, ScanHeads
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


def attention(heads=(4, 2, 12), pairs=None, normed=False, normed_values=False, shared=False, **options):
    def record(b, x):
        own = Heads(*heads)
        angles = None if pairs is None else noise(SHAPE.context_length, pairs)
        rope = None if pairs is None else torch.stack([angles.cos(), angles.sin()], 1)
        norms = HeadNorms(noise(own.size), noise(1, own.size)[0], 1e-3, normed_values) if normed else None
        qkv = b.multiply(x, matrix((own.queries + 2 * own.kv) * own.size, x.width))
        first = b.attention(qkv, own, rope=rope, norms=norms, **options)
        if not shared:
            return first
        queries = b.multiply(first, matrix(own.queries * own.size, first.width))
        return b.attention(queries, own, rope=rope, norms=norms, sharing=first, **options)

    return record


def experts(routing, function="silu", gated=True, biased=False, count=12, units=21):
    def record(b, x):
        def expert(number):
            ups = noise(count, 2, units, WIDTH)[number, : 1 + gated] * WIDTH**-0.5
            down = FloatMatrix(noise(count, WIDTH, units)[number] * units**-0.5, torch.float32)
            biases = (noise(count, len(ups) * units)[number], noise(count, WIDTH)[number]) if biased else ()
            return Expert(tuple(FloatMatrix(up, torch.float32) for up in ups), down, *biases)

        all_negative = noise(count) - 12 if biased else None
        route = b.route(x, noise(count, WIDTH) * WIDTH**-0.5, routing, all_negative)
        return b.experts(x, route, list(map(expert, range(count))), function, gated)

    return record


def scan(heads, delta_rule, **options):
    def record(b, x):
        own = ScanHeads(*heads)
        qkv = b.multiply(x, matrix(2 * own.keys * own.key_size + own.values * own.value_size, WIDTH))
        steps = b.multiply(x, matrix(own.values * (1 + delta_rule), WIDTH))
        rates, step_bias = -noise(own.values).exp() / 9, noise(1, own.values)[0]
        scanned = b.scan(qkv, steps, own, delta_rule=delta_rule, rates=rates, step_bias=step_bias, **options)
        return b.normalize(scanned, noise(own.value_size), 0.1)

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
    "attention with sinks": attention(window=9, sinks=noise(4) + 1),
    "attention that shares a plane": attention(pairs=6, normed=True, normed_values=True, shared=True),
    "norm by groups": lambda b, x: b.normalize(x, noise(3, WIDTH // 3), 0.1),
    "squared relu": lambda b, x: b.activate(b.multiply(x, matrix(21, WIDTH)), "relu2"),
    "plain gate": lambda b, x: b.gate(x, b.multiply(x, matrix(WIDTH, WIDTH))),
    "silu gate": lambda b, x: b.gate(x, b.multiply(x, matrix(WIDTH, WIDTH)), "silu"),
    "one sigmoid gate": lambda b, x: b.gate(x, b.multiply(x, matrix(1, WIDTH)), "sigmoid"),
    "experts": experts(Routing(3)),
    "experts, not renormalised": experts(Routing(2, renormalize=False, scales=noise(12)), "gelu_new"),
    "experts with biases and a clamp": experts(Routing(4), Clamp(1.7, 0.8), biased=True),
    "experts by groups": experts(Routing(3, True, bias=noise(12) / 4, groups=4, kept_groups=2), "relu2", gated=False),
    "conv": lambda b, x: b.conv(x, noise(WIDTH, 3), None),
    "conv with a bias and silu": lambda b, x: b.conv(x, noise(WIDTH, 4), noise(WIDTH), "silu"),
    "delta rule": scan((2, 4, 10, 7), delta_rule=True),
    "mamba2": scan((1, 3, 6, 40), delta_rule=False, skip=noise(2, 3)[0], step_limits=(0.3, 1.5)),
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
    runner.reserve(3, StateSizes(slots=2, entries=2))
    forward(runner, [Segment(TOKENS[:3], 0, [2, 0], 0, state=StateUse(None, (), 1, 1, [1, 0]))])
    continued = Segment(TOKENS[3:length], 3, [2, 0], length - 3, state=StateUse(1, [1, 0], 1, length))
    return forward(runner, [continued, Segment(TOKENS[40:44], 0, [1], 3, state=StateUse(None, (), 0, 4))])


def at_once(runner, tokens=TOKENS):
    runner.reserve(5)
    return forward(runner, [whole_text(tokens, len(tokens))])


def in_pieces(runner, seed, tokens=TOKENS):
    """The same as `at_once`, from random chunks, with rejected drafts to roll back and with batch mates.

    A recurrent state is saved at any place on the way, to either of two slots.
    """
    rng, rows, start = random.Random(seed), [], 0
    pages, entries = rng.sample(range(12), 12), range(len(tokens) + 4)
    runner.reserve(12, StateSizes(slots=6, entries=len(entries)))
    slot, unsaved = None, []
    while start < len(tokens):
        chunk = tokens[start : start + rng.choice([1, 1, 2, 3, 5, 6, 7, 13, 30])]
        rejected, end = rng.choices(tokens, k=rng.randrange(5)), start + len(chunk)
        mates = [
            Segment(text, 0, [page], 1, state=StateUse(None, (), own_slot, len(text)))
            for own_slot, page in enumerate(pages[: rng.randrange(4)])
            for text in [rng.choices(tokens, k=rng.randint(1, 9))]
        ]
        saved = rng.choice([end, rng.randint(start - len(unsaved), end)])
        log = rng.sample([entry for entry in entries if entry not in unsaved], end - max(saved, start) + len(rejected))
        state = StateUse(slot, unsaved, rng.choice([4, 5]), saved, log)
        own = Segment(chunk + rejected, start, pages[4:], len(chunk + rejected), state=state)
        rows.append(forward(runner, [*mates, own])[len(mates) :][: len(chunk)])
        kept = [*unsaved, *log[: len(log) - len(rejected)]]
        slot, unsaved, start = state.target, kept[len(kept) - (end - saved) :], end
    return np.concatenate(rows)
