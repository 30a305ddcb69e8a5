"""Writing text that came from a model or a server."""

import sys

# Every C0 and C1 control but the tab and the newline.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def inert(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def label(text: str) -> str:
    """A user's name for something, on one line and with nothing that a terminal or XML would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)
