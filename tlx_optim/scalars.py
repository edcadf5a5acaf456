"""Arithmetic on the numbers of a step, which are floats eagerly and tensors in a graph.

A formula written with operators and the functions here is written once for both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _forward(operation: Callable[[Any, Any], Any]) -> Callable[[Traced, Any], Traced]:
    return lambda a, b: a.wrap(operation(a.tensor, a.operand(b)))


def _both_ways(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _forward(operation), _forward(lambda a, b: operation(b, a))


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor in the widest dtype. A bare one may round the floats that it meets to float32."""

    tensor: Any
    backend: Any
    #: A tensor on the device that computes.
    like: Any

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)

    def __neg__(self) -> Traced:
        return self.wrap(-self.tensor)

    def __abs__(self) -> Traced:
        return self.wrap(abs(self.tensor))

    def __bool__(self) -> bool:
        raise TypeError("a compiled step cannot branch on the step count or the learning rate")

    def wrap(self, tensor: Any) -> Traced:
        return Traced(tensor, self.backend, self.like)

    def operand(self, value: Any) -> Any:
        """A number or a tensor, as a tensor that combines with this one."""
        if isinstance(value, Traced):
            return value.tensor
        return self.backend.scalar(value, self.backend.widest_dtype(self.like), self.like)


Scalar = float | Traced


def where(condition: bool | Traced, a: Any, b: Any) -> Any:
    """`a` if `condition` else `b`. Both are computed, so neither may raise."""
    if not isinstance(condition, Traced):
        return a if condition else b
    choose = condition.backend.math.where
    return condition.wrap(choose(condition.tensor, condition.operand(a), condition.operand(b)))


def maximum(a: Any, b: Any) -> Any:
    return where(a < b, b, a)


def minimum(a: Any, b: Any) -> Any:
    return where(a > b, b, a)


def bare(value: Any) -> Any:
    """The float or the tensor itself."""
    return value.tensor if isinstance(value, Traced) else value
