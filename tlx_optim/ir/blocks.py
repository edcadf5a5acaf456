"""Slots of 8 bits a value: a code for each, and a scale for each block of them.

A block is `BLOCK` values in the order of the weight's axes. An int8 code c stands for
±scale·(c/127)², where the scale is the block's largest size. A uint8 slot is one of squares, and
holds their roots in the same way: c stands for (scale·(c/255)²)².

Below its least code, a signed value becomes 0 and an unsigned one takes that code. Beside an
outlier, a mean can thus only shrink and a divisor only grow, and no step blows up.
"""

import math
from typing import Any

import numpy as np

from tlx_optim.ir.code import Code
from tlx_optim.ir.rounding import NOISE_RANGE
from tlx_optim.ir.trace import Fixed, Ops, Tracer, Value

BLOCK = 64
TOP_CODES = {"int8": 127, "uint8": 255}
#: A scale is held between these, so that no code stands for an infinity, or for a subnormal, which
#: XLA would flush. It passes over a NaN.
LEAST_SCALE, MOST_SCALE = 2.0**-46, 2.0**63
#: Those that relate a tensor to one that has a value for each of its blocks.
ON_BLOCKS = ("block_scales", "times_scales", "over_scales")

#: Noise keeps this far from 0 and 1, so that the error of a root never moves a value off its code.
_MARGIN = 2.0**-13
#: Lower codes lie so far apart that rounding down would shrink a divisor severalfold.
_LEAST_UNSIGNED = 8


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def scale_positions(code: Code) -> set[int]:
    """The inputs that have a value for each block."""
    return {at for at, index in code.outputs if code.nodes[index].op == "block_scales"}


def decoded(tracer: Tracer, codes: Value, scales: Value, dtype: str) -> Value:
    x = tracer.apply("times_scales", _shares(codes, dtype, Fixed), scales)
    return x * x if dtype == "uint8" else x


def encoded(tracer: Tracer, x: Value, noise: Value, dtype: str) -> tuple[Value, Value]:
    """The codes, whose fractions a cast to `dtype` cuts off, and the scales."""
    ops = Ops(tracer)
    x = ops.sqrt(x) if dtype == "uint8" else x
    scales = tracer.apply("block_scales", x)
    return codes_of(ops, tracer.apply("over_scales", x, scales), noise, dtype, Fixed), scales


def unpack(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    x = _shares(codes.astype(scales.dtype), codes.dtype.name, float) * _spread(scales, codes.shape)
    return x * x if codes.dtype.name == "uint8" else x


def pack(values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The nearest codes, and the scales. What `unpack` gave comes back exactly."""
    with np.errstate(all="ignore"):
        x = np.sqrt(values) if dtype == "uint8" else values
        peaks = np.fmax.reduceat(np.abs(x).ravel(), np.arange(0, x.size, BLOCK))
        scales = np.fmin(np.fmax(peaks, LEAST_SCALE), MOST_SCALE)
        codes = codes_of(np, x / _spread(scales, x.shape), NOISE_RANGE / 2, dtype, x.dtype.type)
    return codes.astype(dtype), scales


def _spread(scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.repeat(scales, BLOCK)[: math.prod(shape)].reshape(shape)


def _shares(codes: Any, dtype: str, number: type) -> Any:
    root = number(1 / TOP_CODES[dtype]) * codes
    return root * (root if dtype == "uint8" else abs(root))


def codes_of(ops: Any, shares: Any, noise: Any, dtype: str, number: Any) -> Any:
    """For values over their scales. `number` makes the constants that `ops` computes with."""
    dither = number((1 - 2 * _MARGIN) / NOISE_RANGE) * noise + number(_MARGIN)
    top, zero = number(TOP_CODES[dtype]), number(0)
    level = top * ops.sqrt(shares if dtype == "uint8" else abs(shares))
    code = ops.where(level < top, level, top) + dither
    if dtype == "uint8":
        least = ops.where(shares > zero, number(_LEAST_UNSIGNED), zero)
        return ops.where(code > least, code, least)
    return ops.where(level < number(1 - _MARGIN), zero, ops.where(shares < zero, -code, code))
