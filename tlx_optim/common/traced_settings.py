"""Hyperparameters whose values only a JAX transformation has, as under `inject_hyperparams`.

A rule holds a `TracedSetting` in place of such a float. So it can still be hashed and traced, and
the constants of its code come out as formulas, which are computed when a step binds the values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

ONLY_FOR_OPTAX = (
    "is a JAX array or a function of the step, which only optax's form of an optimizer takes, as "
    'in to_native(AdamW(..., backend="jax")). Elsewhere it must be a number'
)
#: Those that no built-in rule has to read in Python, but for a few options that then raise.
_TRACEABLE = (
    "lr",
    "lr_scale",
    "weight_decay",
    "beta_1",
    "beta_2",
    "beta_3",
    "eps",
    "momentum",
    "rho",
)

_values: ContextVar[Mapping[TracedSetting, Any]] = ContextVar("values")


class SymbolicNumber:
    """Stands for a constant of a rule whose value is worked out later."""


def _operator(operation: Callable[[Any, Any], Any], *, compares: bool = False) -> Any:
    def method(self: TracedSetting, other: object) -> Any:
        if not isinstance(other, int | float | TracedSetting):
            return NotImplemented  # A tensor takes this one as its operand.
        result = self.then(lambda own: operation(own, resolved(other)))
        result.is_condition = compares
        return result

    return method


def _both_ways(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(operation), _operator(lambda a, b: operation(b, a))


class TracedSetting(SymbolicNumber):
    """A hyperparameter that the user has `given`, or a `formula` of some."""

    formula: Callable[[], Any] | None = None
    is_condition = False

    def __init__(self, name: str, given: Any = None) -> None:
        self.name, self.given = name, given

    def __repr__(self) -> str:
        return "<traced>"

    def then(self, function: Callable[[Any], Any]) -> TracedSetting:
        """Returns the number that `function` makes of this one's value."""
        result = TracedSetting(self.name)
        result.formula = lambda: function(resolved(self))
        return result

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __le__, __gt__, __ge__ = (
        _operator(x, compares=True) for x in (operator.lt, operator.le, operator.gt, operator.ge)
    )

    def __neg__(self) -> TracedSetting:
        return self.then(operator.neg)

    def __abs__(self) -> TracedSetting:
        return self.then(abs)

    def __bool__(self) -> bool:
        """A number counts as not 0, so that a rule keeps the terms and the slots that it has."""
        return not self.is_condition or bool(float(self))

    def __float__(self) -> float:
        raise TypeError(
            f"{self.name} cannot be traced here, since this optimizer reads it in Python. Pass a "
            "number. With inject_hyperparams, name it in static_args."
        )


def is_jax_array(value: object) -> bool:
    """Whether it is one, traced or not. JAX need not have been imported."""
    return hasattr(type(value), "aval")


def with_traced(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` with a `TracedSetting` for each JAX array, and for a decay's schedule."""
    found = dict(settings)
    for name in filter(settings.__contains__, _TRACEABLE):
        value = settings[name]
        is_array = is_jax_array(value)
        if is_array and value.shape:
            raise TypeError(
                f"{name} must be one number, got an array of the shape {value.shape}. To sweep "
                "over its values, build the optimizer inside jax.vmap."
            )
        if is_array or (name == "weight_decay" and callable(value)):
            found[name] = TracedSetting(name, value)
    return found


@contextmanager
def bound(values: Mapping[TracedSetting, Any]) -> Iterator[None]:
    """A block in which `resolved` gives these values."""
    token = _values.set(values)
    try:
        yield
    finally:
        _values.reset(token)


def resolved(value: Any) -> Any:
    if not isinstance(value, TracedSetting):
        return value
    return value.formula() if value.formula else _values.get()[value]
