"""What each operation of a traced rule means: as a function, and as source for a generator."""

import operator
from collections.abc import Callable
from typing import Any

from tlx_optim.common.aliases import Tensor

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

ARITHMETIC = (*_ARITHMETIC, "neg")
COMPARISONS = tuple(_COMPARISONS)
#: The operations that only matrix rules have. A reduction keeps its axes, with the length 1.
REDUCTIONS = ("mean", "norm_over")
ON_AXES = (*REDUCTIONS, "matmul", "add_identity", "cast", "transpose", "reshape", "rows", "join")


def function_of(op: str, math: object = None) -> Callable[..., Any]:
    """Python's operator, or else the function of `math`, which has NumPy's names."""
    if op in ARITHMETIC or op in COMPARISONS:
        return getattr(operator, "truediv" if op == "div" else op)
    return getattr(math, op)


def expressions(*, where: str, **others: str) -> dict[str, str]:
    """A format string for each operation, in a language like C or Python.

    The arguments give the formats that differ between such languages.
    """
    shared = {op: f"{{0}} {sign} {{1}}" for op, sign in (_ARITHMETIC | _COMPARISONS).items()}
    return {
        **shared,
        "neg": "-{0}",
        "copy": "{0}",
        "where": where,
        "scale": where.format("{0} == 0", "{0}", "{0} * {1}"),
        # Both pass a NaN on from either side.
        "maximum": where.format("({0} > {1}) | ({0} != {0})", "{0}", "{1}"),
        "minimum": where.format("({0} < {1}) | ({0} != {0})", "{0}", "{1}"),
        **others,
    }


def nearest_bfloat16(bits: Tensor) -> Tensor:
    """The bits of the bfloat16 nearest to the float32 with these bits. A tie goes to the even one.

    It must not be given a NaN.
    """
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


def _written(sign: str) -> Callable[..., Any]:
    return lambda a, b: _Source(f"({a} {sign} {b})")


class _Source(str):
    __add__, __and__, __rshift__ = _written("+"), _written("&"), _written(">>")


#: The same as an expression of the variable `bits`.
NEAREST_BFLOAT16: str = nearest_bfloat16(_Source("bits"))
