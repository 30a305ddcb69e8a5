"""From raw logits to the processed logits that a token is picked from. Target and drafter run the same steps.

Two arguments recur. `text` is the prompt and the committed output, which only ever grows. `path` is the drafted
tokens between that text and the position in question.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite, log
from typing import TYPE_CHECKING

import numpy as np

from foredraft.decoding.output import Logprobs, Refusal
from foredraft.decoding.request import Request
from foredraft.models.runner import MAX_DEVICE_TOP_K, MAX_TOP_TOKENS, RowSampling, TopTokens
from foredraft.models.sampling import noise
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.truncation import truncate

if TYPE_CHECKING:  # `make test-gpu` does without llguidance.
    from foredraft.text.grammar import Matcher

_GREEDY = RowSampling(key=0, temperature=0, top_k=0, top_p=1, min_p=0)


class DeadEndError(Exception):
    """No token can be picked at a position."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # A `Refusal` where the request is to blame.


@dataclass(frozen=True)
class ProcessedLogits:
    """One position's logits under the request's settings, with the noise that picks among them."""

    logits: np.ndarray  # float64 [vocabulary]: the highest is 0, and what is forbidden is -inf.
    greedy: bool  # Then there is no noise, and a score is the logit alone.
    seed: int
    choice: int
    history: int  # The hash of the text before the position.

    def key(self, stream: Stream) -> int:
        """The key of that stream's noise at this position."""
        return noise.make_key(self.seed, self.choice, stream, self.history)

    def top_tokens(self, count: int) -> tuple[list[int], list[float]]:
        """The `count` allowed tokens with the highest scores, best first, and those scores."""
        return noise.top_tokens(self.logits, None if self.greedy else self.key(Stream.PICK), count)

    def pick(self) -> int:
        """The token with the highest score."""
        tokens, _ = self.top_tokens(1)
        return tokens[0]

    def score(self, token: int) -> float:
        """The token's processed logit plus its noise."""
        return float(self.logits[token]) + (0.0 if self.greedy else noise.gumbel(self.key(Stream.PICK), token))

    def allows(self, token: int) -> bool:
        return bool(self.logits[token] > -inf)

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.logits)
        return weights / weights.sum()


class Sampler:
    """One request's settings, and what it has to remember of the committed text."""

    def __init__(self, request: Request, matcher: "Matcher | None" = None) -> None:
        sampling = request.sampling
        self._request = request
        self._biased_tokens = np.array([token for token, _ in sampling.logit_bias], np.int64)
        self._biases = np.array([bias for _, bias in sampling.logit_bias], np.float64)
        penalizes_repetition = sampling.repetition_penalty != 1
        self._prompt_tokens = np.unique(request.prompt) if penalizes_repetition else None
        self._penalizes = penalizes_repetition or sampling.presence_penalty != 0 or sampling.frequency_penalty != 0

        # The three below have each seen the first `_length` tokens of the text.
        self._length = len(request.prompt)
        self._history = noise.fold(0, request.prompt)
        self._output_counts: Counter[int] = Counter()
        self._matcher = matcher

    def process(self, raw: np.ndarray, text: Sequence[int], path: Sequence[int]) -> ProcessedLogits:
        """Apply the steps of docs/sampler.md to the model's `raw` logits for the position after `text` and `path`."""
        self._catch_up(text)
        request, sampling = self._request, self._request.sampling
        logits = raw.astype(np.float64)
        if self._matcher:
            logits[~self._matcher.allowed(path)] = -inf
        if sampling.logit_bias:
            logits[self._biased_tokens] += self._biases
        if self._below_min_tokens(text, path):
            logits[[token for token in request.end_tokens if token < len(logits)]] = -inf
        if self._penalizes:
            self._penalize(logits, path)

        peak = logits.max()
        if not isfinite(peak):
            raise DeadEndError(self._why_no_token() if peak < 0 else "the logits are not finite")
        logits -= peak
        greedy = sampling.temperature == 0
        if not greedy:
            with np.errstate(over="ignore"):
                logits /= sampling.temperature
            truncate(logits, sampling)
        return ProcessedLogits(logits, greedy, sampling.seed, request.choice, self._history_after(path))

    def row_sampling(self, text: Sequence[int], path: Sequence[int]) -> RowSampling | None:
        """What a device needs to find that position's top tokens, or None if only the host can find them."""
        sampling = self._request.sampling
        edits_logits = self._matcher or sampling.logit_bias or self._penalizes or self._below_min_tokens(text, path)
        if edits_logits:
            return None
        if sampling.temperature == 0:
            return _GREEDY
        if sampling.top_k > MAX_DEVICE_TOP_K:
            return None
        self._catch_up(text)
        key = noise.make_key(sampling.seed, self._request.choice, Stream.PICK, self._history_after(path))
        return RowSampling(key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    def _why_no_token(self) -> Refusal:
        if self._matcher and (cause := self._matcher.error):
            return Refusal(f"the constraint cannot be followed: {cause}")
        return Refusal("the request's settings allow no token")

    def _below_min_tokens(self, text: Sequence[int], path: Sequence[int]) -> bool:
        return len(text) + len(path) - len(self._request.prompt) < self._request.min_tokens

    def _history_after(self, path: Sequence[int]) -> int:
        return noise.fold(self._history, path) if path else self._history

    def _catch_up(self, text: Sequence[int]) -> None:
        """Take in the tokens that were committed since the last call."""
        new_tokens = text[self._length :]
        if not new_tokens:
            return
        self._length = len(text)
        self._history = noise.fold(self._history, new_tokens)
        self._output_counts.update(new_tokens)
        if self._matcher:
            for token in new_tokens:
                self._matcher.advance(token)

    def _penalize(self, logits: np.ndarray, path: Sequence[int]) -> None:
        """Apply the repetition penalty to the prompt's and the output's tokens, and the other two to the output's."""
        sampling = self._request.sampling
        counts = self._output_counts.copy()
        counts.update(path)
        output_tokens = np.fromiter(counts, np.int64, len(counts))
        if self._prompt_tokens is not None:
            seen, penalty = np.concatenate([self._prompt_tokens, output_tokens]), sampling.repetition_penalty
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        occurrences = np.fromiter(counts.values(), np.float64, len(counts))
        logits[output_tokens] -= sampling.presence_penalty + sampling.frequency_penalty * occurrences


def rank_candidates(tokens: np.ndarray, raw: np.ndarray, sampling: RowSampling) -> TopTokens:
    """The top tokens at a position where only `tokens` are allowed, and their finite logits are `raw`."""
    logits = raw.astype(np.float64) - raw.max()
    if sampling.temperature:
        with np.errstate(over="ignore"):
            logits /= sampling.temperature
        truncate(logits, sampling)
        logits += noise.gumbels(sampling.key, tokens)  # Noise goes by a token's id, not by its place in `tokens`.
    places, scores = noise.top_tokens(logits, None, MAX_TOP_TOKENS)
    return TopTokens(tokens[places].tolist(), scores)


def logprobs(raw: np.ndarray, token: int, alternatives: int) -> Logprobs:
    """The log probabilities of `token` and of the likeliest `alternatives`, before any of the request's settings."""
    values = raw.astype(np.float64)
    values -= values.max()
    values -= log(np.exp(values).sum())
    top = zip(*noise.top_tokens(values, None, alternatives), strict=True) if alternatives else ()
    return Logprobs(float(values[token]), tuple(top))


def warm_up() -> None:
    """Compile the sampler's kernels, or load them, before a request has to wait for that."""
    processed = Sampler(Request("", (0,), 1)).process(np.zeros(2, np.float32), (0,), ())
    processed.score(processed.pick())
