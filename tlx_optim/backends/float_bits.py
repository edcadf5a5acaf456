"""The bits of a float32 by arithmetic, for graphs that cannot view a tensor in another dtype."""

import math
from collections.abc import Callable

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend

_OCTAVE = 1 << 23
_POWERS = np.ldexp(np.float32(1), np.arange(-127, 128))


def reinterpreted(
    backend: Backend,
    tensor: Tensor,
    dtype: str,
    log: Callable[[Tensor], Tensor],
    take: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """As `Matrices.reinterpret`, for 0 and normal numbers. `take` indexes a vector."""
    cast, powers = backend.cast, backend.from_numpy(_POWERS, tensor)

    def within(x: Tensor, *bounds: float) -> Tensor:
        least, most = (backend.scalar(each, backend.dtype(x), x) for each in bounds)
        return backend.math.minimum(backend.math.maximum(x, least), most)

    if dtype == "float32":
        fraction = cast(tensor % _OCTAVE, dtype) * (1 / _OCTAVE)
        return (1 + fraction) * take(powers, within(tensor // _OCTAVE, 0, 254))
    x = within(tensor, 2.0**-126, float(np.finfo("float32").max))
    # The logarithm may be a little off, so the exponent is approached from below.
    exponent = cast(log(x) * (1 / math.log(2)) + 126.5, dtype)
    exponent = exponent + cast(x / take(powers, exponent) >= 2, dtype)
    bits = exponent * _OCTAVE + cast((x / take(powers, exponent) - 1) * _OCTAVE, dtype)
    return bits * cast(tensor > 0, dtype)
