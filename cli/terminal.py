"""Writing text that came from a model or a server."""

import codecs
import sys
from collections import deque
from itertools import groupby

from foredraft.client import Reply

# Every C0 and C1 control but the tab and the newline.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_COLORS = {"accepted": 32, "corrected": 31, "relaxed": 33}  # ANSI. What the target wrote alone stays plain.


def inert(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def label(text: str) -> str:
    """A user's name for something, on one line and with nothing that a terminal or XML would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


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
