"""Colouring a streamed reply by where each token came from."""

import codecs
from collections import deque
from itertools import groupby

from foredraft.client import Reply
from foredraft.tools.terminal import inert

_COLORS = {"accepted": 32, "corrected": 31, "relaxed": 33}  # ANSI. What the target wrote alone stays plain.


def paint(text: str, origin: str) -> str:
    return f"\x1b[{_COLORS[origin]}m{inert(text)}\x1b[0m" if origin in _COLORS else inert(text)


def legend() -> str:
    return "  ".join(paint(origin, origin) for origin in (*_COLORS, "target alone"))


class Painter:
    """Colours a stream's text by the origin of each token. The replies must have logprobs, for their pieces."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._spelled: deque[tuple[str, str]] = deque()  # (character, origin), ahead of the text.

    def paint(self, reply: Reply) -> str:
        for logprob, origin in zip(reply.logprobs, reply.origins, strict=True):
            self._spelled.extend((character, origin) for character in self._decoder.decode(logprob.piece))
        return "".join(paint("".join(run), origin) for origin, run in groupby(reply.text, self._take_origin))

    def _take_origin(self, character: str) -> str:
        while self._spelled:  # The text omits what special tokens spell.
            spelled, origin = self._spelled.popleft()
            if spelled == character:
                return origin
        return "alone"
