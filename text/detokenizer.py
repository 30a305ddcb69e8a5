"""Turning tokens into text one at a time."""

import codecs

from foredraft.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only. It holds at most three bytes, and invalid ones become U+FFFD at once."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        """`starts_text` says that the tokens open a text of their own, and do not continue one."""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._expects_marker = starts_text and tokenizer.first_space_is_a_marker

    def feed(self, token: int) -> str:
        piece = self._tokenizer.text_bytes(token)
        if piece and self._expects_marker:
            piece, self._expects_marker = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
