"""Heads in the simulator, and a toy one that shows any slip in pairing features with tokens."""

from types import SimpleNamespace

import numpy as np

from foredraft.decoding.batch import NO_STATE, PAGE_SIZE
from foredraft.decoding.drafter.head_planner import HeadPlanner
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.drafters.heads.model import HeadRows
from foredraft.models.drafters.heads.propose import propose_with_head
from foredraft.models.runner import NO_SLIDING, PackedRows, Shape, Wrapper
from support.simulator import DrafterHost, Simulation

TRUE_SCALE = 1e6  # Of the target's features, which is beyond float16.


class HeadHost(DrafterHost):
    def make_planner(self, pool, *rest):
        costs = DrafterCosts.of(self.world.drafter_cost)
        return HeadPlanner(pool, costs, self.runner.runner.shape.context_length, *rest)

    def propose(self, step):
        model = self.runner.model
        results = propose_with_head(model, step, self.simulation.target_runner.shape.vocab_size)
        for expansion, rows in zip(step.expansions, getattr(model, "contexts", ()), strict=False):
            text, committed = expansion.tree.tokens + [node.token for node in expansion.path], expansion.tree.model_text
            expected = [[text[at], text[at + 1], at < len(committed)] for at in range(len(text) - 1)]
            assert rows.tolist() == expected[: len(rows)], "the head read other features or tokens"
            assert not expansion.segment.outputs or len(rows) == len(expected), "the head guessed too early"
            self.simulation.seen["own features"] += bool(expansion.path)
        return results


def hosted(head):
    """The head, as the simulator takes a drafter."""
    return SimpleNamespace(model=head, runner=head.runner, host=HeadHost)


def simulate(tapped_target, head, world=None, seed=0):
    return Simulation(tapped_target, hosted(head), world, seed)


class _Tapped(Wrapper):
    """A position's feature names its token."""

    def run(self, batch):
        features = np.eye(self.shape.vocab_size, dtype=np.float32)[PackedRows.of(batch.segments).tokens]
        return self.inner.run(batch)._replace(features=TRUE_SCALE * features)


def tapped(toy_runner):
    return FeatureStore(_Tapped(toy_runner), toy_runner.shape.vocab_size, any_range=True)


class ToyHead:
    """For each row its cache holds the token that the feature names, its own token, and if the feature was true."""

    state_bytes, sliding = NO_STATE, NO_SLIDING

    def __init__(self, model, vocab_size, context_length=4096):
        self.model, self.runner, self.shape = model, self, Shape(vocab_size, context_length)

    def reserve(self, pages, *_):
        self.kv = np.full((pages, PAGE_SIZE, 3), -1)

    def run(self, segments, features, *_):
        given, size = iter(features), self.shape.vocab_size
        for segment in segments:
            segment.check(self.shape.context_length)
            for (at, token), feature in zip(enumerate(segment.tokens, segment.start), given, strict=False):
                is_true = np.isclose(feature.max(), TRUE_SCALE, rtol=1e-3)
                self.kv[segment.pages[at // PAGE_SIZE], at % PAGE_SIZE] = feature.argmax(), token, is_true
        self.contexts = [self.kv[list(segment.pages)].reshape(-1, 3)[: segment.end] for segment in segments]
        texts = [[rows[0, 0], *rows[:, 1]] for rows, s in zip(self.contexts, segments, strict=True) if s.outputs]
        logits = np.array([np.resize(self.model(text), size) for text in texts], np.float32)
        return HeadRows(np.tile(np.arange(size), (len(texts), 1)), logits, np.eye(size)[[text[-1] for text in texts]])
