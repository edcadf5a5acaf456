"""Record a rule's arithmetic by running it on symbols.

This is quick, and runs for each new value of a hyperparameter of a user's rule. What it records is
kept apart from the numbers, so that `lowering` runs once for each formula.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tlx_optim.common.traced_settings import SymbolicNumber

#: An operation and its operands. An int is an earlier entry, and a str the next constant: one of
#: these three, or the value of one that is `Fixed`, after an "=".
#: The leaves are ("input", position), ("scalar", name) and ("device_scalar", name). An
#: operation on axes has a tuple of axes or sizes, and its `AxesOptions`, before its operands.
Entry = tuple[Any, ...]
ZERO, ONE, NUMBER, FIXED = "0", "1", "number", "="

#: "auto" is bfloat16 where the hardware multiplies in it, and elsewhere changes nothing.
PRODUCT_DTYPES = ("float32", "bfloat16", "float16", "auto")

NOT_A_TENSOR = "a rule's update() must return tensors, computed from its inputs"


class StepScalars(SimpleNamespace):
    """Numbers or their symbols as attributes, such as the `k` of a rule with its `k.lr`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a rule reads the number {name!r}, but only has {list(vars(self))}")


class Fixed(float):
    """A constant that no setting changes. A generator may write it into its source."""


@dataclass(frozen=True, eq=False)
class Form:
    """A trace without its numbers. Equal ones are one object, and so are quick to compare."""

    entries: tuple[Entry, ...]
    #: (input position, the entry that replaces it)
    outputs: tuple[tuple[int, int], ...]
    #: Whether its tensors may differ in shape, as those of a matrix rule do.
    has_shapes: bool


class Trace(NamedTuple):
    form: Form
    constants: tuple[float, ...]


_form = cache(Form)


def _binary(op: str, *, swapped: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Value | float) -> Value:
        tracer = self._tracer
        if tracer.has_shapes:
            return tracer.apply(op, other, self) if swapped else tracer.apply(op, self, other)
        # The same as `apply`, without its loop: this runs for each new hyperparameter.
        operand = other._entry if type(other) is Value else tracer.constant(other)
        return Value(tracer, (op, operand, self._entry) if swapped else (op, self._entry, operand))

    return method


class Value:
    """A symbol for a tensor or a number. It has Python's arithmetic and comparison operators."""

    __slots__ = ("_entry", "_tracer")
    # Makes a NumPy scalar on the left hand over to our operators.
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, entry: Entry) -> None:
        self._tracer, self._entry = tracer, len(tracer.entries)
        tracer.entries.append(entry)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swapped=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")

    def __neg__(self) -> Value:
        return self._tracer.apply("neg", self)

    def __abs__(self) -> Value:
        return self._tracer.apply("abs", self)

    def __matmul__(self, other: Value) -> Value:
        return self._tracer.shaped("@").matmul(self, other)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tracer.shaped("shape").shape(self)

    @property
    def T(self) -> Value:
        """The tensor with its last two axes swapped."""
        return self._tracer.shaped(".T").transpose(self)

    def reshape(self, *shape: Any) -> Value:
        """The same values in another shape. One size may be -1."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        return self._tracer.shaped("reshape").reshape(self, tuple(sizes))

    def __bool__(self) -> bool:
        raise TypeError(
            "a rule cannot branch on a tensor or on a scalar of the step, because update() is "
            "traced only once. Use ops.where(condition, a, b)."
        )


class Ops:
    """The functions that a rule may call. Those after `norm` are for a `MatrixRule` alone."""

    def __init__(self, tracer: Tracer, *, sees_parts: bool = True) -> None:
        self._tracer, self._apply, self._sees_parts = tracer, tracer.apply, sees_parts
        #: The gap between 1 and the next number, in the dtype of the arithmetic.
        self.epsilon = tracer.epsilon

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(each for each in dir(self) if not each.startswith("_"))
        raise AttributeError(f"ops has no {name!r}. It has: {known}.")

    def sqrt(self, x: Value | float) -> Value:
        return self._apply("sqrt", x)

    def abs(self, x: Value | float) -> Value:
        return self._apply("abs", x)

    def sign(self, x: Value) -> Value:
        # The frameworks' own disagree on NaN.
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def maximum(self, a: Value | float, b: Value | float) -> Value:
        return self._apply("maximum", a, b)

    def minimum(self, a: Value | float, b: Value | float) -> Value:
        return self._apply("minimum", a, b)

    def where(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        return self._apply("where", condition, a, b)

    def norm(self, x: Value) -> Value:
        """The 2-norm of the whole tensor."""
        return self._tracer.norm(x, self._sees_parts)

    def mean(self, x: Value, axis: int | tuple[int, ...] | None = None) -> Value:
        """The mean along one axis, several or all. They stay, with the length 1."""
        return self._tracer.shaped("ops.mean").mean(x, axis)

    def matmul(
        self,
        a: Value,
        b: Value,
        add: Value | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        symmetric: bool = False,
    ) -> Value:
        """`alpha * (a @ b) + beta * add`, as one operation.

        If you know that the result is `symmetric`, a large one is computed above its diagonal only.
        """
        return self._tracer.shaped("ops.matmul").matmul(a, b, add, alpha, beta, symmetric)

    def add_identity(self, x: Value, factor: float) -> Value:
        """A square matrix, with `factor` added to its diagonal."""
        return self._tracer.shaped("ops.add_identity").add_identity(x, factor)

    def cast(self, x: Value, dtype: str | None) -> Value:
        """`x` in one of `PRODUCT_DTYPES`, or with None in the dtype of the rule's arithmetic.

        Products, transposes and `add_identity` of such tensors stay in that dtype. Any other
        operation casts them back.
        """
        return self._tracer.shaped("ops.cast").cast(x, dtype)


class Tracer:
    has_shapes = False

    def __init__(self, dtype: str = "float32") -> None:
        self.entries: list[Entry] = []
        self._constants: list[Any] = []
        self.epsilon = 2.0**-52 if dtype == "float64" else 2.0**-23

    def input(self, position: int, shape: tuple[int, ...] | None = None) -> Value:
        """A symbol for the input at `position`. Only a slot with a shape of its own passes one."""
        return Value(self, ("input", position))

    def scalars(self, names: Iterable[str]) -> StepScalars:
        return StepScalars(**{name: Value(self, ("scalar", name)) for name in names})

    def device_scalar(self, name: str) -> Value:
        """A scalar that may be a tensor on a device, so that the host must not compute with it."""
        return Value(self, ("device_scalar", name))

    def norm(self, x: Value, of_each_part: bool) -> Value:
        return self.apply("norm", x)

    def shaped(self, feature: str) -> Any:
        """Returns this tracer if it knows shapes, as `feature` needs, and else raises."""
        raise TypeError(
            f"{feature} depends on how a framework lays its weights out: make the rule a subclass "
            "of tlx_optim.MatrixRule"
        )

    def apply(self, op: str, *operands: Value | float) -> Value:
        entries = [x._entry if type(x) is Value else self.constant(x) for x in operands]
        return Value(self, (op, *entries))

    def constant(self, value: object) -> str:
        if type(value) is not float and not isinstance(value, numbers.Real | SymbolicNumber):
            raise TypeError(f"a rule computes with its inputs and with numbers, not with {value!r}")
        self._constants.append(value if isinstance(value, SymbolicNumber) else float(value))
        if type(value) is Fixed:
            return f"{FIXED}{value!r}"
        return ZERO if value == 0 else ONE if value == 1 else NUMBER

    def finish(self, results: Mapping[int, Any]) -> Trace:
        """The trace that replaces each input position with its result."""
        if set(map(type, results.values())) != {Value}:
            raise TypeError(NOT_A_TENSOR)
        outputs = tuple([(position, result._entry) for position, result in results.items()])
        return Trace(_form(tuple(self.entries), outputs, self.has_shapes), tuple(self._constants))
