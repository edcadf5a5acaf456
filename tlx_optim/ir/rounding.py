"""Stochastic rounding, with noise that is a hash of the step and of the element's place.

The noise is (place * a + step * b) mod 2**16, with odd a and b that are near irrational shares of
2**16. So an element meets every value once in 2**16 steps, and evenly spread ones in any few. That
leaves a third less error in Adam's weights than independent draws do.
"""

import math

from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.trace import Fixed, Ops, Tracer, Value

NOISE_RANGE = 1 << 16
PLACE_FACTOR = 49471
#: One for each tensor that a program rounds, so that their errors are unrelated.
_STEP_FACTORS = [
    int(root % 1 * NOISE_RANGE) | 1
    for root in ((1 + math.sqrt(5)) / 2, *map(math.sqrt, (2, 3, 7, 11, 13, 17, 19)))
]
#: Added to a value, this share of it, or else the least value, rounds to the next one.
_GAPS = {"bfloat16": (1.2 * 2.0**-8, 0.0), "float16": (1.2 * 2.0**-11, 2.0**-24)}


def noise_offset(t: Scalar, position: int) -> Scalar:
    """What step `t` adds to the noise of the program's input at `position`."""
    return t % NOISE_RANGE * _STEP_FACTORS[position % len(_STEP_FACTORS)] % NOISE_RANGE


class Rounding:
    """Traces stochastic rounding.

    With `by_bits` it is one operation, which a generator writes in a few integer instructions.
    Otherwise the same values come from operations on floats, which every framework has.
    """

    def __init__(self, tracer: Tracer, like: Value, *, by_bits: bool) -> None:
        self._tracer, self._ops, self._by_bits = tracer, Ops(tracer), by_bits
        self._places = tracer.apply("place", like)

    def noise(self, offset: Value) -> Value:
        """A whole number below `NOISE_RANGE` for each element."""
        if self._by_bits:
            return self._tracer.apply("noise", self._places, offset)
        total = self._places + offset
        return self._ops.where(total < NOISE_RANGE, total, total - NOISE_RANGE)

    def rounded(self, x: Value, dtype: str, offset: Value) -> Value:
        """One of the two nearest values of `dtype`, and on average `x`."""
        ops, apply, noise = self._ops, self._tracer.apply, self.noise(offset)
        if self._by_bits and dtype == "bfloat16":
            return apply("round_with_noise", x, noise)
        share, least = _GAPS[dtype]
        size, op = abs(x), "round_bfloat16" if dtype == "bfloat16" else "round"
        near = apply(op, size)
        reach = Fixed(share) * near
        reach = ops.where(reach < least, least, reach) if least else reach
        is_above = near > size
        other = apply(op, ops.where(is_above, near - reach, near + reach))
        low, high = ops.where(is_above, other, near), ops.where(is_above, near, other)
        gap = high - low
        chosen = ops.where((size - low) + Fixed(1 / NOISE_RANGE) * noise * gap < gap, low, high)
        # An infinity or a NaN stays, and the largest number does not become one by chance.
        chosen = ops.where(gap < math.inf, chosen, near)
        return ops.where(x < 0, -chosen, chosen)
