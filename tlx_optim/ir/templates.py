"""Trace a built-in rule once for all values of its hyperparameters.

The rule runs with a `Hyperparameter` in place of each float. That notes how each constant of the
trace is computed, as in `1 - beta_1`, and each condition on the way, as in `if self.momentum`. Any
other rule of the class that meets those conditions has the same trace, with its own constants.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tlx_optim.common.traced_settings import SymbolicNumber
from tlx_optim.ir.rule import Rule, hyperparameters
from tlx_optim.ir.trace import Form, Trace


class TraceTemplate:
    def __init__(self, form: Form, constants_of: Callable[[Rule], Any]) -> None:
        self.form, self._constants_of = form, constants_of
        self._last: tuple[Rule | None, Any] = None, None

    def constants(self, rule: Rule) -> Any:
        """Returns the constants of a rule's trace, or None if that trace may have another form."""
        last = self._last  # A plan asks, and then its kernel does.
        if last[0] is not rule:
            last = self._last = rule, self._constants_of(rule)
        return last[1]


def template_of(rule: Rule, trace: Callable[[Rule], Trace]) -> TraceTemplate:
    """Returns the template of `trace(rule)`."""
    source, symbolic = _Expressions(rule), object.__new__(type(rule))
    source.test(f"type(rule) is {source.of(type(rule))}")
    for name, value in hyperparameters(rule).items():
        if type(value) is float:
            value = Hyperparameter(source, f"rule.{name}")
            bool(value)  # A 0 may switch a slot off, or suit another kernel.
        else:
            source.test(f"rule.{name} == {source.of(value)}")
        symbolic._set(**{name: value})
    form, constants = trace(symbolic)
    listed = "".join(f"{source.of(each)}, " for each in constants)
    function = f"lambda rule: ({listed}) if {' and '.join(source.conditions)} else None"
    return TraceTemplate(form, eval(function, source.names))


class _Expressions:
    """Collects Python expressions in terms of `rule`."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.names: dict[str, object] = {}
        #: In the order that they were tested, since one may guard a division in the next.
        self.conditions: dict[str, None] = {}

    def of(self, value: object) -> str:
        if isinstance(value, Hyperparameter):
            return value.expression
        if type(value) is int:
            return f"({value})"
        name = f"value{len(self.names)}"
        self.names[name] = value
        return name

    def test(self, expression: str) -> bool:
        holds = bool(eval(expression, self.names | {"rule": self._rule}))
        self.conditions[f"({expression})" if holds else f"not ({expression})"] = None
        return holds


def _operator(template: str, *, compares: bool = False) -> Callable[[Hyperparameter, Any], Any]:
    def method(self: Hyperparameter, other: object) -> Any:
        if not isinstance(other, int | float | Hyperparameter):
            return NotImplemented  # A tensor's symbol takes this one as a constant.
        expression = template.format(self.expression, self.source.of(other))
        return self.source.test(expression) if compares else Hyperparameter(self.source, expression)

    return method


def _both_ways(sign: str) -> tuple[Any, Any]:
    return _operator(f"({{0}} {sign} {{1}})"), _operator(f"({{1}} {sign} {{0}})")


def _comparison(sign: str) -> Any:
    return _operator(f"{{0}} {sign} {{1}}", compares=True)


class Hyperparameter(SymbolicNumber):
    """A hyperparameter, or a number computed from some. It is no float, so `math` refuses it."""

    def __init__(self, source: _Expressions, expression: str) -> None:
        self.source, self.expression = source, expression

    __add__, __radd__ = _both_ways("+")
    __sub__, __rsub__ = _both_ways("-")
    __mul__, __rmul__ = _both_ways("*")
    __truediv__, __rtruediv__ = _both_ways("/")
    __pow__, __rpow__ = _both_ways("**")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])

    def __neg__(self) -> Hyperparameter:
        return Hyperparameter(self.source, f"(-{self.expression})")

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 (the very condition that the tracer tests)
