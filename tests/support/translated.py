"""A toy drafter with another tokenizer, for the simulator.

The target's tokens 0 to 8 are the drafter's too. It spells each of the others in pieces, from tokens of its own and
shared ones. It knows the target's model, and so guesses as well as its vocabulary lets it.
"""

import numpy as np

from foredraft.decoding.drafter.translating import TranslatingPlanner
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.translated import propose_translated
from support.simulator import DrafterHost

PIECES = {9: (7, 9), 10: (8, 10, 11), 11: (8, 9)}


class ToyTranslation:
    @staticmethod
    def for_drafter(token):
        return PIECES.get(token, (token,))

    @staticmethod
    def for_target(own):
        return own

    @staticmethod
    def joined(tokens):
        return next((token for token, pieces in PIECES.items() if pieces == tuple(tokens)), None)


def in_pieces(model):
    """The model over the drafter's tokens. It is only good when greedy, and past the prompt."""

    def logits(context):
        text, rest = [], list(context)
        while rest:
            token = next((each for each, pieces in PIECES.items() if tuple(rest[: len(pieces)]) == pieces), rest[0])
            text.append(token)
            rest = rest[len(PIECES.get(token, (0,))) if token != rest[0] else 1 :]
        for begun in 2, 1, 0:
            before = text[: len(text) - begun]
            pieces = ToyTranslation.for_drafter(int(np.argmax(model(before)))) if before else ()
            if len(pieces) > begun and list(pieces[:begun]) == text[len(before) :]:
                return 8 * np.eye(12, dtype=np.float32)[pieces[begun]]
        raise AssertionError

    return logits


class TranslatedHost(DrafterHost):
    def make_planner(self, pool, *rest):
        costs = DrafterCosts.of(self.world.drafter_cost)
        return TranslatingPlanner(pool, costs, self.runner.translation, self.runner.shape.context_length, *rest)

    def propose(self, step):
        results = propose_translated(self.runner, self.runner.translation, step, self.runner.shape.vocab_size)
        if self.runner.translation is not ToyTranslation:  # Only the toy runner keeps what it read.
            return results
        for expansion, context in zip(step.expansions, self.runner.contexts, strict=True):
            request = expansion.tree.request
            output = expansion.tree.tokens[len(request.prompt) :] + [node.token for node in expansion.path]
            text = [
                *(token if token < self.runner.shape.vocab_size else 0 for token in request.drafter_prompt),
                *(piece for token in output for piece in ToyTranslation.for_drafter(token)),
            ]
            if not request.drafter_prompt:
                text[:0] = [piece for token in request.prompt for piece in ToyTranslation.for_drafter(token)]
            assert context.tolist() == text[: len(context)], "the drafter read another text"
            assert not expansion.segment.outputs or len(context) == len(text), "the drafter guessed in mid-token"
            self.simulation.seen["rows of pieces"] += bool(expansion.path and not expansion.segment.outputs)
        return results


def translated(runner, translation=ToyTranslation):
    runner.host, runner.translation = TranslatedHost, translation
    return runner
