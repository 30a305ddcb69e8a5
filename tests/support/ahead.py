"""A block drafter that runs ahead, in the simulator: its host, and a toy one."""

import numpy as np

from foredraft.decoding.drafter.ahead_planner import AheadPlanner
from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.d3d.propose import propose_ahead
from foredraft.models.runner import Wrapper
from support import toy
from support.simulator import DrafterHost


class AheadHost(DrafterHost):
    def make_planner(self, pool, *rest):
        block, cost = self.runner.block, self.world.drafter_cost
        per_block = (cost(4 * block.rows) - cost(block.rows)) / 3
        costs = DrafterCosts(max(cost(block.rows) - per_block, 0), per_block, (cost(256) - cost(8)) / 248)
        return AheadPlanner(pool, costs, block, self.runner.shape.context_length, *rest)

    def propose(self, step):
        results = propose_ahead(self.runner, step, self.simulation.target_runner.shape.vocab_size)
        blocks = [expansion for expansion in step.expansions if expansion.segment.outputs]
        self.simulation.seen["blocks"] += len(blocks)
        self.simulation.seen["steps"] += 1
        if texts := getattr(self.runner, "texts", None):  # A wrong page would only make drafts worse.
            expected = [block.tree.tokens + [node.token for node in block.path] for block in blocks]
            expected = [[token if token < self.runner.shape.vocab_size else 0 for token in text] for text in expected]
            assert texts == expected, "the drafter read another text"
            texts.clear()
        return results

    def compute(self, seconds, finish):
        step = self.last

        def finish_and_observe(took):
            finish(took)
            self.planner.observe_step(step, took)

        super().compute(seconds, finish_and_observe)


class Hosted(Wrapper):
    """A real runner of D3D, as the simulator takes it."""

    host = AheadHost

    def __init__(self, runner, block):
        super().__init__(runner)
        self.block = block


class ToyAhead(toy.ToyRunner):
    """It fills a block by following `model` greedily from the anchor."""

    host = AheadHost

    def __init__(self, model, size=6, context_length=4096):
        super().__init__(model, context_length)
        self.block = BlockShape(size, size - 1, mask=0)
        self.texts = []  # What each block followed.

    def logits(self, segments):
        rows = []
        for segment, context in zip(segments, self.contexts, strict=True):
            assert segment.causal == (not segment.outputs)
            text = context[: segment.start + 1].tolist()
            self.texts += [text.copy()] * (segment.outputs > 0)
            for _ in range(segment.outputs):
                logits = self.model(text)
                order = np.argsort(-logits)
                rows.append([*logits[order], *order])
                text.append(order[0])
        return np.array(rows, np.float32).reshape(-1, 2 * self.shape.vocab_size)
