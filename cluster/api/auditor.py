"""Issuing receipts, and auditing them: the target replays the tokens, and the tokenizer checks the text."""

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from math import inf

from foredraft.cluster.api import verdicts
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_rule, check_token_ids
from foredraft.cluster.api.choice import Choice
from foredraft.cluster.api.disclosures import disclosures
from foredraft.cluster.api.intake import Intake
from foredraft.cluster.api.query import Query, Resume
from foredraft.cluster.api.receipts import (
    AuditQuery,
    Departure,
    Excuse,
    Findings,
    Identity,
    Issued,
    Objection,
    Receipt,
    Verdict,
)
from foredraft.cluster.api.reply_plan import shown_input
from foredraft.cluster.api.resumption import ChangedModelError, is_own_fingerprint
from foredraft.cluster.api.source import TokenSource
from foredraft.cluster.config import Config
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.output import Delta, Doubt, Finish, Origin, Stats, Token
from foredraft.decoding.request import Claim, Guarantee, Mode, Rejection, Request, Rule, Speculation
from foredraft.text.replies.parts import Message
from foredraft.text.repositories.names import at_revision, split_adapter
from foredraft.text.repositories.revisions import commit_of
from foredraft.text.tokenizer import Tokenizer

_OPTIONAL = ("sampling", "date", "separate_reasoning")  # Of what a server issues.


class Auditor:
    """Issues the server's part of its own receipts, and judges those of any server."""

    def __init__(self, config: Config, tokenizer: Tokenizer, intake: Intake, engine: TokenSource) -> None:
        self._identity = _identity_of(config)
        self._tokenizer = tokenizer
        self._intake = intake
        self._engine = engine

    def issue(self, query: Query, request: Request) -> Issued:
        """The server's part of the request's receipt. The first call reads the whole vocabulary, so use a thread."""
        chat = query.input if isinstance(query.input, Chat) else None
        return Issued(
            sampler_version=self._engine.info.sampler_version,
            identity=self._identity,
            fingerprint=self._engine.info.fingerprint,
            tokenizer_digest=self._tokenizer_digest,
            prompt_ids=request.prompt,
            max_tokens=request.max_tokens,
            sampling=request.sampling,
            date=chat.date if chat else None,
            separate_reasoning=bool(chat and chat.reasoning.separate),
        )

    async def audit(self, query: AuditQuery) -> Findings:
        """Check a receipt's tokens against the target, and its model, prompt and text against its own request."""
        receipt = query.receipt
        with self._engine.reserve(1):
            await asyncio.to_thread(self._check, query)
            prompt_objections = await self._prompt_objections(receipt)  # It also checks the chat.
            request = await self._request(receipt, query.cache_salt)
            text_objections = await asyncio.to_thread(list, self._text_objections(receipt, request))

        comparison = self._comparison(query)
        tokens = await self._replay(
            _as_audit(request, receipt.token_ids, receipt.origins, receipt.query.speculation.rule)
        )
        departures = [
            self._departure(position, token.id, token.doubt, comparison)
            for position, token in enumerate(tokens)
            if token.doubt
        ]
        objections = [
            *verdicts.signature_objections(query.signed, query.has_trusted_keys),
            *verdicts.token_objections(receipt, departures, len(tokens), comparison),
            *verdicts.model_objections(receipt),
            *prompt_objections,
            *text_objections,
        ]
        objections.sort(key=lambda objection: objection.verdict.value)  # Gravest first, and else in the order above.
        return Findings(
            verdict=objections[0].verdict if objections else Verdict.CONSISTENT,
            reasons=[objection.reason for objection in objections],
            departures=departures,
            checked_tokens=len(tokens),
            tolerance=comparison.tolerance,
            target=self._identity.target,
            fingerprint=self._engine.info.fingerprint,
            signed=query.signed,
            notes=list(disclosures(receipt, comparison, self._identity)),
        )

    async def check_resumed(self, requests: Sequence[Request], resume: Resume) -> None:
        """Refuse tokens that the target would not have written, before the server puts its signature to them."""
        comparison = verdicts.Comparison(same_fingerprint=True, exact=self._engine.info.invariant, tolerance=0)
        for request in (each for each in requests if each.output):
            alone = replace(
                request, id=f"{request.id}-check", output=(), speculation=Speculation(Mode.OFF), logprobs=None
            )
            origins = resume.choices[request.choice].origins
            tokens = await self._replay(_as_audit(alone, request.output, origins, request.speculation.rule))
            for position, token in enumerate(tokens):
                is_pick = token.doubt is None
                is_forged = token.doubt is not None and verdicts.excuse(token.doubt, comparison) is Excuse.NONE
                if is_forged or (is_pick and comparison.exact and origins[position] is Origin.RELAXED):
                    raise InvalidRequestError(
                        f"token {position} of choice {request.choice} of resume is not the target's"
                    )

    def _comparison(self, query: AuditQuery) -> verdicts.Comparison:
        info = self._engine.info
        same_fingerprint = is_own_fingerprint(query.receipt.issued.fingerprint, info)
        return verdicts.Comparison(same_fingerprint, same_fingerprint and info.invariant, query.tolerance or 0.0)

    @cached_property
    def _tokenizer_digest(self) -> str:
        pieces = [self._tokenizer.token_bytes(token) for token in range(self._tokenizer.size)]
        return hashlib.sha256(b",".join(piece.hex().encode() for piece in pieces)).hexdigest()[:16]

    def _check(self, query: AuditQuery) -> None:
        """Refuse a receipt that this server cannot judge at all, as opposed to one that it would find wrong."""
        receipt, issued, info = query.receipt, query.receipt.issued, self._engine.info
        if query.tolerance is not None and not 0 <= query.tolerance < inf:
            raise InvalidRequestError(f"tolerance must be finite and at least 0, not {query.tolerance}")
        required = {name: value for name, value in vars(issued).items() if name not in _OPTIONAL}
        required |= {"target": issued.identity.target, "token_ids": receipt.token_ids, "finish_reason": receipt.finish}
        required |= {"seed": "seed" in receipt.query.sampling}
        if missing := [name for name, value in required.items() if not value]:
            raise InvalidRequestError(f"the receipt has no {missing[0]}")
        if issued.sampler_version != info.sampler_version:
            versions = f"sampler version {issued.sampler_version}, and this server has {info.sampler_version}"
            raise ChangedModelError(f"the receipt is from {versions}")
        if issued.tokenizer_digest != self._tokenizer_digest:
            models = f"it names {issued.identity.target[:200]!r}, and this server has {self._identity.target!r}"
            raise ChangedModelError(f"the receipt is from another tokenizer: {models}")
        if issued.max_tokens < 0:
            raise InvalidRequestError(f"the receipt's max_tokens is {issued.max_tokens}")
        if len(receipt.origins) != len(receipt.token_ids):
            raise InvalidRequestError(
                f"the receipt has {len(receipt.token_ids)} tokens but {len(receipt.origins)} origins"
            )
        if receipt.index not in range(choices := receipt.query.n or 1):
            raise InvalidRequestError(f"the receipt is for choice {receipt.index}, but its request's n is {choices}")
        if (length := len(issued.prompt_ids) + len(receipt.token_ids)) > info.context_length:
            raise InvalidRequestError(f"the receipt has {length} tokens, and the context holds {info.context_length}")
        check_token_ids("the receipt", receipt.token_ids, info.vocab_size)
        check_rule(receipt.query.speculation.rule, info.vocab_size)

    async def _request(self, receipt: Receipt, cache_salt: str) -> Request:
        """The request that the receipt says was run, less what only affects the speed."""
        query = replace(
            receipt.query,
            cache_salt=cache_salt,
            speculation=Speculation(Mode.OFF),
            prediction="",
            model=None,
            n=None,
            logprobs=None,
            resume=None,
            echo=False,
        )
        info = self._engine.info
        (request,) = await self._intake.requests(query, info.vocab_size, info.context_length, receipt.issued)
        return replace(request, choice=receipt.index)

    async def _prompt_objections(self, receipt: Receipt) -> list[Objection]:
        """Object if the receipt's prompt_ids are not what its request's input comes to here."""
        given, claimed = shown_input(receipt.query), receipt.issued.prompt_ids
        context = self._engine.info.context_length
        ids = tuple(await self._intake.tokenize_within(given, context) if isinstance(given, str | Chat) else given)
        if ids == claimed:
            return []
        at = _first_difference(ids, claimed)
        found, expected = (self._spell(*tokens[at : at + 12]) for tokens in (claimed, ids))
        where = f"from token {at} they read {found!r}, not {expected!r}"
        if isinstance(given, Chat) and self._spell(*claimed) == self._spell(*ids):
            # Release 0.1.0 cut a message's added tokens, such as <think>, into pieces. But a cut can steer a reply.
            return [Objection(Verdict.INCONCLUSIVE, f"prompt_ids spell the chat, but from token {at} in other pieces")]
        if isinstance(given, Chat) and _holds_messages(self._spell(*claimed), given):
            # A receipt of release 0.1.0 lacks the date that some templates write. Words slipped in look the same.
            return [
                Objection(Verdict.INCONCLUSIVE, f"prompt_ids hold the messages, but not in this chat template: {where}")
            ]
        return [Objection(Verdict.INCONSISTENT, f"prompt_ids are not the request's input: {where}")]

    def _text_objections(self, receipt: Receipt, request: Request) -> Iterator[Objection]:
        """Write the reply again from its tokens, as `Reply` would, and object to another text or another end."""
        tokens = _until_it_ends(receipt.token_ids, request)
        limit = min(receipt.issued.max_tokens, receipt.query.max_tokens or inf)
        finish = None
        if tokens[-1] in request.end_tokens:
            finish = Finish.STOP
        elif len(tokens) >= limit:
            finish = Finish.LENGTH
        choice = Choice(
            replace(receipt.query, resume=None, receipt=False), request, self._tokenizer, Guarantee.SAME_TOKENS
        )
        chunk = choice.take(Delta(request.id, tuple(map(Token, tokens)), Stats(), finish))
        length = min(len(chunk.token_ids), limit)
        if length < len(receipt.token_ids):
            yield Objection(
                Verdict.INCONSISTENT,
                f"the reply should have ended after {length} of its {len(receipt.token_ids)} tokens",
            )
        elif chunk.summary is None:
            yield Objection(Verdict.INCONSISTENT, f"the reply ends after {length} tokens, where nothing ends it")
        elif chunk.summary.finish != receipt.finish:
            yield Objection(Verdict.INCONSISTENT, f"finish_reason should be {chunk.summary.finish.value}")
        elif chunk.text != receipt.text:
            at = _first_difference(chunk.text, receipt.text)
            where = f"from character {at} it reads {receipt.text[at : at + 30]!r}, not {chunk.text[at : at + 30]!r}"
            yield Objection(Verdict.INCONSISTENT, f"the text is not what token_ids spell: {where}")
        elif receipt.message and (part := _differing_part(receipt.message, Message.of(chunk.parts))):
            # Another release may read the same text otherwise.
            yield Objection(Verdict.INCONCLUSIVE, f"the text is the target's, but does not come to the reply's {part}")

    async def _replay(self, request: Request) -> list[Token]:
        async with aclosing(self._engine.generate([request])) as deltas:
            return [token async for delta in deltas for token in delta.tokens]

    def _departure(self, position: int, token: int, doubt: Doubt, comparison: verdicts.Comparison) -> Departure:
        return Departure(
            position=position,
            token_id=token,
            token_text=self._spell(token),
            pick_id=doubt.pick,
            pick_text="" if doubt.pick is None else self._spell(doubt.pick),
            margin=doubt.margin,
            error=doubt.error,
            excuse=verdicts.excuse(doubt, comparison),
        )

    def _spell(self, *tokens: int) -> str:
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")


def _identity_of(config: Config) -> Identity:
    base, adapter = split_adapter(config.with_full_names().target)
    pinned_adapter = at_revision(adapter, commit_of(adapter)) if adapter else ""
    return Identity(config.target, commit_of(base) or "", pinned_adapter, config.served_model_name or "")


def _as_audit(request: Request, tokens: tuple[int, ...], origins: Sequence[Origin], rule: Rule) -> Request:
    """The request that has the target judge these tokens, rather than pick its own."""
    tokens = _until_it_ends(tokens, request)
    # A correction is the target's own pick, except under rejection, which draws it from the residual.
    by_rule = {Origin.RELAXED, Origin.CORRECTED} if rule == Rejection() else {Origin.RELAXED}
    excused = frozenset(position for position, origin in enumerate(origins) if origin in by_rule)
    return replace(
        request,
        max_tokens=len(tokens),
        sampling=request.sampling.untruncated(),
        claim=Claim(tokens, request.sampling, rule, excused),
    )


def _until_it_ends(tokens: tuple[int, ...], request: Request) -> tuple[int, ...]:
    """The tokens up to the first end token, which is included."""
    for position, token in enumerate(tokens):
        if token in request.end_tokens:
            return tokens[: position + 1]
    return tokens


def _differing_part(told: Message, read: Message) -> str | None:
    def parts(message: Message) -> dict[str, object]:
        calls = [(call.name, call.arguments) for call in message.calls]
        return {"content": message.content, "reasoning_content": message.reasoning, "tool_calls": calls}

    return next((name for name, value in parts(told).items() if value != parts(read)[name]), None)


def _holds_messages(text: str, chat: Chat) -> bool:
    """Whether `text` has every message's content. Those of one role must be in order, which keeps the search linear."""
    ends: dict[str, int] = {}
    for message in chat.messages:
        content = message["content"].strip()
        start = text.find(content, ends.get(message["role"], 0))
        if start < 0:
            return False
        ends[message["role"]] = start + len(content)
    return True


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """The first index at which they differ, or the shorter one's length."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))
