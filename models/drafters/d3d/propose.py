"""A step of D3D: read the tokens up to each anchor and fill the blocks, in one pass if they fit."""

from collections.abc import Callable

import numpy as np

from foredraft.decoding.drafter.planner import Expansion, Step
from foredraft.decoding.drafter.tree import MIN_SENT_CONFIDENCE, Path
from foredraft.decoding.protocol import Guess, PackedGuess
from foredraft.models.drafters.block.propose import passes
from foredraft.models.runner import Batch, Runner
from foredraft.models.sampling.lines import Line, draw_line
from foredraft.models.sampling.propose import MIN_CHANCE, guess_among, without_unknown_tokens


def propose_ahead(
    runner: Runner,
    step: Step,
    vocab_size: int,
    background: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> list["Block | Exception | None"]:
    """Runs the step, and returns each expansion's block, or None for one that only reads.

    `vocab_size` is the target's. The two models may pad one tokenizer to different widths.
    """
    results: list[Block | Exception | None] = []
    for expansions in passes(step.expansions):
        segments = [expansion.segment for expansion in expansions]
        if runner.shape.vocab_size < vocab_size:
            segments = [without_unknown_tokens(segment, runner.shape.vocab_size) for segment in segments]
        batch = Batch(segments, background=background)
        outputs = np.asarray(runner.run(batch if results else batch._replace(meanwhile=meanwhile)).outputs)
        for expansion in expansions:
            own, outputs = outputs[: expansion.segment.outputs], outputs[expansion.segment.outputs :]
            try:
                results.append(Block(expansion, *_candidates(own, vocab_size), vocab_size) if len(own) else None)
            except Exception as error:  # Of its request's sampler.
                results.append(error)
    return results


class Block:
    """A `FilledBlock`, from its slots' candidates."""

    def __init__(self, expansion: Expansion, tokens: np.ndarray, logits: np.ndarray, vocab_size: int) -> None:
        self.anchor, self.slots = expansion.segment.start, len(tokens)
        self._expansion, self._tokens, self._logits, self._vocab_size = expansion, tokens, logits, vocab_size
        tree, path = expansion.tree, [node.token for node in expansion.path]
        self._line = Line([], [])
        is_plain = not (tree.request.speculation.needs_proposals or tree.sampler.edits_logits(tree.tokens, path))
        if is_plain and tokens.size:
            self._line = draw_line(tokens, logits, tree.request, tree.sampler.history(tree.tokens, path))
        self._proposals = [top[0] for top in self._line.tokens]
        self.sketch = _sketch(self._line)

    def guess(self, path: Path, chance: float) -> list[Guess]:
        tree = self._expansion.tree
        slot = len(tree.tokens) + len(path) - 1 - self.anchor
        after_anchor = tree.tokens[self.anchor + 1 :] + [node.token for node in path[max(len(path) - slot, 0) :]]
        if slot < len(self._proposals) and after_anchor == self._proposals[:slot]:
            ranked = enumerate(zip(self._line.tokens[slot], self._line.beliefs[slot], strict=True))
            return [
                Guess(token, belief) for rank, (token, belief) in ranked if not rank or belief * chance > MIN_CHANCE
            ]
        if not self._tokens.size:
            return []
        expansion = self._expansion._replace(path=path, chance=max(chance, MIN_CHANCE))
        return guess_among(expansion, self._tokens[slot], self._logits[slot], self._vocab_size)


def _sketch(line: Line) -> tuple[PackedGuess, ...]:
    """The line as the guesses of a message: each proposal has the next slot's guesses as its children."""
    guesses: tuple[PackedGuess, ...] = ()
    for tokens, beliefs in zip(reversed(line.tokens), reversed(line.beliefs), strict=True):
        siblings: list[PackedGuess] = [(tokens[0], beliefs[0], guesses, None)]
        for rank in range(1, len(tokens)):
            if beliefs[rank] <= MIN_SENT_CONFIDENCE:
                break
            siblings.append((tokens[rank], beliefs[rank], (), None))
        guesses = tuple(siblings)
    return guesses


def _candidates(outputs: np.ndarray, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the logits of some slots, the likeliest first. A token that the target lacks is left out."""
    count = outputs.shape[1] // 2
    tokens, logits = outputs[:, count:].astype(np.int32), outputs[:, :count].copy()
    if tokens.max() < vocab_size:
        return tokens, logits
    is_unknown = tokens >= vocab_size
    kept = is_unknown.argsort(1, kind="stable")[:, : count - is_unknown.sum(1).max()]
    return np.take_along_axis(tokens, kept, 1), np.take_along_axis(logits, kept, 1)
