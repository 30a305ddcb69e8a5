"""The repetition, presence and frequency penalties, in a time that grows only with the number of distinct tokens."""

from collections.abc import Sequence

import numpy as np

from foredraft.decoding.request import Sampling
from foredraft.models.jit import kernel


class Penalties:
    """One request's penalties, with the count of each token in its output."""

    def __init__(self, sampling: Sampling, prompt_tokens: np.ndarray) -> None:
        """`prompt_tokens` are the distinct tokens of the prompt, as int64."""
        self._amounts = tuple(
            map(float, (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty))
        )
        self._prompt_tokens = prompt_tokens
        # The output's distinct tokens and their counts, both int64, and each token's place in them.
        # A commit replaces the arrays, and new tokens go at the end.
        self.tokens = self.counts = np.empty(0, np.int64)
        self._places: dict[int, int] = {}

    def commit(self, tokens: Sequence[int]) -> None:
        """Count tokens that were added to the output."""
        self.tokens, self.counts, new_places = self._counted(tokens)
        self._places |= new_places

    def is_in_output(self, token: int) -> bool:
        return token in self._places

    def apply(self, logits: np.ndarray, path: Sequence[int]) -> None:
        """Edit the float64 logits for the position after the output and `path`."""
        tokens, counts = self._counted(path)[:2] if path else (self.tokens, self.counts)
        _penalize(logits, self._prompt_tokens, tokens, counts, *self._amounts, np.empty(len(tokens)))

    def _counted(self, more: Sequence[int]) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
        """The distinct tokens and their counts if `more` were added, and the places of those that are new."""
        new_tokens = [token for token in dict.fromkeys(more) if token not in self._places]
        new_places = {token: place for place, token in enumerate(new_tokens, len(self._places))}
        tokens = np.concatenate([self.tokens, np.array(new_tokens, np.int64)])
        counts = np.bincount([new_places[token] if token in new_places else self._places[token] for token in more])
        counts.resize(len(tokens), refcheck=False)
        counts[: len(self.counts)] += self.counts
        return tokens, counts, new_places


@kernel
def _repeated(logits: np.ndarray, token: int, penalty: float) -> float:
    """The token's logit under the repetition penalty."""
    if not 0 <= token < logits.size:  # Numba checks no index.
        raise IndexError("a token of the text is not in the vocabulary")
    # Its sign cannot be predicted, so both steps are taken, and one of them changes nothing.
    logit = logits[token]
    return logit / (penalty if logit > 0 else 1.0) * (1.0 if logit > 0 else penalty)


@kernel
def _penalize(
    logits: np.ndarray,
    prompt_tokens: np.ndarray,
    output_tokens: np.ndarray,
    counts: np.ndarray,
    repetition: float,
    presence: float,
    frequency: float,
    scratch: np.ndarray,
) -> None:
    """Applies all three in place. A token of both the prompt and the output is penalised once, as one of the output."""
    for place, token in enumerate(output_tokens):
        scratch[place] = _repeated(logits, token, repetition) - (presence + frequency * counts[place])
    for token in prompt_tokens:
        logits[token] = _repeated(logits, token, repetition)
    for place, token in enumerate(output_tokens):
        logits[token] = scratch[place]
