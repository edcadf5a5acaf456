"""Arithmetic on the numbers of a step, which are floats eagerly and tensors in a graph.

A formula written with operators and the functions here is written once for both.
"""

from __future__ import annotations

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tlx_optim.common.aliases import Number, Tensor
from tlx_optim.common.traced_settings import TracedSetting, resolved

#: Below this size, an exponent's power series has all of float32's digits within a few terms.
SMALL_EXPONENT = 0.25


def _forward(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Traced, Number], Traced]:
    return lambda a, b: a.wrap(operation(a.tensor, a.operand(b)))


def _both_ways(operation: Callable[[Tensor, Tensor], Tensor]) -> tuple[Any, Any]:
    return _forward(operation), _forward(lambda a, b: operation(b, a))


@dataclass(frozen=True, eq=False)
class Traced:
    """A number of a compiled step: a tensor in the device's widest dtype.

    The floats that it is combined with get that dtype too. A framework might round them to float32.
    """

    tensor: Tensor
    backend: Any
    #: A tensor on the device that computes.
    like: Tensor

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__ = _forward(operator.pow)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)

    def __rpow__(self, base: Number) -> Traced:
        if is_float32(self) and _is_near_one(base):
            # Rounding such a base would change its logarithm, and each step would add to the error.
            return math.e ** (self * math.log(base))
        return self.wrap(self.operand(base) ** self.tensor)

    def __floordiv__(self, other: Number) -> Traced:
        # A compiler may multiply by the reciprocal, and 49 * (1 / 49) is under 1. For other > 0.
        guess = (self / other).apply("floor")
        rest = self - guess * other
        return where(rest < 0, guess - 1, where(rest < other, guess, guess + 1))

    def __mod__(self, other: Number) -> Traced:
        return self - self // other * other

    def __neg__(self) -> Traced:
        return self.wrap(-self.tensor)

    def __abs__(self) -> Traced:
        return self.wrap(abs(self.tensor))

    def __bool__(self) -> bool:
        raise TypeError("a compiled step cannot branch on the step count, the rate or a sum")

    def wrap(self, tensor: Tensor) -> Traced:
        return Traced(tensor, self.backend, self.like)

    def apply(self, name: str) -> Traced:
        """Apply the function `name` of the backend's `math`, which is one of the optional ones."""
        if not hasattr(self.backend.math, name):
            raise TypeError(f"the {self.backend.name} backend needs math.{name} for this schedule")
        return self.wrap(getattr(self.backend.math, name)(self.tensor))

    def operand(self, value: Number) -> Number:
        """A number or a tensor, as a tensor that combines with this one."""
        value = resolved(value)
        if isinstance(value, Traced):
            return value.tensor
        return self.backend.scalar(value, self.backend.widest_dtype(self.like), self.like)


Scalar = float | Traced


def where(condition: bool | Traced, a: Number, b: Number) -> Number:
    """`a` if `condition` else `b`. Both are computed, so neither may raise."""
    if type(condition) is TracedSetting:
        return condition.then(lambda known: where(known, a, b))
    if not isinstance(condition, Traced):
        return a if condition else b
    choose = condition.backend.math.where
    return condition.wrap(choose(condition.tensor, condition.operand(a), condition.operand(b)))


def piecewise(x: Scalar, boundaries: Sequence[float], piece: Callable[[int], Number]) -> Number:
    """`piece(k)`, where k counts the rising `boundaries` up to `x`. A tensor computes them all."""
    if not isinstance(x, Traced):
        return piece(bisect_right(boundaries, x))
    value = piece(0)
    for k, boundary in enumerate(boundaries, 1):
        value = where(x < boundary, value, piece(k))
    return value


def cos(x: Scalar) -> Scalar:
    return x.apply("cos") if isinstance(x, Traced) else math.cos(x)


def exp(x: Scalar) -> Scalar:
    return math.e**x if isinstance(x, Traced) else math.exp(x)


def one_minus_power(base: float, t: Scalar) -> Scalar:
    """`1 - base**t`, as in a bias correction. In float32, that subtraction would lose digits."""
    if not (is_float32(t) and _is_near_one(base)):
        return 1 - base**t
    x = t * -math.log(base)
    series = x * polynomial(x, (1, -1 / 2, 1 / 6, -1 / 24, 1 / 120, -1 / 720))
    return where(abs(x) < SMALL_EXPONENT, series, 1 - base**t)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The value of a polynomial at `x`. `coefficients` starts with the constant term."""
    value: Scalar = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = coefficient + x * value
    return value


def is_float32(x: object) -> bool:
    """Whether `x` is in a graph for a device with no float64: a TPU, Apple's GPU or an Ascend."""
    return isinstance(x, Traced) and x.backend.widest_dtype(x.like) == "float32"


def _is_near_one(base: Number) -> bool:
    return isinstance(base, float) and base > 0 and abs(math.log(base)) < SMALL_EXPONENT


def total(values: Sequence[Number]) -> Scalar:
    return sum(values) if any(isinstance(x, Traced) for x in values) else math.fsum(values)


def maximum(a: Number, b: Number) -> Number:
    return where(a < b, b, a)


def minimum(a: Number, b: Number) -> Number:
    return where(a > b, b, a)


class NumberOps:
    """The `ops` of `Rule.next_shared`. Python's own `max` and `if` fail in a compiled step."""

    where = staticmethod(where)
    maximum = staticmethod(maximum)
    minimum = staticmethod(minimum)
    abs = staticmethod(abs)

    @staticmethod
    def sqrt(x: Scalar) -> Scalar:
        return x**0.5 if isinstance(x, Traced) else math.sqrt(x)


def bare(value: Number) -> Number:
    """The tensor inside a `Traced`. Any other value is returned as it is."""
    return value.tensor if isinstance(value, Traced) else value
