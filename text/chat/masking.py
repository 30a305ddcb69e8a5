"""Telling the special tokens that a chat template writes from those that its caller spells.

A template is a program: it trims, splits, quotes and joins what it is given, so marks around a caller's text do not
survive it. Instead, a character of that text is *masked*: swapped for a stand-in that occurs nowhere else. Whatever
special token is left in the rendered text is then the template's, and swapping back gives the true text, with every
character in the same place.

Masking only whole spellings leaves the template's logic alone, but misses a token that the template puts together:
"<|im_" and "end|>" from two messages, or "<|im_/thinkend|>" once "/think" is cut out. So a second rendering has all of
the caller's *delimiters* masked: the punctuation of special tokens, such as "<", "|" and ">". If the first has a
special token that the second lacks, the caller had a hand in it, and the second is used.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

import numpy as np

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.json_values import all_text, map_strings
from foredraft.text.special_tokens import SpecialTokens

# "_" and "/" are left out, since templates look for them in keys, as in "tool_calls", and in switches like "/no_think".
_DELIMITER = re.compile(r"[^\w\s/]")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
_TAG = re.compile(r"</?\w+>")
# Rare ideographs, which `tojson`, `repr`, `trim` and a change of case all leave as they are.
_STAND_INS = np.r_[0x3400:0x4DB6, 0x20000:0x2A6D7]

Chat = list[Any]  # All that a caller gives the template, as JSON values.


class Masking:
    """Renders the chats of one template."""

    def __init__(self, specials: SpecialTokens, template: str, added_tokens: Iterable[str]) -> None:
        self._specials = specials
        self._fixed_text = template + "".join(specials.ids)
        self._delimiters = set(_DELIMITER.findall("".join(specials.ids)))
        # The template may look for these, as for "</think>", so they are never masked.
        tags = {*_TAG.findall(template), *(token for token in added_tokens if token in template)}
        self._tags = sorted(tag for tag in tags if not any(tag in spelling for spelling in specials.ids))

    def render(self, chat: Chat, text: str, template: Callable[[Chat], str]) -> tuple[str, str]:
        """Return the chat's text, and the same text masked so that its only special tokens are the template's.

        `text` is what `template` makes of the chat as it stands.
        """
        given = all_text(chat)
        spells_a_token = any(self._specials.find(given))
        delimiters = [each for each in self._delimiters if each in given]
        if not spells_a_token and not delimiters:
            return text, text

        initials = {spelling[0] for spelling in self._specials.ids}
        stand_ins = _StandIns(self._delimiters | initials, taken=given + self._fixed_text)
        masked = text
        if spells_a_token:
            mask_spelling = cache(lambda spelling: stand_ins.mask(spelling, [spelling[0], *self._delimiters]))
            chat = map_strings(lambda string: self._specials.replace(string, mask_spelling), chat)
            masked = stand_ins.unescape(template(chat))

        masked_tags = {stand_ins.mask(tag, delimiters): tag for tag in self._tags if tag in given}

        def mask_delimiters(string: str) -> str:
            return _replace(stand_ins.mask(string, delimiters), masked_tags)

        fully_masked = stand_ins.unescape(template(map_strings(mask_delimiters, chat)))
        if self._count(masked) - self._count(fully_masked):
            masked = fully_masked
        return stand_ins.unmask(masked), masked

    def _count(self, text: str) -> Counter[str]:
        return Counter(match[0] for match in self._specials.find(text))


class _StandIns:
    """A stand-in for each of some characters, none of which is in the text that is `taken`."""

    def __init__(self, characters: Collection[str], taken: str) -> None:
        is_taken = np.zeros(0x110000, np.bool_)
        is_taken[np.frombuffer(taken.encode("utf-32-le"), np.uint32)] = True
        is_taken[[int(digits, 16) for digits in set(_ESCAPE.findall(taken))]] = True
        free = _STAND_INS[~is_taken[_STAND_INS]][: len(characters)]
        if len(free) < len(characters):
            raise InvalidRequestError("the chat has too many different characters to keep special tokens out of it")
        self._of = dict(zip(sorted(characters), map(chr, free), strict=True))

    def mask(self, text: str, characters: Iterable[str]) -> str:
        for character in characters:
            text = text.replace(character, self._of[character])
        return text

    def unescape(self, text: str) -> str:
        """Restore the stand-ins that `tojson(ensure_ascii=True)` has written as escapes."""
        return _replace(text, {json.dumps(stand_in)[1:-1]: stand_in for stand_in in self._of.values()})

    def unmask(self, text: str) -> str:
        return _replace(text, {stand_in: character for character, stand_in in self._of.items()})


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
