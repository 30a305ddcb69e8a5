"""Takes codes of 4 or 8 bits out of the bytes or int32 words that hold them, the first in the lowest bits."""

from collections.abc import Sequence

import torch

from foredraft.models.weights.formats.module import count_of


def unpack_inputs(words: torch.Tensor, bits: int, inputs: int) -> torch.Tensor:
    """uint8 [rows, inputs], from [rows, words] that each hold neighbouring inputs of one row."""
    codes = words.contiguous().flatten().view(torch.uint8).view(len(words), words.shape[1] * words.dtype.itemsize)
    if bits == 4:
        pairs = codes.to(torch.int16)  # The high nibble moves to the low one of the second byte.
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).flatten().view(torch.uint8)
        codes = codes.view(len(words), 2 * pairs.shape[1])
    return codes[:, :inputs]


def unpack_rows(
    words: torch.Tensor, bits: int, kept: range, places: Sequence[int] = (), added: int = 0
) -> torch.Tensor:
    """uint8 [rows `kept`, columns], from int32 [words, columns] that each hold neighbouring rows of one column.

    `places` says where in its word each of those rows is, if they are not in order. Each word first has `added` added.
    """
    per_word = 32 // bits
    words = words[kept.start // per_word : count_of(kept.stop, per_word)].contiguous() + added
    codes = torch.empty((len(words), per_word, words.shape[1]), dtype=torch.uint8)
    for row, place in enumerate(places or range(per_word)):
        codes[:, row] = words >> (place * bits)  # The copy keeps the lowest byte.
    first = kept.start % per_word
    return codes.flatten(0, 1)[first : first + len(kept)].bitwise_and_(2**bits - 1)
