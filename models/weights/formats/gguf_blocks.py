"""GGUF's quantised types. A row is a run of blocks, and each function here takes the blocks of one type apart.

Each takes uint8 [rows, blocks, bytes of a block]. No result is a view of that.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor, float8_e8m0fnu, from_numpy

from foredraft.models.weights.quantized import E2M1, INT4, INT8, Codebook, Factor, Quantized

_IQ4 = Codebook(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


def _q8_0(blocks: np.ndarray) -> Quantized:
    scale, codes = _fields(blocks, 2, 32)
    codes ^= 0x80
    return Quantized(INT8, from_numpy(codes), (_float16(scale, 32),))


def _q4_0(blocks: np.ndarray, codebook: Codebook = INT4) -> Quantized:
    scale, codes = _fields(blocks, 2, 16)
    return Quantized(codebook, from_numpy(_unpack(codes, 4, run=16)), (_float16(scale, 32),))


def _q4_1(blocks: np.ndarray) -> Quantized:
    scale, minimum, codes = _fields(blocks, 2, 2, 16)
    return Quantized(Codebook(4), from_numpy(_unpack(codes, 4, run=16)), (_float16(scale, 32),), (_negated(minimum),))


def _q5_0(blocks: np.ndarray) -> Quantized:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return Quantized(Codebook(5, zero=16), _five_bits(low, high), (_float16(scale, 32),))


def _q5_1(blocks: np.ndarray) -> Quantized:
    scale, minimum, high, low = _fields(blocks, 2, 2, 4, 16)
    return Quantized(Codebook(5), _five_bits(low, high), (_float16(scale, 32),), (_negated(minimum),))


def _q4_k(blocks: np.ndarray) -> Quantized:
    *factors, codes = _fields(blocks, 2, 2, 4, 4, 4, 128)
    return Quantized(Codebook(4), from_numpy(_unpack(codes, 4, run=32)), *_scales_and_offsets(*factors))


def _q5_k(blocks: np.ndarray) -> Quantized:
    *factors, high, low = _fields(blocks, 2, 2, 4, 4, 4, 32, 128)
    codes = _join(_unpack(low, 4, run=32), _unpack(high, 1, run=32))
    return Quantized(Codebook(5), from_numpy(codes), *_scales_and_offsets(*factors))


def _q6_k(blocks: np.ndarray) -> Quantized:
    low, high, small_scales, scale = _fields(blocks, 128, 64, 16, 2)
    codes = _join(_unpack(low, 4, run=64), _unpack(high, 2, run=32))
    return Quantized(Codebook(6, zero=32), from_numpy(codes), (_float16(scale, 256), _int8(small_scales, 16)))


def _iq4_nl(blocks: np.ndarray) -> Quantized:
    return _q4_0(blocks, _IQ4)


def _iq4_xs(blocks: np.ndarray) -> Quantized:
    scale, high, low, codes = _fields(blocks, 2, 2, 4, 128)
    small_scales = _join(_unpack(low, 4, run=1), _unpack(high, 2, run=1)).view(np.int8) - 32
    return Quantized(_IQ4, from_numpy(_unpack(codes, 4, run=16)), (_float16(scale, 256), _int8(small_scales, 32)))


def _mxfp4(blocks: np.ndarray) -> Quantized:
    exponent, codes = _fields(blocks, 1, 16)
    scale = Factor(from_numpy(exponent).view(float8_e8m0fnu), 32)
    return Quantized(E2M1, from_numpy(_unpack(codes, 4, run=16)), (scale,))


READERS: dict[str, Callable[[np.ndarray], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def _scales_and_offsets(*fields: np.ndarray) -> tuple[tuple[Factor, ...], tuple[Factor, ...]]:
    """The factors of Q4_K and Q5_K: two float16 for the block, and two numbers of 6 bits for each of its 8 groups.

    Groups 0 to 3 have the low 6 bits of a byte. Groups 4 to 7 have a nibble of `shared` below those bytes' top 2 bits.
    """
    scale, offset, scale_bytes, offset_bytes, shared = fields

    def six_bits(own: np.ndarray, nibbles: np.ndarray) -> Factor:
        return _int8(_interleave([own & 63, _join(nibbles, own >> 6)], run=4), 32)

    scales = _float16(scale, 256), six_bits(scale_bytes, shared & 15)
    return scales, (_float16(offset, 256), six_bits(offset_bytes, shared >> 4))


def _five_bits(low: np.ndarray, high: np.ndarray) -> Tensor:
    nibbles = _unpack(low, 4, run=16)
    return from_numpy(_join(nibbles, np.unpackbits(high, bitorder="little").reshape(nibbles.shape)))


# NumPy is slow on short runs of bytes. So runs are moved as single items, and bits are moved only in whole arrays.


def _fields(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """For each field of a block, of so many bytes, a copy of it from all blocks: uint8 [rows, blocks × size]."""
    records = blocks.view([(str(index), f"V{size}") for index, size in enumerate(sizes)])[..., 0]
    return [records[str(index)].copy().view(np.uint8) for index in range(len(sizes))]


def _unpack(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """One value to a byte. Each `run` bytes hold `run` values in their lowest `bits`, and the next ones above."""
    return _interleave([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], run)


def _interleave(arrays: list[np.ndarray], run: int) -> np.ndarray:
    """Rows made of `run` bytes of each array in turn."""
    runs = np.stack([array.view(f"V{run}") for array in arrays], axis=-1)
    return runs.reshape(len(runs), runs.shape[1] * len(arrays)).view(np.uint8)


def _join(nibbles: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Puts `high` above the four bits of `nibbles`. Both are overwritten."""
    high *= 16
    nibbles |= high
    return nibbles


def _float16(field: np.ndarray, span: int) -> Factor:
    return Factor(from_numpy(field.view(np.float16)), span)


def _int8(field: np.ndarray, span: int) -> Factor:
    return Factor(from_numpy(field.view(np.int8)), span)


def _negated(minimum: np.ndarray) -> Factor:
    """The offset of a type that adds its `minimum`."""
    return Factor(-_float16(minimum, 32).values, 32)
