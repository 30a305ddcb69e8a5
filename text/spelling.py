"""Between a prompt and its tokens, the special ones included. A reply's text leaves those out."""

import codecs
from collections.abc import Iterable, Iterator

from foredraft.text.tokenizer import Tokenizer


def spell_out(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The text of a prompt's tokens."""
    text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.first_space_is_a_marker else text


def offsets(tokenizer: Tokenizer, tokens: Iterable[int], text: str) -> Iterator[int]:
    """Where each token begins in the text that the tokens were made from.

    What the tokenizer added, such as a BOS or a first space, has no width. If it normalises, they are approximate.
    """
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    for token in tokens:
        yield min(offset, len(text))
        piece = utf8.decode(tokenizer.token_bytes(token))
        if not text.startswith(piece, offset):
            is_special = not tokenizer.text_bytes(token)
            piece = "" if is_special else piece.removeprefix(" ")
        offset += len(piece)


def without_added(tokenizer: Tokenizer, tokens: list[int], prompt: str) -> list[int]:
    """The ids of a prompt, less those that the tokenizer has put around it, such as a BOS."""
    bos = tokenizer.settings()["bos_token"]
    if bos and prompt.startswith(bos):  # Then it has added none.
        return tokens
    bare, framed = tokenizer.encode_output("a"), tokenizer.encode("a")
    before = framed.index(bare[0])
    after = len(framed) - before - len(bare)
    return tokens[before : len(tokens) - after]
