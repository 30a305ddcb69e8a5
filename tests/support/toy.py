"""Stand-in models. Their KV cache holds the tokens themselves, so any slip in paging changes what they see."""

import zlib
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np

from foredraft.decoding.batch import NO_STATE, ONE_STATE, PAGE_SIZE, StateSizes
from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.models.drafters.block.model import Slots
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.runner import NO_SLIDING, PackedRows, Result, Shape, Sliding, Wrapper
from foredraft.models.sampling.sampler import Sampler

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
    state_bytes = NO_STATE
    sliding = NO_SLIDING
    page_bytes = 1

    def __init__(self, model, context_length=4096):
        self.model = model
        self.shape = Shape(len(model([0])), context_length)
        self.contexts = []  # What each segment of the last pass saw, up to its end.

    def reserve(self, pages, states=ONE_STATE, sliding_pages=None):
        self.kv = np.full((pages, PAGE_SIZE), -1, np.int64)

    def run(self, batch):
        batch.meanwhile()
        return Result(self.forward(batch.segments))

    def forward(self, segments):
        for segment in segments:  # All writes come before any read, as in the kernels.
            assert segment.start + len(segment.tokens) <= self.shape.context_length
            if segment.fork is not None:
                self.kv[segment.pages[segment.start // PAGE_SIZE]] = self.kv[segment.fork]
            for position, token in enumerate(segment.tokens, segment.start):
                assert 0 <= token < self.shape.vocab_size
                self.kv[segment.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
        self.contexts = [self.kv[list(s.pages)].ravel()[: s.start + len(s.tokens)] for s in segments]
        return self.logits(segments)

    def logits(self, segments):
        rows = [
            self.model(context[: len(context) - back])
            for segment, context in zip(segments, self.contexts, strict=True)
            for back in reversed(range(segment.outputs))
        ]
        return np.array(rows, np.float32).reshape(-1, self.shape.vocab_size)


class HybridToyRunner(ToyRunner):
    """Its state is the whole text that it has read, and its logits come from that alone.

    It takes the phases of the kernels: all rows are logged, then the segments that save run, and then the others.
    """

    state_bytes = StateSizes(1, 1)

    def reserve(self, pages, states=ONE_STATE, sliding_pages=None):
        super().reserve(pages)
        self.reserved, self.slots, self.log = states, {}, {}

    def run(self, batch):
        batch.meanwhile()
        self.forward([replace(segment, outputs=0) for segment in batch.segments])
        in_pages, uses = self.contexts, [segment.checked_state(self.reserved) for segment in batch.segments]
        for segment, use in zip(batch.segments, uses, strict=True):
            self.log.update(zip(use.log, segment.tokens[len(segment.tokens) - len(use.log) :], strict=True))
        self.contexts = [None] * len(uses)
        for index in sorted(range(len(uses)), key=lambda index: (uses[index].target is None, -index)):
            use = uses[index]
            state = self.slots.get(use.source, []) + [self.log[entry] for entry in use.replay]
            self.contexts[index] = np.array(state + list(batch.segments[index].tokens))
            if use.target is not None:
                self.slots[use.target] = self.contexts[index][: use.saved_length].tolist()
        self.agrees_with_its_pages = all(map(np.array_equal, in_pages, self.contexts))
        return Result(self.logits(batch.segments))


class SlidingToyRunner(ToyRunner):
    """It has sliding layers too, whose pages must show each row the same window of the text as the others do."""

    def __init__(self, model, window):
        super().__init__(model)
        self.sliding, self._layers = Sliding(window, 1), ToyRunner(model)

    def reserve(self, pages, states=ONE_STATE, sliding_pages=None):
        super().reserve(pages)
        self._layers.reserve(sliding_pages or pages)

    def run(self, batch):
        result = super().run(batch)
        self._layers.forward([replace(segment.in_sliding_layers(), outputs=0) for segment in batch.segments])
        for segment, whole, seen in zip(batch.segments, self.contexts, self._layers.contexts, strict=True):
            first = max(segment.start + 1 - self.sliding.window, 0)
            assert np.array_equal(seen[first:], whole[first:]), "a sliding layer read another text"
        return result


class _Tapped(Wrapper):
    """A position's feature names its token."""

    def run(self, batch):
        features = np.eye(self.shape.vocab_size, dtype=np.float32)[PackedRows.of(batch.segments).tokens]
        return self.inner.run(batch)._replace(features=features)


def tapped(model, make_runner=ToyRunner):
    runner = _Tapped(make_runner(model))
    return FeatureStore(runner, runner.shape.vocab_size)


class ToyBlocks(ToyRunner):
    """A block drafter that knows a text only from its features, and fills a block by following `model` greedily."""

    def __init__(self, model, size=6, context_length=4096):
        super().__init__(model, context_length)
        self.config = SimpleNamespace(shape=self.shape, block=BlockShape(size, size - 1, mask=0))
        self.texts = {}  # What each block of the last step followed, by its last page.

    def remember(self, segments, features):
        tokens = iter(features.argmax(1))
        self.forward([replace(s, tokens=[next(tokens) for _ in s.tokens]) for s in segments])

    def draft(self, blocks):
        self.forward([replace(block, outputs=0) for block in blocks])
        logits = []
        for block, context in zip(blocks, self.contexts, strict=True):
            text = context[: block.start + 1].tolist()
            self.texts[block.pages[-1]] = text.copy()
            for _ in range(block.outputs):
                logits.append(self.model(text))
                text.append(logits[-1].argmax())
        return Slots(np.tile(np.arange(self.shape.vocab_size), (len(logits), 1)), np.array(logits), None)

    def scores(self, slots, slot, previous):
        return slots.logits[slot]


def alone(model, request, matcher=None):
    """The reference: what the model writes by itself, with no scheduler, pages or drafts."""
    sampler, text = Sampler(request, matcher), list(request.prompt)
    while len(text) < request.max_length:
        text.append(sampler.process(model(text), text, ()).pick())
        if text[-1] in request.end_tokens:
            break
    return text[len(request.prompt) :]
