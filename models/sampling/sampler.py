"""From raw logits to the field that a token is picked from. Target and drafter run the same steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite, log
from typing import TYPE_CHECKING

import numpy as np

from foredraft.decoding.output import Logprobs
from foredraft.decoding.request import Request, Sampling
from foredraft.models.runner import MAX_DRAW_TOP_K, MAX_LEADERS, Draw, Leaders
from foredraft.models.sampling import noise
from foredraft.models.sampling.noise import Stream

if TYPE_CHECKING:  # `make test-gpu` does without llguidance.
    from foredraft.text.grammar import Matcher

_GREEDY = Draw(key=0, temperature=0, top_k=0, top_p=1, min_p=0)


class DeadEndError(Exception):
    """No token can be picked at a position."""


@dataclass(frozen=True)
class Field:
    """The candidates for one position."""

    logits: np.ndarray  # Processed, float64 [vocabulary]: the highest is 0, and what is forbidden is -inf.
    greedy: bool
    identity: tuple[int, int, int]  # Seed, choice, and the hash of the text so far.

    def key(self, stream: Stream) -> int:
        seed, choice, history = self.identity
        return noise.make_key(seed, choice, stream, history)

    def leaders(self, count: int) -> tuple[list[int], list[float]]:
        return noise.leaders(self.logits, None if self.greedy else self.key(Stream.PICK), count)

    def pick(self) -> int:
        return self.leaders(1)[0][0]

    def score(self, token: int) -> float:
        return float(self.logits[token]) + (0.0 if self.greedy else noise.gumbel(self.key(Stream.PICK), token))

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.logits)
        return weights / weights.sum()


class Sampler:
    """One request's settings, and what it has to remember of the committed text."""

    def __init__(self, request: Request, matcher: "Matcher | None" = None) -> None:
        self._request = request
        self._matcher = matcher
        self._length = len(request.prompt)
        self._history = noise.fold(0, request.prompt)
        sampling = request.sampling
        self._biased = np.array([token for token, _ in sampling.logit_bias], np.int64)
        self._biases = np.array([bias for _, bias in sampling.logit_bias], np.float64)
        self._prompt_tokens = np.unique(request.prompt) if sampling.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()  # Of the output.
        self._penalizes = self._prompt_tokens is not None or sampling.presence_penalty or sampling.frequency_penalty

    def field(self, raw: np.ndarray, text: Sequence[int], path: Sequence[int]) -> Field:
        """The field after the committed `text`, which only ever grows, and the tentative tokens of `path`."""
        self._catch_up(text)
        request, sampling = self._request, self._request.sampling
        logits = raw.astype(np.float64)
        if self._matcher:
            logits[~self._matcher.allowed(path)] = -inf
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if self._too_short(text, path):
            logits[[token for token in request.end_tokens if token < len(logits)]] = -inf
        self._penalize(logits, path)

        peak = logits.max()
        if not isfinite(peak):
            raise DeadEndError("the request's settings allow no token" if peak < 0 else "the logits are not finite")
        logits -= peak
        if sampling.temperature:
            with np.errstate(over="ignore"):
                logits /= sampling.temperature
            _truncate(logits, sampling)
        return Field(logits, not sampling.temperature, (sampling.seed, request.choice, self._history_after(path)))

    def draw(self, text: Sequence[int], path: Sequence[int]) -> Draw | None:
        """What a device needs to find that field's leaders, or None if only `field` can."""
        sampling = self._request.sampling
        if self._matcher or sampling.logit_bias or self._penalizes or self._too_short(text, path):
            return None
        if not sampling.temperature:
            return _GREEDY
        if sampling.top_k > MAX_DRAW_TOP_K:
            return None
        self._catch_up(text)
        key = noise.make_key(sampling.seed, self._request.choice, Stream.PICK, self._history_after(path))
        return Draw(key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    def _too_short(self, text: Sequence[int], path: Sequence[int]) -> bool:
        return len(text) + len(path) - len(self._request.prompt) < self._request.min_tokens

    def _history_after(self, path: Sequence[int]) -> int:
        return noise.fold(self._history, path) if path else self._history

    def _catch_up(self, text: Sequence[int]) -> None:
        if fresh := text[self._length :]:
            self._length, self._history = len(text), noise.fold(self._history, fresh)
            self._counts.update(fresh)
            for token in fresh if self._matcher else ():
                self._matcher.advance(token)  # type: ignore[union-attr]

    def _penalize(self, logits: np.ndarray, path: Sequence[int]) -> None:
        sampling = self._request.sampling
        if not self._penalizes:
            return
        counts = self._counts.copy()
        counts.update(path)
        written = np.fromiter(counts, np.int64, len(counts))
        if self._prompt_tokens is not None:
            seen, penalty = np.concatenate([self._prompt_tokens, written]), sampling.repetition_penalty
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        times = np.fromiter(counts.values(), np.float64, len(counts))
        logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * times


def rank_candidates(tokens: np.ndarray, raw: np.ndarray, draw: Draw) -> Leaders:
    """The leaders of a field that allows only `tokens`, whose finite logits are `raw`."""
    logits = raw.astype(np.float64) - raw.max()
    if draw.temperature:
        with np.errstate(over="ignore"):
            logits /= draw.temperature
        _truncate(logits, draw)
        logits += noise.gumbels(draw.key, tokens)
    places, scores = noise.leaders(logits, None, MAX_LEADERS)
    return Leaders(tokens[places].tolist(), scores)


def _truncate(logits: np.ndarray, sampling: Sampling | Draw) -> None:
    if 0 < sampling.top_k < len(logits):
        keep_highest(logits, sampling.top_k)
    if sampling.top_p < 1:
        keep_highest(logits, _nucleus_size(logits, sampling.top_p))
    if sampling.min_p:
        logits[logits < log(sampling.min_p)] = -inf


def keep_highest(logits: np.ndarray, count: int) -> None:
    """Forbid all but `count` tokens. Among equals the lowest ids stay."""
    bar = np.partition(logits, -count)[-count]
    logits[np.flatnonzero(logits == bar)[count - np.count_nonzero(logits > bar) :]] = -inf
    logits[logits < bar] = -inf


def _nucleus_size(logits: np.ndarray, mass: float) -> int:
    """How many of the likeliest tokens it takes to reach `mass`."""
    weights = np.exp(logits[logits > -inf])
    total = weights.sum()
    # All the tokens below this weight together hold less than what may be cut, so they need no sorting.
    heavy = np.sort(weights[weights >= min(total * (1 - mass) / len(weights), 1)])[::-1]
    return min(int(np.searchsorted(np.cumsum(heavy), mass * total)) + 1, len(heavy))


def logprobs(raw: np.ndarray, token: int, alternatives: int) -> Logprobs:
    values = raw.astype(np.float64)
    values -= values.max()
    values -= log(np.exp(values).sum())
    top = zip(*noise.leaders(values, None, alternatives), strict=True) if alternatives else ()
    return Logprobs(float(values[token]), tuple(top))


def warm_up() -> None:
    """Compile the sampler's kernels, or load them, before a request has to wait for that."""
    field = Sampler(Request("", (0,), 1)).field(np.zeros(2, np.float32), (0,), ())
    field.score(field.pick())
