"""One choice on its way out: the target's tokens become text, stop strings end it, and the counts follow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.parting import Parting
from foredraft.cluster.api.query import Chunk, Logprob, Query, Summary, Transcript
from foredraft.cluster.api.reply_plan import ReplyPlan
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.output import Delta, Finish, Origin, Stats, Token
from foredraft.decoding.request import Guarantee, Request
from foredraft.text.detokenizer import Detokenizer
from foredraft.text.replies.parts import joined
from foredraft.text.stops import ReplyStops
from foredraft.text.tokenizer import Tokenizer

_PROMPT_END_TOKENS = 1024  # How far back each choice looks for text that it continues. It runs on the event loop.


class Choice:
    """Turns one request's deltas into chunks.

    It takes tokens one at a time, so that the result does not depend on how they were grouped into deltas.
    """

    def __init__(self, query: Query, request: Request, tokenizer: Tokenizer, guarantee: Guarantee) -> None:
        self.request = request
        self.output: list[int] = []
        self._chunks: list[Chunk] | None = [] if query.receipt else None  # Kept only for a transcript.
        self._tokenizer = tokenizer
        self._guarantee = guarantee
        self._parting = None
        # A grammar has matched every byte, so under one a first space is part of the text.
        if isinstance(query.input, Chat):
            plan = ReplyPlan(query.input, query.constraint, request.prompt, tokenizer)
            self._parting = Parting(plan.reader())
            starts_text = not query.input.continue_final_message and not plan.constrains_first_byte
        else:
            continues_prompt = any(map(tokenizer.text_bytes, request.prompt[-_PROMPT_END_TOKENS:]))
            starts_text = not continues_prompt and request.grammar is None
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
        self._stops = ReplyStops(query.stop, tokenizer.specials)
        self._origins: Counter[Origin] = Counter()
        self._resumed_stats = Stats()  # Of the tokens that a resumed call brought.
        if query.resume and request.output:
            self._catch_up(query.resume.choices[request.choice].origins)

    def take(self, delta: Delta) -> Chunk:
        """Return the chunk that `delta` adds. One with a summary is the last: a stop string can end the text early."""
        text, tokens, stopped = "", [], False
        for token in delta.tokens:
            tokens.append(token)
            self.output.append(token.id)
            self._origins[token.origin] += 1
            if token.id not in self.request.end_tokens:
                written = self._detokenizer.feed(token.id)
                shown, stopped = self._scan(written, token.id)
                text += shown
                if self._parting:
                    self._parting.add_token(token.id, written, shown)
                if stopped:
                    break
        if delta.finish is not None and not stopped:
            shown, stopped = self._scan(self._detokenizer.flush())
            shown += self._stops.flush()
            text += shown
            if self._parting:
                self._parting.show(shown)
        finish = Finish.STOP if stopped else delta.finish
        chunk = Chunk(
            index=self.request.choice,
            text=text,
            token_ids=tuple(token.id for token in tokens),
            origins=tuple(token.origin for token in tokens),
            logprobs=spelled_logprobs(tokens, self._tokenizer),
            summary=None if finish is None else self._summary(finish, self._resumed_stats + delta.stats),
            parts=self._parting.take(is_last=finish is not None) if self._parting else (),
        )
        return chunk if self._chunks is None else self._with_transcript(chunk, self._chunks)

    def _with_transcript(self, chunk: Chunk, so_far: list[Chunk]) -> Chunk:
        so_far.append(replace(chunk, logprobs=()))
        if chunk.summary is None:
            return chunk
        whole = join(so_far)
        return replace(
            chunk,
            transcript=Transcript(whole.text, whole.token_ids, whole.origins, whole.parts, len(self.request.output)),
        )

    def _catch_up(self, origins: Sequence[Origin]) -> None:
        """Take the tokens that another replica wrote, and drop their text, which the caller has.

        What this holds back, as a possible start of a stop string, that replica held back too.
        """
        request = self.request
        chunk = self.take(Delta(request.id, tuple(map(Token, request.output, origins)), Stats()))
        if chunk.summary:
            raise InvalidRequestError(f"choice {request.choice} of resume has a stop string that would have ended it")
        # The counts are estimated: a pass ends with a token of one of these two origins.
        alone, corrected = self._origins[Origin.ALONE], self._origins[Origin.CORRECTED]
        self._resumed_stats = Stats(target_passes=alone + corrected, drafted_tokens=len(origins) - alone)

    def _scan(self, piece: str, token: int | None = None) -> tuple[str, bool]:
        """Return the text that can be shown now, and whether a stop string has ended it."""
        # As with an end token, none of the first `min_tokens` tokens may end the text.
        return self._stops.feed(piece, token, may_stop=self._origins.total() > self.request.min_tokens)

    def _summary(self, finish: Finish, stats: Stats) -> Summary:
        origins = self._origins
        return Summary(
            finish=finish,
            guarantee=self._guarantee,
            prompt_tokens=len(self.request.prompt),
            completion_tokens=origins.total(),
            cached_tokens=stats.cached_tokens,
            target_passes=stats.target_passes,
            drafted_tokens=stats.drafted_tokens,
            accepted_tokens=origins[Origin.ACCEPTED] + origins[Origin.RELAXED],
            relaxed_tokens=origins[Origin.RELAXED],
            unproposed_tokens=origins[Origin.ALONE] if self.request.speculation.needs_proposals else 0,
            ready_windows=stats.ready_windows,
            reasoning_tokens=self._parting.reasoning_tokens if self._parting else 0,
            stop_string=self._stops.found,
        )


def spelled_logprobs(tokens: Sequence[Token], tokenizer: Tokenizer) -> tuple[Logprob, ...]:
    """The logprobs of those tokens that have any, each with its token's bytes."""
    spell = tokenizer.token_bytes
    return tuple(
        Logprob(
            token.id,
            spell(token.id),
            token.logprobs.chosen,
            tuple(Logprob(other, spell(other), logprob) for other, logprob in token.logprobs.top),
        )
        for token in tokens
        if token.logprobs is not None
    )


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Consecutive chunks of one choice, as one."""
    return Chunk(
        index=chunks[0].index,
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        origins=tuple(origin for chunk in chunks for origin in chunk.origins),
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        summary=chunks[-1].summary,
        parts=joined(part for chunk in chunks for part in chunk.parts),
        echo=chunks[0].echo,
        transcript=chunks[-1].transcript,
    )
