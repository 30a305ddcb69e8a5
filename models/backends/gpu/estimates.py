"""A token's processed logit and noise in float32, and how far each can be from the host's float64.

Most cards run float64, and conversions from 64-bit integers, at 1/64 of the rate of float32. So the sampler's kernels
use neither. They know each value as an interval that holds the host's, and answer only what the intervals settle.

The bounds, where u = 2**-24 is one rounding and EPSILON is 16u. Each has a third or more to spare, which covers terms
in u**2, the host's own rounding, and that of the comparisons.

- An edited logit v is within u (5|v| + gB + 5P). B is the largest bias, g the repetition penalty or its inverse,
  whichever is larger, and P the most that presence and frequency take off. Rounding the bias gives the gB. The sum with
  it, the factor and the product round a value of at most |v| + P three times. Penalties come off in two parts, which
  together round by uP, and leave values of at most |v| + P and |v|. `RowEdits.magnitude` is above gB + P.
- A processed logit x = (v - peak) / T has the errors of v and of the peak, and three more roundings. As |v| is at most
  |peak| + T|x|, it is within u (8|x| + 10 (|peak| + magnitude) / T). The last term is 0 if no edit rounds.
- The noise is within 19 EPSILON (see `gumbel`), and below 37 in size. So |x| is below |score| + 37, and a score is
  within EPSILON |score| + NOISE_ERROR, plus that last term.

Thus a value's interval has the half-width EPSILON |value| + `error`, where `error` is one number for the row.
"""

import struct

import triton
import triton.language as tl

EPSILON = tl.constexpr(2.0**-20)
NOISE_ERROR = tl.constexpr(64 * EPSILON.value)

# A row's settings: the key's two halves, whether there is noise, 1 / temperature, top-k or 0, top-p or inf, the
# logarithm of min-p, the edits' magnitude, and how many lanes are to clear the bar (see candidates.py). With no lanes,
# the row is left alone.
SETTINGS = struct.Struct("<Qififffi")
FIELDS = tl.constexpr(SETTINGS.size // 4)


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def read_noise(settings, row):
    """Returns the row's key, and whether it has noise at all."""
    own = settings + row * FIELDS
    low, high = tl.load(own).to(tl.uint32, bitcast=True), tl.load(own + 1).to(tl.uint32, bitcast=True)
    return (high.to(tl.uint64) << 32) | low.to(tl.uint64), tl.load(own + 2) != 0


@triton.jit
def read_cuts(settings, row):
    """Returns the row's top-k, its top-p, the lowest processed logit that its min-p keeps, and its lanes."""
    own = settings + row * FIELDS
    return tl.load(own + 4), load_float(own + 5), load_float(own + 6), tl.load(own + 8)


@triton.jit
def read_scaling(settings, peaks, row):
    """Returns the row's peak, 1 / temperature, the `error` of its processed logits, and whether its edits are exact."""
    own = settings + row * FIELDS
    peak, scale, magnitude = tl.load(peaks + row), load_float(own + 3), load_float(own + 7)
    exact = magnitude == 0
    # The 1 is for results too small for float32's full precision.
    return peak, scale, EPSILON * (1 + tl.where(exact, 0.0, (tl.abs(peak) + magnitude) * scale)), exact


@triton.jit
def load_logits(logits, row, size, token, mask):
    return tl.load(logits + row.to(tl.int64) * size + token, mask, float("-inf"))


@triton.jit
def at_most(value, error):
    """The upper end of the value's interval. It rises with the value, and leaves -inf as it is."""
    return value * tl.where(value > 0, 1 + EPSILON, 1 - EPSILON) + error


@triton.jit
def at_least(value, error):
    return value * tl.where(value > 0, 1 - EPSILON, 1 + EPSILON) - error


@triton.jit
def noise_bits(key, token):
    """The host's `child(key, token)`, exactly."""
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def gumbel(bits):
    """The noise -ln(-ln U) of these bits, within 19 EPSILON.

    The tokens that win have U near 1, where float32 cannot hold it. There -ln U is the series in w = 1 - U, which the
    inverted bits give within 3u, and whose ninth term is below u / 8 of the first. Elsewhere -ln U is above 1/8, so
    even a card's fast logarithm (off by 7u, or by 6u of its result) leaves it within 80u of itself. The outer logarithm
    turns that into an absolute error, and adds at most 6u * 37.
    """
    w = _uniform(bits ^ 0xFFFFFFFFFFFFFFFF)
    series = w * (1 + w * (1 / 2 + w * (1 / 3 + w * (1 / 4 + w * (1 / 5 + w * (1 / 6 + w * (1 / 7 + w * (1 / 8))))))))
    return -tl.log(tl.where(w < 1 / 8, series, -tl.log(_uniform(bits))))


@triton.jit
def _uniform(bits):
    """The host's uniform number within 2u: the first 52 bits and then a one, in three parts of 23."""
    last = ((bits << 5) & (63 << 17)) | (1 << 16)
    return _fraction(bits >> 41) + (_fraction(bits >> 18) + _fraction(last) * 2.0**-23) * 2.0**-23


@triton.jit
def _fraction(bits):
    """The lowest 23 bits, read as a binary fraction. The compiler would widen a conversion to 64 bits."""
    return ((bits.to(tl.int32) & (2**23 - 1)) | 0x3F800000).to(tl.float32, bitcast=True) - 1
