"""Between the tokens of a target and those of a drafter with another tokenizer, by the text that they spell."""

from collections.abc import Sequence
from functools import cache, lru_cache

from foredraft.text.tokenizer import Tokenizer

_REMEMBERED_JOINS = 64 * 1024


def have_same_tokens(target: Tokenizer, drafter: Tokenizer) -> bool:
    """Whether each id that both know spells the same."""
    return all(
        target.token_bytes(token) == drafter.token_bytes(token) for token in range(min(target.size, drafter.size))
    )


class Translation:
    """Maps tokens both ways. No answer needs to be right: a wrong one makes for a wrong guess."""

    def __init__(self, target: Tokenizer, drafter: Tokenizer) -> None:
        self._target, self._drafter = _Vocabulary(target), _Vocabulary(drafter)
        self.for_drafter = cache(self._for_drafter)
        self.for_target = cache(self._for_target)
        self._whole_token = lru_cache(_REMEMBERED_JOINS)(self._find_whole_token)

    def joined(self, tokens: Sequence[int]) -> int | None:
        """The target's one token for what these of its tokens spell, if the drafter can write that only in pieces."""
        spelling = b"".join(map(self._target.tokenizer.token_bytes, tokens))
        is_only_the_targets = spelling in self._target.ids and spelling not in self._drafter.ids
        return self._whole_token(spelling) if is_only_the_targets else None

    def _for_drafter(self, token: int) -> tuple[int, ...]:
        """What the drafter reads for one of the target's tokens. It is never nothing."""
        return self._drafter.tokens_for(token, self._target) or (0,)

    def _for_target(self, token: int) -> int | None:
        """The target's token with which one of the drafter's begins."""
        return next(iter(self._target.tokens_for(token, self._drafter)), None)

    def _find_whole_token(self, spelling: bytes) -> int | None:
        tokens = self._target.encode(spelling)
        return tokens[0] if len(tokens) == 1 else None


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Of two that are spelled alike the later stays, which in SentencePiece is the piece rather than the byte.
        self.ids = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
        self.ids.pop(b"", None)

    def tokens_for(self, token: int, other: "_Vocabulary") -> tuple[int, ...]:
        """Its own tokens for one of the other vocabulary's."""
        if token in other.tokenizer.eos_ids and self.tokenizer.end_of_turn is not None:
            return (self.tokenizer.end_of_turn,)
        spelling = other.tokenizer.token_bytes(token)
        return (self.ids[spelling],) if spelling in self.ids else self.encode(spelling)

    def encode(self, spelling: bytes) -> tuple[int, ...]:
        try:
            return tuple(self.tokenizer.encode_continuation(spelling.decode()))
        except UnicodeDecodeError:  # A part of a character.
            return tuple(self.ids[byte] for byte in map(int.to_bytes, spelling) if byte in self.ids)
