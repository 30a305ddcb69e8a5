"""From raw logits to the processed logits that a token is picked from. Target and drafter run the same steps.

Two arguments recur. `text` is the prompt and the committed output, which only ever grows. `path` is the drafted
tokens between that text and the position in question.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite, log
from typing import Protocol

import numpy as np

from foredraft.decoding.output import Logprobs, Refusal
from foredraft.decoding.request import Request, Sampling
from foredraft.decoding.sharing import Shared
from foredraft.models.runner import MAX_DEVICE_TOP_K, MAX_TOP_TOKENS, RowSampling, TopTokens
from foredraft.models.sampling import noise
from foredraft.models.sampling.edits import EditTables, bitmap_of, pack_addends
from foredraft.models.sampling.exponentials import SHORT_ROW, estimate_exp, sum_exp
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.penalties import Penalties
from foredraft.models.sampling.truncation import Candidates, truncate, without_forbidden


class Constraint(Protocol):
    """What the sampler needs of a grammar's `Matcher`. The check at load has one of its own, without llguidance."""

    @property
    def error(self) -> str | None: ...

    def advance(self, token: int) -> None: ...

    def allowed(self, path: Sequence[int]) -> np.ndarray | None: ...


class DeadEndError(Exception):
    """No token can be picked at a position."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # A `Refusal` where the request is to blame.


@dataclass(frozen=True)
class ProcessedLogits:
    """One position's logits under the request's settings, with the noise that picks among them."""

    candidates: Candidates  # In the order of their ids.
    vocab_size: int
    greedy: bool  # Then there is no noise, and a score is the logit alone.
    seed: int
    choice: int
    history: int  # The hash of the text before the position.

    @cached_property
    def logits(self) -> np.ndarray:
        """The whole row, float64 [vocabulary]: the highest is 0, and what is forbidden is -inf."""
        return self._whole_row(self.candidates.logits, -inf)

    def key(self, stream: Stream) -> int:
        """The key of that stream's noise at this position."""
        return noise.make_key(self.seed, self.choice, stream, self.history)

    def top_tokens(self, count: int) -> tuple[list[int], list[float]]:
        """The `count` allowed tokens with the highest scores, best first, and those scores."""
        return noise.top_tokens(self.candidates, self._pick_key(), count)

    def is_among_top(self, count: int, token: int) -> bool:
        """Whether the token is one of `top_tokens(count)`."""
        index = int(self._indices(token))
        return self.allows(token) and noise.is_among_top(self.candidates, self._pick_key(), count, index)

    def pick(self) -> int:
        """The token with the highest score."""
        tokens, _ = self.top_tokens(1)
        return tokens[0]

    def score(self, token: int) -> float:
        """The token's processed logit plus its noise."""
        noise_of_token = 0.0 if self.greedy else noise.gumbel(self.key(Stream.PICK), token)
        return float(self.logits_of(token)) + noise_of_token

    def allows(self, token: int) -> bool:
        return bool(self.logits_of(token) > -inf)

    def logits_of(self, tokens: int | np.ndarray) -> np.ndarray:
        """`logits[tokens]`, without making the whole row."""
        indices = self._indices(tokens)
        return np.where(self.candidates.tokens[indices] == tokens, self.candidates.logits[indices], -inf)

    def total_weight(self) -> float:
        """What the exponential of a logit is divided by, to give its probability.

        A sum's rounding depends on the places of its terms, so it always runs over the whole row.
        """
        if len(self.candidates.tokens) > self.vocab_size // 4:
            return sum_exp(self.logits)
        return float(self._whole_row(np.exp(self.candidates.logits), 0).sum())

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.logits)
        return weights / weights.sum()

    def _pick_key(self) -> int | None:
        return None if self.greedy else self.key(Stream.PICK)

    def _indices(self, tokens: int | np.ndarray) -> np.ndarray:
        """Where the tokens are among the candidates. One that is not there gets the index of another."""
        return np.searchsorted(self.candidates.tokens[:-1], np.asarray(tokens, np.int32))

    def _whole_row(self, values: np.ndarray, elsewhere: float) -> np.ndarray:
        """Spread the candidates' values over the vocabulary."""
        if len(values) == self.vocab_size:
            return values
        row = np.full(self.vocab_size, elsewhere, np.float64)
        row[self.candidates.tokens] = values
        return row


class _CallConstants:
    """What the samplers of a call's choices have in common."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling) -> None:
        self.history = noise.fold(0, prompt)
        self.biased_tokens = np.array([token for token, _ in sampling.logit_bias], np.int64)
        self.biases = np.array([bias for _, bias in sampling.logit_bias], np.float64)
        penalized = prompt if sampling.repetition_penalty != 1 else ()
        self.penalized_prompt_tokens = np.array(sorted(set(penalized)), np.int64)

    @cached_property
    def device_tables(self) -> tuple[bytes, bytes]:
        """The biases as addends, and the bitmap of the prompt's penalised tokens."""
        return pack_addends(self.biased_tokens, self.biases), bitmap_of(self.penalized_prompt_tokens)


_CALL_CONSTANTS = Shared(_CallConstants)


class Sampler:
    """One request's settings, and what it has to remember of the committed text."""

    def __init__(self, request: Request, matcher: Constraint | None = None) -> None:
        sampling = request.sampling
        self._request = request
        self._call = _CALL_CONSTANTS.get(request.cache_salt, tuple(request.prompt), sampling)
        penalizes = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty

        # The three below have each seen the first `_length` tokens of the text.
        self._length = len(request.prompt)
        self._history = self._call.history
        self._penalties = Penalties(sampling, self._call.penalized_prompt_tokens) if penalizes else None
        self._matcher = matcher

    def process(self, raw: np.ndarray, text: Sequence[int], path: Sequence[int]) -> ProcessedLogits:
        """Apply the steps of docs/sampler.md to the model's `raw` logits for the position after `text` and `path`."""
        self.catch_up(text)
        request, sampling = self._request, self._request.sampling
        logits = raw.astype(np.float64)
        allowed = self._matcher.allowed(path) if self._matcher else None
        if allowed is not None:
            logits = np.where(allowed, logits, -inf)
        if sampling.logit_bias:
            logits[self._call.biased_tokens] += self._call.biases
        if self._below_min_tokens(text, path):
            logits[[token for token in request.end_tokens if token < len(logits)]] = -inf
        if self._penalties:
            self._penalties.apply(logits, path)

        peak = logits.max()
        if not isfinite(peak):
            raise DeadEndError(self._why_no_token() if peak < 0 else "the logits are not finite")
        logits -= peak
        greedy = sampling.temperature == 0
        candidates = Candidates.of_row(logits)
        if not greedy:
            if allowed is not None:  # It often leaves only a few.
                candidates = without_forbidden(candidates)
            _divide(candidates.logits, sampling.temperature)
            candidates = truncate(candidates, sampling)
        history = self._history_after(path)
        return ProcessedLogits(candidates, len(logits), greedy, sampling.seed, request.choice, history)

    def row_sampling(self, text: Sequence[int], path: Sequence[int]) -> RowSampling | None:
        """What a device needs to find that position's top tokens, or None if only the host can find them."""
        sampling = self._request.sampling
        if sampling.temperature and sampling.top_k > MAX_DEVICE_TOP_K:
            return None
        self.catch_up(text)
        edits = None
        if self.edits_logits(text, path):
            allowed = self._matcher.allowed(path) if self._matcher else None
            if allowed is not None and not allowed.any():  # A device would only hand the row back, in a second wait.
                return None
            edits = self._edit_tables.for_row(path, allowed, self._below_min_tokens(text, path))
        if sampling.temperature == 0:
            return RowSampling(key=0, temperature=0, top_k=0, top_p=1, min_p=0, edits=edits)
        key = noise.make_key(sampling.seed, self._request.choice, Stream.PICK, self._history_after(path))
        return RowSampling(key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, edits)

    def edits_logits(self, text: Sequence[int], path: Sequence[int]) -> bool:
        """Whether a grammar, a bias, `min_tokens` or a penalty applies at that position."""
        always = self._matcher or self._request.sampling.logit_bias or self._penalties
        return bool(always) or self._below_min_tokens(text, path)

    def history(self, text: Sequence[int], path: Sequence[int]) -> int:
        """The hash of all that comes before that position, by which its noise is keyed."""
        self.catch_up(text)
        return self._history_after(path)

    def catch_up(self, text: Sequence[int]) -> None:
        """Take in the tokens that were committed since the last call. The methods above do that by themselves."""
        new_tokens = text[self._length :]
        if not new_tokens:
            return
        self._length = len(text)
        self._history = noise.fold(self._history, new_tokens)
        if self._penalties:
            self._penalties.commit(new_tokens)
        if self._matcher:
            for token in new_tokens:
                self._matcher.advance(token)

    @cached_property
    def _edit_tables(self) -> EditTables:
        return EditTables(self._request, self._penalties, *self._call.device_tables)

    def _why_no_token(self) -> Refusal:
        if self._matcher and (cause := self._matcher.error):
            return Refusal(f"the constraint cannot be followed: {cause}")
        return Refusal("the request's settings allow no token")

    def _below_min_tokens(self, text: Sequence[int], path: Sequence[int]) -> bool:
        return len(text) + len(path) - len(self._request.prompt) < self._request.min_tokens

    def _history_after(self, path: Sequence[int]) -> int:
        return noise.fold(self._history, path) if path else self._history


def _divide(logits: np.ndarray, temperature: float) -> None:
    if temperature != 1:
        with np.errstate(over="ignore"):
            logits /= temperature


def rank_candidates(tokens: np.ndarray, raw: np.ndarray, sampling: RowSampling) -> TopTokens:
    """The top tokens at a position where only `tokens` are allowed, and their finite logits are `raw`."""
    if sampling.edits:
        raise ValueError("a row with edits must go through `Sampler.process`")
    candidates = Candidates(tokens.astype(np.int32), raw.astype(np.float64) - raw.max())
    if not sampling.temperature:
        return TopTokens(*noise.top_tokens(candidates, None, MAX_TOP_TOKENS))
    _divide(candidates.logits, sampling.temperature)
    return TopTokens(*noise.top_tokens(truncate(candidates, sampling), sampling.key, MAX_TOP_TOKENS))


def logprobs(raw: np.ndarray, token: int, alternatives: int) -> Logprobs:
    """The log probabilities of `token` and of the likeliest `alternatives`, before any of the request's settings."""
    values = np.subtract(raw, raw.max(), dtype=np.float64)
    log_total = log(estimate_exp(values).sum())  # Within 1e-14 of the exact one, and no token depends on it.
    tokens, highest = noise.top_tokens(Candidates.of_row(values), None, alternatives) if alternatives else ([], [])
    top = tuple((each, value - log_total) for each, value in zip(tokens, highest, strict=True))
    return Logprobs(float(values[token]) - log_total, top)


def warm_up() -> None:
    """Compile the sampler's kernels, or load them, before a request has to wait for that."""
    raw = -np.arange(4 * SHORT_ROW, dtype=np.float32)
    sampling = Sampling(top_k=2 * SHORT_ROW, top_p=0.9, repetition_penalty=2)
    processed = Sampler(Request("", (0,), 1, sampling)).process(raw, (0,), ())
    pick = processed.pick()
    processed.score(pick)
    processed.is_among_top(2, pick)
    sum_exp(raw.astype(np.float64))
    logprobs(raw, pick, 1)
