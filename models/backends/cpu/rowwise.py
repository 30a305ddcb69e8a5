"""Operations on one row of float32. Sums have a fixed order, and nothing calls the platform's math library."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.jit import kernel

f32 = np.float32


def _reduction(term: str, combine: str) -> Any:
    """A kernel that folds `term` of each value: 16 running results, folded in order, and then the leftover values."""

    def apply(builder: ir.IRBuilder, total: ir.Value, value: ir.Value, how: str) -> ir.Value:
        if how == "square":
            value = builder.fmul(value, value)
        elif how == "magnitude":
            value = builder.select(builder.fcmp_ordered("<", value, value.type(None)), builder.fneg(value), value)
        if combine == "sum":
            return builder.fadd(total, value)
        return builder.select(builder.fcmp_ordered(">", value, total), value, total)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        row = context.make_array(signature.args[0])(context, builder, arguments[0])
        size, start = row.nitems, ir.FloatType()(0.0 if combine == "sum" else float("-inf"))
        vector = ir.VectorType(ir.FloatType(), LANES)
        lanes, total = (cgutils.alloca_once_value(builder, value) for value in (vector([start] * LANES), start))
        whole = builder.udiv(size, size.type(LANES))
        with cgutils.for_range(builder, whole) as loop:
            values = builder.load(builder.gep(builder.bitcast(row.data, vector.as_pointer()), [loop.index]), align=4)
            builder.store(apply(builder, builder.load(lanes), values, term), lanes)
        for lane in range(LANES):
            value = builder.extract_element(builder.load(lanes), size.type(lane))
            builder.store(apply(builder, builder.load(total), value, "value"), total)
        with cgutils.for_range(builder, size, start=builder.mul(whole, size.type(LANES))) as loop:
            value = builder.load(builder.gep(row.data, [loop.index]))
            builder.store(apply(builder, builder.load(total), value, term), total)
        return builder.load(total)

    def fold(_typing: Any, row: Any) -> Any:
        return (types.float32(row), generate) if row.layout == "C" and row.dtype == types.float32 else None

    return intrinsic(fold)


total = _reduction("value", "sum")
total_square = _reduction("square", "sum")
total_magnitude = _reduction("magnitude", "sum")
largest = _reduction("value", "max")
largest_magnitude = _reduction("magnitude", "max")


@intrinsic
def _power_of_two(_typing: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        word = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], word), word(127))
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return types.float32(types.float32), generate


@intrinsic
def float16_bits(_typing: Any, value: Any) -> Any:
    """The nearest float16, as a uint16. Numba has no such type on a CPU."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


@kernel
def exp(x: np.float32) -> np.float32:
    """Within 2 ulp. The argument is held to ±60, which keeps results, and products with them, clear of denormals."""
    x = f32(-60) if x < f32(-60) else x
    x = f32(60) if x > f32(60) else x
    n = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - n * f32(0.693145751953125) - n * f32(1.428606765330187e-6)  # ln 2 in two parts, the first exact.
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    return (f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))) * _power_of_two(n)


@kernel
def add(row: np.ndarray, other: np.ndarray) -> None:
    for i in range(other.size):
        row[i] += other[i]


@kernel
def scale(row: np.ndarray, factors: np.ndarray, factor: np.float32) -> None:
    for i in range(factors.size):
        row[i] *= factors[i] * factor


@kernel
def copy(row: np.ndarray, source: np.ndarray) -> None:
    for i in range(source.size):
        row[i] = source[i]


@kernel
def normalize(row: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: np.float32) -> None:
    """In place: LayerNorm given a bias, RMSNorm given only a weight, and nothing given neither."""
    size = weight.size
    if bias.size:
        mean = total(row[:size]) / f32(size)
        for i in range(size):
            row[i] -= mean
    scale(row, weight, f32(1) / np.sqrt(total_square(row[:size]) / f32(size) + epsilon))
    add(row, bias)


@kernel
def divide_by_root(row: np.ndarray, divisor: np.float32, epsilon: np.float32, gain: np.float32) -> None:
    """In place: gain · row / sqrt(the sum of its squares / divisor + epsilon). That is a norm with no weight."""
    factor = gain / np.sqrt(total_square(row) / divisor + epsilon)
    for i in range(row.size):
        row[i] *= factor


@kernel
def rotate(head: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    first, second = head[: cos.size], head[cos.size :]
    for i in range(cos.size):
        first[i], second[i] = first[i] * cos[i] - second[i] * sin[i], second[i] * cos[i] + first[i] * sin[i]


@kernel
def softmax(row: np.ndarray, sharpness: np.float32, sink: np.ndarray) -> None:
    """In place, of the row times `sharpness`. A `sink`, if it is not empty, is one more score and is sharp already."""
    peak = largest(row)
    for i in range(row.size):
        row[i] = exp((row[i] - peak) * sharpness)
    denominator = total(row)
    if sink.size:
        denominator += exp(sink[0] - peak * sharpness)
    share = f32(1) / denominator
    for i in range(row.size):
        row[i] *= share


@kernel
def soft_cap(row: np.ndarray, cap: np.float32) -> None:
    """cap · tanh(x / cap)."""
    for i in range(row.size):
        row[i] = cap - (cap + cap) / (exp((row[i] + row[i]) / cap) + f32(1))


@kernel
def convolve(out: np.ndarray, rows: np.ndarray, base: np.ndarray, adjustments: np.ndarray) -> None:
    """Mixes the last of `rows` with those before it, nearest first. `base` is [taps × width], as in `SegmentConv`."""
    taps = base.size // out.size
    groups = adjustments.size // taps
    out[:] = 0
    for back in range(min(taps, len(rows))):
        row, weights = rows[len(rows) - 1 - back], base[back * out.size :]
        for group in range(groups):
            for i in range(group * out.size // groups, (group + 1) * out.size // groups):
                out[i] += (weights[i] + adjustments[back * groups + group]) * row[i]


@kernel
def quantize(out: np.ndarray, row: np.ndarray) -> None:
    """A step, and then the row as int16 multiples of it: the finest at which no input and no sum can overflow."""
    step = max(largest_magnitude(row) / f32(32000), total_magnitude(row) / f32(16_000_000), f32(1e-30))
    out[0] = step
    multiples, inverse = out[1:].view(np.int16), f32(1) / step
    for i in range(row.size):
        multiples[i] = np.int32(np.rint(row[i] * inverse))


@kernel
def round_to_bfloat16(out: np.ndarray, row: np.ndarray) -> None:
    """The row as bfloat16, rounded to the nearest and ties to even. It starts at the second float32 of `out`."""
    bits, halves = row.view(np.uint32), out[1:].view(np.uint16)
    for i in range(row.size):
        rounded = (bits[i] + np.uint32(0x7FFF) + (bits[i] >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        halves[i] = rounded if row[i] == row[i] else 0x7FC0  # Rounding could carry a NaN over into zero.
