"""Finding the spellings of a tokenizer's special tokens in text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

_WINDOW_CHARS = 256 * 1024  # A search holds the GIL until it returns, so a long text is searched in windows.


class SpecialTokens:
    """Some of a tokenizer's added tokens, by their spellings."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids  # By spelling.
        self._longest = max(map(len, ids), default=0)
        self._pattern = re.compile(_any_of(ids) or "(?!)")

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """Yield each spelling in `text` as a tokenizer would match it: from the left, and the longest first."""
        position = 0
        while position < len(text):
            window_end = position + _WINDOW_CHARS
            for match in self._pattern.finditer(text, position, window_end + self._longest):
                if match.start() >= window_end:
                    break
                position = match.end()
                yield match
            position = max(position, window_end)

    def replace(self, text: str, replacement: Callable[[str], str]) -> str:
        """Return `text` with each spelling in it replaced."""
        pieces: list[str] = []
        position = 0
        for match in self.find(text):
            pieces += text[position : match.start()], replacement(match[0])
            position = match.end()
        return "".join(pieces) + text[position:]

    def mark(self, spelling: str) -> str:
        """What stands for the token among text: two lone surrogates, which no text holds."""
        high, low = divmod(self.ids[spelling], 1024)
        return chr(0xD800 + high) + chr(0xDC00 + low)

    @staticmethod
    def token_of(text: str) -> int | None:
        """The token whose mark `text` is, if it is one."""
        is_mark = len(text) == 2 and not without_marks(text)
        return (ord(text[0]) - 0xD800) * 1024 + ord(text[1]) - 0xDC00 if is_mark else None


def without_marks(text: str) -> str:
    return text.encode(errors="ignore").decode()


def _any_of(words: Iterable[str]) -> str:
    """A regex for the longest of `words`, shaped like their trie: `re` would try a thousand alternatives in turn."""
    ordered = sorted(words, reverse=True)  # The empty word comes last.
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(ordered, key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
