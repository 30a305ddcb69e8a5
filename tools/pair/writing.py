"""One reply: the request that writes it, and what is recorded of each of its tokens.

A proposal depends on nothing but the text before it and the seed. So a window of one proposal at every position gives
the text that any window would give and says what any window would have kept, and no row is wasted.
"""

from collections.abc import Sequence

import numpy as np

from foredraft.decoding.output import Token
from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.sampling.sampler import Sampler
from foredraft.text.tokenizer import Tokenizer
from foredraft.tools.engine import RecordingSampler
from foredraft.tools.pair import theory
from foredraft.tools.pair.code import FENCE
from foredraft.tools.pair.plan import parse_rule
from foredraft.tools.pair.records import Mark, Reply


class _ProposalAtEveryPosition(Speculation):
    """Has the scheduler treat `exact` as it does the other rules: it takes no token without judging a proposal."""

    @property
    def needs_proposals(self) -> bool:
        return True


class Writer:
    """Fills in a `Reply`, a token at a time."""

    def __init__(
        self, tokenizer: Tokenizer, request_id: str, prompt: Sequence[int], max_tokens: int, reply: Reply, fenced: bool
    ) -> None:
        """A `fenced` reply begins inside a block of code, and ends with the block."""
        setting = reply.setting
        self.reply = reply
        self.request = Request(
            id=request_id,
            prompt=tuple(prompt),
            max_tokens=max_tokens,
            sampling=Sampling(reply.seed, setting.temperature, setting.top_k),
            speculation=_ProposalAtEveryPosition(Mode.SERIAL, max_draft_tokens=1, rule=parse_rule(setting.rule)),
            end_tokens=tokenizer.eos_ids,
            logprobs=0,
        )
        self.target_sampler = RecordingSampler(self.request)
        self.drafter_sampler = RecordingSampler(self.request)
        self._sampler = Sampler(self.request)  # Turns the recorded logits into distributions.
        self._tokenizer = tokenizer
        self._fenced = fenced
        self._random = np.random.default_rng([reply.seed, reply.prompt])

    @property
    def done(self) -> bool:
        return self.reply.stopped or len(self.reply.token_ids) == self.request.max_tokens

    def add(self, token: Token, proposal: Guess | None) -> None:
        """Record the token that the last pass gave, and the proposal that it judged."""
        reply = self.reply
        target_rows, drafter_rows = self.target_sampler.take_rows(), self.drafter_sampler.take_rows()
        if proposal and reply.setting.temperature:
            p = self._probabilities(target_rows[-1])
            if drafter_rows:
                q = self._probabilities(drafter_rows[-1])  # All of it, before the rejection rule cuts it.
            else:
                q = np.zeros_like(p)  # A lookup has only its one guess.
                q[proposal.token] = 1
            reply.overlap += theory.overlap(p, q)
            reply.theory += theory.chance_kept(self.request.speculation.rule, p, q, proposal.distribution, self._random)
        assert token.logprobs is not None
        reply.logprob += token.logprobs.chosen
        reply.origins += Mark[token.origin.name]
        self._extend_text(token.id)

    def _probabilities(self, raw: np.ndarray) -> np.ndarray:
        return self._sampler.process(raw, [*self.request.prompt, *self.reply.token_ids], ()).probabilities()

    def _extend_text(self, token: int) -> None:
        reply = self.reply
        reply.token_ids.append(token)
        reply.stopped = token in self.request.end_tokens
        reply.text = self._tokenizer.decode(reply.token_ids[:-1] if reply.stopped else reply.token_ids)
        if self._fenced and FENCE in reply.text:
            reply.text = reply.text.partition(FENCE)[0]
            reply.stopped = True
