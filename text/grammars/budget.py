"""Ending a thought that has used up its tokens."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from foredraft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Budget:
    tokens: int  # After so many, only the closer may come. A character that has been begun is finished first.
    opener: str
    closer: str
    is_open: bool  # The prompt has opened the thought. Else only the start of the reply can.
    padding: str = ""  # Is forced before the closer. Without it SmolLM3 opens a new turn rather than answer.


class _Phase(Enum):
    BEFORE = auto()
    THINKING = auto()
    CLOSING = auto()
    AFTER = auto()


class State(NamedTuple):
    phase: _Phase
    tokens: int = 0  # In this phase.
    recent: bytes = b""  # The end of the phase's text.


class Countdown:
    """The steps of a budget. A state is a value, so trying a draft leaves nothing to undo."""

    def __init__(self, budget: Budget, tokenizer: "Tokenizer") -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        specials = tokenizer.specials
        spellings = {match[0] for match in specials.find(budget.opener + budget.closer)}
        self._marks = {specials.ids[each]: _as_bytes(specials.mark(each)) for each in spellings}
        self._opener, self._closer = (
            _as_bytes(specials.replace(marker.strip(), specials.mark)) for marker in (budget.opener, budget.closer)
        )
        self._closing_tokens = tokenizer.encode_continuation(budget.padding + budget.closer)
        self.start = self._thinking(0, b"") if budget.is_open else State(_Phase.BEFORE)

    def forced(self, state: State) -> int | None:
        """The token that must come next, if any must."""
        return self._closing_tokens[state.tokens] if state.phase is _Phase.CLOSING else None

    def after(self, state: State, tokens: Sequence[int]) -> State:
        for token in tokens:
            if state.phase is _Phase.AFTER:
                break
            state = self._step(state, token)
        return state

    def _step(self, state: State, token: int) -> State:
        count, text = state.tokens + 1, state.recent + (self._marks.get(token) or self._tokenizer.text_bytes(token))
        if state.phase is _Phase.CLOSING:
            return State(_Phase.CLOSING, count) if count < len(self._closing_tokens) else State(_Phase.AFTER)
        if state.phase is _Phase.THINKING:
            return self._thinking(count, text)
        text = text.lstrip()
        if text.startswith(self._opener):
            return self._thinking(0, text.removeprefix(self._opener))
        return State(_Phase.BEFORE, count, text) if self._opener.startswith(text) else State(_Phase.AFTER)

    def _thinking(self, count: int, text: bytes) -> State:
        if self._closer in text:
            return State(_Phase.AFTER)
        if count >= self._budget.tokens and not _ends_in_mid_character(text):
            return State(_Phase.CLOSING)
        return State(_Phase.THINKING, count, text[-max(len(self._closer), 4) :])


def _as_bytes(marked: str) -> bytes:
    return marked.encode(errors="surrogatepass")


def _ends_in_mid_character(text: bytes) -> bool:
    return codecs.utf_8_decode(text, "ignore", False)[1] < len(text)
