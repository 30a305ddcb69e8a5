"""Following a grammar token by token."""

import json
import re
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from foredraft.text.grammars.budget import Budget, Countdown
from foredraft.text.grammars.trial import PARSER_LIMITS, cause_of_error
from foredraft.text.tokenizer import Tokenizer

_COMPILED_GRAMMARS = 32
_TOKEN_NOTATION = re.compile(rb"\xff\[(\d+)\]")
_BUDGETED = '{"budget": '  # What opens a grammar with a budget, and none of llguidance's.


class Matcher:
    """Where one request stands in its grammar. For one thread at a time."""

    def __init__(self, start: LLMatcher, vocabulary: LLTokenizer, vocab_size: int) -> None:
        self._start = start  # Shared with other requests: only ever copied.
        self._state = start.deep_copy()
        self._committed: list[int] = []
        self._vocabulary = vocabulary
        self._eos_ids = frozenset(vocabulary.eos_tokens)
        self._vocab_size = vocab_size

    def fresh(self) -> "Matcher":
        """Another matcher for the same grammar, at its start."""
        return Matcher(self._start, self._vocabulary, self._vocab_size)

    @property
    def error(self) -> str | None:
        """Why nothing can follow the committed tokens, if they broke the grammar or it has passed a limit."""
        return cause_of_error(self._state) if self._state.is_error() else None

    def advance(self, token: int) -> None:
        """Commits a token for good."""
        if token not in self._eos_ids:
            self._committed.append(token)
            self._state.consume_token(token)

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """[vocab_size]: what may follow the committed tokens and then `path`. Leaves the state as it was.

        Nothing may follow a path that is not allowed, an EOS in `path`, or an error.
        """
        mask = np.zeros(self._vocab_size, dtype=np.bool_)
        if self._state.is_error() or not self._eos_ids.isdisjoint(path):
            return mask
        # Rolling back keeps what the lexer has learnt on the way, which a copy would throw away.
        consumed = self._state.try_consume_tokens(list(path))
        if consumed == len(path):
            bits = np.frombuffer(self._state.compute_bitmask(), dtype=np.uint8)
            if not self._state.is_error():
                mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
                self._mend_forced_token(mask)
        if consumed:
            self._state.rollback(consumed)
        if path and self._state.is_error():  # Errors are permanent, and a mere draft must not cause one.
            self._state = self._start.deep_copy()
            self._state.consume_tokens(self._committed)
        return mask

    def _mend_forced_token(self, mask: NDArray[np.bool_]) -> None:
        """Correct the two cases in which llguidance allows a single token, and would then reject it.

        Where an added token must come, it allows the first byte of its own notation for that. And where the grammar's
        text spells a special token, it allows that token rather than the text's first byte.
        """
        if np.count_nonzero(mask) != 1 or self._state.is_accepting():
            return
        token, forced = int(mask.argmax()), self._state.compute_ff_bytes()
        if reference := _TOKEN_NOTATION.match(forced):
            mask[token], mask[int(reference[1])] = False, True
        elif forced and self._vocabulary.is_special_token(token):
            mask[token], mask[self._vocabulary.tokenize_bytes(forced[:1])[0]] = False, True


class BudgetedMatcher:
    """A `Matcher`, or none, under a budget for the thought."""

    def __init__(self, countdown: Countdown, matcher: Matcher | None, vocab_size: int) -> None:
        self._countdown, self._matcher, self._vocab_size = countdown, matcher, vocab_size
        self._state = countdown.start

    def fresh(self) -> "BudgetedMatcher":
        return BudgetedMatcher(self._countdown, self._matcher and self._matcher.fresh(), self._vocab_size)

    @property
    def error(self) -> str | None:
        return self._matcher.error if self._matcher else None

    def advance(self, token: int) -> None:
        self._state = self._countdown.after(self._state, [token])
        if self._matcher:
            self._matcher.advance(token)

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_] | None:
        """As `Matcher.allowed`, or None where any token may follow."""
        forced = self._countdown.forced(self._countdown.after(self._state, path))
        if forced is not None:
            return np.arange(self._vocab_size) == forced
        return self._matcher.allowed(path) if self._matcher else None


AnyMatcher = Matcher | BudgetedMatcher


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, model_name: str, vocab_size: int) -> None:
        self._model_name = model_name
        self._vocab_size = vocab_size
        self._loaded: tuple[Tokenizer, LLTokenizer] | None = None
        self._loading = threading.Lock()
        self._compiled = lru_cache(_COMPILED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str) -> AnyMatcher:
        """A new matcher at the grammar's start.

        Compiling releases the GIL. Indexing the vocabulary, which only the first call does, holds it.
        """
        if not grammar.startswith(_BUDGETED):
            return self._plain_matcher(grammar)
        parts = json.loads(grammar)
        countdown = Countdown(Budget(**parts["budget"]), self._vocabularies()[0])
        return BudgetedMatcher(countdown, parts["grammar"] and self._plain_matcher(parts["grammar"]), self._vocab_size)

    def _plain_matcher(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar), self._vocabularies()[1], self._vocab_size)

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabularies()[1], grammar, log_level=0, limits=PARSER_LIMITS)

    def _vocabularies(self) -> tuple[Tokenizer, LLTokenizer]:
        """The model's tokenizer, and llguidance's index of it."""
        with self._loading:
            if self._loaded is None:
                tokenizer = Tokenizer.load(self._model_name)
                size = max(self._vocab_size, tokenizer.size)
                eos_ids = sorted(token for token in tokenizer.eos_ids if 0 <= token < size)
                self._loaded = tokenizer, LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=eos_ids)
            return self._loaded
