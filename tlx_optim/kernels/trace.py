"""Record a rule's arithmetic by running it on symbols."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tlx_optim.kernels.code import GRADIENT, Code, Node, Program, ancestors

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}


def _binary(op: str, *, swapped: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Value:
        return self._tracer.apply(op, *((other, self) if swapped else (self, other)))

    return method


class Value:
    """A symbol for a tensor or a number. It has Python's arithmetic and comparison operators."""

    # Makes a NumPy scalar on the left hand over to our operators.
    __array_ufunc__ = None

    def __init__(
        self,
        tracer: Tracer,
        *,
        node: int = -1,
        formula: Callable[[Mapping[str, Any]], Any] | None = None,
        constant: float | None = None,
    ) -> None:
        self._tracer = tracer
        self._node = node
        self._constant = constant
        self._formula = formula if constant is None else lambda step: constant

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

    def __bool__(self) -> bool:
        raise TypeError(
            "a rule cannot branch on a tensor or on a scalar of the step, because update() is "
            "traced only once. Use ops.where(condition, a, b)."
        )


class Ops:
    """The functions that a rule may call. All but `norm` work element by element."""

    def __init__(self, tracer: Tracer) -> None:
        self._apply = tracer.apply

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
        return self._apply("norm", x)


class Tracer:
    """Collects nodes. Arithmetic on numbers alone stays on the host, in float64.

    With `simplify`, terms that a constant 0 or 1 switches off are left out. Without it the code
    does not depend on any number, so a new hyperparameter needs no new kernel.
    """

    def __init__(self, *, simplify: bool) -> None:
        self._simplify = simplify
        self._nodes: list[Node] = []
        self._formulas: list[Callable[[Mapping[str, Any]], Any]] = []

    def input(self, position: int) -> Value:
        return self._add(Node("input", elementwise=True, position=position))

    def global_norm(self) -> Value:
        return self._add(Node("global_norm"))

    def scalar(self, name: str) -> Value:
        return Value(self, formula=operator.itemgetter(name))

    def apply(self, op: str, *operands: Any) -> Value:
        values = [self._value(operand) for operand in operands]
        simpler = self._simplified(op, values) if self._simplify else None
        if simpler is not None:
            return simpler
        if op in ARITHMETIC and all(value._formula for value in values):
            return self._on_host(ARITHMETIC[op], values)
        elementwise = any(self._is_elementwise(value) for value in values)
        if op == "norm" and not elementwise:
            raise TypeError("ops.norm takes a tensor, not a number")
        if op == "mul" and elementwise:
            values.sort(key=self._is_elementwise)
            if values[0]._constant is not None and not self._simplify:
                op = "scale"
        args = [
            self._condition(value, elementwise)
            if op == "where" and place == 0
            else self._operand(value, elementwise)
            for place, value in enumerate(values)
        ]
        return self._add(Node(op, tuple(args), elementwise and op != "norm"))

    def finish(self, results: Mapping[int, Any]) -> Program:
        """The program that replaces each input position with its result."""
        outputs = {}
        for position, result in results.items():
            if not isinstance(result, Value) or not self._is_elementwise(result):
                raise TypeError("a rule's update() must return tensors, computed from its inputs")
            index = self._operand(result, True)
            node = self._nodes[index]
            if node.op == "input" and node.position == position:
                continue
            if node.op == "input" and node.position != GRADIENT:
                index = self._add(Node("copy", (index,), True))._node
            outputs[position] = index
        renumbered: dict[int, int] = {}
        nodes: list[Node] = []
        formulas = []
        for index in ancestors(self._nodes, outputs.values()):
            node = self._nodes[index]
            if node.op in ("scalar", "wide_scalar"):
                formulas.append(self._formulas[node.position])
                node = node._replace(position=len(formulas) - 1)
            renumbered[index] = len(nodes)
            nodes.append(node._replace(args=tuple(renumbered[arg] for arg in node.args)))
        written = tuple((position, renumbered[index]) for position, index in outputs.items())
        return Program(Code(tuple(nodes), written), tuple(formulas))

    def _add(self, node: Node) -> Value:
        self._nodes.append(node)
        return Value(self, node=len(self._nodes) - 1)

    def _value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, numbers.Real):
            return Value(self, constant=float(operand))
        raise TypeError(f"a rule computes with its inputs and with numbers, not with {operand!r}")

    def _is_elementwise(self, value: Value) -> bool:
        return value._formula is None and self._nodes[value._node].elementwise

    def _is_condition(self, value: Value) -> bool:
        return value._formula is None and self._nodes[value._node].op in COMPARISONS

    def _operand(self, value: Value, elementwise: bool) -> int:
        """The node that holds `value` as a number, in the dtype that its reader computes in."""
        if self._is_condition(value):
            value = self.apply("where", value, 1, 0)
        if value._formula is not None:
            self._formulas.append(value._formula)
            op = "scalar" if elementwise else "wide_scalar"
            return self._add(Node(op, position=len(self._formulas) - 1))._node
        node = self._nodes[value._node]
        if elementwise and not node.elementwise:
            return self._add(Node("narrow", (value._node,)))._node
        return value._node

    def _condition(self, value: Value, elementwise: bool) -> int:
        if self._is_condition(value) and self._is_elementwise(value) == elementwise:
            return value._node
        sides = self._operand(value, elementwise), self._operand(self._value(0), elementwise)
        return self._add(Node("ne", sides, elementwise))._node

    def _on_host(self, function: Callable[..., Any], values: list[Value]) -> Value:
        constants = [value._constant for value in values]
        if None not in constants:
            return Value(self, constant=function(*constants))
        formulas = [value._formula for value in values if value._formula]
        return Value(self, formula=lambda step: function(*[each(step) for each in formulas]))

    def _simplified(self, op: str, values: list[Value]) -> Value | None:
        if op not in ("add", "sub", "mul", "div"):
            return None
        left, right = values
        neutral = 0 if op in ("add", "sub") else 1
        if right._constant == neutral:
            return left
        if left._constant == neutral and op in ("add", "mul"):
            return right
        if op == "mul" and 0 in (left._constant, right._constant):
            return Value(self, constant=0.0)
        return None
