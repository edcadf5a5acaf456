"""The hand-written Triton code that generated kernels rely on.

It keeps to what Triton's interpreter computes as a GPU does. So there is no libdevice `pow`,
which the interpreter lacks, and no cast to bfloat16, which it rounds differently.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from tlx_optim.ir import rounding

# Squares are also summed at this scale, for when the plain sum overflows.
_SMALL_SCALE = tl.constexpr(2.0**-600)
_INFINITY = tl.constexpr(float("inf"))
_PARTIALS_AT_ONCE = tl.constexpr(2048)
_NOISE_MASK = tl.constexpr(rounding.NOISE_RANGE - 1)
_PLACE_FACTOR = tl.constexpr(rounding.PLACE_FACTOR)


@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def upper_bits(x):
    return (x.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)


@triton.jit
def place(start, i):
    return (start & _NOISE_MASK).to(tl.int32) * _PLACE_FACTOR + i * _PLACE_FACTOR


@triton.jit
def noise(places, offset):
    return (places + offset.to(tl.int32)) & _NOISE_MASK


@triton.jit
def round_with_noise(x, added):
    bits = x.to(tl.float32).to(tl.int32, bitcast=True) + added
    bits = tl.where(x != x, 0x7FC00000, bits)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True).to(x.dtype)


@triton.jit
def power(base, exponent):
    x, y = tl.broadcast(base.to(tl.float64), exponent.to(tl.float64))
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, tl.exp(y * tl.log(tl.abs(x))))
    whole = tl.floor(y) == y
    signed = tl.where((x < 0) & whole & (tl.floor(y / 2) != y / 2), -size, size)
    # The logarithm of a negative number is the NaN that its root should be.
    return tl.where((x < 0) & (x > -_INFINITY) & ~whole, tl.log(x), signed).to(base.dtype)


@triton.jit
def accumulate(total, small_total, x, order: tl.constexpr):
    """Add `x` to the two running sums of a norm, in float64. The order 0 stands for infinity."""
    wide = x.to(tl.float64)
    if order == 2:
        total = tl.fma(wide, wide, total)
        if x.dtype == tl.float64:
            small_total += (wide * _SMALL_SCALE) * (wide * _SMALL_SCALE)
    elif order == 1:
        total += tl.abs(wide)
    else:
        total = tl.where((total > tl.abs(wide)) | (total != total), total, tl.abs(wide))
    return total, small_total


@triton.jit
def first_sums(earlier, lanes, order: tl.constexpr):
    """Running sums for each of `lanes`, which start from the norm `earlier`."""
    zeros = tl.zeros(lanes.shape, tl.float64)
    return accumulate(zeros, zeros, tl.where(lanes == 0, earlier, zeros), order)


@triton.jit
def norm_of(total, small_total, order: tl.constexpr, may_overflow: tl.constexpr):
    """The norm that `accumulate` has summed."""
    if order == 2:
        norm = tl.sqrt(tl.sum(total))
        if may_overflow:
            norm = tl.where(norm == _INFINITY, tl.sqrt(tl.sum(small_total)) / _SMALL_SCALE, norm)
    elif order == 1:
        norm = tl.sum(total)
    else:
        # The maximum may pass over a NaN.
        norm = tl.max(total) + tl.sum(tl.where(total != total, total, 0))
    return norm


@triton.jit
def joined(partials, first, end, earlier, order: tl.constexpr):
    """The norm of `earlier` and some `partials`, in a fixed order so that runs repeat exactly."""
    lanes = tl.arange(0, _PARTIALS_AT_ONCE)
    total, small_total = first_sums(earlier, lanes, order)
    while first < end:
        x = tl.load(partials + first + lanes, mask=first + lanes < end, other=0)
        total, small_total = accumulate(total, small_total, x, order)
        first += _PARTIALS_AT_ONCE
    return norm_of(total, small_total, order, True)
