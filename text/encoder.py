"""From text to token ids: within a limit, and with chosen special tokens left as text."""

from collections.abc import Callable, Iterator
from typing import Any

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.special_tokens import SpecialTokens

_COUNTED_CHARS = 16 * 1024  # At a time. Tokenising takes up to a kilobyte of memory for each.


class TooManyTokensError(InvalidRequestError):
    """A text has more tokens than its limit. How many is unknown, since it was not tokenised to its end."""


class Encoder:
    """Wraps a `tokenizers.Tokenizer`. Any thread may use it."""

    def __init__(self, backend: Any, specials: SpecialTokens, longest_token_bytes: int, unknown_id: int | None) -> None:
        self._backend = backend
        self._specials = specials
        self._longest_token_bytes = longest_token_bytes
        self._control_ids = frozenset(specials.ids.values()) - {unknown_id}  # Any text may come to the unknown token.
        self._newline = self.encode("\n")
        self._as_text = {each: self._in_mid_text(self._encode_without_added_tokens, each) for each in specials.ids}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of `text`, in which each spelling of a special token is that token."""
        # Of the backend's calls, only those for a batch release the GIL. This one also works out no offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_continuation(self, text: str) -> list[int]:
        """The same for a text that follows another, and so gets no space before it."""
        return self._in_mid_text(self.encode, text)

    def encode_masked(self, text: str, masked: str, limit: int | None) -> list[int]:
        """The ids of `text`, in which a special token is that token only where `masked` spells it too.

        So with an empty `masked`, all of it is text.
        """
        ids: list[int] = []
        for piece in self._pieces(text, masked):
            ids += piece
            if limit is not None and len(ids) > limit:
                raise TooManyTokensError(f"the text has more than {limit} tokens")
        # A normaliser can make a spelling out of other characters, and a vocabulary can hold one as a plain piece.
        intended = sum(self._specials.ids[match[0]] in self._control_ids for match in self._specials.find(masked))
        if sum(token in self._control_ids for token in ids) > intended:
            raise InvalidRequestError("the request has text that this tokenizer can only read as a special token")
        return ids

    def check_length(self, text: str, limit: int | None) -> None:
        """Raise `TooManyTokensError` if `text` is well past `limit` tokens, with work that depends on the limit alone.

        A text that passes may still have somewhat more tokens than the limit.
        """
        if limit is None or len(text.encode()) <= limit:
            return
        at_least = len(text) // self._longest_token_bytes
        counted = 0
        for end in range(_COUNTED_CHARS, len(text), _COUNTED_CHARS):
            if at_least > limit:
                break
            # A cut adds tokens, by as many as if it had broken the longest token into bytes.
            counted += len(self.encode(text[end - _COUNTED_CHARS : end])) - self._longest_token_bytes
            at_least = counted + (len(text) - end) // self._longest_token_bytes
        if at_least > limit:
            raise TooManyTokensError(f"the text has more than {limit} tokens")

    def _pieces(self, text: str, masked: str) -> Iterator[list[int]]:
        """Yield the ids of each masked spelling, and of the text around them."""
        position = 0
        for match in self._specials.find(text):
            if not masked.startswith(match[0], match.start()):
                yield self._encode_span(text, position, match.start())
                yield self._as_text[match[0]]
                position = match.end()
        yield self._encode_span(text, position, len(text))

    def _encode_span(self, text: str, start: int, end: int) -> list[int]:
        if start == end:
            return []
        span = text[start:end]
        return self._in_mid_text(self.encode, span) if start else self.encode(span)

    def _in_mid_text(self, encode: Callable[[str], list[int]], span: str) -> list[int]:
        """Encode `span` after a newline, which takes the space that SentencePiece puts at the start of a text."""
        ids = encode("\n" + span)
        newline_stands_alone = ids[: len(self._newline)] == self._newline
        return ids[len(self._newline) :] if newline_stands_alone else encode(span)

    def _encode_without_added_tokens(self, text: str) -> list[int]:
        normalizer, pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        if normalizer is not None:
            text = normalizer.normalize_str(text)
        words = [text] if pre_tokenizer is None else [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]
