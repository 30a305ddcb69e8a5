"""Write a batch of replies one token at a time, with the server's own sampler, proposals and rules.

A proposal depends on nothing but the text before it and the seed. So a proposal at every position, judged at once,
gives the text that any window would give and says what any window would have kept, and no row is wasted.
"""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.lookup import Repetition
from foredraft.decoding.drafter.planner import Expansion
from foredraft.decoding.drafter.tree import DraftTree
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Request
from foredraft.models.sampling.propose import guess
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import DeadEndError, Sampler, logprobs
from foredraft.tools.pair import theory
from foredraft.tools.pair.code import FENCE
from foredraft.tools.pair.models import Pair
from foredraft.tools.pair.reader import Reader
from foredraft.tools.pair.records import Mark, Reply


class Writer:
    def __init__(self, pair: Pair, request: Request, reply: Reply, fenced: bool) -> None:
        """`reply` is filled in. If it is `fenced`, it began inside a block of code and ends with the block."""
        self.request, self.reply = request, reply
        self.text = request.prompt
        self._pair = pair
        self._fenced = fenced
        self._sampler = Sampler(request)
        self._tree = DraftTree(request, self._sampler, PagePool(0))
        self._lookup = Repetition()
        self._random = np.random.default_rng([reply.seed, reply.prompt])

    @property
    def done(self) -> bool:
        return self.reply.stopped or len(self.text) == self.request.max_length

    def step(self, target_row: np.ndarray, drafter_row: np.ndarray | None) -> None:
        reply, rule = self.reply, self.request.speculation.rule
        processed = self._sampler.process(target_row, self.text, ())
        token = pick = processed.pick()
        mark = Mark.ALONE
        if proposal := self._propose(drafter_row, len(target_row)):
            token = decide(rule, processed, proposal, pick)
            mark = Mark.CORRECTED if token != proposal.token else Mark.ACCEPTED if token == pick else Mark.RELAXED
            if not processed.greedy:
                p, q = processed.probabilities(), self._drafter_odds(drafter_row, proposal, len(target_row))
                reply.overlap += theory.overlap(p, q)
                reply.theory += theory.chance_kept(rule, p, q, proposal.distribution, self._random)
        reply.logprob += logprobs(target_row, token, 0).chosen
        reply.origins += mark
        self._append(token)

    def _propose(self, row: np.ndarray | None, vocab_size: int) -> Guess | None:
        if row is None:
            hint = self._lookup.hint(self.text, ())
            return Guess(hint.token, hint.belief) if hint else None
        guesses = guess(Expansion(self._tree, (), Segment(self.text[-1:], len(self.text) - 1, (), 1)), row, vocab_size)
        return guesses[0] if guesses else None

    def _drafter_odds(self, row: np.ndarray | None, proposal: Guess, vocab_size: int) -> np.ndarray:
        """Its whole distribution, before the rejection rule cuts it. A lookup has only its one guess."""
        logits = np.full(vocab_size, -inf, np.float32)
        if row is None:
            logits[proposal.token] = 0
        else:
            logits[: len(row)] = row[:vocab_size]
        return self._sampler.process(logits, self.text, ()).probabilities()

    def _append(self, token: int) -> None:
        reply, ended = self.reply, token in self.request.end_tokens
        self.text += (token,)
        self._tree.commit(token)
        reply.token_ids.append(token)
        reply.text, fence = self._pair.tokenizer.decode(reply.token_ids[: -1 if ended else None]), ""
        if self._fenced:
            reply.text, fence, _ = reply.text.partition(FENCE)
        reply.stopped = ended or bool(fence)


def write(pair: Pair, writers: Sequence[Writer], pages: int, progress: Callable[[float], None]) -> None:
    """`progress` hears how many replies' worth each step has done."""
    readers = [Reader(runner, pages) for runner in pair.runners]
    read = Reader.start
    while writers:
        target, *drafter = (read(reader, [writer.text for writer in writers]) for reader in readers)
        try:
            for writer in writers:
                writer.step(target[writer.text], drafter[0][writer.text] if drafter else None)
        except DeadEndError as error:
            raise ForedraftError(f"the target cannot go on: {error}") from None
        progress(sum(_share_done(writer) for writer in writers))
        writers, read = [writer for writer in writers if not writer.done], Reader.advance


def _share_done(writer: Writer) -> float:
    most = writer.request.max_tokens
    return (1 + (most - len(writer.reply.token_ids) if writer.done else 0)) / most
