"""The operations of `ir/rounding.py` and `ir/blocks.py` that are not plain arithmetic."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from tlx_optim.ir import blocks, rounding

_BLOCK = tl.constexpr(blocks.BLOCK)
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(blocks.LEAST_SCALE), tl.constexpr(blocks.MOST_SCALE)
_PLACE_FACTOR = tl.constexpr(rounding.PLACE_FACTOR)
_NOISE_MASK = tl.constexpr(rounding.NOISE_RANGE - 1)


@triton.jit
def place(start, i):
    return (start * _PLACE_FACTOR & _NOISE_MASK).to(tl.int32) + i * _PLACE_FACTOR


@triton.jit
def noise(places, offset):
    return ((places + offset.to(tl.int32)) & _NOISE_MASK).to(offset.dtype)


@triton.jit
def round_with_noise(x, added):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True) + added.to(tl.uint32)
    return tl.where(x != x, x, (bits >> 16 << 16).to(tl.float32, bitcast=True).to(x.dtype))


@triton.jit
def _rows(x):
    return tl.reshape(x, [x.shape[0] // _BLOCK, _BLOCK])


@triton.jit
def block_scales(x):
    sizes = tl.abs(_rows(x))
    return tl.minimum(tl.max(tl.where(sizes > _LEAST_SCALE, sizes, _LEAST_SCALE), 1), _MOST_SCALE)


@triton.jit
def times_scales(x, scales):
    return tl.reshape(_rows(x) * scales[:, None], [x.shape[0]])


@triton.jit
def over_scales(x, scales):
    if x.dtype == tl.float64:
        inverses = 1 / scales
    else:
        inverses = tl.div_rn(tl.full(scales.shape, 1, tl.float32), scales)
    return times_scales(x, inverses)
