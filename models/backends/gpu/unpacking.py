"""Reads the rows that packing.py describes, inside a kernel.

The weights have the bits of `Quantized.dense`, unless an offset has a float32 factor: that is exact only in float64.
All cards take one path, so e4m3 is decoded by shifts: Ampere has no conversion for it.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def item(constants, at):
    """`constants[at]`, as a constant. Triton 3.6 cannot pass on what plain indexing gives."""
    return constants[at]


@triton.jit
def dequantize(starts, has_row, step, FORMAT: tl.constexpr, DEPTH: tl.constexpr):
    """float32 [rows, DEPTH]: the weights from input `step * DEPTH` on, of the rows that `starts` point to.

    The first of those inputs must exist. Any past the end have the weight 0.
    """
    ROWS: tl.constexpr = starts.shape[0]
    GROUPS: tl.constexpr = (DEPTH + FORMAT.group - 1) // FORMAT.group
    codes = _load_fields(starts, has_row, step, item(FORMAT.codes, 0), DEPTH)
    if len(FORMAT.codes) > 1:
        codes |= _load_fields(starts, has_row, step, item(FORMAT.codes, 1), DEPTH) << 4
    groups = tl.reshape(_levels(codes, FORMAT), (ROWS, GROUPS, DEPTH // GROUPS))

    scales = tl.full((ROWS, GROUPS), FORMAT.unit, tl.float32)
    for at in tl.static_range(len(FORMAT.scales)):
        scales = _apply_factor(scales, starts, has_row, step, item(FORMAT.scales, at), DEPTH)
    groups *= scales[:, :, None]
    if len(FORMAT.offsets) > 0:
        offsets = tl.full((ROWS, GROUPS), 1, tl.float32)
        for at in tl.static_range(len(FORMAT.offsets)):
            offsets = _apply_factor(offsets, starts, has_row, step, item(FORMAT.offsets, at), DEPTH)
        groups -= offsets[:, :, None]

    weights = tl.reshape(groups, (ROWS, DEPTH))
    if FORMAT.inputs % DEPTH != 0:  # Padding may have been divided by 0, and an input of 0 would not cancel that.
        weights = tl.where((step * DEPTH + tl.arange(0, DEPTH) < FORMAT.inputs)[None, :], weights, 0.0)
    return weights


@triton.jit
def _load_fields(starts, has_row, step, PLANE: tl.constexpr, DEPTH: tl.constexpr):
    """int32 [rows, fields]: the unsigned fields of a plane that cover the inputs of `step`."""
    FIELDS: tl.constexpr = (DEPTH + PLANE.span - 1) // PLANE.span
    PER_WORD: tl.constexpr = 32 // PLANE.bits
    WORDS: tl.constexpr = (FIELDS + PER_WORD - 1) // PER_WORD
    first = step * DEPTH // PLANE.span
    # In the first form Triton sees the alignment, and widens the loads.
    word = (step * WORDS if FIELDS > PER_WORD else first // PER_WORD) + tl.arange(0, WORDS)
    words = tl.load(starts[:, None] + PLANE.start + word[None, :], has_row[:, None] & (word < PLANE.words)[None, :], 0)
    if FIELDS < PER_WORD:
        words >>= first % PER_WORD * PLANE.bits
    # Each round halves every field. Unlike shifts by a range, joins leave a word's fields in the thread that loaded it.
    for level in tl.static_range(4, -1, -1):
        if (1 << level) < FIELDS // WORDS:
            words = tl.interleave(words, words >> (PLANE.bits << level))
    return words & ((1 << PLANE.bits) - 1) if PLANE.bits < 32 else words


@triton.jit
def _levels(codes, FORMAT: tl.constexpr):
    if len(FORMAT.table) > 0:
        is_odd_word = (codes & 4) != 0
        low = tl.where(is_odd_word, FORMAT.table[1], FORMAT.table[0])
        high = tl.where(is_odd_word, FORMAT.table[3], FORMAT.table[2])
        codes = (tl.where(codes < 8, low, high) >> ((codes & 3) * 8)) & 0xFF
    return _from_e4m3(codes) if FORMAT.is_e4m3 else _less(codes, FORMAT.zero)


@triton.jit
def _apply_factor(product, starts, has_row, step, PLANE: tl.constexpr, DEPTH: tl.constexpr):
    """`product`, which is [rows, groups], times a factor or divided by it."""
    fields = _load_fields(starts, has_row, step, PLANE, DEPTH)
    if PLANE.kind == "float32":
        values = fields.to(tl.float32, bitcast=True)
    elif PLANE.kind == "float16":
        values = _from_float16(fields)
    elif PLANE.kind == "bfloat16":
        values = (fields << 16).to(tl.float32, bitcast=True)
    elif PLANE.kind == "int8":
        values = _less(fields ^ 0x80, 128)
    elif PLANE.kind == "float8_e4m3fn":
        values = _from_e4m3(fields)
    else:
        tl.static_assert(PLANE.kind == "float8_e8m0fnu")
        values = tl.maximum(fields << 23, 1 << 22).to(tl.float32, bitcast=True)  # 0 stands for 2**-127, a subnormal.
    by_field = tl.reshape(product, (values.shape[0], values.shape[1], product.shape[1] // values.shape[1]))
    by_field = tl.div_rn(by_field, values[:, :, None]) if PLANE.divides else by_field * values[:, :, None]
    return tl.reshape(by_field, product.shape)


@triton.jit
def _less(fields, ZERO: tl.constexpr):
    """fields - ZERO in float32. A field becomes the last bits of 2**23, which is faster than a conversion."""
    return (fields | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _from_float16(fields):
    return fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(fields):
    """With one more bit of exponent it is a float16 that is 2**8 too small, subnormals included."""
    return _from_float16(((fields & 0x80) << 8) | ((fields & 0x7F) << 7)) * 256.0
