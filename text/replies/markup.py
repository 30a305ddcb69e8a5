"""Finding a format's markers in a reply.

A special token adds no text, and a reply that spells one in plain pieces has not written it. So the reader is given a
*mark* for each special token that the format uses, as `SpecialTokens.mark` makes them, and looks for those.
"""

import re
from functools import cache, cached_property

import regex

from foredraft.text.replies.formats import CallFormat, ThoughtFormat
from foredraft.text.special_tokens import SpecialTokens

Pattern = regex.Pattern[str]

_PLACEHOLDERS = {
    "$name": r'(?P<name>[^\s<>\[\]{}()"=,\ud800-\udfff]{1,128})(?=[^\w.-])',
    "$key": r'(?P<key>[^\n<>"{}()\ud800-\udfff]{1,128}?)',
    "$id": r"[\w.:-]{1,64}",
}
PLACEHOLDER_OR_SPACE = re.compile(r"(\$name|\$key|\$id|\s+)")
SPACE = r"\s{0,16}"  # Bounded, since what may belong to a marker is held back and searched again.


class Markup:
    """One model's formats, as its tokenizer spells them. Any thread may use it."""

    def __init__(
        self,
        specials: SpecialTokens,
        thought: ThoughtFormat | None,
        calls: CallFormat | None,
        expects_thought: bool = True,
    ) -> None:
        self.thought, self.calls = thought, calls
        # Some models have a thought's markers in their vocabulary, and were never taught to use them. A grammar that
        # offered those would let such a model escape it.
        self.expects_thought = expects_thought
        self._specials = specials
        self.pattern = cache(self._pattern)

    @cached_property
    def marks(self) -> dict[int, str]:
        """By token. Other special tokens mean nothing to the reader."""
        markers = [marker for each in (self.thought, self.calls) if each for marker in each.markers()]
        spellings = {match[0] for marker in markers for match in self._specials.find(marker)}
        return {self._specials.ids[spelling]: self._specials.mark(spelling) for spelling in spellings}

    def marked(self, text: str) -> str:
        """What the reader gets of a reply that is `text`, in which each special token is spelled out."""
        return self._specials.replace(text, lambda spelling: self.marks.get(self._specials.ids[spelling], ""))

    def source(self, *markers: str) -> str:
        """A regex for any of the markers, without the whitespace at their ends."""
        return f"(?:{'|'.join(map(self._source, markers)) or '(?!)'})"

    def _pattern(self, *markers: str) -> Pattern:
        return regex.compile(self.source(*markers))

    def _source(self, marker: str) -> str:
        pieces = PLACEHOLDER_OR_SPACE.split(self.marked(marker.strip()))
        return "".join(_PLACEHOLDERS.get(each) or (SPACE if each.isspace() else regex.escape(each)) for each in pieces)
