"""The steps of docs/sampler.md from the grammar to the penalties, on a float32 copy of the logits."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.candidates import STEP, Spans
from foredraft.models.backends.gpu.estimates import load_float, load_logits
from foredraft.models.backends.gpu.layout import MAX_ROWS, upload
from foredraft.models.runner import RowEdits, RowSampling

# A row's header: how many tokens it has, the repetition penalty and its inverse, and then for each of `RowEdits.tables`
# its start and its length in words.
_HEADER = struct.Struct("<iff14i")
_FIELDS = tl.constexpr(_HEADER.size // 4)
_ALLOWED, _BIASES, _BANS, _REPEATED, _PATH_REPEATED, _PENALTIES, _PATH_PENALTIES = map(tl.constexpr, range(3, 17, 2))
_ADDENDS_PER_ROW = 2048  # The room for biases and penalties, if all rows of a full pass are of different requests.
_UNEDITED = RowEdits()


class LogitEdits:
    """The edits of a pass, in one buffer: the rows' headers, and then their tables."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        bitmap_words = triton.cdiv(logits.shape[1], 32)
        words = MAX_ROWS * (_FIELDS.value + 2 * bitmap_words + 2 * _ADDENDS_PER_ROW)
        self._buffer = logits.new_zeros(words, dtype=torch.int32)

    def fill(self, sampling: Sequence[RowSampling | None], rows: int) -> set[int]:
        """Uploads the edits, and returns the rows that there was no room for. A table that rows share goes up once."""
        headers: list[bytes] = []
        tables: list[bytes] = []
        starts = {id(b""): 0}  # By the table's identity. `sampling` keeps them all alive.
        end, left_out = rows * _FIELDS.value, set()
        for index, row in enumerate(sampling):
            edits = (row and row.edits) or _UNEDITED
            new = {id(table): table for table in edits.tables if id(table) not in starts}
            if end + sum(map(len, new.values())) // 4 > len(self._buffer):
                left_out.add(index)
                headers.append(bytes(_HEADER.size))
                continue
            for identity, table in new.items():
                starts[identity] = end
                tables.append(table)
                end += len(table) // 4
            size = (row and row.vocab_size) or self._logits.shape[1]
            extents = [word for table in edits.tables for word in (starts[id(table)], len(table) // 4)]
            headers.append(_HEADER.pack(size, edits.repetition, 1 / edits.repetition, *extents))
        padding = bytes(_HEADER.size * (rows - len(sampling)))
        upload(self._buffer[:end], np.frombuffer(bytearray().join([*headers, padding, *tables]), np.int32))
        return left_out

    def apply(self, rows: int) -> torch.Tensor:
        """Returns the first rows, edited. The raw logits stay, for logprobs and for the host."""
        logits = self._logits[:rows]
        spans, edited = Spans.of(logits.shape[1]), torch.empty_like(logits)
        _edit[(rows, spans.number)](logits, self._buffer, logits.shape[1], spans.length, edited, num_warps=8)
        return edited


@triton.jit
def _table(buffer, field):
    """Returns the address of the table that a header's `field` names, and its length in words."""
    return buffer + tl.load(field), tl.load(field + 1)


@triton.jit
def _has(bitmap, words, token):
    word = tl.load(bitmap + (token >> 5), (token >> 5) < words, 0)
    return ((word >> (token & 31)) & 1) != 0


@triton.jit
def _add(out, start, end, buffer, field):
    """Applies those addends of a table whose tokens lie from `start` to `end`."""
    addends, words = _table(buffer, field)
    for first in range(0, words, 2 * STEP):
        word = first + 2 * tl.arange(0, STEP)
        token = tl.load(addends + word, word < words, -1)
        own = (token >= start) & (token < end)
        amount = tl.load(addends + word + 1, own, 0).to(tl.float32, bitcast=True)
        tl.store(out + token, tl.load(out + token, own, 0.0) + amount, own)
    tl.debug_barrier()


@triton.jit
def _penalize_repetition(out, token, mask, header):
    logit = tl.load(out + token, mask, 0.0)
    tl.store(out + token, logit * tl.where(logit > 0, load_float(header + 2), load_float(header + 1)), mask)


@triton.jit
def _edit(logits, buffer, size, span, edited):
    """A program touches only its own span, so a barrier among its threads is enough to keep the steps in order.

    Every tile has STEP elements, a multiple of the threads. No two threads then hold one token, and edit it twice.
    """
    row, part = tl.program_id(0), tl.program_id(1)
    header, out = buffer + row * _FIELDS, edited + row.to(tl.int64) * size
    start, end = part * span, tl.minimum((part + 1) * span, size)

    own_end = tl.minimum(end, tl.load(header))
    allowed, allowed_words = _table(buffer, header + _ALLOWED)
    for first in range(start, end, STEP):
        token = first + tl.arange(0, STEP)
        kept = token < own_end
        if allowed_words > 0:
            kept &= _has(allowed, allowed_words, token)
        tl.store(out + token, load_logits(logits, row, size, token, kept), token < end)
    tl.debug_barrier()

    _add(out, start, end, buffer, header + _BIASES)
    _add(out, start, end, buffer, header + _BANS)

    repeated, repeated_words = _table(buffer, header + _REPEATED)
    for first in range(start, tl.minimum(end, 32 * repeated_words), STEP):
        token = first + tl.arange(0, STEP)
        _penalize_repetition(out, token, (token < end) & _has(repeated, repeated_words, token), header)
    path, path_length = _table(buffer, header + _PATH_REPEATED)
    for first in range(0, path_length, STEP):
        place = first + tl.arange(0, STEP)
        token = tl.load(path + place, place < path_length, -1)
        _penalize_repetition(out, token, (token >= start) & (token < end), header)
    tl.debug_barrier()

    _add(out, start, end, buffer, header + _PENALTIES)
    _add(out, start, end, buffer, header + _PATH_PENALTIES)
