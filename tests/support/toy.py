"""Stand-in models. Their KV cache holds the tokens themselves, so any slip in paging changes what they see."""

import zlib
from functools import cache

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.families import Shape
from foredraft.models.sampling import Sampler

VOCAB_SIZE = 12
STATES = 1 << 14


@cache
def _table(seed, vocab_size):
    return np.random.default_rng(seed).normal(size=(STATES, vocab_size)).astype(np.float32)


def _state(context):
    return zlib.crc32(np.asarray(context, np.int64).tobytes()) % STATES


def target(vocab_size=VOCAB_SIZE, spread=1.5):
    """A model is a function from a context to logits."""
    return lambda context: spread * _table(0, vocab_size)[_state(context)]


def blurred(model, amount):
    return lambda context: (logits := model(context)) + amount * _table(1, len(logits))[_state(context)]


def right_with_chance(model, chance):
    """For greedy decoding: right or wrong independently at each position, and just as sure of itself either way."""

    def guess(context):
        logits = model(context)
        draw = zlib.crc32(np.asarray(context, np.int64).tobytes(), 1) * 2654435761 % 2**32 / 2**32
        return logits if draw < chance else np.roll(logits, 1)

    return guess


class ToyRunner:
    kernels = "toy"
    page_bytes = 1

    def __init__(self, model, context_length=4096):
        self.model = model
        self.shape = Shape(len(model([0])), context_length, 1, 1, 1)
        self.contexts = []  # What each segment of the last pass saw, up to its end.

    def reserve(self, pages):
        self.kv = np.full((pages, PAGE_SIZE), -1, np.int64)

    def forward(self, segments, background=False):
        for segment in segments:  # All writes come before any read, as in the kernels.
            assert segment.start + len(segment.tokens) <= self.shape.context_length
            if segment.fork is not None:
                self.kv[segment.pages[segment.start // PAGE_SIZE]] = self.kv[segment.fork]
            for position, token in enumerate(segment.tokens, segment.start):
                assert 0 <= token < self.shape.vocab_size
                self.kv[segment.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
        self.contexts = [self.kv[list(s.pages)].ravel()[: s.start + len(s.tokens)] for s in segments]
        rows = [
            self.model(context[: len(context) - back])
            for segment, context in zip(segments, self.contexts, strict=True)
            for back in reversed(range(segment.outputs))
        ]
        return np.array(rows, np.float32).reshape(-1, self.shape.vocab_size)


def alone(model, request, matcher=None):
    """The reference: what the model writes by itself, with no scheduler, pages or drafts."""
    sampler, text = Sampler(request, matcher), list(request.prompt)
    while len(text) < request.max_length:
        text.append(sampler.field(model(text), text, ()).pick())
        if text[-1] in request.end_tokens:
            break
    return text[len(request.prompt) :]
