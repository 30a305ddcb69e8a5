"""A request's grammar, biases, `min_tokens` and penalties, as the tables that a device edits its logits by.

The work for a row grows only with its path, apart from the grammar's mask. What follows from the prompt is made once
for a call, and what follows from the output once for each commit.
"""

import struct
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import inf

import numpy as np

from foredraft.decoding.request import Request
from foredraft.models.runner import RowEdits
from foredraft.models.sampling.penalties import Penalties

_ADDEND = struct.Struct("<if")


def pack_addends(tokens: np.ndarray, amounts: np.ndarray | float) -> bytes:
    addends = np.empty(len(tokens), [("token", "<i4"), ("amount", "<f4")])
    addends["token"], addends["amount"] = tokens, amounts
    return addends.tobytes()


def pack_bitmap(members: np.ndarray) -> bytes:
    """The bitmap of the tokens at which the booleans `members` are true."""
    return np.packbits(members, bitorder="little").tobytes().ljust(-(-len(members) // 32) * 4, b"\0")


def bitmap_of(tokens: np.ndarray) -> bytes:
    members = np.zeros(tokens.max(initial=-1) + 1, np.bool_)
    members[tokens] = True
    return pack_bitmap(members)


class EditTables:
    """Makes the `RowEdits` of one request's rows."""

    def __init__(self, request: Request, penalties: Penalties | None, biases: bytes, prompt_bitmap: bytes) -> None:
        """`penalties` is the sampler's own, whose counts it follows."""
        self._sampling = sampling = request.sampling
        self._penalties, self._biases = penalties, biases
        self._bans = pack_addends(np.fromiter(request.end_tokens, np.int64), -inf)
        self._subtracts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._fixed_magnitude = 0.0
        if biases or penalties:
            gain = max(sampling.repetition_penalty, 1 / sampling.repetition_penalty)
            largest_bias = float(np.abs(np.frombuffer(biases, "<f4")[1::2]).max(initial=0))
            self._fixed_magnitude = 1 + gain * largest_bias + abs(sampling.presence_penalty)

        # These follow the output, as it was when `Penalties.counts` was this very array.
        self._counts = np.empty(0, np.int64)
        self._repeated, self._output_penalties, self._highest_count = prompt_bitmap, b"", 0

    def for_row(self, path: Sequence[int], allowed: np.ndarray | None, bans_end_tokens: bool) -> RowEdits:
        """The edits at the position after the output and `path`. `allowed` is the grammar's mask there."""
        sampling = self._sampling
        path_repeated = path_penalties = b""
        if self._penalties:
            self._follow(self._penalties)
            if sampling.repetition_penalty != 1:
                new_tokens = _missing(self._repeated, path)
                path_repeated = struct.pack(f"<{len(new_tokens)}i", *new_tokens)
            if self._subtracts:
                path_penalties = self._penalties_of(path, self._penalties)
        return RowEdits(
            allowed=b"" if allowed is None else pack_bitmap(allowed),
            biases=self._biases,
            bans=self._bans if bans_end_tokens else b"",
            repeated=self._repeated,
            path_repeated=path_repeated,
            penalties=self._output_penalties,
            path_penalties=path_penalties,
            repetition=sampling.repetition_penalty,
            magnitude=self._fixed_magnitude + abs(sampling.frequency_penalty) * (self._highest_count + len(path)),
        )

    def _follow(self, penalties: Penalties) -> None:
        """Brings the tables up to the committed output."""
        if penalties.counts is self._counts:
            return
        sampling, known, self._counts = self._sampling, len(self._counts), penalties.counts
        if sampling.repetition_penalty != 1 and (new := _missing(self._repeated, penalties.tokens[known:].tolist())):
            self._repeated = _with_tokens(self._repeated, new)
        if self._subtracts:
            amounts = sampling.presence_penalty + sampling.frequency_penalty * penalties.counts
            self._output_penalties = pack_addends(penalties.tokens, -amounts)
            self._highest_count = int(penalties.counts.max(initial=0))

    def _penalties_of(self, path: Sequence[int], penalties: Penalties) -> bytes:
        """What the path's tokens lose, beyond what they do for being in the output."""
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        return b"".join(
            _ADDEND.pack(token, -(frequency * count + (0 if penalties.is_in_output(token) else presence)))
            for token, count in Counter(path).items()
        )


def _missing(bitmap: bytes, tokens: Iterable[int]) -> set[int]:
    return {token for token in tokens if token >= 8 * len(bitmap) or not bitmap[token // 8] >> token % 8 & 1}


def _with_tokens(bitmap: bytes, tokens: Collection[int]) -> bytes:
    grown = bytearray(bitmap.ljust((max(tokens) // 32 + 1) * 4, b"\0"))
    for token in tokens:
        grown[token // 8] |= 1 << token % 8
    return bytes(grown)
