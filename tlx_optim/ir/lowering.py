"""Turn a trace into code for tensors, and formulas for the numbers that the code reads."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tlx_optim.common.aliases import Number, Numbers
from tlx_optim.ir.code import GRADIENT, SCALARS, AxesOptions, Code, Node, pruned
from tlx_optim.ir.operations import ARITHMETIC, COMPARISONS, ON_AXES, expressions
from tlx_optim.ir.trace import FIXED, NOT_A_TENSOR, ONE, ZERO, Form, Trace

#: Gives the scalars of some code, from those of the step and the trace's constants.
ScalarFormula = Callable[[Numbers, Sequence[float]], list[Number]]

_EXPRESSIONS = expressions(where="")


class Program(NamedTuple):
    """Code, and how to work out its scalars from those of a step."""

    code: Code
    formula: ScalarFormula
    constants: tuple[float, ...]

    def scalars(self, step: Numbers) -> list[Number]:
        return self.formula(step, self.constants)


def lower(trace: Trace, *, simplify: bool) -> Program:
    """Returns the program of a trace. Arithmetic on numbers alone stays on the host, in float64.

    With `simplify`, terms that a constant 0 or 1 switches off are left out. Without it the code
    does not depend on any number, so a new hyperparameter needs no new kernel.
    """
    return Program(*_lowered(trace.form, simplify), trace.constants)


class _Term(NamedTuple):
    """A node of the code, or else a number on the host."""

    node: int = -1
    #: Python source, in terms of `step` and `constants`.
    formula: str | None = None
    #: What kind of constant the number is, if it is one.
    constant: str | None = None

    @property
    def literal(self) -> str | None:
        return self.constant[1:] if self.constant and self.constant.startswith(FIXED) else None


_ZERO, _ONE = _Term(-1, "0.0", ZERO), _Term(-1, "1.0", ONE)


@lru_cache(maxsize=256)
def _lowered(form: Form, simplify: bool) -> tuple[Code, ScalarFormula]:
    builder = _Builder(simplify, keeps_shapes=form.has_shapes)
    constants = map("constants[{}]".format, itertools.count())
    terms: list[_Term] = []
    for op, *args in form.entries:
        if op == "scalar":
            terms.append(_Term(-1, f"step[{args[0]!r}]"))
        elif op == "device_scalar":
            terms.append(builder.scalar(op, f"step[{args[0]!r}]"))
        elif op == "input":
            terms.append(builder.add(Node(op, (), True, *args)))
        elif op in ON_AXES:
            terms.append(builder.on_axes(op, args[0], args[1], [terms[x] for x in args[2:]]))
        else:
            operands = [terms[a] if type(a) is int else _Term(-1, next(constants), a) for a in args]
            terms.append(builder.apply(op, *operands))
    code, formulas = builder.finish({position: terms[entry] for position, entry in form.outputs})
    # One function, since it runs for each cohort of each step.
    return code, eval(f"lambda step, constants: [{', '.join(formulas)}]")


class _Builder:
    def __init__(self, simplify: bool, *, keeps_shapes: bool) -> None:
        self._simplify, self._keeps_shapes = simplify, keeps_shapes
        self._nodes: list[Node] = []
        self._formulas: list[str] = []

    def add(self, node: Node) -> _Term:
        self._nodes.append(node)
        return _Term(len(self._nodes) - 1)

    def scalar(self, op: str, formula: str, literal: str | None = None) -> _Term:
        self._formulas.append(formula)
        return self.add(Node(op, position=len(self._formulas) - 1, literal=literal))

    def on_axes(
        self, op: str, axes: tuple[int, ...], options: AxesOptions, terms: Sequence[_Term]
    ) -> _Term:
        args = tuple(self._operand(x, True) for x in terms)
        return self.add(Node(op, args, True, axes=axes, options=options))

    def apply(self, op: str, *terms: _Term) -> _Term:
        simpler = _simplified(op, terms) if self._simplify else None
        # A product with 0 would lose its shape by becoming a number.
        if simpler and not (self._keeps_shapes and simpler is _ZERO and self._any_tensor(terms)):
            return simpler
        formulas = [term.formula for term in terms if term.formula]
        if op in ARITHMETIC and len(formulas) == len(terms):
            return _Term(-1, f"({_EXPRESSIONS[op].format(*formulas)})")
        elementwise = self._any_tensor(terms)
        if op == "norm" and not elementwise:
            raise TypeError("ops.norm takes a tensor, not a number")
        if op == "mul" and elementwise:
            terms = tuple(sorted(terms, key=self._is_elementwise))
            if terms[0].constant and terms[0].literal is None and (simpler or not self._simplify):
                op = "scale"
        args = [
            (self._condition if op == "where" and place == 0 else self._operand)(term, elementwise)
            for place, term in enumerate(terms)
        ]
        return self.add(Node(op, tuple(args), elementwise and op != "norm"))

    def finish(self, results: Mapping[int, _Term]) -> tuple[Code, list[str]]:
        outputs = {}
        for position, result in results.items():
            if not self._is_elementwise(result):
                raise TypeError(NOT_A_TENSOR)
            index = self._operand(result, True)
            node = self._nodes[index]
            if node.op == "input" and node.position == position:
                continue
            while node.op in ("reshape", "transpose", "rows", "cast"):  # They may give a view.
                node = self._nodes[node.args[0]]
            if node.op == "input" and node.position != GRADIENT:
                index = self.add(Node("copy", (index,), True)).node
            outputs[position] = index
        code = pruned(self._nodes, list(outputs.items()))
        nodes, formulas = list(code.nodes), list[str]()
        for index, node in enumerate(code.nodes):
            if node.op in SCALARS:  # Those that are left are numbered afresh.
                nodes[index] = node._replace(position=len(formulas))
                formulas.append(self._formulas[node.position])
        return Code(tuple(nodes), code.outputs), formulas

    def _is_elementwise(self, term: _Term) -> bool:
        return term.formula is None and self._nodes[term.node].elementwise

    def _any_tensor(self, terms: Sequence[_Term]) -> bool:
        return any(map(self._is_elementwise, terms))

    def _is_condition(self, term: _Term) -> bool:
        return term.formula is None and self._nodes[term.node].op in COMPARISONS

    def _operand(self, term: _Term, elementwise: bool) -> int:
        """The node that holds `term` as a number, in the dtype that its reader computes in."""
        if self._is_condition(term):
            term = self.apply("where", term, _ONE, _ZERO)
        if term.formula is not None:
            op = "scalar" if elementwise else "wide_scalar"
            return self.scalar(op, term.formula, term.literal).node
        if elementwise and not self._nodes[term.node].elementwise:
            return self.add(Node("narrow", (term.node,))).node
        return term.node

    def _condition(self, term: _Term, elementwise: bool) -> int:
        if self._is_condition(term) and self._is_elementwise(term) == elementwise:
            return term.node
        sides = self._operand(term, elementwise), self._operand(_ZERO, elementwise)
        return self.add(Node("ne", sides, elementwise)).node


def _simplified(op: str, terms: Sequence[_Term]) -> _Term | None:
    if op not in ("add", "sub", "mul", "div"):
        return None
    left, right = terms
    neutral = ZERO if op in ("add", "sub") else ONE
    if right.constant == neutral:
        return left
    if left.constant == neutral and op in ("add", "mul"):
        return right
    return _ZERO if op == "mul" and ZERO in (left.constant, right.constant) else None
