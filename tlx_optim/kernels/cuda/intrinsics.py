"""The hand-written Triton code that generated kernels rely on.

It keeps to what Triton's interpreter computes as a card does. So there is no libdevice `pow`,
which the interpreter lacks, and no cast to bfloat16, which it rounds differently.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# Squares are also summed at this scale, for when the plain sum overflows.
_SMALL_SCALE = tl.constexpr(2.0**-600)
_INFINITY = tl.constexpr(float("inf"))
_PARTIALS_AT_ONCE = tl.constexpr(256)


@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def power(base, exponent):
    x, y = tl.broadcast(base.to(tl.float64), exponent.to(tl.float64))
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, tl.exp(y * tl.log(tl.abs(x))))
    whole = tl.floor(y) == y
    signed = tl.where((x < 0) & whole & (tl.floor(y / 2) != y / 2), -size, size)
    # The logarithm of a negative number is the NaN that its root should be.
    return tl.where((x < 0) & (x > -_INFINITY) & ~whole, tl.log(x), signed).to(base.dtype)


@triton.jit
def _root(squares, small_squares):
    total = tl.sum(squares)
    small_total = tl.sum(small_squares)
    return tl.where(total == _INFINITY, tl.sqrt(small_total) / _SMALL_SCALE, tl.sqrt(total))


@triton.jit
def block_norm(x):
    """The 2-norm, in float64."""
    if x.dtype == tl.float64:
        small = x * _SMALL_SCALE
        norm = _root(x * x, small * small)
    else:
        wide = x.to(tl.float64)
        norm = tl.sqrt(tl.sum(wide * wide))
    return norm


@triton.jit(do_not_specialize=["tensor_count", "chunk_count"])
def finish_norms(bounds, partials, rows, norms, tensor_count, chunk_count):
    """Join the norms of each tensor's chunks, in a fixed order so that runs repeat exactly.

    Tensor t has the chunks from `bounds[t]` to `bounds[t + 1]`, and row r of `partials` goes to
    row `rows[r]` of `norms`.
    """
    tensor, row = tl.program_id(0), tl.program_id(1)
    chunk, end = tl.load(bounds + tensor), tl.load(bounds + tensor + 1)
    squares = tl.zeros([_PARTIALS_AT_ONCE], tl.float64)
    small_squares = tl.zeros([_PARTIALS_AT_ONCE], tl.float64)
    while chunk < end:
        i = chunk + tl.arange(0, _PARTIALS_AT_ONCE)
        x = tl.load(partials + row * chunk_count + i, mask=i < end, other=0)
        small = x * _SMALL_SCALE
        squares += x * x
        small_squares += small * small
        chunk += _PARTIALS_AT_ONCE
    tl.store(norms + tl.load(rows + row) * tensor_count + tensor, _root(squares, small_squares))
